"""The Parquet encoding of blocks and rollups."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trace_collector.model.tables import PHASES, SPANS, TEXT, Ints, replace, unshared, values

VERSION = 1
_FEW_ROWS = 100
_OPTIONS = {"compression_level": 3, "data_page_size": 2**23, "write_batch_size": 2**14}
_BULKY_OPTIONS = {"compression_level": 1, "data_page_size": 2**20, "write_batch_size": 2**10}
_ENCODINGS = {
    "start_ns": "DELTA_BINARY_PACKED",
    "time_ns": "DELTA_BINARY_PACKED",
    "dur_ns": "BYTE_STREAM_SPLIT",
    "self_ns": "BYTE_STREAM_SPLIT",
    "node": "DELTA_BINARY_PACKED",
    "seq": "DELTA_BINARY_PACKED",
    **{f"{phase}_ns": "BYTE_STREAM_SPLIT" for phase in PHASES},
    "value": "BYTE_STREAM_SPLIT",
}
_USUALLY: dict[str, Callable[[pa.Table], Ints]] = {
    "reserved_begin": lambda spans: values(spans, "allocated_begin"),
    "reserved_end": lambda spans: values(spans, "allocated_end"),
    "allocated_peak": lambda spans: np.maximum(
        values(spans, "allocated_begin"), values(spans, "allocated_end")
    ),
}


def encode(table: pa.Table) -> bytes:
    sink, undictionaried = pa.BufferOutputStream(), set(_ENCODINGS)
    options = _OPTIONS
    if "args" in table.column_names and len(table) > _FEW_ROWS:
        args = table["args"].combine_chunks()
        if len(args.dictionary) >= len(args):  # A profiler's args hold ids, so they never repeat.
            table = table.set_column(
                table.column_names.index("args"), "args", args.cast(pa.string())
            )
            undictionaried.add("args")
            options = _BULKY_OPTIONS
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if name not in undictionaried],
        column_encoding={
            name: how for name, how in _ENCODINGS.items() if name in table.column_names
        },
        write_statistics=False,  # SQL holds each block's bounds.
        max_rows_per_page=2**20,
        **options,
    )
    return bytes(sink.getvalue().to_pybytes())


def decode(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    table = pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)
    if "args" in table.column_names and table["args"].type != TEXT:
        args = unshared(table["args"].combine_chunks())
        table = table.set_column(table.column_names.index("args"), "args", args)
    return table.unify_dictionaries().combine_chunks() if TEXT in table.schema.types else table


def encode_spans(spans: pa.Table) -> bytes:
    """A value that follows from others in its row is stored as null, which takes no room."""
    duration, children = values(spans, "dur_ns"), values(spans, "children_ns")
    stored = spans.drop_columns(["unfinished", "children_ns"])
    stored = stored.append_column("self_ns", pa.array(duration - children, mask=children == 0))
    sparse = {
        name: pa.array(column := values(spans, name), mask=column == usual(spans))
        for name, usual in _USUALLY.items()
    }
    return encode(replace(stored, **sparse))


def decode_spans(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    """A request for a column must also name those that it follows from."""
    stored_names = {"children_ns": "self_ns", "unfinished": "stream"}
    spans = decode(data, columns and list(dict.fromkeys(stored_names.get(n, n) for n in columns)))
    decoded = dict(zip(spans.column_names, spans.columns, strict=True))
    if "self_ns" in decoded:
        children = pc.subtract(decoded["dur_ns"], decoded.pop("self_ns"))
        decoded["children_ns"] = children.fill_null(0)
    for name in decoded.keys() & _USUALLY.keys():
        usual = pa.array(_USUALLY[name](spans))
        is_usual = decoded[name].null_count == len(spans)
        decoded[name] = usual if is_usual else pc.coalesce(decoded[name], usual)
    decoded["unfinished"] = pa.array(np.zeros(len(spans), bool))
    return pa.table({name: decoded[name] for name in SPANS.names if name in decoded})
