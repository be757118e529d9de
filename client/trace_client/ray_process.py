"""What Ray knows of this process, if the program uses it."""

import atexit
import contextlib
import sys
import time
from dataclasses import dataclass
from typing import Any

from trace_client.launchers import digest
from trace_client.probes.patching import Function, Patch
from trace_client.values import text

# An idle worker cuts a batch within a quarter of a second.
_LINGER_SECONDS = 0.75
_shutdown_patch: Patch | None = None


@dataclass(frozen=True)
class RayProcess:
    run_id: str
    role: str
    is_worker: bool
    address: str


def current() -> RayProcess | None:
    with contextlib.suppress(Exception):  # Ray may be half imported, or shutting down.
        if (ray := sys.modules.get("ray")) is None or not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        is_worker, role = context.worker.mode == ray.WORKER_MODE, "driver"
        if is_worker:
            actor = context.worker.actors.get(context.worker.actor_id)
            role = "task" if actor is None else _class_name(actor)
        # Job ids begin again in each cluster.
        run_id = f"ray-{digest(context.worker.node.session_name, context.get_job_id())}"
        return RayProcess(run_id, text(role, 128), is_worker, text(ray.util.get_node_ip_address()))
    return None


def linger_at_shutdown() -> None:
    """Ray kills a driver's workers as it leaves, so it gives them a moment to send first."""
    global _shutdown_patch
    if _shutdown_patch is None and hasattr(ray := sys.modules.get("ray"), "shutdown"):
        _shutdown_patch = Patch(ray, "shutdown", _after_lingering)
        _shutdown_patch.apply()
        atexit.register(_linger)  # This runs before Ray's own, which was registered earlier.


def _after_lingering(shutdown: Function) -> Function:
    def shut_down(*args: Any, **kwargs: Any) -> Any:
        _linger()
        return shutdown(*args, **kwargs)

    return shut_down


def _linger() -> None:
    if (process := current()) is not None and not process.is_worker:
        time.sleep(_LINGER_SECONDS)


def _class_name(actor: object) -> str:
    """Ray derives a class of its own from the program's."""
    return str(getattr(actor, "__ray_actor_class__", type(actor)).__name__)
