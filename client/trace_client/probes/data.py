"""The time that a loop waits for its `DataLoader`."""

from time import perf_counter_ns
from typing import Any

from trace_client import failures, phase_clock, session
from trace_client.probes import phases
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import LOADER_NEXT, is_compiling

_enabled = False


def enable(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    _patch.set(enabled)


def _wrap(fetch: Function) -> Function:
    def traced_fetch(iterator: Any) -> Any:
        if is_compiling() or not _enabled or not (recorder := session.recorder or session.start()):
            return fetch(iterator)
        start, lane, failure = perf_counter_ns(), recorder.lane(), None
        was_in_progress = recorder.steps.in_progress
        recorder.steps.note_work(start)
        frame, device = lane.open(phases.DATA, start), recorder.device
        outer_phase = lane.clock.switch(phase_clock.DATA, start)
        mark = device and device.begin(phases.DATA)
        try:
            return fetch(iterator)
        except BaseException as error:
            failure = type(error)
            failures.note(recorder, error, phases.DATA)
            raise
        finally:
            if failure is StopIteration:  # Not a wait for data: this call shuts the workers down.
                lane.discard(frame)
                lane.clock.cancel(outer_phase)
                recorder.steps.in_progress = was_in_progress
            else:
                lane.close(frame, end := perf_counter_ns(), error=failure)
                lane.clock.switch(outer_phase, end)
            if device and mark:
                device.end(mark, discard=failure is StopIteration)

    return traced_fetch


_patch = Patch(*LOADER_NEXT, _wrap)
