"""What a diagnosis consists of."""

from typing import Literal

from pydantic import BaseModel, Field

from trace_collector.analysis.steps import Phases, TimedOn
from trace_collector.model.runs import Status

Kind = Literal[
    "hang",
    "oom",
    "crash",
    "lost",
    "straggler",
    "input_bound",
    "regression",
    "leak",
    "stage_imbalance",
]
Severity = Literal["critical", "warning", "info"]
# A slowdown that costs this much is a warning.
WARNING_COST = 0.10
Pattern = Literal["constant", "occasional", "rotating"]


class OperatorDifference(BaseModel):
    """Means per step."""

    name: str
    timed_on: TimedOn
    extra_ns: int
    self_ns: int
    peer_self_ns: int
    calls: float
    peer_calls: float


class OperatorEvidence(BaseModel):
    window: int = Field(description="That of the capture")
    rank: int
    peer_rank: int
    rows: list[OperatorDifference] = Field(description="Those that take longer, the worst first")


class StragglerEvidence(BaseModel):
    pattern: Pattern
    hosts: list[str]
    peer_count: int
    peer_ranks: list[int] = Field(description="The first few that keep pace")
    first_step: int
    last_step: int
    slow_step_count: int
    compared_step_count: int
    extra_ns: int = Field(description="How much longer than its peers it works, in a slow step")
    mean_step_ns: int
    replayed_step_ns: int = Field(description="The mean step, had it kept its peers' pace")
    timed_on: TimedOn
    operators: OperatorEvidence | None = Field(description="If a capture has it and a peer")


class OpenSpan(BaseModel):
    name: str
    module: str | None
    step: int | None
    start_ns: int


class AwaitedCollective(BaseModel):
    op: str
    group: str
    members: str
    seq: int


class StackGroup(BaseModel):
    """Ranks whose training threads have the same stack. The rest is that of the first."""

    ranks: list[int]
    stack: list[str] = Field(description="Outermost first")
    open_spans: list[OpenSpan]
    waiting_in: AwaitedCollective | None
    holds_interpreter_lock: bool
    other_threads: dict[str, list[str]]


class HangEvidence(BaseModel):
    stalled_ns: int
    timed_out: bool = Field(description="Whether it ended in a collective's timeout")
    collective: AwaitedCollective | None
    waiting_ranks: list[int]
    hosts: list[str]
    stacks: list[StackGroup] = Field(description="The guilty ranks come first")


class ModuleBytes(BaseModel):
    module: str
    bytes: int


class MemoryHeld(BaseModel):
    """What held the device's memory when it ran out. A part that is unknown is null."""

    device: str | None
    requested_bytes: int | None
    capacity_bytes: int | None
    allocated_bytes: int | None
    parameters_bytes: int | None
    gradients_bytes: int | None
    optimizer_state_bytes: int | None
    activations_bytes: int | None
    activations: list[ModuleBytes] = Field(description="What each module's forward had kept")
    activations_step: int | None = Field(description="The detailed step that those are from")
    other_bytes: int | None
    fragmentation_bytes: int | None = Field(description="Reserved, and not allocated")


class CrashEvidence(BaseModel):
    host: str | None
    time_ns: int
    step: int | None
    error: str | None
    line: str | None
    traceback: str | None
    caused_ranks: list[int] = Field(description="Ranks that failed, or were ended, because of it")
    other_failed_ranks: list[int] = Field(description="Ranks with a later error of their own")
    memory: MemoryHeld | None = None


class LostRank(BaseModel):
    rank: int
    host: str | None
    last_heard_ns: int
    open_spans: list[OpenSpan]
    allocated_bytes: int | None
    capacity_bytes: int | None


class LostEvidence(BaseModel):
    lost: list[LostRank] = Field(description="The first few, in the order that they went silent")
    caused_ranks: list[int]


class LeakEvidence(BaseModel):
    bytes_per_step: int
    first_step: int
    last_step: int
    grown_bytes: int
    holder: str | None = Field(description="The attribute or variable that the tensors are in")
    steps_left: int | None = Field(description="Until the device is full, at this rate")


class InputEvidence(BaseModel):
    data_fraction: float
    data_ns: int = Field(description="The mean wait in a step")
    mean_step_ns: int


class RegressionEvidence(BaseModel):
    step: int = Field(description="The first slow step")
    before_ns: int
    after_ns: int
    phase_changes_ns: dict[str, int]


class Stage(BaseModel):
    stage: int
    ranks: list[int]
    busy_ns: int
    waiting_ns: int


class Pipeline(BaseModel):
    role: str
    attempt: int
    mean_step_ns: int
    stages: list[Stage]
    bubble_fraction: float = Field(description="The share in which even the busiest stage waits")
    imbalance_fraction: float = Field(description="The share that even stages would save")


Evidence = (
    StragglerEvidence
    | HangEvidence
    | CrashEvidence
    | LostEvidence
    | LeakEvidence
    | InputEvidence
    | RegressionEvidence
    | Pipeline
)


class Finding(BaseModel):
    kind: Kind
    severity: Severity
    ranks: list[int] = Field(description="The guilty, never those who wait for them")
    role: str
    attempt: int
    window: int | None = Field(None, description="The profiling window, for imports")
    phase: str | None
    where: str | None = Field(description="A module's path, a span, or `file:line`")
    cost_fraction: float = Field(description="The share of wall time that a fix would save")
    message: str
    trace_url: str = Field(description="The window that shows it, from the collector's address")
    open_url: str = Field(description="The page that opens that window in Perfetto")
    evidence: Evidence


class TimeSpent(BaseModel):
    """Nanoseconds that add up to the wall time."""

    useful_ns: int = 0
    startup_ns: int = Field(0, description="Before the first step")
    redone_ns: int = Field(0, description="Steps that a later attempt did again")
    checkpoint_ns: int = 0
    compile_ns: int = 0
    unfinished_ns: int = Field(0, description="In no finished step: a hang, a failure, the exit")
    downtime_ns: int = Field(0, description="Until the next attempt began")


class Goodput(BaseModel):
    goodput: float = Field(description="The time in useful steps, over wall time")
    wall_ns: int
    useful_step_count: int
    spent: TimeSpent


class Attempt(Goodput):
    attempt: int
    status: Status
    start_ns: int
    end_ns: int
    first_step: int | None
    last_step: int | None


class Pace(BaseModel):
    """The mean step of ranks that wait for each other, after warm-up."""

    role: str
    attempt: int
    window: int | None
    ranks: list[int]
    step_count: int
    mean_step_ns: int
    phases: Phases
    timed_on: TimedOn


class Diagnosis(BaseModel):
    status: Status
    findings: list[Finding] = Field(description="Worst first")
    notes: list[str] = Field(description="What could not be told, and why")
    attempts: list[Attempt]
    goodput: Goodput | None
    paces: list[Pace]
    pipelines: list[Pipeline]
