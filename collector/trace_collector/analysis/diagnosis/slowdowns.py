"""What holds all ranks up alike: waiting for data, and garbage collection."""

from collections.abc import Iterator

import numpy as np

from trace_collector.analysis.diagnosis import series, wording
from trace_collector.analysis.diagnosis.case import Case
from trace_collector.analysis.diagnosis.cohorts import MIN_STEPS, Cohort
from trace_collector.analysis.diagnosis.findings import (
    WARNING_COST,
    Finding,
    InputEvidence,
)

_MIN_DATA_SHARE, _MIN_DATA_NS = 0.08, 1_500_000
_MIN_GC_SHARE = 0.10


def input_bound(case: Case, cohort: Cohort) -> Iterator[Finding]:
    """What most peers wait counts here. What a few wait beyond that makes them stragglers."""
    rows = np.flatnonzero(cohort.is_ordinary)
    if len(rows) < MIN_STEPS:
        return
    waits = cohort["data_ns"][rows]
    shared = max((series.lower_median(waits[:, columns]) for columns in cohort.peers), key=np.sum)
    step_ns = cohort.step_ns[rows]
    share = float(shared.sum() / max(step_ns.sum(), 1))
    # One wait, as for an epoch's workers to start, is not a habit.
    without_longest = (shared.sum() - shared.max()) / max(step_ns.sum() - shared.max(), 1)
    if without_longest < _MIN_DATA_SHARE or shared.mean() < _MIN_DATA_NS:
        return
    example = int(rows[np.argsort(shared)[len(rows) * 9 // 10]])
    cost = float(shared.sum() / max(cohort.step_ns.sum(), 1))
    yield Finding(
        kind="input_bound",
        severity="warning" if cost >= WARNING_COST else "info",
        ranks=[],
        role=cohort.role,
        attempt=cohort.streams[0].attempt,
        phase="data",
        where="data",
        cost_fraction=round(cost, 4),
        message=(
            f"The job waits for data {wording.percent(share)} of the time: "
            f"{wording.duration(shared.mean())} of a {wording.duration(step_ns.mean())} step. "
            "More loader workers, prefetching or faster storage would hide that."
        ),
        evidence=InputEvidence(
            data_fraction=round(share, 4),
            data_ns=round(shared.mean()),
            mean_step_ns=round(step_ns.mean()),
        ),
        **case.links(
            cohort.streams[:1], cohort.streams, *cohort.window(max(example - 2, 0), example)
        ),
    )


def note_garbage_collection(case: Case, cohort: Cohort) -> None:
    collecting = series.lower_median(cohort["gc_ns"])
    share = np.sort(collecting)[:-2].sum() / max(cohort.step_ns.sum(), 1)  # Two could be chance.
    if share >= _MIN_GC_SHARE:
        case.note(
            f"Python's garbage collection takes over {wording.percent(share)} of the time"
            f"{case.in_attempt(cohort.streams[0])}. Calling gc.freeze() after setting up may help."
        )
