"""One `with span()` on the training thread, beside `record_function` under `torch.profiler`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

import trace_client as tc
from benchmarks.report import figure, heading
from tests.support.collector import Collector

CALLS, ROUNDS = 20_000, 15


def thread_ns_per_span(span: Callable[[str], AbstractContextManager[Any]]) -> float:
    started = time.thread_time_ns()
    for _ in range(CALLS):
        with span("work"):
            pass
    return (time.thread_time_ns() - started) / CALLS


def main() -> None:
    heading("One span (CPU time of the training thread, median of interleaved rounds)")
    off = statistics.median(thread_ns_per_span(tc.span) for _ in range(ROUNDS))
    ours, theirs = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        Collector(f"sqlite:///{folder}/traces.db", Path(folder, "log")) as collector,
    ):
        with tc.run(url=collector.url, id="spans"):
            for _ in range(ROUNDS):
                ours.append(thread_ns_per_span(tc.span))
                assert tc.flush()
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
                    theirs.append(thread_ns_per_span(torch.profiler.record_function))
        run = collector.get("/runs/spans")
    assert run["span_count"] == CALLS * ROUNDS
    ratio = statistics.median(ours) / statistics.median(theirs)
    background = run["ranks"][0]["overhead"]["background_ns"] / run["span_count"]
    figure("record_function under torch.profiler", f"{statistics.median(theirs):,.0f} ns")
    figure("with span()", f"{statistics.median(ours):,.0f} ns")
    figure("  as a share of record_function", f"{ratio:.3f}", "under 0.2", ratio < 0.2)
    figure("  and on the client's own threads", f"{background:,.0f} ns")
    figure("with span(), tracing off", f"{off:,.0f} ns")
