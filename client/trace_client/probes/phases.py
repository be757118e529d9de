"""Runs a call inside a span of a phase, on the host and the device, and books the cost of that."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from trace_client import failures, phase_clock
from trace_client.lanes import NO_READING, Site
from trace_client.probes import memory
from trace_client.recorder import Recorder

DATA = Site("data", "phase", phase=phase_clock.DATA)
FORWARD = Site("forward", "phase", phase=phase_clock.FORWARD)
BACKWARD = Site("backward", "phase", phase=phase_clock.BACKWARD)
COMMUNICATION = Site("communication", "phase", phase=phase_clock.COMMUNICATION)


def call_in_span(
    recorder: Recorder,
    site: Site,
    entered: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`entered` is when the probe took over from the program."""
    lane, budget, device, failure = recorder.lane(), recorder.budget, recorder.device, None
    reading = memory.read(entered) if budget.reads_memory else NO_READING
    mark = device and device.begin(site)
    start = perf_counter_ns()
    frame = lane.open(site, start, None, reading)
    outer_phase = lane.clock.switch(site.phase, start)
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        failure = type(error)
        failures.note(recorder, error, site)
        raise
    finally:
        end = perf_counter_ns()
        lane.clock.switch(outer_phase, end)
        lane.close(frame, end, reading if reading is NO_READING else memory.read(end), failure)
        if device and mark:
            device.end(mark)
        budget.phase_cost_ns += start - entered + perf_counter_ns() - end
