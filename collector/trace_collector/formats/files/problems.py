"""What was repaired in a file, or left out of it."""

from collections import Counter
from collections.abc import Mapping

CUT_SHORT = "file{s} {were} cut short, and read up to there"
DAMAGED = "damaged event{s} {were} left out"


class Problems(Counter[str]):
    """Counts by a phrase in which `{s}` and `{were}` follow the count."""

    # Also true of a file that is valid as it is, such as an array without its closing bracket.
    is_unfinished = False

    def add(self, phrase: str, count: object = 1) -> None:
        if count:
            self[phrase] += int(count)  # type: ignore[call-overload]

    def cut_short(self) -> None:
        self[CUT_SHORT], self.is_unfinished = 1, True


def sentences(counts: Mapping[str, int]) -> list[str]:
    return [
        f"{count:,} {phrase}".replace("{s}", "s" * (count != 1)).replace(
            "{were}", "was" if count == 1 else "were"
        )
        for phrase, count in sorted(counts.items())
        if count
    ]
