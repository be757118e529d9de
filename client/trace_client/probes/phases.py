"""Runs a call inside a span with memory readings, and books the cost of doing so."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from trace_client.lanes import Site
from trace_client.probes import memory
from trace_client.recorder import Recorder

DATA = Site("data", "phase")
FORWARD = Site("forward", "phase")
BACKWARD = Site("backward", "phase")


def call_in_span(
    recorder: Recorder,
    site: Site,
    entered: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`entered` is when the probe took over from the program."""
    lane, reading, failure = recorder.lane(), memory.read(), None
    start = perf_counter_ns()
    frame = lane.open(site, start, None, reading)
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        end = perf_counter_ns()
        lane.close(frame, end, memory.read(), failure)
        recorder.budget.phase_cost_ns += start - entered + perf_counter_ns() - end
