"""The hot path: a lane is one stack of open spans, and appends each finished span to a buffer.

Frames are lists and records are flat runs of one shared list, because that is what costs least
on the training thread and lets the packer cut columns by slicing.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from trace_client.phase_clock import OTHER, PhaseClock
from trace_client.values import with_error

if TYPE_CHECKING:
    from trace_client.recorder import Recorder


@dataclass(frozen=True, eq=False)
class MemoryDevice:
    name: str
    source: str  # "allocator" or "process"
    capacity_bytes: int | None


# Device, allocated bytes, reserved bytes.
Reading = tuple[MemoryDevice | None, int, int]
NO_READING: Reading = (None, 0, 0)

Frame = list[Any]
SITE, START, CHILDREN_NS, STEP, ARGS, READING, PEAK = range(7)

# Site, lane, start, duration, children's time, depth, step, args, two readings, peak.
RECORD_WIDTH = 11
MAX_DEPTH = 2048


class Mirror(Hashable, Protocol):
    """A second destination for some spans, told of each begin and end as it happens."""

    def begin(self, site: Site, now: int, reading: Reading) -> None: ...
    def end(self, site: Site, start: int, now: int, reading: Reading) -> None: ...


class Site:
    """What all calls of one span have in common."""

    __slots__ = ("category", "mirror", "module", "name", "on_device", "phase")

    def __init__(
        self,
        name: str,
        category: str,
        module: str | None = None,
        mirror: Mirror | None = None,
        phase: int = OTHER,
    ) -> None:
        self.name = name
        self.category = category
        self.module = module
        self.mirror = mirror
        self.phase = phase
        self.on_device: Site | None = None


class Lane:
    """Spans that nest strictly: those of one thread or one asyncio task."""

    __slots__ = (
        *("_buffer", "_capacity", "_recorder", "clock", "counter_count"),
        *("name", "number", "stack", "thread"),
    )

    def __init__(self, recorder: Recorder, number: int, name: str) -> None:
        self._recorder = recorder
        self._buffer = recorder.span_buffer
        self._capacity = recorder.span_capacity
        self.number = number
        self.name = name
        self.thread: threading.Thread | None = None
        self.clock = PhaseClock()
        self.counter_count = 0
        # The bottom frame stands for the lane itself, so that every span has a parent.
        self.stack: list[Frame] = [[None, 0, 0, 0, None, NO_READING, 0]]

    def open(
        self, site: Site, now: int, args: str | None = None, reading: Reading = NO_READING
    ) -> Frame:
        frame = [site, now, 0, self._recorder.step, args, reading, reading[1]]
        stack = self.stack
        stack.append(frame)
        if len(stack) > MAX_DEPTH:  # `begin` in a loop, with no `end`.
            del stack[1]
            self._recorder.losses.add(1, now, now)
        if site.mirror is not None:
            site.mirror.begin(site, now, reading)
        return frame

    def close(
        self,
        frame: Frame,
        now: int,
        reading: Reading = NO_READING,
        error: type[BaseException] | None = None,
    ) -> None:
        stack = self.stack
        if stack[-1] is not frame:
            self.close_aside(frame, now, reading, error)
            return
        stack.pop()
        site, start, children_ns, step, args, first_reading, peak = frame
        duration = now - start
        parent = stack[-1]
        parent[CHILDREN_NS] += duration
        if reading[1] > peak:
            peak = reading[1]
        if peak > parent[PEAK]:
            parent[PEAK] = peak
        if error is not None:
            args = with_error(args, error)
        buffer = self._buffer
        if len(buffer) < self._capacity:
            buffer += (  # One operation, so that other threads never see half a record.
                site, self, start, duration, children_ns, len(stack) - 1, step, args,
                first_reading, reading, peak,
            )  # fmt: skip
        else:
            self._recorder.losses.add(1, now, now)
        if site.mirror is not None:
            site.mirror.end(site, start, now, reading)

    def close_aside(
        self, frame: Frame, now: int, reading: Reading, error: type[BaseException] | None
    ) -> None:
        """Finish a span that may cross a later one, on a side lane where it crosses nothing."""
        with self._recorder.lock:
            stack = self.stack[:]
            index = next((i for i, other in enumerate(stack) if other is frame), None)
            if index is None:
                return
            del self.stack[index]
            innermost_until = min(now, stack[index + 1][START]) if index + 1 < len(stack) else now
            stack[index - 1][CHILDREN_NS] += innermost_until - frame[START]
            frame[CHILDREN_NS] += now - innermost_until
            side = self._recorder.side_lane(frame[START], now)
            side.stack.append(frame)
            side.close(frame, now, reading, error)

    def discard(self, frame: Frame) -> None:
        """Close the innermost span as if it had never been opened."""
        if self.stack[-1] is frame:
            self.stack.pop()
            self.stack[-1][CHILDREN_NS] += frame[CHILDREN_NS]

    def has_open(self, name: str) -> bool:
        return any(frame[SITE].name == name for frame in self.stack[1:])

    def busy_ns(self, now: int) -> int:
        """Return how much of the lane's life so far was covered by spans."""
        stack = self.stack
        busy: int = stack[0][CHILDREN_NS] + (now - stack[1][START] if len(stack) > 1 else 0)
        return busy
