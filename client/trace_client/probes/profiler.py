"""`torch.profiler`, run on the program's behalf. A process can have only one, and its own wins."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trace_client.captures.orders import OPTIONS
from trace_client.captures.schedule import Refused
from trace_client.compiling import hide_from_compiler
from trace_client.probes import modules, torch_internals
from trace_client.probes.patching import Function, Patch

_running: Profile | None = None


class Profile:
    def __init__(self, options: frozenset[str], give_way: Callable[[], None]) -> None:
        """Start profiling. `give_way` is called just before the program starts a profiler."""
        global _running
        if torch_internals.is_profiling() or torch_internals.is_profiler_warming_up():
            raise Refused("the program's own profiler is active")
        if torch_internals.is_in_backward():
            raise Refused("its steps end inside backward, where a profiler cannot start")
        hide_from_compiler()
        self.give_way = give_way
        self._thread = threading.get_ident()
        self._markers: list[Any] = []
        chosen = {theirs: name in options for name, theirs in OPTIONS.items()}
        self._profiler = torch.profiler.profile(activities=activities_in_use(), **chosen)  # type: ignore[arg-type]
        with self._dropped_on_error():
            self._profiler.start()
        _running = self
        for patch in _patches:
            patch.apply()
        modules.mark_calls(self._marking)

    def mark_step(self, step: int) -> None:
        with contextlib.suppress(Exception):  # The steps' times are sent beside the trace anyway.
            self._close_markers()
            self._open_marker(f"ProfilerStep#{step}")

    def stop(self) -> Any:
        """This waits for the device."""
        self._withdraw()
        with self._dropped_on_error():
            self._profiler.stop()
        torch_internals.break_cycles(self._profiler)
        return self._profiler

    def abandon(self) -> None:
        self._withdraw()
        torch_internals.drop_profile(self._profiler)

    @contextlib.contextmanager
    def _dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                torch_internals.drop_profile(self._profiler)
            raise

    @contextlib.contextmanager
    def _marking(self, name: str) -> Iterator[None]:
        marker = self._open_marker(name) if threading.get_ident() == self._thread else None
        try:
            yield
        finally:
            if self._markers and self._markers[-1] is marker:
                self._markers.pop().__exit__(None, None, None)

    def _open_marker(self, name: str) -> Any:
        self._markers.append(marker := torch_internals.profiler_marker(name))
        marker.__enter__()
        return marker

    def _close_markers(self) -> None:
        while self._markers:
            self._markers.pop().__exit__(None, None, None)

    def _withdraw(self) -> None:
        """A marker that ended under a later profiler would write into this one's freed memory."""
        global _running
        _running = None
        self._close_markers()
        modules.mark_calls(None)
        for patch in _patches:
            patch.remove()


def activities_in_use() -> list[torch.profiler.ProfilerActivity]:
    """Profiling an accelerator that the program has not touched would start it."""

    def is_in_use(name: str) -> bool:
        name = torch_internals.out_of_tree_backend() if name == "PrivateUse1" else name.lower()
        return name == "cpu" or getattr(getattr(torch, name, None), "is_initialized", bool)()

    return [each for each in torch.profiler.supported_activities() if is_in_use(each.name)]


def _after_giving_way(start: Function) -> Function:
    def start_theirs(*args: Any, **kwargs: Any) -> Any:
        if _running is not None:
            _running.give_way()
        return start(*args, **kwargs)

    return start_theirs


def _stop_in_child() -> None:
    """A loader's worker would go on collecting events that nobody reads."""
    global _running
    if _running is not None:
        _running = None
        modules.mark_calls(None)
        torch_internals.mute_profiler()


_patches = [Patch(*start, _after_giving_way) for start in torch_internals.profiler_starts()]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_in_child)
