"""Routes for memory."""

from typing import Any

from fastapi import APIRouter

from trace_collector.analysis import memory, totals
from trace_collector.api.csv_tables import ALSO_CSV, TableFormat, as_csv
from trace_collector.api.parameters import Points, ThePage, TheView

router = APIRouter(prefix="/runs/{run_id}/memory", tags=["memory"])


@router.get("")
def get_peaks(view: TheView, page: ThePage) -> memory.MemoryPeaks:
    """Return each device's peak, and the spans that were open then."""
    return memory.peaks(view, page)


@router.get("/curve")
def get_curve(view: TheView, page: ThePage, points: Points = 1000) -> memory.MemoryCurves:
    """Return each device's memory over time, thinned so that its peaks remain."""
    return memory.curves(view, points, page)


@router.get("/modules", response_model=totals.ModuleMemory, responses=ALSO_CSV)
def get_modules(
    view: TheView,
    page: ThePage,
    sort: totals.MemorySort = "kept_bytes",
    output: TableFormat = "json",
) -> Any:
    """Return the memory that each module's forward and backward keeps, and its peak."""
    result = totals.module_memory(view, sort, page)
    if output == "csv":
        return as_csv(result.rows, totals.ModuleMemoryRow, f"{view.run.id}-memory")
    return result
