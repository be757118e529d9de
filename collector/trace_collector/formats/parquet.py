"""The Parquet encoding of blocks and rollups."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from trace_collector.model.tables import TEXT

VERSION = 1
_ENCODINGS = {
    "start_ns": "DELTA_BINARY_PACKED",
    "time_ns": "DELTA_BINARY_PACKED",
    "dur_ns": "BYTE_STREAM_SPLIT",
    "children_ns": "BYTE_STREAM_SPLIT",
    "value": "BYTE_STREAM_SPLIT",
}


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if name not in _ENCODINGS],
        column_encoding={
            name: how for name, how in _ENCODINGS.items() if name in table.column_names
        },
        write_statistics=False,  # SQL holds each block's bounds.
        data_page_size=2**23,
    )
    return bytes(sink.getvalue().to_pybytes())


def decode(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    table = pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)
    return table.unify_dictionaries().combine_chunks() if TEXT in table.schema.types else table


def encode_spans(spans: pa.Table) -> bytes:
    return encode(spans.drop_columns(["unfinished"]))


def decode_spans(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    spans = decode(data, columns and [name for name in columns if name != "unfinished"])
    return spans.append_column("unfinished", pa.repeat(False, len(spans)))
