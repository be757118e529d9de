"""Pairs begin and end marks into spans, also when they arrive in different requests."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple


class Mark(NamedTuple):
    lane: str
    time_ns: int
    is_begin: bool
    name: str  # An end may have none.
    category: str
    args: dict[str, Any]


def pair(marks: Iterable[Mark]) -> tuple[list[tuple[Mark, Mark]], list[Mark]]:
    """Return the begins with their ends, outer before inner, and the marks still unmatched.

    An end closes the latest open begin of its name on its lane, or the latest of any name if it
    has none. Marks at the same instant keep the order in which they were given.
    """
    ordered = sorted(marks, key=lambda mark: mark.time_ns)
    ends: dict[int, Mark] = {}
    stray: set[int] = set()
    open_begins: defaultdict[tuple[str, str | None], list[int]] = defaultdict(list)
    for index, mark in enumerate(ordered):
        if mark.is_begin:
            open_begins[mark.lane, None].append(index)
            open_begins[mark.lane, mark.name].append(index)
            continue
        candidates = open_begins[mark.lane, mark.name or None]
        while candidates and candidates[-1] in ends:
            candidates.pop()
        if candidates:
            ends[candidates.pop()] = mark
        else:
            stray.add(index)
    unmatched = [
        mark for i, mark in enumerate(ordered) if i in stray or (mark.is_begin and i not in ends)
    ]
    return [(ordered[index], ends[index]) for index in sorted(ends)], unmatched
