"""Describes the ranks that went silent first, and what they were last seen doing."""

from collections.abc import Iterator

import numpy as np

from trace_collector.analysis.diagnosis import wording
from trace_collector.analysis.diagnosis.case import (
    HEARTBEAT_NS,
    Case,
    device_of,
    hosts_of,
    last_heard,
)
from trace_collector.analysis.diagnosis.crashes import Error, error_of
from trace_collector.analysis.diagnosis.findings import Finding, LostEvidence, LostRank, OpenSpan
from trace_collector.model import rollups
from trace_collector.model.runs import Stream
from trace_collector.model.tables import PHASES, values

_RANKS_DESCRIBED = 8
_LAST_READINGS_NS = 10 * 10**9
_NEARLY_FULL = 0.9


def finding(case: Case, silent: list[Stream], everyone: list[Stream]) -> Iterator[Finding]:
    silent = sorted(silent, key=last_heard)
    first, since = silent[0], last_heard(silent[0])
    # Those that were still heard from well after the first went with the job.
    together = [stream for stream in silent if last_heard(stream) < since + HEARTBEAT_NS]
    if not case.is_in_window(since, last_heard(together[-1])):
        return
    described = [_describe(case, stream) for stream in together[:_RANKS_DESCRIBED]]
    ranks = sorted(stream.rank for stream in together)
    stopped = [stream for stream in everyone if stream.status in ("failed", "hung", "lost")]
    own_errors = {e.stream.rank for e in map(error_of, stopped) if e and not e.is_from_peer}
    caused = sorted({stream.rank for stream in stopped} - set(ranks) - own_errors)
    spans = [span for span in described[0].open_spans if span.name != "step"]
    innermost = spans[-1] if spans else None
    hosts = wording.names(hosts_of(together)) or "an unknown host"
    yield Finding(
        kind="lost",
        severity="critical",
        ranks=ranks,
        role=first.role,
        attempt=first.attempt,
        phase=next((span.name for span in reversed(spans) if span.name in PHASES), None),
        where=(innermost.module or innermost.name) if innermost else None,
        cost_fraction=0.0,
        message=(
            f"{wording.subject(ranks, first.role, 'went silent')} on {hosts}, as after SIGKILL, a "
            f"crash in C or the loss of a node.{_last_seen(described[0], innermost)}"
            f"{wording.consequences(caused)}"
        ),
        evidence=LostEvidence(lost=described, caused_ranks=caused),
        **case.links_up_to(together, everyone, since, since + HEARTBEAT_NS),
    )


def never_heard(
    case: Case, ranks: list[int], missed: Error, caused: list[int]
) -> Iterator[Finding]:
    """`missed` is the first error that says that a peer has gone."""
    witness, when = missed.stream, missed.time_ns
    if case.is_in_window(when, when):
        who = wording.subject(ranks, witness.role, "was", "were")
        yield Finding(
            kind="lost",
            severity="critical",
            ranks=ranks,
            role=witness.role,
            attempt=witness.attempt,
            phase=None,
            where=None,
            cost_fraction=0.0,
            message=f"{who} gone before sending anything.{wording.consequences(caused)}",
            evidence=LostEvidence(lost=[], caused_ranks=caused),
            **case.links_up_to([witness], [], when, when + HEARTBEAT_NS),
        )


def _last_seen(rank: LostRank, span: OpenSpan | None) -> str:
    seen = (
        [] if span is None else [f"in {wording.module(span.module) if span.module else span.name}"]
    )
    seen += [f"with {wording.size(rank.allocated_bytes)} in use"] if rank.allocated_bytes else []
    text = f" Its last report had rank {rank.rank} {', '.join(seen)}." if seen else ""
    if rank.capacity_bytes and (rank.allocated_bytes or 0) > _NEARLY_FULL * rank.capacity_bytes:
        text += " Memory was nearly full, so it may have been killed for that."
    return text


def _describe(case: Case, stream: Stream) -> LostRank:
    return LostRank(
        rank=stream.rank,
        host=stream.host,
        last_heard_ns=last_heard(stream) - case.view.origin_ns,
        open_spans=case.open_spans(stream),
        allocated_bytes=_last_reading(case, stream) or None,
        capacity_bytes=device_of(stream).get("capacity_bytes"),
    )


def _last_reading(case: Case, stream: Stream) -> int:
    at_step_ends = values(case.steps_of(stream), "allocated_bytes")
    latest = (0, int(at_step_ends[at_step_ends > 0][-1]) if at_step_ends.any() else 0)
    start = last_heard(stream) - _LAST_READINGS_NS - case.view.origin_ns
    for spans in case.narrowed([stream], start_ns=start).spans(rollups.MEMORY_COLUMNS):
        own = spans.filter(values(spans, "stream") == stream.number)
        if len(readings := rollups.memory_readings(own, None)):
            row = np.argmax(times := values(readings, "time_ns"))
            latest = max(latest, (int(times[row]), int(values(readings, "allocated")[row])))
    return latest[1]
