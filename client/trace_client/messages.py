"""The client's only output: single lines on standard error.

`warnings` is avoided because a program may turn warnings into errors, and `logging` because a
program may have silenced it.
"""

import contextlib
import sys

_said: set[str] = set()


def say(message: str) -> None:
    with contextlib.suppress(Exception):  # Standard error may be closed or missing.
        sys.stderr.write(f"[trace-collector] {message}\n")
        sys.stderr.flush()


def warn_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say(f"warning: {message}")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
