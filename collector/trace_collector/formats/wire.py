"""The batch format, which `docs/formats.md` defines. Head rows are stored in it too."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import orjson
import pyarrow as pa
from pydantic import ValidationError

from trace_collector.errors import InvalidInput, TooLarge, UnsupportedVersion
from trace_collector.formats import span_args
from trace_collector.formats.compression import inflate
from trace_collector.formats.wire_header import Header
from trace_collector.model import limits
from trace_collector.model.selection import Extent
from trace_collector.model.tables import COUNTERS, SPANS, text_column

Columns = dict[str, npt.NDArray[Any]]

VERSION = 1
_MAGIC = b"TRCB"
_PREAMBLE = struct.Struct("<4sH")
_HEADER_LENGTH = struct.Struct("<I")
_MEMORY = ("allocated_begin", "allocated_end", "reserved_begin", "reserved_end", "allocated_peak")
_SPAN_COLUMNS: dict[str, np.dtype[Any]] = {
    **dict.fromkeys(("site", "lane", "args", "device", "depth"), np.dtype("<i4")),
    **dict.fromkeys(("start_ns", "dur_ns", "children_ns", "step", *_MEMORY), np.dtype("<i8")),
}
_COUNTER_COLUMNS: dict[str, np.dtype[Any]] = {
    "name": np.dtype("<i4"),
    "time_ns": np.dtype("<i8"),
    "step": np.dtype("<i8"),
    "value": np.dtype("<f8"),
}
# The header's tables, and the columns that point into them.
_SPAN_TABLES = {"site": "sites", "lane": "lanes", "args": "args", "device": "devices"}


@dataclass(frozen=True)
class Payload:
    """A valid batch's events as they are stored, and what is needed to find them again."""

    body: bytes
    span_count: int
    counter_count: int
    extent: Extent | None  # Its streams are not filled in. None if there is no event.


def parse(body: bytes) -> tuple[Header, Payload]:
    """Check all of a batch, so that reading it later cannot fail."""
    head, rest = _split(body)
    header = _parse_header(head)
    spans, counters = _columns(rest, header.span_count, header.counter_count)
    offset = header.epoch_offset_ns
    earliest, latest = limits.MIN_TIME_NS - offset, limits.MAX_TIME_NS - offset
    instants = [header.started_ns, header.cut_ns, *(span.start_ns for span in header.open_spans)]
    instants += [instant for gap in header.gaps for instant in gap[:2]]
    if min(instants) < earliest or max(instants) > latest:
        raise InvalidInput("the batch's header has a time outside the years 1927 to 2073")
    bounds = {
        **{name: (0, len(getattr(header, table)) - 1) for name, table in _SPAN_TABLES.items()},
        **dict.fromkeys(_MEMORY, (0, limits.MAX_MEMORY_BYTES)),
        **dict.fromkeys(("start_ns", "time_ns"), (earliest, latest)),
        **dict.fromkeys(("dur_ns", "children_ns"), (0, limits.MAX_DURATION_NS)),
        "depth": (0, 2**31 - 1),
        "step": (-1, limits.MAX_STEP),
        "name": (0, len(header.counter_names) - 1),
    }
    for name, column in (*spans.items(), *counters.items()):
        if name in bounds and len(column):
            low, high = bounds[name]
            if int(column.min()) < low or int(column.max()) > high:
                raise InvalidInput(f"the batch's column {name!r} has a value outside {low}..{high}")
    for args in (*header.args, *(span.args for span in header.open_spans)):
        if args is not None:
            span_args.check(args)
    return header, _payload(body, spans, counters, offset)


def encode(
    tables: dict[str, list[Any]], spans: Mapping[str, Any], counters: Mapping[str, Any]
) -> Payload:
    """Pack events that came another way, with times since the epoch. Missing columns are zero."""
    counts = {"span_count": len(spans["site"]), "counter_count": len(counters["name"])}
    head = orjson.dumps({**tables, **counts, "epoch_offset_ns": 0})
    span_arrays, counter_arrays = (
        {name: np.asarray(given.get(name, np.zeros(count)), kind) for name, kind in layout.items()}
        for given, layout, count in zip(
            (spans, counters), (_SPAN_COLUMNS, _COUNTER_COLUMNS), counts.values(), strict=True
        )
    )
    arrays = [array.tobytes() for array in (*span_arrays.values(), *counter_arrays.values())]
    packed = zlib.compress(b"".join([_HEADER_LENGTH.pack(len(head)), head, *arrays]), 1)
    return _payload(_PREAMBLE.pack(_MAGIC, VERSION) + packed, span_arrays, counter_arrays, 0)


def to_tables(bodies: Sequence[tuple[int, bytes]]) -> tuple[pa.Table, pa.Table]:
    """Decode stored batches, each with its stream's number, into spans and counters."""
    entries: dict[str, dict[Any, int]] = {name: {} for name in (*_SPAN_TABLES, "name")}
    span_parts, counter_parts = [], []
    for stream, body in bodies:
        head, rest = _split_payload(zlib.decompress(memoryview(body)[_PREAMBLE.size :]))
        header = orjson.loads(head)
        spans, counters = _columns(rest, header["span_count"], header["counter_count"])
        for columns, name, table in (
            (spans, "site", map(tuple, header["sites"])),
            (spans, "lane", map(tuple, header["lanes"])),
            (spans, "args", header["args"]),
            (spans, "device", (device and device["name"] for device in header["devices"])),
            (counters, "name", header["counter_names"]),
        ):
            known = entries[name]
            renumbered = [known.setdefault(entry, len(known)) for entry in table]
            columns[name] = np.array(renumbered, np.int32).take(columns[name])
        for columns, time in ((spans, "start_ns"), (counters, "time_ns")):
            columns[time] = columns[time] + header["epoch_offset_ns"]
            columns["stream"] = np.full(len(columns[time]), stream, np.int32)
        span_parts.append(spans)
        counter_parts.append(counters)

    counter_columns = _joined(counter_parts)
    counter_columns["name"] = text_column(counter_columns["name"], list(entries["name"]))
    return _span_table(_joined(span_parts), entries), pa.table(counter_columns, COUNTERS)


def _span_table(columns: Columns, entries: dict[str, dict[Any, int]]) -> pa.Table:
    site, lane = columns.pop("site"), columns["lane"]
    for position, name in enumerate(("name", "category", "module")):
        columns[name] = text_column(site, [entry[position] for entry in entries["site"]])
    columns["lane_name"] = text_column(lane, [name for _, name in entries["lane"]])
    columns["lane"] = np.array([number for number, _ in entries["lane"]], np.int32).take(lane)
    if None in entries["device"]:
        unread = columns["device"] == entries["device"][None]
        for name in _MEMORY:
            columns[name][unread] = 0
    for name in ("args", "device"):
        columns[name] = text_column(columns[name], list(entries[name]))
    columns["unfinished"] = np.zeros(len(site), bool)
    return pa.table(columns, SPANS)


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _split(body: bytes) -> tuple[bytes, memoryview]:
    if len(body) < _PREAMBLE.size or not body.startswith(_MAGIC):
        raise InvalidInput(
            "the body is not a batch: it does not begin with 'TRCB'. Post Chrome JSON to /events"
        )
    if (version := _PREAMBLE.unpack_from(body)[1]) != VERSION:
        raise UnsupportedVersion(
            f"the batch has wire version {version}, and this collector reads version {VERSION}; "
            "upgrade the collector"
        )
    if body[_PREAMBLE.size :].startswith(b"\x1f"):
        raise InvalidInput("a batch is compressed with zlib, not gzip")
    return _split_payload(inflate(body[_PREAMBLE.size :], max_members=1))


def _split_payload(payload: bytes) -> tuple[bytes, memoryview]:
    size = _HEADER_LENGTH.size
    end = size + int.from_bytes(payload[:size], "little")
    if end > len(payload):
        raise InvalidInput("the batch ends inside its header")
    return payload[size:end], memoryview(payload)[end:]


def _parse_header(head: bytes) -> Header:
    if len(head) > limits.MAX_HEADER_BYTES or head.count(b",") > limits.MAX_HEADER_VALUES:
        raise TooLarge(
            f"the batch's header is over {limits.MAX_HEADER_BYTES >> 20} MiB or "
            f"{limits.MAX_HEADER_VALUES:,} values"
        )
    try:
        header = Header.model_validate_json(head)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:200]
        kind = TooLarge if first["type"].endswith("too_long") else InvalidInput
        raise kind(f"the batch's header is invalid at {where!r}: {first['msg']}") from None
    if header.span_count + header.counter_count > limits.MAX_EVENTS:
        raise TooLarge(f"the batch has over {limits.MAX_EVENTS:,} events")
    return header


def _columns(data: memoryview, span_count: int, counter_count: int) -> tuple[Columns, Columns]:
    layouts = ((_SPAN_COLUMNS, span_count), (_COUNTER_COLUMNS, counter_count))
    expected = sum(kind.itemsize * count for layout, count in layouts for kind in layout.values())
    if expected != len(data):
        raise InvalidInput(f"the batch's columns take {len(data)} bytes, not {expected} as it says")
    offset, results = 0, []
    for layout, count in layouts:
        columns: Columns = {}
        for name, kind in layout.items():
            columns[name] = np.frombuffer(data, kind, count, offset)
            offset += kind.itemsize * count
        results.append(columns)
    return results[0], results[1]


def _payload(body: bytes, spans: Columns, counters: Columns, offset: int) -> Payload:
    starts = np.concatenate([spans["start_ns"], counters["time_ns"]]) + offset
    ends = starts.copy()
    ends[: len(spans["dur_ns"])] += spans["dur_ns"]
    steps = np.concatenate([spans["step"], counters["step"]])
    extent = Extent.of(np.zeros(1, np.int64), starts, ends, steps) if len(starts) else None
    return Payload(body, len(spans["site"]), len(counters["name"]), extent)
