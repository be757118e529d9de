"""Gives lanes, depths and children's time to a stream of plain events.

This happens on reading, because a parent may be posted long before or after its children.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from trace_collector.model.nesting import lane_name, nest
from trace_collector.model.tables import codes, replace, text_column, values
from trace_collector.model.windows import natural


def nest_stream(spans: pa.Table, lane_names: Mapping[str, str]) -> pa.Table:
    """`spans` is the whole stream, with `pid/tid` in `lane_name`."""
    if not len(spans):
        return spans
    lanes, dictionary = codes(spans, "lane_name")
    keys = dictionary.to_pylist()
    nesting = nest(lanes, values(spans, "start_ns"), values(spans, "dur_ns"))
    # Lanes are numbered in the order of their keys, not of their arrival.
    ordered = sorted(range(len(keys)), key=lambda index: natural(keys[index]))
    places = np.argsort(ordered)[lanes]
    combined, numbers = np.unique(places << 32 | nesting.overflow, return_inverse=True)
    names = []
    for place, overflow in (divmod(both, 2**32) for both in combined.tolist()):
        key = keys[ordered[place]]
        names.append(lane_name(lane_names.get(key) or f"thread {key}", overflow))
    return replace(
        spans,
        lane=numbers.astype(np.int32),
        lane_name=text_column(numbers, names),
        depth=nesting.depth.astype(np.int32),
        children_ns=nesting.children_ns,
    )
