"""Works out depth and children's time for spans that arrive with only a start and a duration."""

import heapq
from array import array
from collections import deque
from dataclasses import dataclass

import numpy as np

from trace_collector.model.forest import NONE, Rows, each_row
from trace_collector.model.tables import Ints, group_starts

# How many overflow lanes are searched for a span's parent, which bounds the time for each span.
_LANES_SEARCHED = 16
_ROWS_AS_ARRAYS = 1_000_000


@dataclass(frozen=True)
class Nesting:
    # 0 for most. A span that partly overlaps another of its lane moves to overflow lane 1, 2, ...
    overflow: Ints
    depth: Ints
    children_ns: Ints


def nest(lanes: Ints, starts: Ints, durations: Ints) -> Nesting:
    """Of two identical spans, the earlier in the input is the parent."""
    count, order = len(starts), np.lexsort((-durations, starts, lanes))
    result = Nesting(*(np.zeros(count, np.int64) for _ in range(3)))
    firsts = group_starts(lanes[order])
    stops = np.append(firsts[1:], count)[: len(firsts)]
    lane = np.repeat(np.arange(len(firsts)), stops - firsts)
    # Lanes are laid end to end on one axis, so that one pass serves them all.
    _, places = np.unique(np.concatenate([starts, starts + durations]), return_inverse=True)
    start, end = (half[order] + lane * 2 * count for half in np.split(places, 2))
    depth, parent = _nest_strictly(start, end)
    for crossed in np.unique(lane[(end > end[parent]) & (depth > 0)]).tolist():
        rows = slice(firsts[crossed], stops[crossed])
        result.overflow[order[rows]], depth[rows], parents = nest_lane(start[rows], end[rows])
        parent[rows] = parents + rows.start
    result.depth[order] = depth
    np.add.at(result.children_ns, order[parent[depth > 0]], durations[order][depth > 0])
    return result


def _nest_strictly(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """On each lane, right up to and including the first span that outlasts its parent."""
    position, lasts = np.arange(len(start)), end > start
    begun: Ints = np.cumsum(lasts) - lasts
    depth = begun - np.searchsorted(np.sort(end[lasts]), start, side="right")
    if not lasts.any():
        return depth, position
    # The parent is the latest earlier span one level up.
    candidates = np.sort(depth[lasts] * len(start) + position[lasts])
    found = np.searchsorted(candidates, (depth - 1) * len(start) + position) - 1
    return depth, candidates[found] % len(start)


def nest_one_lane(start: Ints, end: Ints) -> tuple[Rows, Rows, Rows]:
    """As `nest_lane`, but without its loop where no span crosses another and memory allows."""
    if len(start) <= _ROWS_AS_ARRAYS:
        depth, parent = _nest_strictly(start, end)
        if not ((end > end[parent]) & (depth > 0)).any():
            return np.zeros(len(start), np.int32), depth, np.where(depth > 0, parent, NONE)
    return nest_lane(start, end)


def nest_lane(start: Ints, end: Ints) -> tuple[Rows, Rows, Rows]:
    """Return the overflow lane, depth and parent of one lane's spans, sorted by start and falling
    end. A span follows its parent to an overflow lane."""
    stacks: list[list[tuple[int, int]]] = [[]]  # Each open span's end and row.
    in_use: deque[int] = deque(maxlen=_LANES_SEARCHED)
    busy_until: list[tuple[int, int]] = []
    free: list[int] = []
    overflow, depths, parents = array("i"), array("i"), array("i")
    for row, (begin, finish) in enumerate(each_row(start, end)):
        parent, lane = NONE, 0
        for candidate in (0, *in_use) if in_use else (0,):
            stack = stacks[candidate]
            while stack and stack[-1][0] <= begin:
                stack.pop()
            if not stack:
                if candidate:
                    in_use.remove(candidate)
            elif stack[-1][0] >= finish and stack[-1][1] > parent:
                parent, lane = stack[-1][1], candidate
        if parent == NONE and stacks[0]:
            while busy_until and busy_until[0][0] <= begin:
                heapq.heappush(free, heapq.heappop(busy_until)[1])
            lane = heapq.heappop(free) if free else len(stacks)
            stacks[lane : lane + 1] = [[]]
            heapq.heappush(busy_until, (finish, lane))
            in_use.append(lane)
        overflow.append(lane)
        depths.append(len(stacks[lane]))
        parents.append(parent)
        stacks[lane].append((finish, row))
    return np.asarray(overflow), np.asarray(depths), np.asarray(parents)


def lane_name(name: str, overflow: int) -> str:
    return f"{name} (overlapping {overflow})" if overflow else name
