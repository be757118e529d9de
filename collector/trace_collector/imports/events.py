"""Sorts Chrome events, as they are parsed, into columns by what they are."""

import hashlib
from array import array
from collections.abc import Sequence
from enum import IntEnum, auto
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from trace_collector.errors import TooLarge
from trace_collector.formats.files import numbers
from trace_collector.formats.files.event import Event, args_of, args_texts
from trace_collector.formats.files.problems import Problems
from trace_collector.formats.span_args import loose_args
from trace_collector.imports import spelling, vocabulary
from trace_collector.imports.names import Memo, Names
from trace_collector.imports.profile.activities import Activities
from trace_collector.imports.scratch import Columns, Texts
from trace_collector.imports.threads import Threads
from trace_collector.model import limits, tables
from trace_collector.model.forest import Rows

BEGUN = -1  # The duration of a span whose end is another event.
FLOW_START, FLOW_STEP, FLOW_END, FLOW_END_AT_NEXT = range(4)

_I4, _I8 = np.int32, np.int64
_SITE = attrgetter("ph", "cat", "name", "bp", "flow_in", "flow_out")
_THREAD = attrgetter("pid", "tid")
_MARK_PHASES = {"i": "i", "I": "i", "R": "i", "b": "b", "e": "e", "n": "n"}
_MARK_PHASES |= {"S": "b", "F": "e", "T": "n", "p": "n"}
_FLOW_PHASES = {"s": FLOW_START, "t": FLOW_STEP, "f": FLOW_END_AT_NEXT}
_READ_BY_ROLLUPS = (tables.STEP_CATEGORY, tables.DEVICE_CATEGORY, tables.COLLECTIVE_CATEGORY)


class _Route(IntEnum):
    IGNORED = auto()
    UNSUPPORTED = auto()
    METADATA = auto()
    COMPLETE = auto()  # This one and the rest need a time.
    BEGIN = auto()
    END = auto()
    MARK = auto()
    COUNTER = auto()
    FLOW = auto()
    MEMORY = auto()


_ROUTES = {
    "X": _Route.COMPLETE,
    "B": _Route.BEGIN,
    "E": _Route.END,
    "M": _Route.METADATA,
    "C": _Route.COUNTER,
    **dict.fromkeys(_MARK_PHASES, _Route.MARK),
    **dict.fromkeys(_FLOW_PHASES, _Route.FLOW),
}
_SITE_FIELDS = ("route", "name", "category", "kind", "topic", "flow")


class Piece(NamedTuple):
    """Events, and for each its lane, start and all that its site says."""

    events: Sequence[Event]
    columns: dict[str, Rows]

    def where(self, mask: Rows) -> "Piece":
        rows = np.flatnonzero(mask)
        events = [self.events[row] for row in rows.tolist()]
        return Piece(events, {name: column[rows] for name, column in self.columns.items()})


class Events:
    """Times are the file's own, without its base."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.names, self.threads = Names(), Threads()
        self.activities = Activities(self.names, problems)
        placed = {"lane": _I4, "start": _I8, "name": _I4}
        self.spans = Columns(**placed, category=_I4, dur=_I8, step=_I8, module=_I4)
        self.ends = Columns(**placed, spans_before=_I4)
        self.marks = Columns(**placed, category=_I4, phase=_I4, id=_I8)
        self.counters = Columns(**placed, value=np.float64, step=_I8)
        self.flow_ends = Columns(**placed, category=_I4, flow=np.int8, key=_I8)
        self.span_args, self.end_args, self.mark_args = Texts(), Texts(), Texts()
        self.first_ns, self.last_ns = limits.MAX_TIME_NS, limits.MIN_TIME_NS
        self._sites, self._site_fields = Memo(self._new_site), array("i")
        self._count = 0

    @property
    def is_empty(self) -> bool:
        return self.first_ns > self.last_ns

    def cover(self, starts: Rows, ends: Rows) -> None:
        self.first_ns = int(starts.min(initial=self.first_ns))
        self.last_ns = int(ends.max(initial=self.last_ns))

    def add(self, events: Sequence[Event]) -> None:
        if not events:
            return
        self._count += len(events)
        if self._count > limits.MAX_IMPORT_EVENTS:
            raise TooLarge(f"the file has over {limits.MAX_IMPORT_EVENTS:,} events")
        piece = self._piece(events)
        route = piece.columns["route"]
        is_span = (route == _Route.COMPLETE) | (route == _Route.BEGIN)
        piece.columns["spans_before"] = np.cumsum(is_span) - is_span + len(self.spans)
        has_flow = (piece.columns["flow"] >= 0) & (is_span | (route == _Route.FLOW))
        for mask, add in (
            (route == _Route.METADATA, self._add_metadata),
            (route == _Route.UNSUPPORTED, self._count_unsupported),
            (is_span, self._add_spans),
            (route == _Route.END, self._add_ends),
            (route == _Route.MARK, self._add_marks),
            (route == _Route.COUNTER, self._add_counters),
            (route == _Route.MEMORY, self._add_memory),
            (has_flow, self._add_flow_ends),
        ):
            if mask.any():
                add(piece.where(mask))

    def _piece(self, events: Sequence[Event]) -> Piece:
        sites = self._sites.codes(map(_SITE, events))
        fields = np.frombuffer(self._site_fields, _I4).reshape(-1, len(_SITE_FIELDS))[sites]
        columns = dict(zip(_SITE_FIELDS, fields.T, strict=True))
        route, start = columns["route"], _nanoseconds([event.ts for event in events])
        rows, dur = np.flatnonzero(route == _Route.COMPLETE), np.zeros(len(events), _I8)
        dur[rows] = _nanoseconds([events[row].dur for row in rows.tolist()])
        is_absurd = (start < limits.MIN_TIME_NS) | (start > limits.MAX_TIME_NS)
        for is_bad, what in (
            (start == numbers.MISSING, "event{s} without a time"),
            (is_absurd, "event{s} whose time cannot be in microseconds"),
            (dur == numbers.MISSING, "span{s} without a duration"),
            (dur < 0, "span{s} with a negative duration"),
            (dur > limits.MAX_DURATION_NS, "span{s} lasting over four years"),
        ):
            is_bad &= route >= _Route.COMPLETE
            self.problems.add(f"{what} {{were}} left out", is_bad.sum())
            route[is_bad] = _Route.IGNORED
        is_data = (route >= _Route.COMPLETE) & (route != _Route.FLOW)
        self.cover(start[is_data], start[is_data] + dur[is_data])
        dur[route == _Route.BEGIN] = BEGUN
        lanes = self.threads.lanes.codes(map(_THREAD, events))
        return Piece(events, columns | {"lane": lanes, "start": start, "dur": dur})

    def _new_site(self, site: tuple[Any, ...]) -> int:
        phase, category, name, binding, flows_in, flows_out = site
        name, category = (spelling.name(text, self.problems) for text in (name, category))
        route, flow = _ROUTES.get(phase, _Route.UNSUPPORTED), _FLOW_PHASES.get(phase, -1)
        if route == _Route.MARK and name == "[memory]":
            route = _Route.MEMORY
        elif (
            route == _Route.MARK and name == "Record Window End"
        ):  # It can lie far beyond the data.
            route = _Route.IGNORED
        elif flow == FLOW_END_AT_NEXT and binding == "e":
            flow = FLOW_END
        elif flows_in or flows_out:
            flow = FLOW_STEP if flows_in and flows_out else FLOW_END if flows_in else FLOW_START
        codes = (self.names[name], self.names[category], *vocabulary.classify(category, name))
        self._site_fields.extend((route, *codes, flow))
        return len(self._site_fields) // len(_SITE_FIELDS) - 1

    def _add_metadata(self, piece: Piece) -> None:
        for event in piece.events:
            self.threads.describe(event)

    def _count_unsupported(self, piece: Piece) -> None:
        for event in piece.events:
            phase = repr(event.ph) if len(event.ph) == 1 and event.ph.isascii() else "name"
            self.problems.add(f"event{{s}} of the unsupported phase {phase} {{were}} left out")

    def _add_spans(self, piece: Piece) -> None:
        events, columns = piece
        args, read_later = args_of(events), [self.names.get(name, -1) for name in _READ_BY_ROLLUPS]
        modules = self.names.codes(map(attrgetter("module"), args))
        steps = np.fromiter(map(attrgetter("step"), args), _I8).clip(-1, limits.MAX_STEP)
        rewritten = np.flatnonzero((modules >= 0) | np.isin(columns["category"], read_later))
        self.span_args.append(args_texts(events, rewritten.tolist(), self.problems))
        self.spans.append(len(events), **columns, step=steps, module=modules)
        self.activities.add(args, columns | {"row": columns["spans_before"]})

    def _add_ends(self, piece: Piece) -> None:
        self.ends.append(len(piece.events), **piece.columns)
        self.end_args.append(args_texts(piece.events, (), self.problems))

    def _add_marks(self, piece: Piece) -> None:
        phases = self.names.codes(_MARK_PHASES[event.ph] for event in piece.events)
        ids = [_async_id(event) for event in piece.events]
        self.marks.append(len(ids), **piece.columns, phase=phases, id=ids)
        self.mark_args.append(args_texts(piece.events, (), self.problems))

    def _add_counters(self, piece: Piece) -> None:
        rows, names, steps, samples = [], [], [], []
        for row, (event, code) in enumerate(zip(piece.events, piece.columns["name"], strict=True)):
            name, args = self.names.entries[code], loose_args(event.args)
            if (id_ := _identity(event.id)) != "null":
                name += f"[{id_}]"
            step = args.pop("step") if len(args) > 1 and type(args.get("step")) is int else -1
            for key, value in args.items():
                try:
                    samples.append(float(value))
                except (TypeError, ValueError, OverflowError):
                    self.problems.add("counter value{s} that {were} no number {were} left out")
                    continue
                series = name if key == "value" else f"{name} {key}"
                names.append(self.names[series[: limits.MAX_NAME_CHARS]])
                rows.append(row)
                steps.append(min(max(step, -1), limits.MAX_STEP))
        place = {key: piece.columns[key][rows] for key in ("lane", "start")}
        self.counters.append(len(rows), **place, name=names, value=samples, step=steps)

    def _add_memory(self, piece: Piece) -> None:
        self.activities.add_memory(args_of(piece.events), piece.columns)

    def _add_flow_ends(self, piece: Piece) -> None:
        keys = [
            hash(bytes(event.bind_id).strip(b'"'))
            if event.flow_in or event.flow_out
            else hash((event.cat, event.name, bytes(event.id).strip(b'"'), bytes(event.id2)))
            for event in piece.events
        ]
        self.flow_ends.append(len(keys), **piece.columns, key=keys)


def _nanoseconds(texts: list[Any]) -> Rows:
    return numbers.nanoseconds(numbers.text_array(texts))


def _identity(text: Any) -> str:
    return bytes(text).decode().strip('"')


def _async_id(event: Event) -> int:
    """A file's processes become one, so ids that only a process tells apart must differ."""
    if _MARK_PHASES[event.ph] == "i":
        return 0
    scoped = loose_args(event.id2)
    identity = [_identity(event.id), *scoped.values(), event.pid if "local" in scoped else None]
    identity += [event.name] * (event.ph not in "ben")
    return int.from_bytes(hashlib.blake2b(ascii(identity).encode(), digest_size=6).digest(), "big")
