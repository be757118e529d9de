"""Routes that hold no data, and so need no token: the hand-over page, its files, and health."""

import html
from importlib import metadata, resources
from string import Template
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel

from trace_collector.api.parameters import RunId, TheFilters, TheStore
from trace_collector.settings import Settings

router = APIRouter(tags=["pages"])

_UI = resources.files("trace_collector") / "ui"
_MEDIA_TYPES = {"open.js": "text/javascript", "open.css": "text/css"}
_VERSION = metadata.version("trace-collector")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    service: Literal["trace-collector"] = "trace-collector"
    version: str
    time_ns: int


@router.get("/healthz")
async def get_health(store: TheStore) -> Health:
    """Say that the process is alive, and what the collector's clock reads."""
    return Health(version=_VERSION, time_ns=store.database.now_ns())


@router.get("/runs/{run_id}/open", response_class=HTMLResponse)
def open_in_perfetto(run_id: RunId, _: TheFilters, store: TheStore, request: Request) -> Response:
    """A page that hands the trace, with the same filters, to Perfetto."""
    settings: Settings = request.app.state.settings
    if settings.token is None:  # With a token, even whether a run exists is private.
        store.run(run_id)
    page = Template((_UI / "open.html").read_text("utf-8")).substitute(
        run=html.escape(run_id), perfetto=html.escape(settings.perfetto_url)
    )
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})


@router.get("/ui/{name}", include_in_schema=False)
def get_file(name: Literal["open.js", "open.css"]) -> Response:
    return Response((_UI / name).read_bytes(), media_type=_MEDIA_TYPES[name])


@router.get("/", include_in_schema=False)
async def get_root() -> Response:
    return RedirectResponse("runs")
