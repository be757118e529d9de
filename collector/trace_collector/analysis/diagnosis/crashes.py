"""Describes the rank that failed first: by an exception, for lack of memory, or by leaving."""

from dataclasses import dataclass
from typing import Any

from trace_collector.analysis.diagnosis import out_of_memory, wording
from trace_collector.analysis.diagnosis.case import Case, last_heard
from trace_collector.analysis.diagnosis.findings import CrashEvidence, Finding, MemoryHeld
from trace_collector.formats.wire_reports import Phase
from trace_collector.model.clocks import corrected
from trace_collector.model.runs import Stream


@dataclass(frozen=True)
class Error:
    """The last exception that a stream has reported, with its time on the collector's clock."""

    stream: Stream
    type: str
    message: str
    stack: list[str]
    traceback: str | None
    time_ns: int
    step: int
    phase: Phase
    module: str | None
    line: str | None
    memory: dict[str, Any] | None
    fatal: bool
    method: str | None
    is_timeout: bool
    is_from_peer: bool

    @property
    def summary(self) -> str:
        return wording.quoted_error(self.type, self.message)

    @property
    def place(self) -> str:
        parts = [f"in step {self.step:,}"] if self.step >= 0 else []
        parts += [] if self.module is None else [f"in {wording.module(self.module)}"]
        parts += [f"at {self.line}"] if self.line else []
        return f" {', '.join(parts)}" if parts else ""


@dataclass(frozen=True)
class Aftermath:
    caused: list[int]
    failed_later: list[int]


def error_of(stream: Stream) -> Error | None:
    if (said := stream.details.get("error")) is None:
        return None
    return Error(stream, **said | {"time_ns": corrected(stream, said["time_ns"])})


def finding(
    case: Case,
    stream: Stream,
    error: Error | None,
    aftermath: Aftermath,
    links: dict[str, Any],
    *,
    has_left: bool,
) -> Finding:
    memory = None
    if error is not None and error.memory is not None:
        memory = out_of_memory.held(
            case, stream, error.memory, error.message, error.step, error.phase
        )
    message = _what_happened(stream, error, memory, has_left)
    if later := aftermath.failed_later:
        own = ("had an error of its own", "had errors of their own")
        message += f" {wording.subject(later, '', *own)} after that."
    return Finding(
        kind="crash" if memory is None else "oom",
        severity="info" if stream.status == "running" else "critical",
        ranks=[stream.rank],
        role=stream.role,
        attempt=stream.attempt,
        phase=error.phase if error else None,
        where=(error.module or error.line) if error else None,
        cost_fraction=0.0,
        message=message + wording.consequences(aftermath.caused),
        evidence=CrashEvidence(
            host=stream.host,
            time_ns=(error.time_ns if error else last_heard(stream)) - case.view.origin_ns,
            step=error.step if error and error.step >= 0 else None,
            error=error.summary if error else None,
            line=error.line if error else None,
            traceback=(error.traceback or "\n".join([*error.stack, error.summary]))
            if error
            else None,
            caused_ranks=aftermath.caused,
            other_failed_ranks=aftermath.failed_later,
            memory=memory,
        ),
        **links,
    )


def _what_happened(
    stream: Stream, error: Error | None, memory: MemoryHeld | None, has_left: bool
) -> str:
    who = wording.subject([stream.rank], stream.role, f"on {stream.host or 'an unknown host'}")
    if error is not None and memory is not None:
        asked = memory.requested_bytes
        request = f", asking for {wording.size(asked)}" if asked else ""
        survival = "" if error.fatal else " It caught the error, and has finished no step since."
        held = out_of_memory.in_words(memory)
        return f"{who} ran out of memory{error.place}{request}.{held}{survival}"
    if error is not None and not has_left:
        return f"{who} failed{error.place}: {error.summary.rstrip('.')}."
    how = "was ended by SIGTERM" if stream.state == "terminated" else "exited"
    caught = f" It had caught {error.summary}{error.place}." if error else ""
    return f"{who} {how} while others needed it.{caught}"
