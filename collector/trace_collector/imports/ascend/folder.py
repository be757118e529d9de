"""Sorts a worker's files by what they are, and puts one recording together from them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trace_collector.errors import InvalidInput, NotATrace
from trace_collector.formats.files import content, csv_table, sniffing
from trace_collector.formats.files.csv_table import CsvTable
from trace_collector.formats.files.problems import Problems
from trace_collector.imports.ascend import communication, kernels, memory, operators, steps
from trace_collector.imports.events import Events
from trace_collector.imports.pairs import close_spans
from trace_collector.imports.profile.derive import Profile
from trace_collector.imports.readers import chrome
from trace_collector.imports.recording import Part, Process, Recording
from trace_collector.imports.source import Source
from trace_collector.model import limits, records

_INFO = re.compile(r"profiler_info(?:_([0-9]{1,9}))?\.json")
# A file of such a name that cannot be told is damaged, and not merely of another kind.
_EXPECTED = re.compile(
    r"(trace_view\.json|(kernel|operator)_details\.csv|operator_memory\.csv|memory_record\.csv)"
    r"(\.gz)?"
)


def read(sources: list[Source], problems: Problems) -> Recording:
    found, process, events = _sorted(sources, problems), Process(), Events(problems)
    tables = {
        shape: _table(shape, found[shape], problems)
        for shape in dict(sniffing.HEADINGS)
        if shape in found
    }
    events.activities.takes_kernels = "kernels" not in tables
    if timeline := found.get("object") or found.get("bare"):
        chrome.parse(timeline, events, is_bare="object" not in found)
    has_timeline = not events.is_empty
    process.rank = _rank(sources)
    profile_steps = None
    if "kernels" in tables:
        device = memory.first_device(tables.get("memory") or tables.get("allocations"))
        profile_steps = kernels.add(tables["kernels"], events, device, as_spans=not has_timeline)
    held = memory.Memory(tables, events)
    messages = None
    if "communication" in found:
        messages = communication.read(_json(found["communication"], problems), events)
    if events.is_empty:
        if not (tables.get("operators") or tables.get("steps")):
            chrome.require_events(events)
        process.details["is_untimed"] = True
        events.cover(*[np.zeros(1, np.int64)] * 2)
    close_spans(events, as_written=False)
    profile = Profile(events, process, "NPU")
    if not len(profile.host_steps) and profile_steps is not None:
        profile.host_steps = profile_steps
    if "operators" in tables:
        profile.omitted.add(records.OPERATORS.name)
    if messages is not None:
        profile.omitted.add(records.COMMUNICATION.name)

    def parts() -> Iterator[Part]:
        if "operators" in tables:
            yield from operators.parts(tables.pop("operators"), events, profile.host_steps)
        if messages is not None:
            yield records.COMMUNICATION.name, messages
        yield from held.parts(process, profile.host_steps)
        for kind, table in profile.parts():
            if kind == records.STEPS.name and tables.get("steps"):
                table = steps.corrected(table, tables["steps"], events, has_timeline=has_timeline)
            yield kind, table

    digests = sorted(source.digest for source in found.values())
    digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    return Recording("ascend", [process], parts(), digest=digests[0] if len(found) == 1 else digest)


def _sorted(sources: list[Source], problems: Problems) -> dict[sniffing.Shape, Source]:
    found: dict[sniffing.Shape, Source] = {}
    for source in sources:
        try:
            shape = source.shape()
        except NotATrace:
            if _EXPECTED.fullmatch(source.basename):
                problems.add(f"{source.basename} without the expected content {{were}} left out")
            continue
        if shape in ("archive", "pickle", "log"):
            continue
        if shape in found or {shape, *found} >= {"object", "bare"}:
            other = found.get(shape) or found.get("object") or found["bare"]
            raise InvalidInput(
                f"{source.name!r} and {other.name!r} are of one kind. An archive or an Ascend "
                "folder holds one worker's output; import other files one by one"
            )
        found[shape] = source
    if not found:
        raise NotATrace("the folder has no trace events, and none of Ascend's tables")
    return found


def _table(shape: sniffing.Table, source: Source, problems: Problems) -> CsvTable:
    text = content.whole(source.text(), "a table")
    choices = (headings for kind, headings in sniffing.HEADINGS if kind == shape)
    headings = next(each for each in choices if csv_table.find_header(text, each))
    return CsvTable(f"the {shape} table", text, headings, problems)


def _json(source: Source, problems: Problems) -> Any:
    try:
        return json.loads(content.whole(source.text(), "a JSON file"))
    except (ValueError, RecursionError):
        problems.add("damaged communication.json {were} left out")
        problems.is_unfinished = True
        return None


def _rank(sources: list[Source]) -> int | None:
    for source in sources:
        if named := _INFO.fullmatch(source.basename):
            with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
                return chrome.count(
                    json.loads(next(source.text(), b""))["rank_id"], limits.MAX_RANK
                )
            return chrome.count(named[1])
    return None
