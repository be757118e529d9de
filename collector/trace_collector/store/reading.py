"""Reads the selected part of a run as a series of tables, none much larger than a block."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from trace_collector.errors import NotFound, UnsupportedVersion
from trace_collector.formats import parquet, wire
from trace_collector.model import tables
from trace_collector.model.clocks import clocks_of
from trace_collector.model.plain_spans import nest_stream
from trace_collector.model.records import Kind
from trace_collector.model.rollups import Rollup
from trace_collector.model.runs import Stream, open_span_table
from trace_collector.model.selection import Extent, Filters, Selection
from trace_collector.model.tables import keep, values
from trace_collector.store import catalog, schema
from trace_collector.store.blocks import (
    BLOCK_EVENTS,
    BLOCK_INFLATED_BYTES,
    COUNTERS_PART,
    RECORDS_PART,
    SPANS_PART,
    in_export_order,
)
from trace_collector.store.database import Database

_FILTERED_ON = ("stream", "step", "start_ns", "dur_ns")
_ALL_BUT_ARGS = [name for name in tables.SPANS.names if name != "args"]


@dataclass(frozen=True)
class _Stored:
    """A block's or head row's entry."""

    extent: Extent
    row: sa.Row[Any]


class RunView:
    """A run as it was at one moment. Blocks never change, so they are fetched only when needed.

    All that it yields is on the collector's clock.
    """

    def __init__(self, database: Database, run_id: str, filters: Filters) -> None:
        self._database = database
        self.filters = filters
        self.now_ns = database.now_ns()
        with database.read() as connection:
            self.run, streams = catalog.load_run(database, connection, run_id)
            self.all_streams = [stream for stream in streams if filters.knows(stream)]
            self.captured = [stream for stream in streams if stream.source == "capture"]
            self.selection = filters.resolve(self.run, self.all_streams)
            self._clocks = clocks_of(self.all_streams)
            self._stored = replace(self.selection, clocks=self._clocks)
            self._blocks = self._pick(connection, schema.blocks)
            self._head = self._pick(connection, schema.head)
        if any(block.row.format_version > parquet.VERSION for block in self._blocks):
            raise UnsupportedVersion("the run has blocks from a newer collector; upgrade this one")
        self.streams = [stream for stream in self.all_streams if filters.admits(stream)]
        self.origin_ns = self.run.origin_ns or 0

    def again(self, filters: Filters) -> "RunView":
        return RunView(self._database, self.run.id, filters)

    def with_captures(self) -> "RunView":
        return self.again(replace(self.filters, with_captures=True)) if self.captured else self

    def only(self, streams: Sequence[Stream], **changes: Any) -> "RunView":
        """Return this view of fewer streams, with some of its filters changed."""
        numbers = frozenset(stream.number for stream in streams)
        return self.again(replace(self.filters, streams=numbers, **changes))

    def time_bounds(self) -> tuple[int, int]:
        """Return the first and last instant of the window in which the streams were alive."""
        firsts = [stream.first_ns for stream in self.streams if stream.first_ns is not None]
        lasts = [stream.last_ns for stream in self.streams if stream.last_ns is not None]
        first = max(min(firsts, default=0), self.selection.start_ns)
        return first, max(min(max(lasts, default=0), self.selection.end_ns), first)

    def spans(
        self,
        columns: Sequence[str] | None = None,
        worth_reading: Callable[[Extent], bool] = lambda _: True,
    ) -> Iterator[pa.Table]:
        """Yield open and finished spans, each parent before any identical child.

        Tables may have more columns than were asked for.
        """
        wanted = None if columns is None else list(dict.fromkeys([*_FILTERED_ON, *columns]))
        sealed = (
            self._block_spans(block, wanted)
            for block in self._blocks
            if block.row.nested
            and block.row.span_count
            and worth_reading(self._stored.widened(block.extent))
        )
        for spans in itertools.chain([self._open_spans()], sealed, self._unsealed_spans()):
            for selected in self._selected(spans):
                yield self._clocks.spans(selected) if self._clocks else selected

    def counters(self) -> Iterator[pa.Table]:
        sealed = (
            parquet.decode(self._part(block, COUNTERS_PART))
            for block in self._blocks
            if block.row.counter_count and self._stored.touches(block.extent)
        )
        for source in (sealed, (counters for _, counters in _decoded(self._head))):
            for counters in source:
                if len(selected := keep(counters, self._stored.counter_mask(counters))):
                    yield self._clocks.instants(selected) if self._clocks else selected

    def record_count(self, kind: Kind) -> int:
        """Return at most how many records are selected, without reading any."""
        return sum(block.row.record_count for block in self._of_kind(kind.name))

    def records(self, kind: Kind, within: tuple[str, int, int] | None = None) -> Iterator[pa.Table]:
        """`within` names a column, and the first and last value that are wanted of it."""
        for block in self._of_kind(kind.name):
            data, is_wanted = self._part(block, RECORDS_PART), None
            if within is not None:
                cells = values(parquet.decode(data, within[:1]), within[0])
                if not (is_wanted := (cells >= within[1]) & (cells <= within[2])).any():
                    continue
            rows = parquet.decode(data)
            for selected in self._selected(rows if is_wanted is None else keep(rows, is_wanted)):
                yield self._clocks.instants(selected) if self._clocks else selected

    def whole_records(self, kind: Kind, within: tuple[str, int, int] | None = None) -> pa.Table:
        return tables.concat([kind.schema.empty_table(), *self.records(kind, within)])

    def rollups(self, rollup: Rollup, *, with_open_spans: bool = False) -> Iterator[pa.Table]:
        """Yield stored rollups where they answer exactly, and fresh ones for the rest."""
        parts = itertools.chain.from_iterable(
            self._span_rollups(each, with_open_spans)
            if each.source == tables.SPANS_KIND
            else self._record_rollups(each)
            for each in (rollup, *rollup.from_records)
        )
        return map(self._clocks.instants, parts) if self._clocks else parts

    def whole_rollup(self, rollup: Rollup) -> pa.Table:
        parts = list(self.rollups(rollup))
        return (
            pa.concat_tables(parts) if parts else rollup.compute(tables.SPANS.empty_table(), None)
        )

    def _span_rollups(self, rollup: Rollup, with_open_spans: bool) -> Iterator[pa.Table]:
        def computed(spans: pa.Table) -> Iterator[pa.Table]:
            if not with_open_spans:
                spans = keep(spans, ~values(spans, "unfinished"))
            for selected in self._selected(spans):
                yield rollup.compute(selected, self._stored)

        yield from computed(self._open_spans())
        for block in self._blocks:
            if not (block.row.nested and block.row.span_count):
                continue
            if self._stored.covers(block.extent, every_stream=not rollup.has_streams):
                yield from self._stored_rollup(block, rollup)
            elif self._part(block, rollup.name):  # What the block lacks, any part of it lacks.
                columns = None if rollup.reads_args else _ALL_BUT_ARGS
                yield from computed(self._block_spans(block, columns))
        for spans in self._unsealed_spans():
            yield from computed(spans)

    def _record_rollups(self, rollup: Rollup) -> Iterator[pa.Table]:
        for block in self._of_kind(rollup.source):
            if self._stored.covers(block.extent, every_stream=not rollup.has_streams):
                yield from self._stored_rollup(block, rollup)
                continue
            for selected in self._selected(parquet.decode(self._part(block, RECORDS_PART))):
                yield rollup.compute(selected, self._stored)

    def _stored_rollup(self, block: _Stored, rollup: Rollup) -> Iterator[pa.Table]:
        if data := self._part(block, rollup.name):
            stored = parquet.decode(data)
            yield keep(stored, self.selection.stream_mask(stored)) if rollup.has_streams else stored

    def _of_kind(self, kind: str) -> list[_Stored]:
        return [block for block in self._blocks if block.row.kind == kind]

    def _pick(self, connection: sa.Connection, table: sa.Table) -> list[_Stored]:
        selection, columns = self._stored, table.c
        if not selection.streams:
            return []
        start, end = selection.stored_window()
        in_window = [columns.first_ns < end, columns.last_ns >= start]
        if selection.steps:
            in_window.append(columns.last_step >= selection.steps[0][0])
            in_window.append(columns.first_step <= selection.steps[-1][1])
        query = sa.select(table).where(
            columns.run_id == self.run.id,
            columns.last_stream >= selection.streams[0][0],
            columns.first_stream <= selection.streams[-1][1],
            # Nesting on reading needs the spans outside the window too.
            sa.or_(sa.not_(columns.nested), sa.and_(*in_window)),
        )
        found = [
            _Stored(Extent(*(row._mapping[name] for name in schema.EXTENT)), row)
            for row in connection.execute(query.order_by(columns.id))
        ]
        any_time = Selection(selection.streams)
        return [s for s in found if (selection if s.row.nested else any_time).touches(s.extent)]

    def _selected(self, spans: pa.Table) -> Iterator[pa.Table]:
        if len(selected := keep(spans, self._stored.span_mask(spans))):
            yield selected

    def _open_spans(self) -> pa.Table:
        """Those of plain events come with the rest of their stream, to be nested with it."""
        return open_span_table([stream for stream in self.streams if stream.is_nested])

    def _unsealed_spans(self) -> Iterator[pa.Table]:
        """Yield the spans that have no stored rollup: the head's, and plain events."""
        for spans, _ in _decoded([row for row in self._head if row.row.nested]):
            yield in_export_order(spans)
        blocks, rows = _unnested_by_stream(self._blocks), _unnested_by_stream(self._head)
        for stream in self.streams:
            if not stream.is_nested:
                yield from self._plain_spans(stream, blocks[stream.number], rows[stream.number])

    def _plain_spans(
        self, stream: Stream, blocks: list[_Stored], rows: list[_Stored]
    ) -> Iterator[pa.Table]:
        parts = [open_span_table([stream])]
        parts += [self._block_spans(block, None) for block in blocks if block.row.span_count]
        parts += [spans for spans, _ in _decoded(rows)]
        nested = nest_stream(tables.concat(parts), stream.details.get("lane_names", {}))
        nested = in_export_order(nested)
        for start in range(0, len(nested), BLOCK_EVENTS):
            yield nested.slice(start, BLOCK_EVENTS)

    def _block_spans(self, block: _Stored, columns: Sequence[str] | None) -> pa.Table:
        return parquet.decode_spans(self._part(block, SPANS_PART), columns)

    def _part(self, block: _Stored, part: str) -> bytes:
        """Return nothing for a part that was left out because it was empty."""
        key = {"run_id": self.run.id, "block_id": block.row.id, "part": part}
        data = sa.select(schema.block_parts.c.data).filter_by(**key).scalar_subquery()
        query = sa.select(schema.blocks.c.id, data).filter_by(run_id=self.run.id, id=block.row.id)
        with self._database.read() as connection:
            found = connection.execute(query).first()
        if found is None:
            raise NotFound(f"run {self.run.id!r} was deleted while it was being read")
        return found[1] or b""


def _unnested_by_stream(entries: Sequence[_Stored]) -> defaultdict[int, list[_Stored]]:
    by_stream = defaultdict(list)
    for entry in entries:
        if not entry.row.nested:
            by_stream[entry.extent.first_stream].append(entry)
    return by_stream


def _decoded(rows: Sequence[_Stored]) -> Iterator[tuple[pa.Table, pa.Table]]:
    group, events, size = [], 0, 0
    for entry in rows:
        group.append((entry.extent.first_stream, entry.row.body))
        events, size = events + entry.row.event_count, size + entry.row.inflated_bytes
        if events >= BLOCK_EVENTS or size >= BLOCK_INFLATED_BYTES or entry is rows[-1]:
            yield wire.to_tables(group)
            group, events, size = [], 0, 0
