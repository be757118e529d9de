"""What recording adds to one collective, on two gloo ranks."""

import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.report import figure, heading
from tests.support.collector import Collector
from tests.support.ranks import Launcher

_PROGRAM = """
import contextlib, json, time, torch, torch.distributed as dist, trace_client as tc

def cost_us(tracer):
    with tracer:
        started = time.thread_time()
        for _ in range(500):
            dist.all_reduce(tensor)
        return (time.thread_time() - started) / 500 * 1e6

dist.init_process_group("gloo")
tensor = torch.zeros(4)
tracers = (contextlib.nullcontext, lambda: tc.run(url=URL), torch.profiler.profile)
print(json.dumps([[cost_us(tracer()) for tracer in tracers] for _ in range(11)]))
"""


def main() -> None:
    heading("One all_reduce with its wait: CPU time of the training thread")
    with (
        tempfile.TemporaryDirectory() as folder,
        Collector(f"sqlite:///{folder}/traces.db", Path(folder, "log")) as collector,
        contextlib.closing(Launcher(Path(folder))) as launcher,
    ):
        output = launcher.start(f"URL = {collector.url!r}\n{_PROGRAM}", 2).finish()[0]
    rounds = json.loads(next(line for line in output.splitlines() if line.startswith("[[")))
    figure("untraced", f"{statistics.median(each[0] for each in rounds):.0f} µs")
    for column, name in ((1, "this client"), (2, "an active torch.profiler")):
        added = statistics.median(each[column] - each[0] for each in rounds)
        figure(f"added by {name}", f"{added:.0f} µs")
