"""Works out depth and children's time for spans that arrive with only a start and a duration."""

import heapq
from collections import deque
from dataclasses import dataclass

import numpy as np

from trace_collector.model.tables import Ints, group_starts

# How many overflow lanes are searched for a span's parent, which bounds the time for each span.
_LANES_SEARCHED = 16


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
        result.overflow[order[rows]], depth[rows], parents = _nest_with_overflow(
            start[rows], end[rows]
        )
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


def _nest_with_overflow(start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    ends = end.tolist()
    stacks: list[list[int]] = []
    recent: deque[int] = deque(maxlen=_LANES_SEARCHED)
    busy_until: list[tuple[int, int]] = []
    free: list[int] = []
    placed = []
    for row, begin in enumerate(start.tolist()):
        parent, lane = -1, -1
        for candidate in (0, *recent) if stacks else ():
            stack = stacks[candidate]
            while stack and ends[stack[-1]] <= begin:
                stack.pop()
            if stack and ends[stack[-1]] >= ends[row] and stack[-1] > parent:
                parent, lane = stack[-1], candidate
        if parent < 0:
            while busy_until and busy_until[0][0] <= begin:
                heapq.heappush(free, heapq.heappop(busy_until)[1])
            lane = heapq.heappop(free) if free else len(stacks)
            stacks[lane : lane + 1] = [[]]
            heapq.heappush(busy_until, (ends[row], lane))
            if lane not in recent:
                recent.append(lane)
        placed.append((lane, len(stacks[lane]), parent))
        stacks[lane].append(row)
    overflow, depth, parents = np.array(placed, np.int64).T
    return overflow, depth, parents
