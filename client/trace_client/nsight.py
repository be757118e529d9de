"""NVTX ranges, which Nsight shows beside the kernels."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trace_client.lanes import ARGS, NO_READING, SITE, Frame, Lane, Reading, Site
from trace_client.messages import warn_once

OP_CATEGORY = "op"


class _Library(NamedTuple):
    push: Callable[[str], Any]
    pop: Callable[[], Any]
    start: Callable[[str], Any]
    end: Callable[[Any], Any]


_SILENT = _Library(len, int, len, id)
_library: _Library | None = None


def library() -> _Library:
    global _library
    if _library is None:
        _library = next(_working_libraries(), _SILENT)
        if _library is _SILENT:
            warn_once("nvtx", "NVTX needs a CUDA or ROCm build of torch, or `pip install nvtx`")
    return _library


def _working_libraries() -> Iterator[_Library]:
    order = (_of_torch, _of_package) if "torch" in sys.modules else (_of_package, _of_torch)
    for load in order:
        try:
            found = load()
            found.push("trace-collector")  # A build for the CPU has the functions, and they raise.
            found.pop()
        except Exception:
            continue
        yield found


def _of_torch() -> _Library:
    from torch.cuda import nvtx

    return _Library(nvtx.range_push, nvtx.range_pop, nvtx.range_start, nvtx.range_end)


def _of_package() -> _Library:
    import nvtx

    return _Library(nvtx.push_range, nvtx.pop_range, nvtx.start_range, nvtx.end_range)


@contextlib.contextmanager
def pushed(name: str) -> Iterator[None]:
    ranges = library()
    ranges.push(name)
    try:
        yield
    finally:
        ranges.pop()


@contextlib.contextmanager
def started(name: str) -> Iterator[None]:
    """For a range that may cross the thread's others."""
    ranges = library()
    handle = ranges.start(name)
    try:
        yield
    finally:
        ranges.end(handle)


class MirroredLane(Lane):
    """Keeps a range open for each of its open spans.

    A thread's ranges are pushed and popped, which only that thread can do, and strictly nested.
    Steps and asyncio tasks cross those, so theirs are started and ended.
    """

    __slots__ = ("_shown",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shown: list[tuple[Frame, Any]] = []

    def open(
        self, site: Site, now: int, args: str | None = None, reading: Reading = NO_READING
    ) -> Frame:
        frame = super().open(site, now, args, reading)
        self._follow()
        return frame

    def close(self, *args: Any, **kwargs: Any) -> None:
        super().close(*args, **kwargs)
        self._follow()

    def close_aside(self, *args: Any, **kwargs: Any) -> None:
        super().close_aside(*args, **kwargs)
        self._follow()

    def discard(self, frame: Frame) -> None:
        super().discard(frame)
        self._follow()

    def _follow(self) -> None:
        if self.thread not in (None, threading.current_thread()):
            return  # Its own thread catches up at its next span.
        ranges, shown, frames = library(), self._shown, self.stack[1:]
        while shown and (len(shown) > len(frames) or shown[-1][0] is not frames[len(shown) - 1]):
            handle = shown.pop()[1]
            ranges.pop() if self.thread else ranges.end(handle)
        for frame in frames[len(shown) :]:
            shown.append((frame, (ranges.push if self.thread else ranges.start)(_label(frame))))


def _label(frame: Frame) -> str:
    site: Site = frame[SITE]
    more = frame[ARGS] if site.category == OP_CATEGORY else site.module
    return f"{site.name} {more}" if more else site.name
