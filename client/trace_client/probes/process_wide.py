"""The probes that belong to no model. They are on while anything is watched, and in every rank."""

import sys
from collections.abc import Callable

import torch

from trace_client import layout, session, steps
from trace_client.compiling import hide_from_compiler
from trace_client.messages import describe, warn_once
from trace_client.probes import holders, interruptions, memory
from trace_client.recorder import Recorder

_is_watching = False
_state: object = None


def refresh(is_watching: bool | None = None) -> None:
    """This is cheap unless something has changed, such as the modules that are imported."""
    global _is_watching, _state
    if is_watching is not None:
        _is_watching = is_watching
    recorder = session.recorder
    is_on = recorder is not None and (_is_watching or session.is_distributed())
    has_collectives = bool(is_on and recorder and "collectives" not in recorder.disabled)
    if (is_on, has_collectives, len(sys.modules)) == _state:
        return
    with session.lock:
        guard("checkpoint and compile", lambda: interruptions.enable(is_on))
        if torch.distributed.is_available():
            guard("collective", lambda: _enable_collectives(has_collectives))
        if is_on != (_end_step in steps.end_listeners):
            (steps.end_listeners.append if is_on else steps.end_listeners.remove)(_end_step)
        hide_from_compiler()
        _state = (is_on, has_collectives, len(sys.modules))


def guard(probe: str, install: Callable[[], None]) -> None:
    try:
        install()
    except Exception as error:
        warn_once(probe, f"{probe} spans are off ({describe(error)})")


def _enable_collectives(enabled: bool) -> None:
    from trace_client.probes import collectives

    collectives.enable(enabled)


def _end_step(recorder: Recorder, now: int) -> None:
    try:
        if waits := sys.modules.get("trace_client.probes.waits"):
            waits.end_step(recorder, now)
        if recorder.budget.reads_memory_at_end and (allocated := memory.read(now)[1]):
            recorder.steps.add("allocated_bytes", allocated)
            holders.look_if_grown(recorder, allocated, now)
        if not recorder.steps.finished_count and not recorder.layout and session.is_distributed():
            recorder.layout = layout.from_device_meshes()
    except Exception as error:
        warn_once("step", f"some of each step is not recorded ({describe(error)})")


session.listeners.append(refresh)
