"""The route that compares."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query

from trace_collector.analysis.diff import calls, changes
from trace_collector.api.csv_tables import ALSO_CSV, TableFormat, as_csv, in_format
from trace_collector.api.parameters import RUN_ID, TheFilters, ThePage, TheStore, filters_named
from trace_collector.model.selection import Filters

router = APIRouter(tags=["profiler"])

_Run = Annotated[str, Query(pattern=RUN_ID)]
_Table = Literal["phases", "modules", "spans", "memory", "operators"]


@router.get("/diff", response_model=changes.Diff, responses=ALSO_CSV)
def get_diff(
    base: _Run,
    other: _Run,
    of_both: TheFilters,
    of_base: Annotated[Filters, Depends(filters_named("base_"))],
    of_other: Annotated[Filters, Depends(filters_named("other_"))],
    store: TheStore,
    page: ThePage,
    node: Annotated[str, Query(pattern=r"^0(-[0-9]{1,9}){0,64}$")] = calls.ROOT,
    output: TableFormat = "json",
    table: Annotated[_Table, Query(description="For CSV")] = "phases",
) -> Any:
    """Compare two runs, or two ranks, windows or ranges of steps of one."""
    sides = (
        store.view(run, _joined(of_both, own)) for run, own in ((base, of_base), (other, of_other))
    )
    result, filename = changes.diff(next(sides), next(sides), node, page), f"diff-{table}"
    if output == "csv" and table == "operators":
        return as_csv(result.tree.operators if result.tree else [], calls.OperatorChange, filename)
    return in_format(output, result, table, filename)


def _joined(common: Filters, own: Filters) -> Filters:
    if own.has_window:
        common = replace(common, start_ns=None, end_ns=None, last_ns=None)
    return replace(
        common, **{name: value for name, value in vars(own).items() if value is not None}
    )
