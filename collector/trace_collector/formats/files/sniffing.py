"""Tells from a file's content what it is."""

import re
from typing import IO, Literal

from trace_collector.errors import InvalidInput, NotATrace
from trace_collector.formats.files import content, csv_table, snapshot
from trace_collector.formats.files.log_trace import MARKER
from trace_collector.formats.files.problems import Problems

Table = Literal["kernels", "operators", "allocations", "memory", "components", "steps"]
Shape = Literal["archive", "pickle", "object", "bare", "log", "communication"] | Table

# Ascend's tables, each by the headings that tell it from the ones below it.
HEADINGS: list[tuple[Table, tuple[str, ...]]] = [
    ("kernels", ("Name", "Start Time(us)", "Duration(us)")),
    ("kernels", ("Op Name", "Task Start Time(us)", "Task Duration(us)")),
    ("kernels", ("Name", "Task Start Time(us)", "Task Duration(us)")),
    ("operators", ("Name", "Host Self Duration(us)", "Host Total Duration(us)")),
    ("allocations", ("Name", "Size(KB)", "Allocation Time(us)")),
    ("memory", ("Component", "Timestamp(us)", "Total Allocated(MB)")),
    ("components", ("Component", "Timestamp(us)", "Total Reserved(MB)")),
    ("steps", ("Step", "Computing", "Communication(Not Overlapped)", "Free")),
]
_OTHER_PACKINGS = {
    b"PK\3\4": "a zip archive, as a checkpoint is",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\0": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
_FORM = re.compile(rb"--[\w'()+,./:=?-]+\r\nContent-Disposition: form-data", re.I)
_CLUES: dict[Shape, re.Pattern[bytes]] = {
    "object": re.compile(rb'"traceEvents"\s*:'),
    "log": re.compile(re.escape(MARKER) + rb"\s*\{"),
    "bare": re.compile(rb'"ph"\s*:\s*"'),
    "communication": re.compile(rb'"Communication Time Info"\s*:'),
}
_CLUE_BYTES, _HEAD_BYTES = 256, 4096


def shape_of(file: IO[bytes]) -> Shape:
    """The file is left at its start."""
    try:
        return _shape(file)
    finally:
        file.seek(0)


def _shape(file: IO[bytes]) -> Shape:
    problems = Problems()
    head, chunks = content.peek(content.unpacked(file, problems))
    if not head:
        raise NotATrace("the file is empty, so it has no trace events")
    if snapshot.is_pickle(head):
        return "pickle"
    if head[257:262] == b"ustar":
        return "archive"
    for magic, what in _OTHER_PACKINGS.items():
        if head.startswith(magic):
            raise NotATrace(f"the file is {what}. Of packed files, only gzip is read")
    if _FORM.match(head):
        raise InvalidInput("the body is a form; send the file itself, as with curl --data-binary")
    head, chunks = content.peek(content.as_utf8(chunks, problems))
    for table, headings in HEADINGS:
        if csv_table.find_header(head, headings):
            return table
    tail, is_binary = b"", b"\0" in head[:_HEAD_BYTES]
    for chunk in chunks:
        text = tail + chunk
        if shape := _first_clue(text):
            return shape
        if is_binary:
            break
        tail = text[-_CLUE_BYTES:]
    raise NotATrace(
        "the file has no trace events. It must be a torch.profiler or Chrome trace, a log with "
        "LOG_TRACE lines, one of Ascend's tables with its header, or a memory snapshot"
    )


def _first_clue(text: bytes) -> Shape | None:
    first, end = None, len(text)
    for shape, clue in _CLUES.items():
        if found := clue.search(text, 0, end):
            first, end = shape, found.start()
    return first
