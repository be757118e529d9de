"""What the sentinel does about a process in which a call holds the interpreter lock."""

import contextlib
import ctypes
import re
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from trace_client import stacks
from trace_client.delivery import wire
from trace_client.delivery.connection import Connection, DeliveryError
from trace_client.hangs.stalls import MAX_THREADS
from trace_client.settings import Settings
from trace_client.stacks import Line

_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def can_run(pid: int) -> bool:
    """A process that is stopped, by a signal or a debugger, is silent and not hung."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"TtZ"
    return False


def ask_for_stacks(pid: int, thread: int) -> bool:
    signal_thread = getattr(ctypes.CDLL(None), "tgkill", None)
    return (
        can_run(pid) and signal_thread is not None and not signal_thread(pid, thread, signal.SIGURG)
    )


def report(briefing: dict[str, Any], since_ns: int, dump: list[str]) -> None:
    threads = parse_dump(dump)
    trainer = threads.pop(briefing["thread"], [])
    named = [("training", trainer), *((f"{ident:#x}", lines) for ident, lines in threads.items())]
    theirs = [(name, text) for name, lines in named if (text := stacks.as_text(lines))]
    stall = {
        "since_ns": since_ns,
        "limit_ns": briefing["limit_ns"],
        "activity": "busy",
        "holds_interpreter_lock": True,
        "line": stacks.program_line(trainer),
        "threads": [{"name": name, "stack": text} for name, text in theirs[:MAX_THREADS]],
    }
    header = {"seq": 0, "state": "blocked", "cut_ns": time.perf_counter_ns(), "stall": stall}
    body, _ = wire.encode(briefing["stream"], briefing["header"] | header, [], [], [])
    settings = replace(Settings.from_environment(), **briefing["settings"])
    with contextlib.closing(Connection(settings)) as connection, contextlib.suppress(DeliveryError):
        connection.send_batch(briefing["run_id"], 0, body)


def parse_dump(dump: list[str]) -> dict[int, list[Line]]:
    """Return each thread's stack, outermost first."""
    threads: dict[int, list[Line]] = {}
    lines: list[Line] = []
    for line in dump:
        if thread := _THREAD.match(line):
            lines = threads[int(thread[1], 16)] = []
        elif frame := _FRAME.match(line):
            file = (
                frame[1].encode().decode("unicode_escape", "replace")
                if "\\" in frame[1]
                else frame[1]
            )
            lines.insert(0, (file, int(frame[2]), frame[3]))
    return threads
