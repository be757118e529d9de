"""Writes the wire format, which `docs/formats.md` defines."""

import json
import struct
import sys
import zlib
from array import array
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from trace_client.lanes import RECORD_WIDTH, Frame, Lane, MemoryDevice
from trace_client.recorder import COUNTER_WIDTH

Entry = TypeVar("Entry", bound=Hashable)

_PREAMBLE = b"TRCB" + struct.pack("<H", 1)


def encode(
    header: dict[str, Any],
    spans: list[Any],
    counters: list[Any],
    open_spans: Sequence[tuple[Lane, int, Frame]],
) -> tuple[bytes, int]:
    """Return a batch and its inflated size. No Python code runs per finished span."""
    sites, lanes, start, duration, children, depth, step, args, first, last, peak = (
        spans[field::RECORD_WIDTH] for field in range(RECORD_WIDTH)
    )
    names, times, counter_steps, values = (
        counters[field::COUNTER_WIDTH] for field in range(COUNTER_WIDTH)
    )
    site_table, site_column = _intern(sites)
    lane_table, lane_column = _intern(lanes)
    args_table, args_column = _intern(args)
    name_table, name_column = _intern(names)
    # Two readings from different devices cannot be compared, so such a span has none.
    pair_table, device_column = _intern(list(zip(_field(first, 0), _field(last, 0), strict=True)))
    tables = {
        "span_count": len(sites),
        "counter_count": len(names),
        "sites": [(site.name, site.category, site.module) for site in site_table],
        "lanes": [(lane.number, lane.name) for lane in lane_table],
        "args": args_table,
        "devices": [_device(one) if one is other else None for one, other in pair_table],
        "counter_names": name_table,
        "open_spans": [_open_span(*entry) for entry in open_spans],
    }
    columns: list[array[Any]] = [
        site_column, lane_column, args_column, device_column, array("i", depth),
        *(array("q", column) for column in (start, duration, children, step)),
        *(array("q", _field(readings, i)) for i in (1, 2) for readings in (first, last)),
        array("q", peak),
        name_column, array("q", times), array("q", counter_steps), array("d", values),
    ]  # fmt: skip
    if sys.byteorder == "big":
        for column in columns:
            column.byteswap()
    head = json.dumps(header | tables, separators=(",", ":")).encode()
    payload = b"".join([struct.pack("<I", len(head)), head, *columns])
    return _PREAMBLE + zlib.compress(payload, 1), len(payload)


def _field(readings: list[Any], index: int) -> list[Any]:
    return list(map(itemgetter(index), readings))


def _intern(column: list[Entry]) -> "tuple[list[Entry], array[int]]":
    positions = {entry: position for position, entry in enumerate(dict.fromkeys(column))}
    return list(positions), array("i", list(map(positions.__getitem__, column)))


def _device(device: MemoryDevice | None) -> dict[str, Any] | None:
    return None if device is None else vars(device)


def _open_span(lane: Lane, depth: int, frame: Frame) -> dict[str, Any]:
    site, start, _, step, args, (device, allocated, reserved), _ = frame
    return {
        "name": site.name,
        "category": site.category,
        "module": site.module,
        "lane": lane.number,
        "lane_name": lane.name,
        "start_ns": start,
        "depth": depth,
        "step": step,
        "args": args,
        "device": _device(device),
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
    }
