"""Describes each hang: who is missing from what, and where every rank stands."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from trace_collector.analysis.diagnosis import wording
from trace_collector.analysis.diagnosis.case import Case, hosts_of, last_heard
from trace_collector.analysis.diagnosis.crashes import error_of
from trace_collector.analysis.diagnosis.findings import (
    AwaitedCollective,
    Finding,
    HangEvidence,
    StackGroup,
)
from trace_collector.model.clocks import corrected
from trace_collector.model.hangs import Hang, Position, find_hangs, is_overdue
from trace_collector.model.runs import Stream
from trace_collector.model.worlds import members

_MAX_STACK_GROUPS = 32


def find(case: Case, world: dict[int, Stream], timed_out_ns: int | None) -> Iterator[Finding]:
    hangs = find_hangs(world, timed_out_ns)
    for hang in hangs:
        if hang.cause != "dead":
            yield from _finding(case, world, hang, timed_out_ns)
    idle = [s for s in world.values() if s.status == "running" and is_overdue(s)]
    if idle and not hangs:
        stall = idle[0].stall or {}
        who = wording.subject([stream.rank for stream in idle], idle[0].role, "has", "have")
        silent_ns = last_heard(idle[0]) - corrected(idle[0], stall["since_ns"])
        reason = "nothing is under way" if stall["activity"] == "idle" else "others make progress"
        place = f", at {stall['line']}" if stall["line"] else ""
        lasted = wording.duration(silent_ns)
        case.note(f"{who} done nothing for {lasted}{place}. That is no hang: {reason}.")


def _finding(
    case: Case, world: dict[int, Stream], hang: Hang, timed_out_ns: int | None
) -> Iterator[Finding]:
    guilty = [world[rank] for rank in hang.culprits if rank in world]
    involved = guilty + [world[rank] for rank in hang.waiters]
    stalls = {stream.rank: _stall_at(stream, timed_out_ns) for stream in involved}
    starts = [corrected(s, stall["since_ns"]) for s in involved if (stall := stalls[s.rank])]
    starts += [corrected(world[rank], at["start_ns"]) for rank, at in hang.positions.items()]
    end = timed_out_ns or max(last_heard(stream) for stream in involved)
    start = min([*starts, end])
    if not case.is_in_window(start, end):
        return
    stall = (stalls[guilty[0].rank] if guilty else None) or {}
    evidence = HangEvidence(
        stalled_ns=end - start,
        timed_out=timed_out_ns is not None,
        collective=_collective(hang.awaited),
        waiting_ranks=hang.waiters,
        hosts=hosts_of(guilty),
        stacks=_stack_groups(case, involved, stalls, hang),
    )
    yield Finding(
        kind="hang",
        severity="critical",
        ranks=hang.culprits,
        role=involved[0].role,
        attempt=involved[0].attempt,
        phase=stall.get("phase") if not stall.get("holds_interpreter_lock") else None,
        where=stall.get("module") or stall.get("line"),
        cost_fraction=0.0,
        message=_who_waits_for_whom(hang, involved[0].role, evidence)
        + _whereabouts(hang, guilty, stall, evidence.timed_out),
        evidence=evidence,
        **case.links_up_to(involved[: len(guilty) or 1], involved, start, end),
    )


def _stall_at(stream: Stream, instant_ns: int | None) -> dict[str, Any] | None:
    current = stream.stall and stream.stall | {"threads": stream.details.get("stacks", [])}
    earlier = stream.details.get("last_stall")
    if instant_ns is None:
        return current
    # The last stack of a rank that has failed is that of its exit, unless it had been hanging.
    is_exit = stream.state == "failed" and not is_overdue(stream)
    for stall in (None if is_exit else current, earlier):
        if stall and corrected(stream, stall["since_ns"]) <= instant_ns <= _until(stream, stall):
            return stall
    return None


def _until(stream: Stream, stall: dict[str, Any]) -> int:
    return corrected(stream, stall["until_ns"]) if "until_ns" in stall else 2**63


def _stack_groups(
    case: Case, involved: list[Stream], stalls: dict[int, dict[str, Any] | None], hang: Hang
) -> list[StackGroup]:
    alike, waiters = defaultdict(list), set(hang.waiters)
    for stream in involved:
        threads = (stalls[stream.rank] or {}).get("threads") or [{"stack": []}]
        stack, error = threads[0]["stack"], stream.details.get("error")
        if error and error["is_from_peer"] and stream.rank in waiters:
            stack = error["stack"]
        alike[tuple(stack), stream.rank in waiters].append(stream)
    groups = []
    for (stack, _), streams in list(alike.items())[:_MAX_STACK_GROUPS]:
        stall = stalls[streams[0].rank] or {}
        groups.append(
            StackGroup(
                ranks=[stream.rank for stream in streams],
                stack=list(stack),
                open_spans=case.open_spans(streams[0]),
                waiting_in=_collective(hang.positions.get(streams[0].rank)),
                holds_interpreter_lock=stall.get("holds_interpreter_lock", False),
                other_threads={
                    each["name"]: each["stack"] for each in stall.get("threads", [])[1:]
                },
            )
        )
    return groups


def _collective(position: Position | None) -> AwaitedCollective | None:
    return None if position is None else AwaitedCollective(**position, members=position["ranks"])


def _named(position: Position) -> str:
    if position["group"] == position["op"]:
        return str(position["op"])
    among = wording.ranks(members(position["ranks"]))
    return f"{position['op']} number {position['seq']:,} among {among}"


def _who_waits_for_whom(hang: Hang, role: str, evidence: HangEvidence) -> str:
    lasted = wording.duration(evidence.stalled_ns)
    inside = set(members(hang.awaited["ranks"])) if hang.awaited else set()
    direct = [rank for rank in hang.waiters if rank in inside] or hang.waiters
    verb = "has waited" if len(direct) == 1 else "have waited"
    wait = f"waited {lasted}, until the timeout" if evidence.timed_out else f"{verb} {lasted}"
    waiting = f"{wording.ranks(direct)} {wait}"
    if indirect := set(hang.waiters) - set(direct):
        waiting += f", which holds up {wording.ranks(indirect)}"
    awaited = _named(hang.awaited) if hang.awaited else "a collective"
    if hang.cause == "all_entered":
        advice = "No rank is missing, so look at the network and the devices."
        return f"Every member has entered {awaited}, and {waiting}. {advice}"
    if hang.cause == "stuck":
        who = wording.subject(hang.culprits, role, "has", "have")
        queued = " All have entered the collectives that their devices may be stuck in."
        return f"{who} made no progress for {lasted}.{queued if hang.positions else ''}"
    if hang.cause == "absent":
        who = wording.subject(hang.culprits, role, "never entered")
        return f"{who} {awaited}, in which {waiting}."
    who = wording.subject(hang.culprits, role, "entered")
    if not hang.waiters:
        ops = wording.names([f"{at['op']} on rank {rank}" for rank, at in hang.positions.items()])
        return (
            f"{who} calls that do not match ({ops}), and have waited for each other for {lasted}."
        )
    own = _named(hang.positions[hang.culprits[0]])
    return f"{who} {own} instead of {awaited}, in which {waiting}."


def _whereabouts(hang: Hang, guilty: list[Stream], stall: dict[str, Any], timed_out: bool) -> str:
    if not guilty:
        return (
            f" Nothing has been heard from {wording.ranks(hang.culprits)}." if hang.culprits else ""
        )
    stream, error = guilty[0], error_of(guilty[0])
    who = "It" if len(hang.culprits) == 1 else f"Rank {stream.rank}"
    raised = ""
    if error is not None and not error.is_from_peer:
        raised = f" Before that it raised {error.summary}{error.place}."
    if stream.state == "finished":
        return f" {who} has exited.{raised}"
    place = [f"in {wording.module(stall['module'])}"] if stall.get("module") else []
    place += [f"at {stall['line']}"] if stall.get("line") else []
    if stall.get("holds_interpreter_lock"):
        place.append("in a call that holds the interpreter lock")
    if timed_out and not place:
        return f" {who} was still making progress, so the timeout may be too short.{raised}"
    verb = "is" if stream.status == "hung" else "was"
    return f" {who} {verb} {', '.join(place)}.{raised}" if place else raised
