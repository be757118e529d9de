"""Runs a call inside a span, and books the cost of doing so."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from trace_client.lanes import NO_READING, Site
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
    lane, budget, failure = recorder.lane(), recorder.budget, None
    reading = memory.read(entered) if budget.reads_memory else NO_READING
    start = perf_counter_ns()
    frame = lane.open(site, start, None, reading)
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        end = perf_counter_ns()
        lane.close(frame, end, reading if reading is NO_READING else memory.read(end), failure)
        budget.phase_cost_ns += start - entered + perf_counter_ns() - end
