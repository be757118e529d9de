"""Puts the application together."""

import contextlib
from collections.abc import AsyncIterator
from importlib import metadata

import anyio.to_thread
from fastapi import Depends, FastAPI

from trace_collector.api import guard, ingest, memory, pages, problems, runs, timing, trace
from trace_collector.api.intake import Intake
from trace_collector.settings import Settings
from trace_collector.store.database import READ_CONNECTIONS
from trace_collector.store.store import Store


def create_app(settings: Settings, store: Store) -> FastAPI:
    """The application takes `store` over, and closes it when it shuts down."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # More reads at once would only use more memory and take the processor from ingest.
        anyio.to_thread.current_default_thread_limiter().total_tokens = READ_CONNECTIONS
        store.sealer.start()
        with contextlib.closing(store), contextlib.closing(Intake()) as app.state.intake:
            yield

    app = FastAPI(
        title="Trace Collector",
        version=metadata.version("trace-collector"),
        lifespan=lifespan,
        responses=problems.DOCUMENTED,
        docs_url=None,  # Those pages load scripts from other hosts, and clusters are often closed.
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.settings, app.state.store = settings, store
    for resource in (ingest, runs, trace, timing, memory):
        app.include_router(resource.router, dependencies=[Depends(guard.require_token)])
    app.include_router(pages.router)
    app.add_middleware(guard.SameOriginOnly, settings=settings)
    problems.install(app)
    return app
