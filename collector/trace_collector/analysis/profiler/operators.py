"""Operators' times, by name, by input shapes and by call stack."""

from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from trace_collector.analysis.results import Page, Paged, in_order, share
from trace_collector.model import record_rollups
from trace_collector.model.tables import values
from trace_collector.store.reading import RunView

OperatorGrouping = Literal["name", "shape"]
OperatorSort = Literal[
    "device_self_ns", "device_total_ns", "host_self_ns", "host_total_ns", "calls", "name"
]


class OperatorTimes(BaseModel):
    name: str
    calls: int
    host_total_ns: int
    host_self_ns: int = Field(description="Without its children and its runtime calls")
    device_total_ns: int
    device_self_ns: int = Field(description="The device's work that it launched itself")
    tensor_core_eligible: bool
    tensor_core_total_fraction: float = Field(description="Of the device time. On Ascend: AI Core")
    tensor_core_self_fraction: float


class OperatorRow(OperatorTimes):
    shapes: str | None = Field(description="As in `[[32, 64], []]`, when grouped by shape")


class StackRow(OperatorTimes):
    stack: list[str] = Field(description="The innermost frame first")


class Operators(Paged):
    rows: list[OperatorRow]


class Stacks(Paged):
    rows: list[StackRow]


def operators(
    view: RunView, group_by: OperatorGrouping, sort: OperatorSort | None, page: Page
) -> Operators:
    totals, keys = record_rollups.OPERATORS, ("name", "shapes")[: 1 + (group_by == "shape")]
    table = _sorted(totals.combine(view.rollups(totals.rollup), keys), sort, *keys)
    rows = [OperatorRow(**_fields({"shapes": None} | row)) for row in page.of_table(table)]
    return Operators(rows=rows, total=len(table))


def stacks(
    view: RunView, name: str | None, shapes: str | None, sort: OperatorSort | None, page: Page
) -> Stacks:
    totals, wanted = record_rollups.STACKS, pc.field("stack").is_valid()
    for column, value in (("name", name), ("shapes", shapes)):
        if value is not None:
            wanted &= pc.field(column) == value
    parts = (part.filter(wanted) for part in view.rollups(totals.rollup))
    table = _sorted(totals.combine(parts, ("name", "stack")), sort, "name", "stack")
    rows = [
        StackRow(**_fields(row) | {"stack": row["stack"].split(";")})
        for row in page.of_table(table)
    ]
    return Stacks(rows=rows, total=len(table))


def _sorted(table: pa.Table, sort: OperatorSort | None, *ties: str) -> pa.Table:
    usual = "device_self_ns" if values(table, "device_self_ns").any() else "host_self_ns"
    return in_order(table, sort or usual, *ties)


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    return row | {
        f"tensor_core_{how}_fraction": share(row[f"tensor_core_{how}_ns"], row[f"device_{how}_ns"])
        for how in ("total", "self")
    }
