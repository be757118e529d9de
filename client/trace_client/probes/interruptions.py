"""What holds a step up: garbage collection, compilation and checkpoint saves."""

from __future__ import annotations

import gc
import threading
from time import perf_counter_ns
from typing import Any

from trace_client import session
from trace_client.lanes import START, Frame, Lane, Site
from trace_client.probes import torch_internals
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import is_compiling
from trace_client.recorder import Recorder

_GC = Site("gc", "interruption")
_COMPILE = Site("compile", "interruption")
_CHECKPOINT = Site("checkpoint", "interruption")
# Young generations are collected hundreds of times a step. Those are counted, and get no span.
_SHORTEST_GC_SPAN_NS = 1_000_000


class _Thread(threading.local):
    compiling: tuple[Recorder, Lane, Frame] | None = None


_thread = _Thread()
_enabled = False
_gc_started = 0
_patches: dict[tuple[Any, str], Patch] = {}


def enable(enabled: bool) -> None:
    """Call it again to cover libraries that have been imported since."""
    global _enabled
    _enabled = enabled
    if enabled != (_on_collection in gc.callbacks):
        (gc.callbacks.append if enabled else gc.callbacks.remove)(_on_collection)
    for target, wrap in (
        *((saver, _wrap_save) for saver in torch_internals.checkpoint_savers()),
        *zip(torch_internals.compile_callbacks(), (_wrap_start, _wrap_end), strict=False),
    ):
        if target not in _patches:
            _patches[target] = Patch(*target, wrap)
        _patches[target].set(enabled)


def _on_collection(stage: str, details: dict[str, int]) -> None:
    global _gc_started
    now = perf_counter_ns()
    if stage == "start":
        _gc_started = now
    elif _gc_started and (recorder := session.recorder) is not None:
        recorder.steps.add("gc_ns", now - _gc_started)
        if now - _gc_started >= _SHORTEST_GC_SPAN_NS and recorder.steps.training_lane is not None:
            lane, args = recorder.gc_lane, f'{{"generation":{details["generation"]}}}'
            lane.close(lane.open(_GC, _gc_started, args), now)
        _gc_started = 0


def _wrap_save(save: Function) -> Function:
    def traced_save(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or (recorder := session.recorder) is None:
            return save(*args, **kwargs)
        lane, failure = recorder.lane(), None
        is_part = lane.has_open(_CHECKPOINT.name)
        frame = lane.open(_CHECKPOINT, perf_counter_ns())
        try:
            return save(*args, **kwargs)
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            end = perf_counter_ns()
            if is_part:  # It only shows that the checkpoint around it makes progress.
                lane.discard(frame)
                lane.counter_count += 1
            else:
                lane.close(frame, end, error=failure)
                recorder.steps.add_if_training(lane, "checkpoint_ns", frame[START], end)

    return traced_save


def _wrap_start(run_callbacks: Function) -> Function:
    def traced_compile_start(*args: Any, **kwargs: Any) -> Any:
        if _enabled and _thread.compiling is None and (recorder := session.recorder) is not None:
            lane = recorder.lane()
            _thread.compiling = recorder, lane, lane.open(_COMPILE, perf_counter_ns())
        return run_callbacks(*args, **kwargs)

    return traced_compile_start


def _wrap_end(run_callbacks: Function) -> Function:
    def traced_compile_end(*args: Any, **kwargs: Any) -> Any:
        if _thread.compiling is not None:
            (recorder, lane, frame), _thread.compiling = _thread.compiling, None
            lane.close(frame, end := perf_counter_ns())
            recorder.steps.add("compile_ns", end - frame[START])
        return run_callbacks(*args, **kwargs)

    return traced_compile_end
