"""Runs every check, and puts the worst finding first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import get_args

from trace_collector.analysis.diagnosis import (
    cohorts,
    goodput,
    hangs,
    leaks,
    pipelines,
    regressions,
    slowdowns,
    stragglers,
)
from trace_collector.analysis.diagnosis.case import Case
from trace_collector.analysis.diagnosis.deaths import Deaths
from trace_collector.analysis.diagnosis.findings import Diagnosis, Finding, Severity
from trace_collector.model import ranges
from trace_collector.model.runs import Stream
from trace_collector.model.selection import Filters
from trace_collector.model.status import run_status
from trace_collector.model.worlds import worlds
from trace_collector.store.reading import RunView


def diagnose(view: RunView) -> Diagnosis:
    """A filter on ranks only picks findings, since each rank is judged by its peers."""
    filters, status = view.filters, run_status(view.all_streams)
    if not view.streams:
        return Diagnosis(
            status=status, findings=[], notes=[], attempts=[], goodput=None, paces=[], pipelines=[]
        )
    case = Case(view if filters.ranks is None else view.again(replace(filters, ranks=None)))
    is_whole = replace(filters, ranks=None, role=None) == Filters()
    whole = case if is_whole else Case(view.again(Filters(role=filters.role)))
    attempts = goodput.attempts(whole)
    findings, described, paces = [], [], []
    for world in worlds(view.all_streams):
        for finding in _failures(case, world):
            cost = goodput.cost_of_failure(attempts, finding.attempt) * (
                finding.severity == "critical"
            )
            findings.append(finding.model_copy(update={"cost_fraction": cost}))
    for world in worlds(case.view.streams):
        findings += _in_window(leaks.find(case, world), next(iter(world.values())))
    for cohort in cohorts.cohorts(case):
        paces.append(cohort.pace())
        slow = list(stragglers.find(case, cohort))
        found = [*slow, *slowdowns.input_bound(case, cohort), *regressions.find(case, cohort, slow)]
        slowdowns.note_garbage_collection(case, cohort)
        if pipeline := pipelines.describe(cohort):
            described.append(pipeline)
            found += pipelines.imbalance(case, cohort, pipeline)
        findings += _in_window(found, cohort.streams[0])
    shown = [each for each in attempts if filters.attempt in (None, each.attempt)]
    wanted = [finding for finding in findings if _is_wanted(finding, filters)]
    return Diagnosis(
        status=status,
        findings=sorted(wanted, key=_badness),
        notes=list(dict.fromkeys(case.notes + whole.notes)),
        attempts=shown,
        goodput=goodput.overall(shown),
        paces=paces,
        pipelines=described,
    )


def _in_window(findings: Iterable[Finding], like: Stream) -> list[Finding]:
    return [finding.model_copy(update={"window": like.window}) for finding in findings]


def _failures(case: Case, world: dict[int, Stream]) -> Iterator[Finding]:
    deaths = Deaths(case, world)
    hung: set[int] = set()
    for finding in hangs.find(case, world, deaths.timed_out_ns):
        hung.update(finding.ranks, getattr(finding.evidence, "waiting_ranks", ()))
        yield finding
    yield from deaths.findings(hung)


def _is_wanted(finding: Finding, filters: Filters) -> bool:
    picked = filters.ranks
    return (
        filters.role in (None, finding.role)
        and filters.attempt in (None, finding.attempt)
        and (
            not (picked and finding.ranks) or any(ranges.contains(picked, r) for r in finding.ranks)
        )
    )


def _badness(finding: Finding) -> tuple[int, int, float]:
    """Failures stay in the order in which they were found, which puts a cause before its effect."""
    cost = 0 if finding.severity == "critical" else finding.cost_fraction
    return get_args(Severity).index(finding.severity), -finding.attempt, -cost
