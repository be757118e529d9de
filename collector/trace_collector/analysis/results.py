"""What many results have in common: naming a rank, and paging."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from trace_collector.model.runs import Stream

Item = TypeVar("Item")


class OfRank(BaseModel):
    rank: int
    role: str
    attempt: int
    helper: bool = Field(description="A process that works for the rank, such as a loader's worker")


def of_rank(stream: Stream) -> dict[str, Any]:
    return {name: getattr(stream, name) for name in OfRank.model_fields}


class Paged(BaseModel):
    total: int = Field(description="The length of the list before `limit` and `offset`")


@dataclass(frozen=True)
class Page:
    limit: int | None
    offset: int = 0

    def of(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.offset :][: self.limit]

    def of_table(self, table: Any) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = table.slice(
            min(self.offset, len(table)), self.limit
        ).to_pylist()
        return rows
