"""Starts and stops the profiler at the ordered steps, on the training thread."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from trace_client.captures import export, orders
from trace_client.captures.orders import Order
from trace_client.compiling import is_torch_loaded
from trace_client.lanes import Site
from trace_client.messages import describe, warn_once
from trace_client.values import text

if TYPE_CHECKING:
    from trace_client.delivery.uploader import Uploader
    from trace_client.probes.profiler import Profile
    from trace_client.recorder import Recorder

_PAUSE = Site("capture", "interruption")
_MAX_ORDERS, _MAX_REMEMBERED, _MAX_REPORTS = 16, 64, 256
# The profiler keeps all events in memory, so it must not outlast a step that never ends.
_MAX_MODEL_CALLS_IN_A_STEP = 256


class Refused(Exception):
    """The message is the reason that the user sees."""


@dataclass
class _Running:
    order: Order
    profile: Profile
    follows_steps: bool
    thread: threading.Thread = field(default_factory=threading.current_thread)
    step_started: int = field(default_factory=perf_counter_ns)
    steps: list[export.StepTimes] = field(default_factory=list)
    model_calls: int = 0
    is_cancelled: bool = False


class Captures:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.uploader: Uploader | None = None
        self.is_armed = False  # Read in every step.
        self.reports: deque[dict[str, Any]] = deque(maxlen=_MAX_REPORTS)
        self.profile_numbers = itertools.count(1)  # For those that the program makes itself.
        self._waiting: dict[str, Order] = {}
        self._seen: deque[Order] = deque(maxlen=_MAX_REMEMBERED)
        self._running: _Running | None = None

    def pace(self) -> dict[str, int] | None:
        """The shortest recent step is the safe guess for how soon a later one comes."""
        recorder = self._recorder
        if not (recent := list(recorder.recent_step_ns)) or self.uploader is None:
            return None
        booked = max((order.end_step for order in self._booked() if not order.by_job), default=0)
        return {"step": recorder.step, "step_ns": min(recent), "booked_until": booked}

    def obey(self, commands: Any) -> None:
        """Called on the sender's thread. A command is repeated until it has been answered."""
        for command in commands[:_MAX_ORDERS] if isinstance(commands, list) else ():
            if (order := orders.from_command(command)) is not None and order not in self._seen:
                self._seen.append(order)
                with self._recorder.lock:
                    self._take_on(order)

    def schedule(self, order: Order) -> None:
        self._waiting[order.id], self.is_armed = order, True

    def report(self, order: Order, state: str, reason: str | None = None) -> None:
        self.reports.append(order.report(state, reason and text(reason, 500)))
        if state in ("failed", "missed") and order.by_job:  # Nobody is watching its state.
            warn_once("capture", f"the capture {order.id} failed: {reason}")

    def after_step(self) -> None:
        running, step = self._here(), self._recorder.step
        if running is not None:
            running.steps.append((step - 1, running.step_started, now := perf_counter_ns()))
            running.step_started, running.model_calls = now, 0
            is_over = running.follows_steps and step >= running.order.end_step
            if is_over or len(running.steps) >= orders.MAX_STEPS:
                self._stop()
            else:
                running.profile.mark_step(step)
        elif self._running is not None and not self._running.is_cancelled:
            self._running.is_cancelled = True
            self.report(self._running.order, "failed", "its steps end on more than one thread")
        self.start_if_due()

    def at_model_call(self) -> None:
        if (running := self._here()) is None:
            self.start_if_due()
            return
        running.model_calls += 1
        if running.model_calls > _MAX_MODEL_CALLS_IN_A_STEP:
            self.stop()

    def start_if_due(self) -> None:
        recorder = self._recorder
        due = [
            order for order in self._waiting.copy().values() if order.first_step <= recorder.step
        ]
        if not due and (self._waiting or self._running):
            return
        for order in due if recorder.lane() is recorder.steps.training_lane else ():
            if self._waiting.pop(order.id, None) is None or not self._is_ours(order):
                continue
            if recorder.step >= order.end_step:
                self.report(order, "missed", f"the job was at step {recorder.step:,} already")
            else:
                self.start(order, follows_steps=True)
        with recorder.lock:
            self.is_armed = bool(self._waiting or self._running)

    def start(self, order: Order, *, follows_steps: bool) -> bool:
        """Without `follows_steps`, it runs until `stop` is called."""
        with self._pause(order):
            if self._running is not None:
                raise Refused(f"the capture {self._running.order.id} is under way")
            if not is_torch_loaded():
                raise Refused("the process has not imported torch")
            from trace_client.probes.profiler import Profile

            profile = Profile(order.options, self._give_way)
            self._running, self.is_armed = _Running(order, profile, follows_steps), True
            self.report(order, "profiling")
        if self._running is None or self._running.order is not order:
            return False
        self._running.step_started = perf_counter_ns()
        self._running.profile.mark_step(self._recorder.step)
        return True

    def stop(self, order: Order | None = None) -> None:
        """End in the middle of a step. That one counts only if it has had some work."""
        if (running := self._here()) is not None and order in (None, running.order):
            if running.model_calls or not running.steps:
                running.steps.append((self._recorder.step, running.step_started, perf_counter_ns()))
            self._stop()

    def close(self, has_failed: bool) -> None:
        if has_failed:  # Stopping in good order waits for a device that may never answer.
            self._abandon("the job failed during the capture")
        self.stop()
        for order in list(self._waiting.values()):
            if self._is_ours(order) and self._recorder.steps.finished_count:
                self.report(order, "failed", f"the job ended before step {order.first_step:,}")
        self._waiting.clear()

    def _take_on(self, order: Order) -> None:
        self._waiting.pop(order.id, None)  # Another rank missed those steps.
        if (running := self._running) is not None and running.order.id == order.id:
            running.is_cancelled = True
        others = [other for other in self._booked() if other.id != order.id]
        overlaps = any(
            other.first_step < order.end_step and order.first_step < other.end_step
            for other in others
        )
        if "commands" in self._recorder.disabled:
            self.report(order, "failed", "commands are switched off there, by TRACE_DISABLE")
        elif len(others) >= _MAX_ORDERS:
            self.report(order, "failed", f"{_MAX_ORDERS} other captures are waiting")
        elif overlaps or order.first_step <= self._recorder.step:
            self.report(order, "missed")
        else:
            self.schedule(order)
            self.report(order, "scheduled")

    def _booked(self) -> list[Order]:
        running = self._running
        return [*self._waiting.copy().values(), *([running.order] if running else [])]

    def _is_ours(self, order: Order) -> bool:
        return self.uploader is not None and order.is_for(self.uploader.rank)

    def _here(self) -> _Running | None:
        """Only the thread that started the profiler can stop it."""
        running = self._running
        if running is None or running.thread is not threading.current_thread():
            return None
        if running.is_cancelled:
            self._abandon(None)
        return self._running

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            with self._pause(running.order):
                stopped = running.profile.stop()
                export.hand_over(self._recorder, running.order, stopped, running.steps)

    def _give_way(self) -> None:
        self._abandon("the program started a profiler of its own, which comes first")

    def _abandon(self, reason: str | None) -> None:
        running = self._running
        if running is not None and running.thread is threading.current_thread():
            self._running = None
            with self._pause(running.order):
                running.profile.abandon()
                if reason is not None:
                    raise Refused(reason)

    @contextlib.contextmanager
    def _pause(self, order: Order) -> Iterator[None]:
        """Show the time that this takes, and keep whatever goes wrong away from training."""
        recorder = self._recorder
        lane = recorder.lane()
        frame, recorder.steps.is_profiled = lane.open(_PAUSE, perf_counter_ns()), True
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Refused) else describe(error)
            self.report(order, "failed", reason)
        finally:
            lane.close(frame, perf_counter_ns())
