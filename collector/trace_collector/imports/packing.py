"""Turns a recording into streams and blocks."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trace_collector.formats.files.problems import Problems
from trace_collector.formats.wire_captures import Provenance
from trace_collector.imports.job import Job
from trace_collector.imports.naming import worker_of
from trace_collector.imports.recording import COUNTERS, Process, Recording
from trace_collector.model import records, tables, views
from trace_collector.model.clocks import INSTANTS
from trace_collector.model.forest import by_lane, pick
from trace_collector.model.runs import NO_RANK, Stream
from trace_collector.model.tables import codes, values
from trace_collector.store import blocks
from trace_collector.store.blocks import Block

_FEW_ROWS = 10_000


class Packer:
    def __init__(self, job: Job, recording: Recording, problems: Problems) -> None:
        self._job, self._recording, self._problems = job, recording, problems
        self.streams = [self._stream(place, p) for place, p in enumerate(recording.processes)]
        if recording.provenance is not None:
            _as_capture(self.streams[0], recording.provenance)
        self._views: list[set[str]] = [set() for _ in self.streams]
        self._devices: list[set[str]] = [set() for _ in self.streams]

    def blocks(self, first_stream: int) -> Iterator[Block]:
        """Once all have been taken, the streams are complete."""
        base = self._recording.base_ns
        for kind, table in self._recording.parts:
            if not len(table):
                continue
            moved = {n: values(table, n) + base for n in INSTANTS if n in table.column_names}
            table = tables.replace(table, **moved)
            self._tally(kind, table)
            numbered = [name for name in ("stream", "to_stream") if name in table.column_names]
            table = tables.replace(table, **{n: values(table, n) + first_stream for n in numbered})
            yield from _blocks(kind, table)
        for place, process in enumerate(self._recording.processes):
            self._finish(place, process)
            self.streams[place].number += first_stream
        self.streams[0].details["file"]["problems"] = dict(+self._problems)

    def _stream(self, place: int, process: Process) -> Stream:
        """The rank that the user gives counts first, then the file's, then that of its name."""
        job, recording = self._job, self._recording
        worker, is_alone = worker_of(job.name), len(recording.processes) == 1
        ranks = (job.rank, process.rank, worker.rank) if is_alone else (process.rank,)
        rank = next((rank for rank in ranks if rank is not None), NO_RANK)
        role, pid = job.role or process.role, process.details.get("pid") or worker.pid
        name = worker.name or f"{process.host or ''} {recording.digest[:12]}"
        file = {"name": job.name, "format": recording.format, "digest": recording.digest}
        identity = ascii((recording.digest, role, rank, place, job.watch_key))
        return Stream(
            f"import:{hashlib.sha256(identity.encode()).hexdigest()[:32]}",
            place,
            "import",
            role.replace("\0", ""),
            rank,
            host=process.host or worker.host,
            worker=(name if is_alone else f"{name} {process.label}").replace("\0", ""),
            state="finished",
            details={"pid": pid, "file": file | {"watch_key": job.watch_key, "place": place}},
        )

    def _tally(self, kind: str, table: pa.Table) -> None:
        order = np.argsort(values(table, "stream"), kind="stable")
        starts = values(table, "time_ns" if kind == COUNTERS else "start_ns")[order]
        ends = starts if kind == COUNTERS else starts + values(table, "dur_ns")[order]
        for place, rows in by_lane(values(table, "stream")[order]):
            stream, own = self.streams[place], order[rows]
            stream.cover(int(starts[rows].min()), int(ends[rows].max()))
            self._views[place].update(views.OF_RECORDS.get(kind, ()))
            if kind == COUNTERS:
                stream.counter_count += len(own)
            elif kind == tables.SPANS_KIND:
                stream.span_count += len(own)
                known = stream.details.get("text_bytes", 0)
                stream.details["text_bytes"] = known + _text_bytes(table, own)
                has_module = np.asarray(table["module"].is_valid())[own].any()
                sites = ((c, "" if has_module else None) for c in _used(table, "category", own))
                self._views[place].update(views.views_of_spans(sites))
            elif kind == records.READINGS.name:
                self._devices[place].update(_used(table, "device", own))

    def _finish(self, place: int, process: Process) -> None:
        stream, base = self.streams[place], self._recording.base_ns
        stream.open_spans = [
            span | {"start_ns": span["start_ns"] + base} for span in process.open_spans
        ]
        for span in stream.open_spans:
            stream.cover(span["start_ns"], span["start_ns"] + span.pop("dur_ns"))
        if process.details.pop("is_untimed", False):
            stream.first_ns = stream.last_ns = None
        found = self._views[place].union(process.details.get("views", ()))
        if "profile" in process.details and "steps" in found:
            found.add("overview")
        devices = {name: self._device(process, name) for name in sorted(self._devices[place])}
        stream.details = (
            process.details | stream.details | {"views": sorted(found), "devices": devices}
        )

    def _device(self, process: Process, name: str) -> dict[str, Any]:
        listed = process.details.get("accelerators", ())
        capacities = (
            each["memory_bytes"] for each in listed if name.endswith(f":{each['device']}")
        )
        return {
            "source": "allocator",
            "capacity_bytes": next(capacities, None),
            "peak_kind": "sampled" if self._recording.format == "log_trace" else "exact",
        }


def _as_capture(stream: Stream, said: Provenance) -> None:
    stream.source, stream.worker = "capture", said.stream
    stream.role, stream.rank = said.role, said.rank
    stream.details["capture"] = {"id": said.id, "first_step": said.first_step}


def _blocks(kind: str, table: pa.Table) -> Iterator[Block]:
    """One row without a step would make a read of any earlier step decode the whole block."""
    steps = values(table, "step")
    has_step, parts = steps >= 0, [table]
    if not has_step.all() and len(table) > _FEW_ROWS and len(np.unique(steps[has_step])) > 1:
        parts = [table.filter(has_step), tables.compacted(table.filter(~has_step))]
    for part in parts:
        if kind == tables.SPANS_KIND:
            yield from blocks.build(part, tables.COUNTERS.empty_table(), nested=True)
        elif kind == COUNTERS:
            yield from blocks.build(tables.SPANS.empty_table(), part, nested=True)
        else:
            yield blocks.of_records(kind, part)


def _text_bytes(spans: pa.Table, rows: Any) -> int:
    total = 0
    for column in ("name", "args"):
        indices, entries = codes(spans, column)
        total += int(pick(np.asarray(pc.binary_length(entries)), indices[rows], 0).sum())
    return total


def _used(table: pa.Table, column: str, rows: Any) -> list[str]:
    indices, entries = codes(table, column)
    texts: list[str] = entries.take(np.unique(indices[rows])).to_pylist()
    return texts
