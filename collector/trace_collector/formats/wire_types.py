"""The kinds of value in a batch's JSON sections."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from trace_collector.model import limits

Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARS)]
# Stored in SQL text columns, where Postgres allows no NUL.
Label = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
Args = Annotated[str, Field(max_length=limits.MAX_ARGS_CHARS)]
Small = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Time = Annotated[int, Field(gt=-(2**62), lt=2**62)]
Step = Annotated[int, Field(ge=-1, le=limits.MAX_STEP)]
StreamId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
LaneNumber = Annotated[int, Field(ge=0, lt=2**30)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
