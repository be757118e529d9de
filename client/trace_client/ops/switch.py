"""Whether markers are wanted. This file does not need torch."""

from __future__ import annotations

import sys

from trace_client import session
from trace_client.compiling import hide_from_compiler
from trace_client.messages import describe, warn_once
from trace_client.settings import Settings

_handles: list[OpTracing] = []
_by_environment: OpTracing | None = None


class OpTracing:
    """The handle that `trace_ops` returns."""

    def detach(self) -> None:
        """Stop recording. Once no handle is left, torch is as it was."""
        with session.lock:
            if self in _handles:
                _handles.remove(self)
                _refresh()

    def __enter__(self) -> OpTracing:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def switch_on() -> OpTracing:
    with session.lock:
        _handles.append(handle := OpTracing())
        session.look_at_environment_again()
        session.start()
        _refresh()
    return handle


def follow_environment() -> None:
    """Called once there is a model, so that a launcher, which imports torch too, has none."""
    global _by_environment
    if _by_environment is None and session.recorder and Settings.from_environment().ops:
        _by_environment = switch_on()


def _refresh() -> None:
    is_wanted = bool(_handles) and session.recorder is not None
    if is_wanted or f"{__package__}.mode" in sys.modules:
        try:
            from trace_client.ops import mode

            hide_from_compiler()
            mode.enable(is_wanted)
        except Exception as error:
            warn_once("ops", f"operator markers are off ({describe(error)})")


session.listeners.append(_refresh)
