"""What slows all ranks alike: waiting for data, and a job that has become slower."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_collector.analysis.diagnosis import culprits, series, wording
from trace_collector.analysis.diagnosis.case import Case
from trace_collector.analysis.diagnosis.cohorts import MIN_STEPS, Cohort
from trace_collector.analysis.diagnosis.findings import (
    Finding,
    InputEvidence,
    RegressionEvidence,
    StragglerEvidence,
)
from trace_collector.model.tables import PHASES

_MIN_DATA_SHARE, _MIN_DATA_NS = 0.08, 1_500_000
_MIN_SLOWDOWN, _MIN_SLOWDOWN_NS = 1.10, 1_000_000
_STEPS_BEFORE, _STEPS_AFTER = 6, 8
_WARNING_COST = 0.10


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
        severity="warning" if cost >= _WARNING_COST else "info",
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


def regression(case: Case, cohort: Cohort, stragglers: Sequence[Finding]) -> Iterator[Finding]:
    rows = np.flatnonzero(cohort.is_ordinary)
    step_ns = cohort.step_ns[rows]
    onset = series.rise(step_ns, _STEPS_BEFORE, _STEPS_AFTER)
    if onset is None:
        return
    before, after = float(np.median(step_ns[:onset])), float(np.median(step_ns[onset:]))
    if after < max(before * _MIN_SLOWDOWN, before + _MIN_SLOWDOWN_NS):
        return
    step = int(cohort.steps[rows[onset]])
    change = f"At step {step:,} the step time went from {wording.duration(before)} to "
    change += wording.duration(after)
    starved = cohort.starved_ns.max(axis=1)[rows]
    if np.median(starved[onset:]) - np.median(starved[:onset]) > 0.4 * (after - before):
        case.note(f"{change}, as other work took the host's processors.")
        return
    typical = {phase: np.median(cohort[f"{phase}_ns"][rows], axis=1) for phase in PHASES}
    usual = {phase: float(np.median(times[:onset])) for phase, times in typical.items()}
    changes = {
        phase: float(np.median(times[onset:])) - usual[phase] for phase, times in typical.items()
    }
    cost = (after - before) * (len(rows) - onset) / max(cohort.step_ns.sum(), 1)
    if cause := next(
        (each for each in stragglers if _began_with(each, step, after - before)), None
    ):
        phase, where, cost = cause.phase or "other", cause.where, min(cost, cause.cost_fraction)
        reason = f"when {wording.ranks(cause.ranks, cause.role)} began to straggle"
    else:
        phase = max(changes, key=changes.__getitem__)
        slow, earlier = (np.zeros((len(cohort.steps), len(cohort.streams)), bool) for _ in range(2))
        slow[rows[onset:]], earlier[rows[:onset]] = True, True
        culprit = culprits.locate(case, cohort, phase, slow, earlier, after - before)
        local = max(1 + changes[phase] / max(usual[phase], 1), culprit.ratio)
        is_named = culprit.where is not None and culprit.ratio == 0 and phase != "data"
        if cohort.timed_on == "host" and not (
            is_named or series.is_more_than_noise(after / before, local)
        ):
            case.note(f"{change}, in all of its parts alike, as when a processor slows down.")
            return
        where, reason = culprit.where, f"with the time going to {culprit.text}"
    yield Finding(
        kind="regression",
        severity="warning" if cause is None and 1 - before / after >= _WARNING_COST else "info",
        ranks=[],
        role=cohort.role,
        attempt=cohort.streams[0].attempt,
        phase=phase,
        where=where,
        cost_fraction=round(min(cost, 1.0), 4),
        message=f"{change}, {reason}.",
        evidence=RegressionEvidence(
            step=step,
            before_ns=round(before),
            after_ns=round(after),
            phase_changes_ns={name: round(each) for name, each in changes.items()},
        ),
        **case.links(
            cohort.streams[:1], cohort.streams, *cohort.window(rows[onset - 2], rows[onset + 6])
        ),
    )


def _began_with(straggler: Finding, step: int, extra_ns: float) -> bool:
    evidence = straggler.evidence
    return (
        isinstance(evidence, StragglerEvidence)
        and abs(evidence.first_step - step) <= _STEPS_AFTER
        and evidence.extra_ns > extra_ns / 2
    )
