"""Decides where one step ends and the next begins, and records a span for each, with its phases."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import TYPE_CHECKING

from trace_client.detail import UNSEEN_COST_FACTOR
from trace_client.lanes import ARGS, CHILDREN_NS, START, STEP, Lane, Site
from trace_client.phase_clock import COMMUNICATION
from trace_client.scheduling import Starvation

if TYPE_CHECKING:
    from trace_client.recorder import Recorder

_STEP = Site("step", "step")
_MAX_PROFILED_STEPS = 1024

# Called on the training thread whenever module spans should be switched on or off.
detail_listeners: list[Callable[[], None]] = []
# Called on the training thread just before a step ends.
end_listeners: list[Callable[[Recorder, int], None]] = []


class Steps:
    """Steps have a lane of their own, because they begin and end inside the user's spans."""

    def __init__(self, recorder: Recorder, lane: Lane) -> None:
        self._recorder = recorder
        self.lane = lane
        self._frame = lane.open(_STEP, recorder.started)
        self.in_progress = False
        self.has_module_spans = self.has_gradients = False
        self.is_profiled = False
        # Number, start and end of the steps that ended while `torch.profiler` was on.
        self.while_profiling: deque[tuple[int, int, int]] = deque(maxlen=_MAX_PROFILED_STEPS)
        self.finished_count = self.model_call_count = 0
        # Where the last step ended, or else where the first began.
        self.training_lane: Lane | None = None
        self.starvation: Starvation | None = None
        self._amounts: dict[str, int] = {}
        self._counted_by_user = False
        self._just_ended = False
        self._busy_at_start = self._detail_cost_ns = 0
        self._awaited: set[Hashable] = set()
        self._updated: set[Hashable] = set()
        self._last_update = 0

    @property
    def counter_step(self) -> int:
        """The step of a counter: a loss logged after `optimizer.step()` is the last step's."""
        return self._recorder.step - self._just_ended

    @property
    def started(self) -> int:
        start: int = self._frame[START]
        return start

    def add(self, field: str, amount: int) -> None:
        """Add to one of the numbers in the current step's args."""
        self._amounts[field] = self._amounts.get(field, 0) + amount

    def add_if_training(self, lane: Lane, field: str, start: int, end: int) -> None:
        """Count time that held training up, as what another thread does beside it has not."""
        if self.training_lane in (lane, None):
            self.add(field, end - max(start, self.started))

    def note_work(self, now: int) -> None:
        """Note that a batch is being fetched or a model called."""
        if self.in_progress:
            return
        self.in_progress, self._just_ended = True, False
        if self.training_lane is None:  # Setting up is no part of the first step.
            lane = self.training_lane = self._recorder.lane()
            self._frame[START], self._busy_at_start = now, lane.busy_ns(now)
            lane.clock.take(now)
            self._amounts.clear()
        captures = self._recorder.captures
        # Any other thread may only be fetching ahead.
        if captures.is_armed and threading.current_thread() is threading.main_thread():
            captures.start_if_due()

    def note_model_call(self, now: int) -> None:
        self.model_call_count += 1
        if not self.in_progress:
            self.note_work(now)
        if not self.finished_count:  # Another thread may have fetched the first batch.
            self.training_lane = self._recorder.lane()
        if self._recorder.captures.is_armed:
            self._recorder.captures.at_model_call()
        budget = self._recorder.budget
        if budget.detailed and budget.note_model_call():
            self._announce_detail()

    def renumber(self, step: int) -> None:
        self._recorder.step = self._frame[STEP] = step
        self._just_ended = False

    def begin_by_user(self) -> None:
        """The time since the last step went on waiting for work, and is no part of this one."""
        self._counted_by_user, self._just_ended = True, False
        if not self.in_progress:
            self._take_starvation()
            self.training_lane = None
        self.note_work(perf_counter_ns())

    def end_by_user(self) -> None:
        already_ended = self._just_ended and not self._counted_by_user
        self._counted_by_user, self._just_ended = True, False
        if not already_ended:
            self._end(perf_counter_ns())

    def end_by_probe(self, now: int) -> None:
        if not self._counted_by_user:
            self._end(now)
            self._just_ended = True

    def await_optimizers(self, optimizers: set[Hashable]) -> None:
        """Let a step last until all of `optimizers` have updated."""
        self._awaited = optimizers

    def forget_optimizer(self, optimizer: Hashable) -> None:
        self._awaited = self._awaited - {optimizer}

    def note_update_begin(self, optimizer: Hashable, now: int) -> None:
        if optimizer in self._updated:
            # It is back before the others had their turn, so they do not run every iteration.
            self._awaited = (self._awaited & self._updated) or {optimizer}
            self.end_by_probe(self._last_update)
        if not self.in_progress:
            self.note_work(now)

    def note_update_end(self, optimizer: Hashable, now: int) -> None:
        self._updated.add(optimizer)
        self._last_update = now
        if self._awaited <= self._updated:
            self.end_by_probe(now)

    def _end(self, now: int) -> None:
        recorder = self._recorder
        lane = recorder.lane()
        for listener in end_listeners:
            listener(recorder, now)
        with recorder.lock:
            frame = self._frame
            if now < frame[START]:  # Another thread has just ended a step.
                now = frame[START]
            duration, busy = now - frame[START], lane.busy_ns(now)
            # A step's self time is what no span of the thread that ends it accounts for.
            if lane is self.training_lane or self.training_lane is None:
                covered = busy - self._busy_at_start
                frame[CHILDREN_NS] = covered if 0 <= covered <= duration else duration
            starved, is_profiling = self._take_starvation(), _is_profiling()
            if is_profiling:
                self.while_profiling.append((recorder.step, frame[START], now))
            was_profiled = self.is_profiled or is_profiling
            self.is_profiled = is_profiling  # The next step pays for stopping it.
            notes = self._take_notes() + (',"profiled":true' if was_profiled else "")
            waited = lane.clock.totals[COMMUNICATION] + starved
            frame[ARGS] = f"{{{lane.clock.take(now)}{notes}}}"
            self.in_progress = self.has_module_spans = self.has_gradients = False
            self.lane.close(frame, now)
            if recorder.device is not None:
                recorder.device.end_step(notes)
            recorder.step += 1
            self.finished_count += 1
            self._frame = self.lane.open(_STEP, now)
            self.training_lane, self._busy_at_start = lane, busy
            self._updated.clear()
            if recorder.error is not None and not recorder.has_failed:
                recorder.error = None  # Whatever was raised, training has gone on.
            recorder.recent_step_ns.append(duration)
            if was_profiled:
                detail_changed = recorder.budget.pass_over(recorder.step)
            else:
                detail_changed = recorder.budget.next_step(recorder.step, duration, waited)
        if detail_changed:
            self._announce_detail()
        if recorder.captures.is_armed:
            recorder.captures.after_step()

    def _take_starvation(self) -> int:
        starvation = self.starvation
        if starvation is None or starvation.thread != threading.get_ident():
            self.starvation = Starvation()
        elif starved := starvation.take():
            self._amounts["starved_ns"] = starved
            return starved
        return 0

    def _take_notes(self) -> str:
        """Return the step's args other than its phases, each after a comma."""
        amounts, self._amounts = self._amounts, {}
        budget = self._recorder.budget
        if self.has_module_spans:
            amounts["tracing_ns"] = UNSEEN_COST_FACTOR * (
                budget.detail_cost_ns - self._detail_cost_ns
            )
        self._detail_cost_ns, notes = budget.detail_cost_ns, ""
        for field, amount in amounts.copy().items():  # A garbage collection may still add to it.
            notes += f',"{field}":{amount}'
        if self.has_module_spans:
            notes += ',"detailed":true' if budget.detailed else ',"partly_detailed":true'
        return notes

    def _announce_detail(self) -> None:
        for listener in detail_listeners:
            listener()


def _is_profiling() -> bool:
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)
