"""Runs the application under uvicorn."""

import contextlib
import gc
import ipaddress
import logging
import socket

import uvicorn

from trace_collector.api.app import create_app
from trace_collector.errors import Unavailable
from trace_collector.settings import Settings
from trace_collector.store.store import Store

log = logging.getLogger("trace_collector")


def serve(settings: Settings) -> None:
    _allow_many_connections()
    with _listen(settings.host, settings.port) as listener:
        store = Store(settings.database)
        address, port = listener.getsockname()[:2]
        if settings.token is None and not ipaddress.ip_address(address).is_loopback:
            log.warning(
                "listening on %s with no token: whoever can reach it can read, write and delete "
                "runs. Set TRACE_COLLECTOR_TOKEN",
                address,
            )
        if settings.logdir and not settings.logdir.exists():
            log.warning("the log folder %s does not exist yet; it is watched for", settings.logdir)
        config = uvicorn.Config(
            create_app(settings, store),
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # Longer than clients keep a connection, so reuse cannot race.
            timeout_graceful_shutdown=4,
        )
        gc.freeze()  # Or every full collection would walk all that was imported.
        host = f"[{address}]" if ":" in address else address
        log.info("listening on http://%s:%d, storing in %s", host, port, store.database)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise Unavailable(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """Each rank keeps a connection open, and the usual soft limit is 1,024 files."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
