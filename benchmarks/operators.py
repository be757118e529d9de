"""What captures, operator markers and Lightning's profiler cost, beside `torch.profiler`."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

import trace_client as tc
from benchmarks.report import figure, heading
from tests.support.collector import Collector
from trace_client.lightning import CollectorProfiler

ROUNDS, STEPS, LIGHTNING_CALLS = 7, 3, 3000


def new_step() -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 32, 64)
    tc.watch(model, optimizer)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def thread_ms(step: Callable[[], None], around: Callable[[], object]) -> float:
    started = time.thread_time()
    with around():
        for _ in range(STEPS):
            step()
    return 1000 * (time.thread_time() - started) / STEPS


def captured_ms(collector: Collector, step: Callable[[], None], usual: float, **options) -> float:
    """Return what a capture adds to the training thread, for each captured step."""
    path = "/runs/operators/captures"
    path += f"/{collector.post(path, json={'num_steps': STEPS} | options)['id']}"
    added = 0.0
    while collector.get(path)["state"] != "done":
        was_on, started = torch.autograd._profiler_enabled(), time.thread_time()
        step()
        if was_on or torch.autograd._profiler_enabled():
            added += 1000 * (time.thread_time() - started) - usual
    return added / STEPS


def costs(collector: Collector, folder: Path) -> None:
    heading(f"Added to a step (CPU time of the training thread; median of {ROUNDS} rounds)")
    step = new_step()

    def saved() -> torch.profiler.profile:
        return torch.profiler.profile(
            record_shapes=True,
            profile_memory=True,
            on_trace_ready=lambda done: done.export_chrome_trace(str(folder / "trace.json")),
        )

    for _ in range(20):
        step()
    assert tc.flush()
    rounds = []
    for _ in range(ROUNDS):
        usual = statistics.median(thread_ms(step, contextlib.nullcontext) for _ in range(5))
        rounds.append(
            {
                "the step itself": usual,
                "torch.profiler with shapes and memory, saved": thread_ms(step, saved) - usual,
                "a capture with the same": captured_ms(collector, step, usual),
                "a capture with stacks too": captured_ms(collector, step, usual, stacks=True),
                "operator markers": thread_ms(step, tc.trace_ops) - usual,
            }
        )
    for name in rounds[0]:
        figure(name, f"{statistics.median(each[name] for each in rounds):.1f} ms")
    markers = sum(row["calls"] for row in collector.rows("operators", category="op").values())
    figure("markers in a step", f"{markers // (ROUNDS * STEPS):,}")


def lightning_memory() -> None:
    heading(f"Resident memory added by {LIGHTNING_CALLS:,} profiled calls, after 500")
    layer, batch, process = torch.nn.Linear(8, 8), torch.ones(4, 8), psutil.Process()

    def growth(around: Callable[[], object]) -> str:
        for call in range(500 + LIGHTNING_CALLS):
            if call == 500:
                before = process.memory_info().rss
            with around():
                layer(batch).sum().backward()
        return f"{(process.memory_info().rss - before) / 1e6:.1f} MB"

    profiler = CollectorProfiler(profiled_calls=0)
    figure("CollectorProfiler", growth(lambda: profiler.profile("training_step")))
    with torch.profiler.profile():
        figure("one torch.profiler, before it is read", growth(contextlib.nullcontext))


def main() -> None:
    torch.set_num_threads(1)
    lightning_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            Collector(f"sqlite:///{folder}/traces.db", folder / "log") as collector,
            tc.run(url=collector.url, id="operators"),
        ):
            costs(collector, folder)
