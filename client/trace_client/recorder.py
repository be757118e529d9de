"""Everything that one process has recorded for one run and the packer has not yet taken."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from asyncio import Task, _get_running_loop, current_task
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from trace_client import nsight
from trace_client.captures.schedule import Captures
from trace_client.detail import DetailBudget
from trace_client.in_flight import InFlight
from trace_client.lanes import RECORD_WIDTH, SITE, Frame, Lane, Site
from trace_client.losses import Losses
from trace_client.phase_clock import PhaseClock
from trace_client.steps import Steps
from trace_client.values import text

if TYPE_CHECKING:
    from trace_client.failures import Noted
    from trace_client.probes.device_time import DeviceTimeline

# Name, time, step, value.
COUNTER_WIDTH = 4
_MAX_BUFFERED_SPANS = 500_000
_MAX_BUFFERED_COUNTERS = 500_000
_SIDE_LANES_SEARCHED = 256


class PendingCounter(NamedTuple):
    """A counter whose value is still on its way from a device."""

    name: str
    time_ns: int
    step: int
    has_arrived: Callable[[], bool]
    read: Callable[[], float]


class _ThreadToken:
    """Lives as long as its thread, so that the thread's lane can be retired with it."""


class _Thread(threading.local):
    lane: Lane | None = None
    plain_lane: Lane | None = None  # The same, unless it is mirrored and so allows no short cut.
    token: _ThreadToken | None = None


class Recorder:
    def __init__(self, detail: str, started: int, keep: bool = True, nvtx: bool = False) -> None:
        self.nvtx = nvtx
        self.span_capacity = _MAX_BUFFERED_SPANS * RECORD_WIDTH if keep else 0
        self._counter_capacity = _MAX_BUFFERED_COUNTERS * COUNTER_WIDTH if keep else 0
        self.started = started
        # Fixed for the recorder's life: a wall clock that jumps must not move spans.
        self.epoch_offset_ns = time.time_ns() - time.perf_counter_ns()
        self.step = 0
        self.span_buffer: list[Any] = []
        self.counter_buffer: list[Any] = []
        self.pending_counters: deque[PendingCounter] = deque()
        self.losses = Losses()
        self.lock = threading.RLock()
        self.budget = DetailBudget(detail)
        self._lane_numbers = itertools.count()
        self._lanes: dict[int, Lane] = {}
        self.thread = _Thread()
        self._task_lanes: weakref.WeakKeyDictionary[Task[Any], Lane] = weakref.WeakKeyDictionary()
        self._idle_task_lanes: list[Lane] = []
        self._side_lanes: defaultdict[str, dict[Lane, int]] = defaultdict(dict)
        self._lanes_named: defaultdict[str, int] = defaultdict(int)
        self.steps = Steps(self, self._live_lane("steps"))
        self.captures = Captures(self)
        self.recent_step_ns: deque[int] = deque(maxlen=16)
        self.in_flight = InFlight(self, self.new_lane("collectives in flight"))
        # A collection stops all threads, and can begin while a span is half opened.
        self.gc_lane = self.new_lane("garbage collection")
        self.device: DeviceTimeline | None = None
        self.disabled: frozenset[str] = frozenset()
        # What the next batch says of the process, beside its events.
        self.layout: dict[str, int] | None = None
        self.error: Noted | None = None
        self.stall: dict[str, Any] | None = None
        self.holders: list[dict[str, Any]] = []
        self.has_ended = False

    @property
    def has_failed(self) -> bool:
        return self.error is not None and bool(self.error.report["fatal"])

    def new_lane(self, name: str) -> Lane:
        """Return a lane whose open spans are not reported."""
        return Lane(self, next(self._lane_numbers), name)

    def lanes(self) -> list[Lane]:
        """Return the lanes of the threads and tasks."""
        return list(self._lanes.copy().values())

    def training_clock(self) -> PhaseClock:
        lanes = (lane for lane in self.lanes() if lane.thread is threading.main_thread())
        return (self.steps.training_lane or next(lanes, self.steps.lane)).clock

    def lane(self) -> Lane:
        """Return the lane of the running asyncio task, or else of this thread."""
        if _get_running_loop() is not None and (task := current_task()) is not None:
            return self._task_lanes.get(task) or self._lend_to(task)
        return self.thread.lane or self._start_thread_lane()

    def add_counter(self, name: str, now: int, step: int, value: float) -> None:
        if len(self.counter_buffer) < self._counter_capacity:
            self.counter_buffer.extend((name, now, step, value))
        else:
            self.losses.add(1, now, now)

    def read_pending_counters(self, deadline: float = 0.0) -> None:
        """Record the values that have arrived, waiting for others until `deadline`."""
        while self.pending_counters:
            with self.lock:
                if not self.pending_counters:
                    return
                name, now, step, has_arrived, read = self.pending_counters[0]
                try:
                    if arrived := has_arrived():
                        self.add_counter(name, now, step, read())
                except Exception:  # The device has failed, as the program is about to learn.
                    arrived = True
                    self.losses.add(1, now, now)
                if arrived:
                    self.pending_counters.popleft()
                    continue
            if time.monotonic() >= deadline:
                return
            time.sleep(0.001)

    def is_in_a_span(self) -> bool:
        return any(len(lane.stack) > 1 for lane in self.lanes())

    def find_open(self, matches: Callable[[Site], bool]) -> tuple[Lane, Frame] | None:
        """Find the innermost matching open span: on the caller's lane, or else on any."""
        for lane in (self.lane(), *self.lanes()):
            for frame in lane.stack[:0:-1]:
                if matches(frame[SITE]):
                    return lane, frame
        return None

    def side_lane(self, start: int, end: int, kind: str = "overlapping") -> Lane:
        """Return a lane that is free from `start` on, and book it until `end`."""
        lanes = self._side_lanes[kind]
        recent = itertools.islice(reversed(lanes.items()), _SIDE_LANES_SEARCHED)
        free = [lane for lane, busy_until in recent if busy_until <= start]
        lane = free[-1] if free else self.new_lane(self._name(kind))
        lanes[lane] = end
        return lane

    def take_spans(self, limit: int) -> list[Any]:
        return _take(self.span_buffer, limit * RECORD_WIDTH)

    def take_counters(self, limit: int) -> list[Any]:
        return _take(self.counter_buffer, limit * COUNTER_WIDTH)

    def open_spans(self) -> list[tuple[Lane, int, Frame]]:
        """Return each open span with its lane and depth."""
        lanes = [self.steps.lane] if self.steps.in_progress else []
        lanes += self.lanes()
        return self.in_flight.open_spans() + [
            (lane, depth, frame) for lane in lanes for depth, frame in enumerate(lane.stack[1:])
        ]

    def _live_lane(self, name: str) -> Lane:
        """Return a lane whose spans are opened and closed as they happen."""
        return (nsight.MirroredLane if self.nvtx else Lane)(self, next(self._lane_numbers), name)

    def _add_lane(self, name: str) -> Lane:
        lane = self._live_lane(name)
        self._lanes[lane.number] = lane
        return lane

    def _name(self, kind: str) -> str:
        self._lanes_named[kind] += 1
        return f"{kind} {self._lanes_named[kind]}"

    def _start_thread_lane(self) -> Lane:
        lane = self.thread.lane = self._add_lane(text(threading.current_thread().name))
        lane.thread = threading.current_thread()
        self.thread.plain_lane = None if self.nvtx else lane
        self.thread.token = _ThreadToken()
        weakref.finalize(self.thread.token, _retire, self._lanes, lane.number).atexit = False
        return lane

    def _lend_to(self, task: Task[Any]) -> Lane:
        # Lanes are reused, or a million short tasks would be a million tracks in Perfetto.
        try:
            lane = self._idle_task_lanes.pop()
        except IndexError:
            lane = self._add_lane(self._name("asyncio task"))
        self._task_lanes[task] = lane
        task.add_done_callback(self._take_back)
        return lane

    def _take_back(self, task: Task[Any]) -> None:
        lane = self._task_lanes.pop(task)
        if len(lane.stack) == 1:
            self._idle_task_lanes.append(lane)


def _retire(lanes: dict[int, Lane], number: int) -> None:
    if len(lanes[number].stack) == 1:
        del lanes[number]


def _take(buffer: list[Any], limit: int) -> list[Any]:
    taken = buffer[:limit]
    del buffer[: len(taken)]  # Other threads only append, so these are the same items.
    return taken
