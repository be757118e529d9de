"""The route that takes a profiler's file."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request

from trace_collector.analysis.imported import ImportedFile, imported_files
from trace_collector.api.intake import Intake
from trace_collector.api.parameters import Role, RunId, TheStore
from trace_collector.imports.importer import Importer
from trace_collector.imports.job import Job
from trace_collector.model.limits import MAX_RANK

router = APIRouter(tags=["ingest"])

_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_NAME_HELP = "The file's name, which may say its worker and rank, and never decides its format"


class ImportReceipt(ImportedFile):
    duplicate: bool


@router.post(
    "/runs/{run_id}/imports", openapi_extra={"requestBody": {"required": True, "content": _BINARY}}
)
async def post_import(
    run_id: RunId,
    request: Request,
    store: TheStore,
    name: Annotated[
        str, Query(max_length=4096, pattern=r"^[^\x00]*$", description=_NAME_HELP)
    ] = "",
    rank: Annotated[
        int | None, Query(ge=0, le=MAX_RANK, description="Overrides the file's")
    ] = None,
    role: Role = "",
) -> ImportReceipt:
    """Import one file, or an Ascend worker's folder as a tar archive, and reply once it can be
    queried. Importing it again changes nothing."""
    intake: Intake = request.app.state.intake
    importer: Importer = request.app.state.importer
    async with intake.file(request) as file:
        job = Job(run_id, name, rank, role)
        outcome = await asyncio.wrap_future(importer.submit(job, [(name, file)]))
    _, streams = await asyncio.to_thread(store.run, run_id)
    ids = {stream.id for stream in outcome.streams}
    stored = [stream for stream in streams if stream.id in ids] or outcome.streams
    return ImportReceipt(**dict(imported_files(stored)[0]), duplicate=outcome.is_duplicate)
