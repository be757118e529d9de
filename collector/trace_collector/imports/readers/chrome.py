"""Reads a Chrome trace, and with it all that `torch.profiler` writes."""

import re
from typing import Any

import numpy as np

from trace_collector.errors import InvalidInput
from trace_collector.formats.files.chrome_json import ChromeJson
from trace_collector.formats.files.problems import Problems, sentences
from trace_collector.imports.events import Events
from trace_collector.imports.pairs import close_spans
from trace_collector.imports.profile.derive import Profile
from trace_collector.imports.provenance import live_steps, provenance_of
from trace_collector.imports.recording import Process, Recording
from trace_collector.imports.source import Source
from trace_collector.imports.timeline import Timeline
from trace_collector.model import limits
from trace_collector.model.forest import Rows

# As this collector names the processes of its own exports.
_RANK_PROCESS = re.compile(r"(?:(.{1,128}) )?rank ([0-9]{1,9})((?: (?:attempt|window) [0-9]+)*)")
_MAX_DEVICES = 256


def read(source: Source, problems: Problems, *, is_bare: bool) -> Recording:
    events = Events(problems)
    fields = parse(source, events, is_bare=is_bare)
    require_events(events)
    close_spans(events, as_written=False)
    processes, streams = _ranks(events)
    if len(processes) == 1:
        _describe(processes[0], fields)
    base = _base_ns(fields, events)
    provenance = provenance_of(fields.get("traceCollector"), events, base)
    if len(processes) == 1 and (provenance or not events.activities.is_empty):
        profile = Profile(events, processes[0])
        if provenance is not None:
            base += provenance.clock_shift_ns
            profile.host_steps = live_steps(provenance, events, base) or profile.host_steps
        return Recording("kineto", processes, profile.parts(), base, provenance=provenance)
    problems.add(
        "file{s} with several ranks got no profiler views; export each rank by itself for those",
        not events.activities.is_empty,
    )
    return Recording("chrome", processes, Timeline(events, processes, streams).parts({}), base)


def parse(source: Source, events: Events, *, is_bare: bool) -> dict[str, Any]:
    """Add the file's events, and return its other fields."""
    parser = ChromeJson(source.text(), events.problems)
    for piece in parser.bare() if is_bare else parser.in_object():
        events.add(piece)
    return parser.fields


def require_events(events: Events) -> None:
    if events.is_empty:
        reasons = "; ".join(sentences(events.problems)[:5])
        raise InvalidInput(
            f"the file has no trace events{reasons and f' that can be used: {reasons}'}"
        )


def _ranks(events: Events) -> tuple[list[Process], Rows]:
    """A file is one rank's, unless it names each of its processes after a rank."""
    pids, threads = events.threads.pids, events.threads
    named = {pid: _RANK_PROCESS.fullmatch(threads.process_name(pid)) for pid in pids}
    ranks = {pid: found for pid, found in named.items() if found}
    if len(ranks) < len(named) or len(ranks) > limits.MAX_IMPORT_PROCESSES:
        return [Process()], np.zeros(len(pids), np.int32)
    distinct = {found[0]: found for found in ranks.values()}
    places = {name: place for place, name in enumerate(distinct)}
    processes = [Process(int(each[2]), each[1] or "", name) for name, each in distinct.items()]
    return processes, np.array([places[ranks[pid][0]] for pid in pids], np.int32)


def _describe(process: Process, fields: dict[str, Any]) -> None:
    job, devices = fields.get("distributedInfo"), fields.get("deviceProperties")
    if isinstance(job, dict):
        if (rank := count(job.get("rank"), limits.MAX_RANK)) is not None:
            process.rank = rank
        process.details["world_size"] = count(job.get("world_size"), limits.MAX_RANK)
    process.host = _label(fields.get("host_name"))
    listed = devices[:_MAX_DEVICES] if isinstance(devices, list) else []
    process.details["accelerators"] = [
        {
            "device": index if count(said.get("id")) is None else count(said["id"]),
            "name": _label(said.get("name")),
            "memory_bytes": count(said.get("totalGlobalMem")),
            "capability": [count(said.get(f"compute{part}")) or 0 for part in ("Major", "Minor")],
        }
        for index, said in enumerate(listed)
        if isinstance(said, dict)
    ]


def _base_ns(fields: dict[str, Any], events: Events) -> int:
    said = fields.get("baseTimeNanoseconds", 0)
    base = count(said, limits.MAX_TIME_NS)
    if base is None or base + events.last_ns > limits.MAX_TIME_NS:
        events.problems.add("baseTimeNanoseconds that cannot be right {were} ignored")
        return 0
    return base


def count(value: object, most: int = limits.MAX_MEMORY_BYTES) -> int | None:
    """Return a field as a whole number, however it is spelled, if it is one in range."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value <= most and value == int(value) else None


def _label(value: object) -> str | None:
    return value.replace("\0", "")[:256] or None if isinstance(value, str) else None
