"""A pipeline's stages do different work by design, so their differences blame no rank."""

from collections.abc import Iterator

import numpy as np

from trace_collector.analysis.diagnosis import wording
from trace_collector.analysis.diagnosis.case import Case
from trace_collector.analysis.diagnosis.cohorts import Cohort
from trace_collector.analysis.diagnosis.findings import Finding, Pipeline, Stage

_MIN_IMBALANCE = 0.10


def describe(cohort: Cohort) -> Pipeline | None:
    numbers, rows = np.unique(cohort.stages).tolist(), cohort.is_ordinary
    if len(numbers) < 2 or not rows.any():
        return None
    waiting = cohort["communication_ns"][rows].mean(axis=0)
    busy, step_ns = (
        cohort["dur_ns"][rows].mean(axis=0) - waiting,
        max(cohort.step_ns[rows].mean(), 1),
    )
    stages = []
    for number in numbers:
        columns = np.flatnonzero(cohort.stages == number)
        typical = columns[np.argsort(busy[columns])[(len(columns) - 1) // 2]]  # Not a straggler.
        ranks = [cohort.streams[column].rank for column in columns]
        stages.append(
            Stage(
                stage=number,
                ranks=ranks,
                busy_ns=round(busy[typical]),
                waiting_ns=round(waiting[typical]),
            )
        )
    loads = [stage.busy_ns for stage in stages]
    return Pipeline(
        role=cohort.role,
        attempt=cohort.streams[0].attempt,
        mean_step_ns=round(step_ns),
        stages=stages,
        bubble_fraction=round(max(1 - busy.max() / step_ns, 0), 4),
        imbalance_fraction=round(min((max(loads) - np.mean(loads)) / step_ns, 1), 4),
    )


def imbalance(case: Case, cohort: Cohort, pipeline: Pipeline) -> Iterator[Finding]:
    if pipeline.imbalance_fraction < _MIN_IMBALANCE:
        return
    lightest, *_, heaviest = sorted(pipeline.stages, key=lambda stage: stage.busy_ns)
    last = len(cohort.steps) - 1
    yield Finding(
        kind="stage_imbalance",
        severity="info",
        ranks=[],
        role=pipeline.role,
        attempt=pipeline.attempt,
        phase=None,
        where=f"stage {heaviest.stage}",
        cost_fraction=pipeline.imbalance_fraction,
        message=(
            f"Pipeline stage {heaviest.stage} works {wording.duration(heaviest.busy_ns)} in a "
            f"step, and stage {lightest.stage} {wording.duration(lightest.busy_ns)}. Even stages "
            f"would save {wording.percent(pipeline.imbalance_fraction)} of the time; the bubble "
            "takes another "
            f"{wording.percent(pipeline.bubble_fraction)}."
        ),
        evidence=pipeline,
        **case.links(cohort.streams[:1], cohort.streams, *cohort.window(last - 1, last)),
    )
