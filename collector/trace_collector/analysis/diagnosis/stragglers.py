"""Finds the ranks that work longer than their peers, and replays the steps without that.

A rank's work is its step less its waits for other ranks, so those who wait are never blamed.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trace_collector.analysis.diagnosis import culprits, series, wording
from trace_collector.analysis.diagnosis.case import Case, hosts_of
from trace_collector.analysis.diagnosis.cohorts import MIN_STEPS, Cohort, Matrix
from trace_collector.analysis.diagnosis.findings import (
    WARNING_COST,
    Finding,
    Pattern,
    StragglerEvidence,
)
from trace_collector.analysis.diagnosis.replay import time_saved
from trace_collector.model.tables import Ints, Mask

_WORK_PHASES = ("data", "forward", "backward", "optimizer", "other")
# The least cost worth a finding. Ranks that compute on one host's processors differ more by chance.
_MIN_COST, _MIN_COST_SHARING = 0.03, 0.07
_MIN_EXTRA_NS = 500_000
_SPIKE_JITTERS, _SPIKE_SHARE = 5.0, 0.15
_MIN_SPIKES, _MIN_ROTATING_SPIKES = 3, 6
_MIN_STEPS_AFTER_ONSET = 10
_TRACING_MARGIN = 1.5
_STARVED_SHARE, _FAST_SHARE = 0.15, 0.25
_MAX_LOCATED_APART = 4


@dataclass
class _Suspect:
    column: int
    slow: Mask
    is_constant: bool
    phase: str


def find(case: Case, cohort: Cohort) -> Iterator[Finding]:
    _note_starvation(case, cohort)
    for columns in cohort.peers:
        if len(columns) > 1:
            yield from _Peers(case, cohort, columns).findings()


def _note_starvation(case: Case, cohort: Cohort) -> None:
    shares = cohort.starved_ns.sum(axis=0) / np.maximum(cohort["dur_ns"].sum(axis=0), 1)
    if starved := [cohort.streams[column] for column in np.flatnonzero(shares > _STARVED_SHARE)]:
        who = wording.subject([stream.rank for stream in starved], cohort.role, "waited")
        who += case.in_attempt(starved[0])
        case.note(
            f"{who} for a processor for up to {wording.percent(shares.max())} of the time, on "
            f"{wording.names(hosts_of(starved)) or 'its host'}. No rank is blamed for that load."
        )


class _Peers:
    def __init__(self, case: Case, cohort: Cohort, columns: Ints) -> None:
        self._case, self._cohort, self._columns = case, cohort, columns
        self._streams = [cohort.streams[column] for column in columns]
        self._usable = cohort.is_ordinary
        self._busy = cohort["dur_ns"] - cohort["communication_ns"]
        self._work = np.maximum(self._busy - cohort.starved_ns, 0)
        self._pace = series.lower_median(self._work[:, columns])
        # Module spans take time, which is held against no rank that has them while a peer has not.
        tracing = cohort["tracing_ns"][:, columns]
        allowance = _TRACING_MARGIN * tracing * (tracing == 0).any(axis=1, keepdims=True)
        self._extra = self._work[:, columns] - self._pace[:, None] - allowance
        self._phases = {phase: cohort[f"{phase}_ns"][:, columns] for phase in _WORK_PHASES}
        self._phase_pace = {p: series.lower_median(times) for p, times in self._phases.items()}
        self._shares_host = cohort.timed_on == "host" and len(hosts_of(self._streams)) <= 1
        self._min_cost = _MIN_COST_SHARING if self._shares_host else _MIN_COST

    def findings(self) -> Iterator[Finding]:
        if self._usable.sum() < MIN_STEPS:
            ranks = wording.ranks((stream.rank for stream in self._streams), self._cohort.role)
            self._case.note(
                f"There is too little data to compare {ranks}: too few steps are alike."
            )
            return
        alike, found = defaultdict(list), list(self._suspects())
        constant = [suspect for suspect in found if suspect.is_constant]
        for suspect in found:
            # A few ranks may each have a fault of their own. Many at once have one in common.
            is_apart = suspect.is_constant and 1 < len(constant) <= _MAX_LOCATED_APART
            where = self._locate([suspect], self._cells(constant)).where if is_apart else None
            alike[suspect.phase, suspect.is_constant, where].append(suspect)
        groups = [self._without_bystanders(suspects) for suspects in alike.values()]
        groups = [group for group in groups if _pattern(group) is not None]
        for group in groups:
            others = [suspect for other in groups if other is not group for suspect in other]
            if finding := self._finding(group, self._cells(others)):
                yield finding
        self._note_fast_minority()

    def _note_fast_minority(self) -> None:
        saved = np.median(self._pace[:, None] - self._work[:, self._columns], axis=0)
        is_fast = saved > max(_FAST_SHARE * np.median(self._cohort.step_ns), _MIN_EXTRA_NS)
        if fast := [self._streams[column].rank for column in np.flatnonzero(is_fast)]:
            self._case.note(
                f"Most ranks work up to {wording.duration(saved.max())} longer in a step than "
                f"{wording.ranks(fast, self._cohort.role)}. Either they all straggle, or that is "
                "less work; the data cannot tell."
            )

    def _locate(self, suspects: list[_Suspect], also_slow: Mask) -> culprits.Culprit:
        slow, usual = self._cells(suspects), np.zeros(self._busy.shape, bool)
        usual[:, self._columns] = self._usable[:, None]
        usual &= ~(slow | also_slow)
        phase, extra_ns = suspects[0].phase, self._mean_extra(slow)
        return culprits.locate(self._case, self._cohort, phase, slow, usual, extra_ns)

    def _mean_extra(self, slow: Mask) -> float:
        return float(self._extra[slow[:, self._columns]].mean())

    def _cells(self, suspects: list[_Suspect]) -> Mask:
        slow = np.zeros(self._busy.shape, bool)
        for suspect in suspects:
            slow[:, self._columns[suspect.column]] = suspect.slow
        return slow

    def _suspects(self) -> Iterator[_Suspect]:
        usable, step_ns = self._usable, float(np.median(self._cohort.step_ns[self._usable]))
        least = max(self._min_cost * step_ns, _MIN_EXTRA_NS)
        spike = max(
            _SPIKE_JITTERS * series.jitter(self._pace[usable]), _SPIKE_SHARE * step_ns, least
        )
        extra, rows = self._extra[usable], np.flatnonzero(usable)
        is_often_slow = (extra > least).sum(axis=0) >= min(len(rows), _MIN_STEPS_AFTER_ONSET) / 2
        for column in np.flatnonzero(is_often_slow | (extra > spike).any(axis=0)).tolist():
            own, slow = extra[:, column], np.zeros(len(usable), bool)
            onset = 0 if _is_steady(own, least) else series.rise(own, 2, _MIN_STEPS_AFTER_ONSET)
            is_constant = onset is not None and _is_steady(own[onset:], least)
            slow[rows[onset:] if is_constant else rows[own > spike]] = True
            if slow.any():
                by_phase = self._extra_by_phase(slow, column)
                yield _Suspect(column, slow, is_constant, max(by_phase, key=by_phase.__getitem__))

    def _extra_by_phase(self, slow: Mask, column: int) -> dict[str, float]:
        return {
            phase: float(np.median(times[slow, column] - self._phase_pace[phase][slow]))
            for phase, times in self._phases.items()
        }

    def _finding(self, suspects: list[_Suspect], also_slow: Mask) -> Finding | None:
        cohort, slow, pattern = self._cohort, self._cells(suspects), _pattern(suspects)
        rows = np.flatnonzero(slow.any(axis=1))
        saved, saved_unstarved = (
            time_saved(cohort, self._columns, each, slow, also_slow)
            for each in (self._busy, self._work)
        )
        wall, wall_since = (
            max(cohort["dur_ns"][row:].sum(axis=0).max(), 1) for row in (0, rows[0])
        )
        cost = saved / wall
        # A rank that has turned slow for good matters, however long the run was before.
        lasting = min(saved, saved_unstarved) / (wall_since if pattern == "constant" else wall)
        if pattern is None or lasting < self._min_cost:
            return None
        culprit = self._locate(suspects, also_slow)
        if self._shares_host and not self._stands_out(suspects, culprit):
            return None
        guilty = [self._streams[suspect.column] for suspect in suspects]
        evidence = StragglerEvidence(
            pattern=pattern,
            hosts=hosts_of(guilty),
            peer_count=len(self._columns) - len(guilty),
            first_step=int(cohort.steps[rows[0]]),
            last_step=int(cohort.steps[rows[-1]]),
            slow_step_count=len(rows),
            compared_step_count=int(self._usable.sum()),
            extra_ns=round(self._mean_extra(slow)),
            mean_step_ns=round(cohort.step_ns.mean()),
            replayed_step_ns=round(cohort.step_ns.mean() * (1 - cost)),
            timed_on=cohort.timed_on,
        )
        detailed = np.flatnonzero((slow & (cohort["detailed"] > 0)).any(axis=1))
        example = int((detailed if len(detailed) else rows)[-1])
        ranks = [stream.rank for stream in guilty]
        has_onset = pattern == "constant" and rows[0] > np.flatnonzero(self._usable)[0]
        return Finding(
            kind="straggler",
            severity="warning" if max(cost, lasting) >= WARNING_COST else "info",
            ranks=ranks,
            role=cohort.role,
            attempt=guilty[0].attempt,
            phase=suspects[0].phase,
            where=culprit.where,
            cost_fraction=round(cost, 4),
            message=_message(ranks, cohort.role, evidence, culprit, cost, has_onset),
            evidence=evidence,
            **self._case.links(
                guilty,
                self._streams,
                *cohort.window(max(example - 1, 0), min(example + 1, len(cohort.steps) - 1)),
            ),
        )

    def _without_bystanders(self, suspects: list[_Suspect]) -> list[_Suspect]:
        """A rank that had a hiccup or two in the same phase is not guilty with the rest."""
        if suspects[0].is_constant:
            return suspects
        totals = [self._extra[suspect.slow, suspect.column].sum() for suspect in suspects]
        return [
            suspect
            for suspect, total in zip(suspects, totals, strict=True)
            if total > max(totals) / 3
        ]

    def _stands_out(self, suspects: list[_Suspect], culprit: culprits.Culprit) -> bool:
        """Whether it is more than a processor that is slower at everything."""
        if culprit.where is not None and culprit.ratio == 0:
            return True
        ratios = [
            (
                self._work[suspect.slow, self._columns[suspect.column]]
                / np.maximum(self._pace[suspect.slow], 1)
            )
            for suspect in suspects
        ]
        overall = float(np.median(np.concatenate(ratios)))
        phase, slow, column = suspects[0].phase, suspects[0].slow, suspects[0].column
        in_phase = 1 + self._extra_by_phase(slow, column)[phase] / max(
            np.median(self._phase_pace[phase][slow]), 1
        )
        return series.is_more_than_noise(overall, max(in_phase, culprit.ratio))


def _is_steady(extra: Matrix, least: float) -> bool:
    typical = np.median(extra)
    return bool(typical > least and np.quantile(extra, 0.2) > 0.3 * typical)


def _pattern(suspects: list[_Suspect]) -> Pattern | None:
    if suspects[0].is_constant:
        return "constant"
    slow_steps = np.any([suspect.slow for suspect in suspects], axis=0).sum()
    spikes = sum(int(suspect.slow.sum()) for suspect in suspects)
    if len(suspects) > 1 and slow_steps > 0.6 * spikes:
        # One hiccup on each rank is a pattern only if that fills a good part of the steps.
        recurs = spikes >= 2 * len(suspects) or slow_steps >= len(suspects[0].slow) / 3
        return "rotating" if spikes >= _MIN_ROTATING_SPIKES and recurs else None
    return "occasional" if slow_steps >= _MIN_SPIKES else None


def _message(
    ranks: list[int],
    role: str,
    evidence: StragglerEvidence,
    culprit: culprits.Culprit,
    cost: float,
    has_onset: bool,
) -> str:
    verbs = ("takes", "take turns to take" if evidence.pattern == "rotating" else "take")
    share = f"{evidence.slow_step_count:,} of {evidence.compared_step_count:,} steps"
    when = {
        "constant": f"every step from {evidence.first_step:,} on" if has_onset else "every step",
        "occasional": share,
        "rotating": share,
    }[evidence.pattern]
    return (
        f"{wording.subject(ranks, role, *verbs)} {wording.duration(evidence.extra_ns)} longer than "
        f"{'its' if len(ranks) == 1 else 'their'} peers in {when} ({evidence.pattern}), in "
        f"{culprit.text}. That costs {wording.percent(cost)} of the time."
    )
