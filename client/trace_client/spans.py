"""The user's own spans: `span`, `begin` and `end`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from types import TracebackType
from typing import Any, TypeVar, cast

from trace_client import session
from trace_client.compiling import is_compiling
from trace_client.decorating import decorate
from trace_client.lanes import NO_READING, SITE, Reading, Site
from trace_client.messages import warn_once
from trace_client.recorder import Recorder
from trace_client.values import encode_args, text

Function = TypeVar("Function", bound=Callable[..., Any])

_CATEGORY = "user"
_MAX_CACHED_NAMES = 4096
_by_name: dict[str, Span] = {}


class Span:
    """A context manager and decorator. It has no state, so threads and recursion can share it."""

    __slots__ = ("_args", "_site")

    def __init__(self, site: Site, args: str | None = None) -> None:
        self._site = site
        self._args = args

    def __enter__(self) -> None:
        recorder = session.recorder or session.start()
        if recorder is not None:
            recorder.lane().open(self._site, perf_counter_ns(), self._args)

    def __exit__(
        self,
        error: type[BaseException] | None,
        value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = session.recorder
        if recorder is None:
            return
        lane = recorder.lane()
        frame = lane.stack[-1]
        if frame[SITE] is self._site and error is None:
            lane.close(frame, perf_counter_ns())
        else:
            self._finish(recorder, NO_READING, error)

    def __call__(self, function: Function) -> Function:
        return decorate(function, self)

    def _finish(
        self, recorder: Recorder, reading: Reading, error: type[BaseException] | None
    ) -> None:
        if error is not None and issubclass(error, GeneratorExit | SystemExit):
            error = None  # Ways to stop early, not failures.
        _close_innermost(recorder, lambda site: site is self._site, reading, error)


def span(name: object, args: Mapping[str, Any] | None = None) -> Span:
    """Time a block, or each call of the plain, generator or async function that it decorates."""
    if is_compiling():
        return cast(Span, contextlib.nullcontext())
    if name.__class__ is not str:
        name = text(name)
    plain = _by_name.get(name)
    if plain is None:
        if len(_by_name) >= _MAX_CACHED_NAMES:
            _by_name.clear()
        plain = _by_name[name] = Span(Site(text(name), _CATEGORY))
    return plain if args is None else Span(plain._site, encode_args(args))


def begin(name: object, args: Mapping[str, Any] | None = None) -> None:
    """Open a span that `end(name)` will close."""
    if not is_compiling() and (session.recorder or session.start()):
        span(name, args).__enter__()


def end(name: object) -> None:
    """Close the latest open span of this name: the caller's own, or else another thread's."""
    if is_compiling() or session.recorder is None:
        return
    wanted = text(name)

    def matches(site: Site) -> bool:
        return site.name == wanted and site.category == _CATEGORY

    if not _close_innermost(session.recorder, matches, NO_READING, None):
        warn_once("end", f"end({wanted!r}) has no matching begin; such calls are ignored")


def _close_innermost(
    recorder: Recorder,
    matches: Callable[[Site], bool],
    reading: Reading,
    error: type[BaseException] | None,
) -> bool:
    found = recorder.find_open(matches)
    if found is None:
        return False
    lane, frame = found
    close = lane.close if lane is recorder.lane() else lane.close_aside
    close(frame, perf_counter_ns(), reading, error)
    return True
