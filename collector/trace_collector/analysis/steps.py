"""Each rank's finished steps."""

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from trace_collector.analysis.results import OfRank, Page, Paged, of_rank
from trace_collector.model.rollups import BY_STEP
from trace_collector.model.tables import values
from trace_collector.store.reading import RunView


class Step(OfRank):
    step: int
    start_ns: int
    dur_ns: int
    detailed: bool = Field(description="Whether all of the step has module spans")


class Steps(Paged):
    steps: list[Step]


class Coverage(BaseModel):
    """Which steps a total covers. Both count each rank's steps separately."""

    step_count: int
    detailed_step_count: int = Field(description="Module spans exist for these steps only")


def steps(view: RunView, page: Page) -> Steps:
    parts = list(view.rollups(BY_STEP))
    if not parts:
        return Steps(steps=[], total=0)
    table, streams = pa.concat_tables(parts), {stream.number: stream for stream in view.streams}
    places = np.zeros(max(streams) + 1, np.int64)
    places[list(streams)] = np.arange(len(streams))
    keys = (values(table, "start_ns"), places[values(table, "stream")], values(table, "step"))
    found = [
        Step(
            **of_rank(streams[row["stream"]]),
            step=row["step"],
            start_ns=row["start_ns"] - view.origin_ns,
            dur_ns=row["dur_ns"],
            detailed=row["detailed"],
        )
        for row in page.of_table(table.take(np.lexsort(keys)))
    ]
    return Steps(steps=found, total=len(table))


def coverage(view: RunView) -> Coverage:
    total = detailed = 0
    for part in view.rollups(BY_STEP):
        total += len(part)
        detailed += int(values(part, "detailed").sum())
    return Coverage(step_count=total, detailed_step_count=detailed)
