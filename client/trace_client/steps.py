"""Decides where one step ends and the next begins, and records a span for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import TYPE_CHECKING

from trace_client.lanes import ARGS, CHILDREN_NS, START, STEP, Lane, Site

if TYPE_CHECKING:
    from trace_client.recorder import Recorder

_STEP = Site("step", "step")
_DETAILED = '{"detailed":true}'
_PARTLY_DETAILED = '{"detailed":"partly"}'

# Called on the training thread whenever module spans should be switched on or off.
detail_listeners: list[Callable[[], None]] = []


class Steps:
    """Steps have a lane of their own, because they begin and end inside the user's spans."""

    def __init__(self, recorder: Recorder, lane: Lane) -> None:
        self._recorder = recorder
        self.lane = lane
        self._frame = lane.open(_STEP, recorder.started)
        self.in_progress = False
        self.has_module_spans = False
        self._counted_by_user = False
        self._just_ended = False
        self._first_lane: Lane | None = None
        self._busy_at_start = 0
        self._awaited: set[Hashable] = set()
        self._updated: set[Hashable] = set()
        self._last_update = 0

    @property
    def counter_step(self) -> int:
        """The step of a counter: a loss logged after `optimizer.step()` is the last step's."""
        return self._recorder.step - self._just_ended

    def note_work(self, now: int) -> None:
        """Note that a batch is being fetched or a model called."""
        if self.in_progress:
            return
        self.in_progress, self._just_ended = True, False
        if self._first_lane is None:  # Setting up is no part of the first step.
            self._first_lane = self._recorder.lane()
            self._frame[START], self._busy_at_start = now, self._first_lane.busy_ns(now)

    def note_model_call(self, now: int) -> None:
        if not self.in_progress:
            self.note_work(now)
        budget = self._recorder.budget
        if budget.detailed and budget.note_model_call():
            self._announce_detail()

    def renumber(self, step: int) -> None:
        self._recorder.step = self._frame[STEP] = step
        self._just_ended = False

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
        with recorder.lock:
            frame = self._frame
            if now < frame[START]:  # Another thread has just ended a step.
                now = frame[START]
            duration, busy = now - frame[START], lane.busy_ns(now)
            # A step's self time is what no span of the thread that ends it accounts for.
            if lane is self._first_lane or self._first_lane is None:
                covered = busy - self._busy_at_start
                frame[CHILDREN_NS] = covered if 0 <= covered <= duration else duration
            if self.has_module_spans:
                frame[ARGS] = _DETAILED if recorder.budget.detailed else _PARTLY_DETAILED
            self.in_progress = self.has_module_spans = False
            self.lane.close(frame, now)
            recorder.step += 1
            self._frame, self._first_lane, self._busy_at_start = (
                self.lane.open(_STEP, now),
                lane,
                busy,
            )
            self._updated.clear()
            detail_changed = recorder.budget.next_step(recorder.step, duration)
        if detail_changed:
            self._announce_detail()

    def _announce_detail(self) -> None:
        for listener in detail_listeners:
            listener()
