"""Ranges go through the real NVTX library to a small tool that stands where Nsight would."""

import json
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests.support.needs import need
from tests.support.programs import TRACECTL, warnings_in

SOURCE = Path(__file__).parents[1] / "support/nvtx_tool.c"


@pytest.fixture
def tool(tmp_path):
    need(shutil.which("cc"), "install a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "tool.so", SOURCE], check=True)
    return {"NVTX_INJECTION64_PATH": tmp_path / "tool.so", "NVTX_LOG": tmp_path / "nvtx.log"}


def finished_ranges(tool):
    """Return each range as the names from the outermost on its thread down to its own."""
    stacks, started, found = defaultdict(list), {}, []
    for line in tool["NVTX_LOG"].read_text().splitlines():
        call, key, message = line.split("\t")
        if call == "push":
            stacks[key].append(message)
        elif call == "start":
            started[key] = message
        else:
            found.append(tuple(stacks[key]) if call == "pop" else (started.pop(key),))
            del stacks[key][-1:]
    assert not any(stacks.values())
    return found


def test_every_span_and_marker_is_a_range(ranks, sink, run, tool):
    ranks(
        2,
        """
        import asyncio
        if rank:
            os.environ["TRACE_NVTX"] = "0"
        dist.init_process_group("gloo")
        model = nn.Sequential(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        tc.watch(model, optimizer)
        for _ in range(2):
            with tc.span("iteration"):
                with tc.trace_ops():
                    output = model(torch.ones(3, 2))
                output.sum().backward()
                dist.all_reduce(torch.ones(1))
                optimizer.step()
        tc.begin("a"); tc.begin("b"); tc.end("a"); tc.end("b")

        @tc.span("task")
        async def task():
            await asyncio.sleep(0.01)
        async def both():
            await asyncio.gather(task(), task())
        asyncio.run(both())
        """,
        TRACE_NVTX=1,
        **tool,
    ).finish()
    found = finished_ranges(tool)
    mirrored = Counter(path[-1].partition(" ")[0] for path in found)
    recorded = {name: row["calls"] for name, row in sink.rows(run, ranks=0).items() if name != "gc"}
    # A range that outlives the one around it is pushed again.
    assert mirrored == recorded | {"b": 2, "trace-collector": 1}
    *outer, marker = next(path for path in found if "functional.linear" in path[-1])
    assert outer == ["iteration", "forward", "Sequential.forward", "Linear.forward 0"]
    assert json.loads(marker.partition(" ")[2])["args"][0]["shape"] == [3, 2]


def test_an_unchanged_program_needs_no_collector(programs, tool):
    program = programs.write("import torch\ntorch.nn.Linear(2, 2)(torch.ones(2)).sin()")
    switches = {"TRACE_COLLECTOR_URL": None, "TRACE_NVTX": "1", "TRACE_OPS": "1"}
    done = programs.run([*TRACECTL, "run", "--", sys.executable, program], **switches, **tool)
    names = {path[-1].partition(" ")[0] for path in finished_ranges(tool)}
    assert names >= {"Linear.forward", "torch.nn.functional.linear", "torch.Tensor.sin"}
    assert warnings_in(done.stderr) == []


def test_timeit_and_lightning_add_ranges_when_asked(programs, tool):
    program = """
        from trace_client.compat import timeit
        from trace_client.lightning import CollectorProfiler

        timeit(lambda: None, "quiet")()
        profiler = CollectorProfiler(emit_nvtx=True)
        with profiler.profile("training_step"):
            timeit(lambda: None, "asked", nvtx=True)()
        assert profiler.summary() == ""
    """
    programs.run(program, TRACE_COLLECTOR_URL=None, **tool)
    step = "[pl][profile]training_step"
    assert finished_ranges(tool) == [("trace-collector",), (step, "asked"), (step,)]
