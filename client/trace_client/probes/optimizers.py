"""A span for each optimizer update. The last update of an iteration ends the step."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch

from trace_client import session
from trace_client.lanes import Site
from trace_client.probes import phases
from trace_client.probes.patching import Function, Patch, reference
from trace_client.probes.torch_internals import is_compiling
from trace_client.recorder import Recorder

_SKIPPED = '{"skipped":true}'


@dataclass
class _Method:
    site: Site
    calls: int = 0
    is_running: bool = False  # An override that calls `super().step()` is still one update.


_methods: dict[tuple[int, str], _Method] = {}
_references: list[Any] = []
_class_patches: dict[tuple[type, str], Patch] = {}
_instance_wrappers: list[tuple[Any, str, Any]] = []


class _Thread(threading.local):
    is_updating = False


_thread = _Thread()


def track(optimizers: list[tuple[Any, dict[str, Site]]]) -> None:
    """Replace the set of watched optimizers. Each comes with the methods to trace."""
    _unwrap_all()
    for optimizer, sites in optimizers:
        _references.append(reference(optimizer, functools.partial(_forget, id(optimizer))))
        for name, site in sites.items():
            _methods[id(optimizer), name] = _Method(site)
            _wrap_method(optimizer, name)
    _scaler_patch.set(bool(optimizers))
    if session.recorder is not None:
        session.recorder.steps.await_optimizers({id(optimizer) for optimizer, _ in optimizers})


def are_any_watched() -> bool:
    return bool(_methods)


def _forget(key: int, _: object) -> None:
    for entry in [entry for entry in _methods if entry[0] == key]:
        del _methods[entry]
    if session.recorder is not None:
        session.recorder.steps.forget_optimizer(key)


def _unwrap_all() -> None:
    _methods.clear()
    _references.clear()
    for patch in _class_patches.values():
        patch.remove()
    while _instance_wrappers:
        owner, name, wrapper = _instance_wrappers.pop()
        current = getattr(optimizer := owner(), "__dict__", {}).get(name)
        function: Any = getattr(current, "__func__", current)
        if current is not None and function is wrapper():
            setattr(optimizer, name, _bound_like(current, function.__wrapped__))


def _bound_like(method: Any, function: Function) -> Any:
    """A scheduler that is created later needs a method to still be one."""
    return types.MethodType(function, method.__self__) if inspect.ismethod(method) else function


def _wrap_method(optimizer: Any, name: str) -> None:
    """Patch the class where possible, which leaves the object free to be copied and collected."""
    own = getattr(optimizer, "__dict__", {}).get(name)
    if own is None and isinstance(getattr(type(optimizer), name, None), types.FunctionType):
        key = (type(optimizer), name)
        if key not in _class_patches:
            _class_patches[key] = Patch(*key, functools.partial(_wrap_in_class, name))
        _class_patches[key].apply()
        return
    # A learning-rate scheduler has put a function of its own here, which bypasses the class.
    method, identity = own or getattr(optimizer, name), id(optimizer)
    inner = method.__func__ if inspect.ismethod(method) else method

    @functools.wraps(inner)
    def traced_method(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return inner(*args, **kwargs)
        return _call(identity, name, inner, args, kwargs)

    setattr(optimizer, name, _bound_like(method, traced_method))
    _instance_wrappers.append((reference(optimizer), name, reference(traced_method)))


def _wrap_in_class(name: str, method: Function) -> Function:
    def traced_method(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return method(optimizer, *args, **kwargs)
        return _call(id(optimizer), name, method, (optimizer, *args), kwargs)

    return traced_method


def _call(
    key: int, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    entered, method = perf_counter_ns(), _methods.get((key, name))
    if method is None or method.is_running or not (recorder := session.recorder or session.start()):
        return function(*args, **kwargs)
    is_update = name == "step"
    # An optimizer that wraps other watched ones decides alone when the step ends.
    is_outermost = is_update and not _thread.is_updating
    if is_outermost:
        recorder.steps.note_update_begin(key, entered)
        _thread.is_updating = True
    elif is_update:
        recorder.steps.forget_optimizer(key)
    method.calls += 1
    method.is_running = True
    try:
        result = phases.call_in_span(recorder, method.site, entered, function, args, kwargs)
    finally:
        method.is_running = False
        if is_outermost:
            _thread.is_updating = False
    if is_outermost:
        _end_update(recorder, key)
    return result


def _end_update(recorder: Recorder, key: int) -> None:
    now = perf_counter_ns()
    recorder.steps.note_update_end(key, now)
    if recorder.pending_counters:
        recorder.read_pending_counters()
    if recorder.budget.detailed:
        session.look_for_process_group()
    recorder.budget.phase_cost_ns += perf_counter_ns() - now


def _wrap_scaler(step: Function) -> Function:
    def traced_scaler_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (method := _methods.get((id(optimizer), "step"))) is None:
            return step(scaler, optimizer, *args, **kwargs)
        calls = method.calls
        result = step(scaler, optimizer, *args, **kwargs)
        if method.calls == calls and (recorder := session.recorder) is not None:
            # Gradients overflowed and there was no update, but the iteration is over.
            lane, now = recorder.lane(), perf_counter_ns()
            recorder.steps.note_update_begin(id(optimizer), now)
            lane.close(lane.open(method.site, now, _SKIPPED), now)
            _end_update(recorder, id(optimizer))
        return result

    return traced_scaler_step


_scaler_patch = Patch(
    getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "step", _wrap_scaler
)
