"""The time that training is blocked on collectives, and the ends of those collectives.

An end is seen on the program's own threads: when a wait returns, or by asking later. A callback
would be exact, but it would run Python on the backend's threads, and one that fires while the
interpreter shuts down aborts the process.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

from trace_client import failures, session
from trace_client.in_flight import Collective
from trace_client.messages import describe, warn_once
from trace_client.phase_clock import BACKWARD, COMMUNICATION
from trace_client.probes import c10d_internals, phases, torch_internals
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import is_compiling, is_in_backward
from trace_client.recorder import Recorder


class Wait:
    """A span of the communication phase. With no `awaited`, it is for all that is in flight."""

    def __init__(self, recorder: Recorder, awaited: Collective | None) -> None:
        entered = perf_counter_ns()
        self._recorder, self._awaited, self._device = recorder, awaited, recorder.device
        self._lane = lane = recorder.lane()
        training = recorder.steps.training_lane
        # On a device, autograd has threads of its own, and the training thread waits for them.
        stands_in = training and training.clock.phase == BACKWARD and is_in_backward()
        self._clock = training.clock if training and stands_in else lane.clock
        self._starvation = (
            recorder.steps.starvation if lane is training and not self._device else None
        )
        if self._starvation:
            self._starvation.pause()
        if lane is training or stands_in or training is None:
            recorder.in_flight.awaited = awaited
        self._mark = self._device and self._device.begin(phases.COMMUNICATION)
        start = perf_counter_ns()
        self._frame = lane.open(phases.COMMUNICATION, start)
        self._outer_phase = self._clock.switch(COMMUNICATION, start)
        recorder.budget.phase_cost_ns += start - entered

    def end(self, error: BaseException | None = None) -> None:
        recorder, end = self._recorder, perf_counter_ns()
        failure = None if error is None else type(error)
        self._clock.switch(self._outer_phase, end)
        self._lane.close(self._frame, end, error=failure)
        if self._device and self._mark:
            self._device.end(self._mark)
        if self._starvation:
            self._starvation.resume()
        if error is not None:
            failures.note(recorder, error, phases.COMMUNICATION)
        try:
            if self._awaited is None:
                _end_all(recorder, end, failure)
            else:
                end_one(recorder, self._awaited, end, failure)
        except Exception as problem:
            warn_once("waits", f"some collectives have no end ({describe(problem)})")
        _thread.just_returned = None
        recorder.budget.phase_cost_ns += perf_counter_ns() - end


class _Thread(threading.local):
    # Torch hands the program this same object only if it is still alive when the call returns.
    just_returned: Any = None


_thread = _Thread()
_enabled = False
# What to wait for, and for a receive from any rank, what to do once the sender is known.
_by_work: weakref.WeakKeyDictionary[Any, tuple[Collective, Callable[[Any], None] | None]]
_by_work = weakref.WeakKeyDictionary()
_stream_patches: dict[type, Patch] = {}
_awaited_backward = -1
_after_backward: list[Wait] = []


def enable(enabled: bool) -> None:
    global _enabled
    _enabled, _thread.just_returned = enabled, None
    for patch in _patches:
        patch.set(enabled)
    for patch in () if enabled else _stream_patches.values():
        patch.remove()


def count_stream_waits(stream_class: type) -> None:
    """FSDP puts its collectives on streams of their own, and has the model's wait for events."""
    if stream_class not in _stream_patches:
        _stream_patches[stream_class] = Patch(stream_class, "wait_event", _wrap_stream_wait)
    _stream_patches[stream_class].apply()


def blocked_in(
    recorder: Recorder, awaited: Collective | None, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    wait = Wait(recorder, awaited)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        wait.end(error)
        raise
    wait.end()
    return result


def hand_to_program(
    collective: Collective, work: Any, on_end: Callable[[Any], None] | None
) -> None:
    collective.work, _thread.just_returned = weakref.ref(work), work
    _by_work[work] = collective, on_end


def await_at_end_of_backward(recorder: Recorder) -> None:
    """DDP waits in a C++ callback, which it queues after its last bucket and so after this."""
    global _awaited_backward
    if (backward := torch_internals.backward_id()) != _awaited_backward:
        _awaited_backward = backward
        torch_internals.after_backward(partial(_begin_after_backward, recorder))


def end_backward(error: BaseException | None = None) -> None:
    while _after_backward:
        _after_backward.pop().end(error)


def end_one(recorder: Recorder, collective: Collective, now: int, error: Any = None) -> None:
    collective.work, device = None, recorder.device
    finish = partial(recorder.in_flight.finish, collective, error=error)
    if error or not (collective.on_device and device and device.when_reached(finish)):
        finish(now)
    else:
        collective.work = _being_timed


def collect_finished(recorder: Recorder, now: int, *, oldest_only: bool = False) -> None:
    """End the collectives that have completed without a wait, or that the program has dropped."""
    for collective in list(recorder.in_flight.pending):
        if collective.work is None or collective.work is _being_timed:
            continue
        work = collective.work()
        if work is None or (not collective.on_device and work.is_completed()):
            recorder.in_flight.finish(collective, now, overlapped=True)
        elif oldest_only:
            return


def end_step(recorder: Recorder, now: int) -> None:
    _thread.just_returned = None
    end_backward()
    if recorder.in_flight.pending:
        _end_all(recorder, now, None)


def unknown_work() -> Any:
    """Stands for the handle of a collective that C++ has put on a device. It may pin memory."""
    return unknown_work


def _being_timed() -> Any:
    return None


def _end_all(recorder: Recorder, now: int, error: type[BaseException] | None) -> None:
    for collective in list(recorder.in_flight.pending):
        if collective.work is None or collective.work is _being_timed:
            continue
        work = collective.work()
        if work is None:
            recorder.in_flight.finish(collective, now, overlapped=True)
        elif error or work is unknown_work or (not collective.on_device and work.is_completed()):
            end_one(recorder, collective, now, error)


def _begin_after_backward(recorder: Recorder) -> None:
    collect_finished(recorder, perf_counter_ns())
    _after_backward.append(Wait(recorder, None))
    torch_internals.after_backward(end_backward)


def _wrap_wait(wait: Function) -> Function:
    def traced_wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or (recorder := session.recorder) is None:
            return wait(work, *args, **kwargs)
        collective, on_end = _by_work.pop(work, (None, None))

        def wait_for_sender() -> Any:
            result = wait(work, *args, **kwargs)
            if on_end is not None:
                on_end(work)
            return result

        if on_end is not None:
            return blocked_in(recorder, collective, wait_for_sender)
        return blocked_in(recorder, collective, wait, work, *args, **kwargs)

    return traced_wait


def _wrap_stream_wait(wait_event: Function) -> Function:
    def traced_wait_event(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or (recorder := session.recorder) is None:
            return wait_event(stream, *args, **kwargs)
        device = recorder.device
        mark = device.begin(phases.COMMUNICATION) if device and stream == device.stream else None
        try:
            return wait_event(stream, *args, **kwargs)
        finally:
            if device and mark:
                device.end(mark)

    return traced_wait_event


def wrap_blocking(function: Function) -> Function:
    def traced_blocking_call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or (recorder := session.recorder) is None:
            return function(*args, **kwargs)
        return blocked_in(recorder, None, function, *args, **kwargs)

    return traced_blocking_call


_patches = [
    Patch(*c10d_internals.work_wait(), _wrap_wait),
    *(Patch(*target, wrap_blocking) for target in c10d_internals.blocking_collectives()),
]
