"""Ranks, times and sizes as they read in a sentence."""

from collections.abc import Iterable

from trace_collector.model import ranges

_MAX_RANGES = 8
_MAX_NAMES = 4
_MAX_QUOTE_CHARS = 200


def ranks(numbers: Iterable[int], role: str = "") -> str:
    found = ranges.of(numbers)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in found]
    more = sum(last - first + 1 for first, last in found[_MAX_RANGES:])
    noun = "rank" if len(found) == 1 and found[0][0] == found[0][1] else "ranks"
    listed = ", ".join(parts[:_MAX_RANGES]) + (f" and {more:,} more" if more else "")
    return f"{noun} {listed}" + (f" of {role}" if role else "")


def subject(numbers: list[int], role: str, verb: str, plural: str | None = None) -> str:
    """Begin a sentence, as in `Ranks 0-3 are`."""
    named = ranks(numbers, role)
    return f"R{named[1:]} {plural if plural and len(numbers) > 1 else verb}"


def consequences(numbers: list[int]) -> str:
    return f" {subject(numbers, '', 'stopped')} because of that." if numbers else ""


def names(every: list[str]) -> str:
    more = len(every) - _MAX_NAMES
    return ", ".join(every[:_MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def duration(nanoseconds: float) -> str:
    for unit, size, limit in (
        ("µs", 1e3, 999.5),
        ("ms", 1e6, 999.5),
        ("s", 1e9, 120),
        ("min", 6e10, 120),
    ):
        if abs(nanoseconds) < limit * size:
            return f"{_rounded(nanoseconds / size)} {unit}"
    return f"{_rounded(nanoseconds / 3.6e12)} h"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1000:
            break
        count /= 1024 if unit != "TiB" else 1
    return f"{_rounded(count)} {unit}"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.0f} %"


def module(path: str) -> str:
    return f"module {path}" if path else "the model's own code"


def quoted_error(kind: str, message: str) -> str:
    line = message.strip().partition("\n")[0]
    cut = line if len(line) <= _MAX_QUOTE_CHARS else f"{line[:_MAX_QUOTE_CHARS]}…"
    return f"{kind}: {cut}" if cut else kind


def _rounded(number: float) -> str:
    return f"{number:.0f}" if abs(number) >= 9.95 else f"{number:.1f}".removesuffix(".0")
