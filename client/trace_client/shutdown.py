"""Gets the last events out when the process exits or is sent SIGTERM."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from trace_client import sigterm

_installed_in: int | None = None


def install(on_exit: Callable[[str], None], on_sigterm: Callable[[], None]) -> None:
    """Arrange for `on_exit` to be called with "finished" or "failed"."""
    global _installed_in
    pid = os.getpid()
    if _installed_in == pid:
        return
    _installed_in = pid

    def at_exit() -> None:
        if os.getpid() == pid:
            sigterm.finish_pending()
            on_exit("failed" if _is_dying_of_exception() else "finished")

    atexit.register(at_exit)
    if multiprocessing.parent_process() is not None:  # Forked children skip `atexit`.
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)
    sigterm.install(on_sigterm)


def _is_dying_of_exception() -> bool:
    # Reading what the interpreter noted leaves `sys.excepthook` to the program.
    in_flight = sys.exc_info()[1]
    if isinstance(in_flight, SystemExit):
        return bool(in_flight.code)
    interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return in_flight is not None or (hasattr(sys, "last_value") and not interactive)
