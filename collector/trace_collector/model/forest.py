"""Trees of many nodes, held as arrays in which each node names its parent's row."""

import itertools
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from trace_collector.model.tables import Ints, Mask, group_starts

Rows = npt.NDArray[Any]

NONE, CROSSING = -1, -2
_ROWS_AS_OBJECTS = 65_536


def by_lane(lanes: Rows) -> Iterator[tuple[int, slice]]:
    """`lanes` is sorted."""
    for first, stop in itertools.pairwise([*group_starts(lanes).tolist(), len(lanes)]):
        yield int(lanes[first]), slice(first, stop)


def each_row(*columns: Rows) -> Iterator[tuple[Any, ...]]:
    """Yield the rows as Python's numbers, of which only a few exist at a time."""
    return itertools.chain.from_iterable(
        zip(*(column[first : first + _ROWS_AS_OBJECTS].tolist() for column in columns), strict=True)
        for first in range(0, len(columns[0]), _ROWS_AS_OBJECTS)
    )


def parents_by_time(lanes: Rows, starts: Ints, ends: Ints) -> Rows:
    """Nest rows sorted by lane, start and falling end. One that outlasts its parent is CROSSING,
    and is nobody's parent."""
    found = array("i")
    for _, rows in by_lane(lanes):
        stack: list[tuple[int, int]] = []
        parent, parent_end = NONE, 2**63
        for row, (start, end) in enumerate(each_row(starts[rows], ends[rows]), rows.start):
            while parent_end <= start:
                parent, parent_end = stack.pop()
            if end > parent_end:
                found.append(CROSSING)
                continue
            found.append(parent)
            stack.append((parent, parent_end))
            parent, parent_end = row, end
    return np.frombuffer(found, np.int32)


def innermost(
    lanes: Rows, starts: Ints, ends: Ints, parents: Rows, at_lanes: Rows, times: Ints
) -> Rows:
    """Return the deepest row that is open at each time. Rows are as `parents_by_time` has them."""
    found = np.full(len(times), NONE, np.int32)
    order = np.argsort(at_lanes, kind="stable")
    asked = {lane: order[rows] for lane, rows in by_lane(at_lanes[order])}
    for lane, rows in by_lane(lanes):
        if lane not in asked:
            continue
        lasts = (ends[rows] > starts[rows]) & (parents[rows] != CROSSING)
        if not len(kept := (np.flatnonzero(lasts) + rows.start).astype(np.int32)):
            continue
        time = times[asked[lane]]
        begun = np.searchsorted(starts[kept], time, side="right")
        closing = kept[::-1][np.argsort(ends[kept][::-1], kind="stable")]  # The inner one first.
        ended = np.searchsorted(ends[closing], time, side="right")
        # Whichever happened last decides: a row began, or one gave way to its parent.
        opened, closed = kept[begun - 1], closing[ended - 1]
        has_just_begun = (ended == 0) | (starts[opened] >= ends[closed])
        found[asked[lane]] = np.where(
            begun == 0, NONE, np.where(has_just_begun, opened, parents[closed])
        )
    return found


def nearest(parents: Rows, wanted: Mask) -> Rows:
    """Return each row if it is wanted, else its nearest wanted ancestor."""
    found = np.where(wanted, np.arange(len(parents), dtype=np.int32), parents)
    rows = np.flatnonzero(~wanted & (found >= 0))
    while len(rows := rows[(found[rows] >= 0) & ~wanted[found[rows]]]):
        found[rows] = found[found[rows]]
    return found


def pick(cells: Rows, rows: Rows, default: Any = NONE) -> Rows:
    """Return `cells[rows]`, and `default` where there is no row."""
    if not len(cells):
        return np.full(len(rows), default, cells.dtype)
    return np.where(rows >= 0, cells[np.maximum(rows, 0)], default).astype(cells.dtype, copy=False)


def depths(parents: Rows) -> Rows:
    depth, above = (parents >= 0).astype(np.int32), parents.copy()
    while (is_open := above >= 0).any():
        depth += pick(depth, above, 0)
        above[is_open] = above[above[is_open]]
    return depth


def levels(depth: Rows) -> list[Rows]:
    """Return the rows at each depth, the roots first."""
    order = np.argsort(depth, kind="stable").astype(np.int32)
    return np.split(order, np.cumsum(np.bincount(depth))[:-1])


def preorder(parents: Rows, by_depth: list[Rows]) -> tuple[Rows, Rows]:
    """Return each row's place when parents come just before their descendants, and the size of
    its subtree. Siblings keep the order that they have in `by_depth`."""
    size, place = np.ones(len(parents), np.int32), np.zeros(len(parents), np.int32)
    for rows in by_depth[:0:-1]:
        np.add.at(size, parents[rows], size[rows])
    for rows in by_depth:
        rows = rows[np.argsort(parents[rows], kind="stable")]
        before = np.cumsum(size[rows], dtype=np.int32) - size[rows]
        firsts = group_starts(parents[rows])
        before -= np.repeat(before[firsts], np.diff(firsts, append=len(rows)))
        place[rows] = pick(place, parents[rows]) + 1 + before
    return place, size


class Sums:
    """Amounts that a few nodes have, added up over ranges of nodes."""

    def __init__(self, nodes: Rows, amounts: Rows) -> None:
        order = np.argsort(nodes, kind="stable")
        self._nodes = nodes[order]
        self._running = np.append(0, np.cumsum(amounts[order], dtype=np.int64))

    def over(self, firsts: Rows, sizes: Rows | int = 1) -> Ints:
        firsts = firsts.astype(self._nodes.dtype)  # Or all nodes would be converted instead.
        low, high = (np.searchsorted(self._nodes, edge) for edge in (firsts, firsts + sizes))
        total: Ints = self._running[high] - self._running[low]
        return total
