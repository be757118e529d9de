"""Describes an exception: when and where it was raised, and for lack of memory, what held that."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from trace_client import stacks
from trace_client.lanes import Site
from trace_client.phase_clock import NAMES
from trace_client.values import text

if TYPE_CHECKING:
    from trace_client.recorder import Recorder

_MAX_MESSAGE_CHARS = 4096
_MAX_TRACEBACK_CHARS = 32_768
_MAX_CHAIN = 16
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.I)


@dataclass
class Noted:
    """Holds no reference to the exception, whose traceback would keep tensors alive."""

    identity: tuple[int, int]
    report: dict[str, Any]


def note(recorder: Recorder, error: BaseException, site: Site | None = None) -> None:
    """Called as `error` leaves a span, which is sooner than the exit and so tells who was first."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        return
    with contextlib.suppress(Exception):  # Exceptions are the user's objects, and can do anything.
        noted = recorder.error
        if noted is None or not (noted.report["fatal"] or _is_known(noted, error)):
            recorder.error = Noted(_identity(error), _report(recorder, error, site))


def note_fatal(recorder: Recorder, error: BaseException | None, method: str | None = None) -> None:
    """`error` ends the process or the run. If it is unknown, the last one seen is taken for it."""
    if isinstance(error, SystemExit):  # As where `torch.multiprocessing` has caught the cause.
        error = error.__context__
    if error is not None:
        if not (isinstance(error, Exception) or recorder.has_failed):
            recorder.error = None
        note(recorder, error)
    if (noted := recorder.error) is None or recorder.has_failed:
        return
    report = noted.report | {"fatal": True, "method": method}
    if error is not None:
        with contextlib.suppress(Exception):
            whole = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARS:]
            report["traceback"] = text(whole, _MAX_TRACEBACK_CHARS)
    noted.report = report


def _report(recorder: Recorder, error: Exception, site: Site | None) -> dict[str, Any]:
    now = perf_counter_ns()
    walked = list(traceback.walk_tb(error.__traceback__))
    callers = stacks.frames_of(walked[0][0].f_back) if walked else []
    walked = [*((frame, frame.f_lineno) for frame in callers), *walked]
    lines, message = stacks.lines_of(walked), text(error, _MAX_MESSAGE_CHARS)
    module = stacks.innermost_module([frame for frame, _ in walked])
    phase = NAMES[recorder.training_clock().phase if site is None or not site.phase else site.phase]
    return {
        "type": text(type(error).__name__),
        "message": message,
        "stack": stacks.as_text(lines),
        "time_ns": now,
        "step": recorder.step,
        "phase": phase,
        "module": site.module if module is None and site is not None else module,
        "line": stacks.program_line(lines),
        "memory": _memory_use() if _is_out_of_memory(error, message) else None,
        "fatal": False,
    }


def _is_out_of_memory(error: Exception, message: str) -> bool:
    is_named_so = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named_so or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(message)))


def _memory_use() -> dict[str, Any]:
    if "torch" in sys.modules:
        with contextlib.suppress(Exception):
            from trace_client.probes import memory_use

            return memory_use.by_kind()
    return {}


def _identity(error: BaseException) -> tuple[int, int]:
    """Addresses are reused at once, but the line that raised tells two errors apart."""
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    origin = innermost and (innermost.tb_frame.f_code, innermost.tb_lasti)
    return id(error), hash((origin, text(error)))


def _is_known(noted: Noted, error: BaseException) -> bool:
    """An error in cleaning up after another is not the news."""
    return any(_identity(link) == noted.identity for link in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
