"""What is asked of an import, and what came of it."""

from dataclasses import dataclass
from typing import IO

from trace_collector.model.runs import Stream


@dataclass(frozen=True)
class Job:
    run_id: str
    name: str  # Of the file or folder; it may say the rank.
    rank: int | None = None
    role: str = ""
    is_folder: bool = False
    run_name: str | None = None
    # Set for a file of a log folder, whose newer version takes the place of the older.
    watch_key: str | None = None
    can_wait: bool = False


@dataclass(frozen=True)
class Outcome:
    streams: list[Stream]
    is_duplicate: bool


# Each with its name.
Files = list[tuple[str, IO[bytes]]]
