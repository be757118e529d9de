"""How often each action ran, and for how long."""

from trace_client.cli import display

_MAX_ACTIONS = 1000
_OTHERS = "(other actions)"


class ActionTimes:
    def __init__(self) -> None:
        self._totals: dict[str, list[int]] = {}

    def add(self, action: str, duration_ns: int) -> None:
        if (totals := self._totals.get(action)) is None:
            name = action if len(self._totals) < _MAX_ACTIONS else _OTHERS
            totals = self._totals.setdefault(name, [0, 0])
        totals[0] += 1
        totals[1] += duration_ns

    def as_text(self, row_limit: int) -> str:
        longest = sorted(self._totals.items(), key=lambda item: -item[1][1])[: row_limit or None]
        rows = [
            (action, f"{calls:,}", display.duration(total / calls), display.duration(total))
            for action, (calls, total) in longest
        ]
        return display.table(("Action", "Calls", "Mean", "Total"), rows) if rows else ""
