"""Reads numbers and names out of spans' args as typed columns."""

import contextlib
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from trace_collector.model.tables import codes

_KINDS = {pa.int64(): int, pa.bool_(): bool, pa.string(): str}


def typed(spans: pa.Table, fields: pa.Schema) -> pa.Table:
    """Return a row for each span. A field that is missing, or of another type, is null."""
    indices, entries = codes(spans, "args")
    used, rows = np.unique(indices, return_inverse=True)
    if not len(used):
        return fields.empty_table()
    texts = entries.take(pa.array(used, mask=used < 0)).fill_null(pa.scalar("{}", pa.string()))
    return _parsed(texts, fields).take(rows)


def _parsed(texts: pa.Array, fields: pa.Schema) -> pa.Table:
    lines = pa.ListArray.from_arrays(pa.array([0, len(texts)], pa.int32()), texts)
    joined = pc.binary_join(lines, pa.scalar("\n", pa.string()))[0].as_buffer()
    with contextlib.suppress(pa.ArrowException):
        table = pyarrow.json.read_json(
            pa.BufferReader(joined),
            pyarrow.json.ReadOptions(use_threads=False, block_size=joined.size + 1),
            pyarrow.json.ParseOptions(fields, unexpected_field_behavior="ignore"),
        )
        if len(table) == len(texts):
            return table.select(fields.names)
    parsed = [orjson.loads(text) for text in texts.to_pylist()]
    columns = [[_if_typed(args.get(field.name), field) for args in parsed] for field in fields]
    return pa.table(columns, schema=fields)


def _if_typed(value: Any, field: pa.Field) -> Any:
    fits = type(value) is _KINDS[field.type] and (type(value) is not int or abs(value) < 2**63)
    return value if fits else None
