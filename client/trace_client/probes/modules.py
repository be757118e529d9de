"""The forward phase of each model, and in detailed steps a span for each module call.

Modules get no hooks or attributes, so copying, pickling and scripting them is unaffected. Calls
are seen by wrappers on classes, which look the module up by identity: always on the classes of
outermost modules, and on `nn.Module` itself only while a step is detailed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch

from trace_client import session
from trace_client.lanes import Site
from trace_client.messages import warn_once
from trace_client.probes import (
    compiled_in_place,
    device_time,
    memory,
    phases,
    process_wide,
    torch_internals,
)
from trace_client.probes.forward_passes import NO_CALL, ForwardPass
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import (
    MODULE_CALL,
    is_compiling,
    is_in_backward,
    next_sequence_number,
)
from trace_client.recorder import Recorder

REPLICATORS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_RECOMPUTED = '{"recomputed":true}'


# A module's forward site, and its backward site unless it is traced forward only.
Sites = tuple[Site, Site | None]


class _ModelCall:
    """A thread's outermost call of a watched module, in a detailed step."""

    def __init__(self, recorder: Recorder, module: torch.nn.Module, is_recomputation: bool) -> None:
        recorder.steps.has_module_spans = True
        self.lane, self.budget, self.device = recorder.lane(), recorder.budget, recorder.device
        self.args = _RECOMPUTED if is_recomputation else None
        self.innermost = NO_CALL
        self.forward_pass = ForwardPass(threading.current_thread())
        self.stood_in_for = torch_internals.compiled_original(module)


class _Thread(threading.local):
    model_call: Any = None


_UNDETAILED = object()
_thread = _Thread()
_sites: dict[int, Sites] = {}
_references: dict[int, weakref.ref[torch.nn.Module]] = {}
_root_patches: dict[type, Patch] = {}
_detailed = _intercepting = _is_wanted = False
_marker: Callable[[str], AbstractContextManager[None]] | None = None
# Told of each outermost call of a module that is not watched, and when a whole model returns.
on_unknown_model: Callable[[torch.nn.Module], None] | None = None
on_model_return: Callable[[Recorder, int], None] | None = None


def track(modules: list[tuple[torch.nn.Module, Sites]], roots: list[torch.nn.Module]) -> None:
    """Replace the set of watched modules."""
    global _sites
    _references.clear()
    _sites = {}
    compiled_in_place.unwrap_all()
    for module, sites in modules:
        _remember(module, sites)
    _compile_patch.set(bool(modules) or on_unknown_model is not None)
    for patch in _root_patches.values():
        patch.remove()
    for root in roots:
        _treat_as_root(root)
        if isinstance(root, REPLICATORS):  # One rank evaluates by calling what is inside.
            _treat_as_root(root.module)


def intercept(every_module: bool, *, detailed: bool) -> None:
    global _detailed, _intercepting, _is_wanted
    _detailed, _is_wanted = detailed, every_module
    _intercepting = every_module or _marker is not None
    # Compiled code checks that it sees the same wrapper, or none, and would compile again.
    if every_module or not (_sites and torch_internals.has_compiled_anything()):
        _detail_patch.set(_intercepting)


def mark_calls(marker: Callable[[str], AbstractContextManager[None]] | None) -> None:
    """Name each call of a watched module to a profiler, whether or not the step is detailed."""
    global _marker
    _marker = marker
    intercept(_is_wanted, detailed=_detailed)


def watched() -> list[tuple[str, torch.nn.Module]]:
    """Return each watched module with its path."""
    found = [(_sites.get(key), get()) for key, get in _references.copy().items()]
    return [
        (sites[0].module or "", module) for sites, module in found if sites and module is not None
    ]


def path_in(frames: list[FrameType]) -> str | None:
    """Return the path of the innermost watched module that `frames` call, in any kind of step."""
    calls = (frame for frame in reversed(frames) if frame.f_code.co_name == MODULE_CALL)
    found = (_sites.get(id(frame.f_locals.get("self"))) for frame in calls)
    return next((sites[0].module for sites in found if sites), None)


def _remember(module: torch.nn.Module, sites: Sites) -> None:
    key = id(module)
    _sites[key] = sites
    _references[key] = weakref.ref(module, lambda _: _sites.pop(key, None))
    if (
        compiled_in_place.wrap(module, _wrap_all)
        or torch_internals.compiled_original(module) is not None
    ):
        warn_once("compiled", "modules inside a compiled region have no spans of their own")


def _wrap_all(call: Function) -> Function:
    return _wrap_root(torch.nn.Module, _wrap_detail(call))


def _treat_as_root(module: torch.nn.Module) -> None:
    kind = type(module)
    if kind is torch.nn.Module or isinstance(module, torch.jit.ScriptModule):
        return
    if kind not in _root_patches:
        overrides = MODULE_CALL in vars(kind)
        _root_patches[kind] = Patch(
            kind, MODULE_CALL, lambda call: _wrap_root(kind, call if overrides else None)
        )
    _root_patches[kind].apply()


def _wrap_root(kind: type, own_call: Function | None) -> Function:
    def traced_model_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, since the wrapper on `nn.Module` comes and goes.
        call = own_call.__get__(module) if own_call else getattr(super(kind, module), MODULE_CALL)
        if is_compiling() or _thread.model_call is not None or id(module) not in _sites:
            return call(*args, **kwargs)
        return _call_model(call, module, args, kwargs)

    return traced_model_call


def _call_model(call: Function, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recorder = session.recorder or session.start()
    entered = perf_counter_ns()
    _thread.model_call = _UNDETAILED
    try:
        if recorder is None or (_detailed and torch_internals.is_exporting()):
            return call(*args, **kwargs)
        is_recomputation = is_in_backward()  # Activation checkpointing, not a forward phase.
        if not is_recomputation:
            recorder.steps.note_model_call(entered)
        if _detailed or entered > memory.chosen_until:
            memory.choose(device := _device_of(module))
            device_time.follow(recorder, device)
            process_wide.refresh()
        if _detailed:
            _thread.model_call = _ModelCall(recorder, module, is_recomputation)
        if is_recomputation:
            return call(*args, **kwargs)
        output = phases.call_in_span(recorder, phases.FORWARD, entered, call, args, kwargs)
        if not torch.is_grad_enabled():
            recorder.steps.add_if_training(
                recorder.lane(), "evaluation_ns", entered, perf_counter_ns()
            )
    finally:
        _thread.model_call = None
    if on_model_return is not None and (sites := _sites.get(id(module))) and not sites[0].module:
        on_model_return(recorder, perf_counter_ns())
    return output


def _device_of(module: torch.nn.Module) -> torch.device | None:
    parameter = next(torch.nn.Module.parameters(module), None)
    return None if parameter is None else parameter.device


def _wrap_detail(plain: Function) -> Function:
    def marked(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (marker := _marker) is None or (sites := _sites.get(id(module))) is None:
            return plain(module, *args, **kwargs)
        with marker(f"[module]{sites[0].name.rpartition('.')[0]}: {sites[0].module}"):
            return plain(module, *args, **kwargs)

    def traced_module_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _intercepting:
            return plain(module, *args, **kwargs)
        call = plain if _marker is None else marked
        if (model_call := _thread.model_call) is _UNDETAILED:
            return call(module, *args, **kwargs)
        entered, sites = perf_counter_ns(), _sites.get(id(module))
        if model_call is None and (sites or _adopt(module)):
            # A loop may call the parts of its model itself, which makes each of them a model.
            if not is_in_backward():
                _treat_as_root(module)
            return _call_model(traced_module_call, module, (module, *args), kwargs)
        if sites is None or module is model_call.stood_in_for:
            return plain(module, *args, **kwargs)

        forward_site, backward_site = sites
        forward, outer = model_call.forward_pass, model_call.innermost
        model_call.innermost = own = (
            (backward_site, outer, outer[2] + 1) if backward_site else outer
        )
        forward.first_numbers.append(next_sequence_number())
        forward.owners.append(own)
        lane, reading, failure = model_call.lane, memory.read(entered), None
        mark = model_call.device and model_call.device.begin(forward_site, model_call.args)
        start = perf_counter_ns()
        frame = lane.open(forward_site, start, model_call.args, reading)
        try:
            output = call(module, *args, **kwargs)
        except BaseException as error:
            output = None
            failure = None if torch_internals.ends_recomputation(error) else type(error)
            raise
        finally:
            end = perf_counter_ns()
            lane.close(frame, end, memory.read(end), failure)
            if mark:
                model_call.device.end(mark)
            model_call.innermost = outer
            forward.first_numbers.append(next_sequence_number())
            forward.owners.append(outer)
            if outer is NO_CALL and backward_site:
                forward.keep_with(output)
            model_call.budget.detail_cost_ns += start - entered + perf_counter_ns() - end
        return output

    return traced_module_call


def _adopt(module: torch.nn.Module) -> bool:
    """Decide whether an outermost module that is not watched should be, and return that."""
    if on_unknown_model is not None and not is_in_backward():
        on_unknown_model(module)
    original = torch_internals.compiled_original(module)
    if original is not None and (sites := _sites.get(id(original))) is not None:
        _remember(module, sites)  # The original may be compiled away, so its wrapper stands in.
    return id(module) in _sites


def _wrap_compile(compile_in_place: Function) -> Function:
    def compile_untraced(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # `Module.compile` hands dynamo the method that it finds, which must be torch's own.
        suspended = [
            patch for patch in (_detail_patch, *_root_patches.values()) if patch.is_applied
        ]
        for patch in suspended:
            patch.remove()
        try:
            result = compile_in_place(module, *args, **kwargs)
        finally:
            for patch in suspended:
                patch.apply()
        if (sites := _sites.get(id(module))) is not None:
            _remember(module, sites)
        elif on_unknown_model is not None:
            on_unknown_model(module)
        return result

    return compile_untraced


_detail_patch = Patch(torch.nn.Module, MODULE_CALL, _wrap_detail)
_compile_patch = Patch(torch.nn.Module, "compile", _wrap_compile)
