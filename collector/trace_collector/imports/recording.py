"""What a reader makes of a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from trace_collector.formats.wire_captures import Provenance

Format = Literal["kineto", "chrome", "log_trace", "ascend", "memory_snapshot"]
COUNTERS = "counters"
# A kind of record, and a table of them whose `stream` is a process's place in the recording.
Part = tuple[str, pa.Table]


@dataclass
class Process:
    """It becomes a stream. What is known only from the records is filled in as they are made."""

    rank: int | None = None
    role: str = ""
    label: str = ""  # Tells it from the file's other processes.
    host: str | None = None
    open_spans: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Recording:
    format: Format
    processes: list[Process]
    parts: Iterator[Part]
    base_ns: int = 0  # Added to all instants.
    digest: str = ""  # Of the content, however it was compressed.
    provenance: Provenance | None = None
