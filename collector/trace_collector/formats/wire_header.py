"""The JSON header of a batch. Unknown fields are ignored, so a client may add some."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from trace_collector.model import limits

Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARS)]
# Stored in SQL text columns, where Postgres allows no NUL.
Label = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
Args = Annotated[str, Field(max_length=limits.MAX_ARGS_CHARS)]
Small = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Time = Annotated[int, Field(gt=-(2**62), lt=2**62)]
LaneNumber = Annotated[int, Field(ge=0, lt=2**30)]
# Reporting every bad entry of a huge table would take far more memory than the table.
Table = Field(max_length=limits.MAX_DISTINCT_NAMES, fail_fast=True)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Device(_Strict):
    name: Label
    source: Literal["allocator", "process"]
    capacity_bytes: Count | None = None


class StreamDescription(_Strict):
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    role: Label = ""
    rank: Small = 0
    local_rank: Small | None = None
    world_size: Small | None = None
    restart_count: Annotated[int, Field(ge=0, lt=2**30)] = 0
    helper: bool = False
    host: Label | None = None
    pid: Count | None = None
    command: Annotated[list[Name], Field(max_length=256)] = []
    versions: Annotated[dict[Label, Label], Field(max_length=64)] = {}
    run_name: Label | None = None
    run_tags: Annotated[dict[Label, Label], Field(max_length=64)] = {}


class OpenSpan(_Strict):
    name: Name
    category: Name
    module: Name | None = None
    lane: LaneNumber
    lane_name: Name
    start_ns: Time
    depth: Small
    step: Annotated[int, Field(ge=-1, le=limits.MAX_STEP)]
    args: Args | None = None
    device: Device | None = None
    allocated_bytes: Count = 0
    reserved_bytes: Count = 0


class Overhead(_Strict):
    training_thread_ns: Count
    background_ns: Count
    detail: Label
    detail_stride: Count


class Header(_Strict):
    stream: StreamDescription
    seq: Count
    state: Literal["running", "finished", "failed", "terminated"]
    epoch_offset_ns: Time
    started_ns: Time
    cut_ns: Time
    gaps: Annotated[list[tuple[Time, Time, Count]], Field(max_length=256)] = []
    overhead: Overhead | None = None
    open_spans: Annotated[list[OpenSpan], Field(max_length=limits.MAX_OPEN_SPANS)] = []

    span_count: Count
    counter_count: Count
    sites: Annotated[list[tuple[Name, Name, Name | None]], Table]  # Name, category, module.
    lanes: Annotated[list[tuple[LaneNumber, Name]], Table]
    args: Annotated[list[Args | None], Table]
    devices: Annotated[list[Device | None], Field(max_length=256)]
    counter_names: Annotated[list[Name], Table]
