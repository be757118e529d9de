"""The forward phase of each model, and in detailed steps a span for each module call.

Modules get no hooks or attributes, so copying, pickling and scripting them is unaffected. Calls
are seen by wrappers on classes, which look the module up by identity: always on the classes of
outermost modules, and on `nn.Module` itself only while a step is detailed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch

from trace_client import session
from trace_client.lanes import Site
from trace_client.messages import warn_once
from trace_client.probes import memory, phases, torch_internals
from trace_client.probes.backward import Chain, ForwardPass
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import MODULE_CALL, is_compiling, next_sequence_number
from trace_client.recorder import Recorder

_RECOMPUTED = '{"recomputed":true}'


@dataclass(frozen=True)
class Sites:
    forward: Site
    backward: Site | None


class _Thread(threading.local):
    in_model = False
    forward_pass: ForwardPass | None = None
    args: str | None = None


_thread = _Thread()
_sites: dict[int, Sites] = {}
_references: dict[int, weakref.ref[torch.nn.Module]] = {}
_root_patches: dict[type, Patch] = {}
_detailed = False
# Told of each outermost call of a module that is not watched, and of each model call's end.
on_unknown_model: Callable[[torch.nn.Module], None] | None = None
on_model_return: Callable[[Recorder], None] | None = None


def track(modules: list[tuple[torch.nn.Module, Sites]], roots: list[torch.nn.Module]) -> None:
    """Replace the set of watched modules."""
    global _sites
    _references.clear()
    _sites = {}
    for module, sites in modules:
        _remember(module, sites)
    for patch in _root_patches.values():
        patch.remove()
    for root in roots:
        _treat_as_root(root)


def set_detailed(detailed: bool) -> None:
    global _detailed
    _detailed = detailed
    _detail_patch.set(detailed)


def _remember(module: torch.nn.Module, sites: Sites) -> None:
    key = id(module)
    _sites[key] = sites
    _references[key] = weakref.ref(module, lambda _: _sites.pop(key, None))


def _treat_as_root(module: torch.nn.Module) -> None:
    kind = type(module)
    if kind is torch.nn.Module or isinstance(module, torch.jit.ScriptModule):
        return
    if kind not in _root_patches:
        _root_patches[kind] = Patch(kind, MODULE_CALL, _wrap_root)
    _root_patches[kind].apply()


def _wrap_root(call: Function) -> Function:
    def traced_model_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _thread.in_model or id(module) not in _sites:
            return call(module, *args, **kwargs)
        return _call_model(call, module, args, kwargs)

    return traced_model_call


def _call_model(call: Function, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recorder = session.recorder or session.start()
    entered, thread = perf_counter_ns(), _thread
    thread.in_model = True
    try:
        if recorder is None:
            return call(module, *args, **kwargs)
        if torch_internals.is_in_backward():  # Activation checkpointing, not a forward phase.
            thread.args = _RECOMPUTED
            return call(module, *args, **kwargs)
        recorder.steps.note_work(entered)
        recorder.steps.note_model_call()
        if _detailed or recorder.budget.model_calls == 1:
            memory.choose(_device_of(module))
        output = phases.call_in_span(
            recorder, phases.FORWARD, entered, call, (module, *args), kwargs
        )
    finally:
        thread.in_model, thread.args = False, None
    if on_model_return is not None:
        on_model_return(recorder)
    return output


def _device_of(module: torch.nn.Module) -> torch.device | None:
    parameter = next(torch.nn.Module.parameters(module), None)
    return None if parameter is None else parameter.device


def _wrap_detail(call: Function) -> Function:
    def traced_module_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return call(module, *args, **kwargs)
        entered, thread, sites = perf_counter_ns(), _thread, _sites.get(id(module))
        if not thread.in_model and _detailed and (sites or _adopt(module)):
            # A loop may call the parts of its model itself, which makes each of them a model.
            if not torch_internals.is_in_backward():
                _treat_as_root(module)
            return _call_model(traced_module_call, module, args, kwargs)
        recorder = session.recorder
        if sites is None or recorder is None or not _detailed:
            return call(module, *args, **kwargs)

        forward = enclosing = thread.forward_pass
        if forward is None:
            forward = thread.forward_pass = ForwardPass()
            recorder.steps.has_module_spans = True
        first_numbers, owners = forward.first_numbers, forward.owners
        outer: Chain = owners[-1] if owners else ()
        first_numbers.append(next_sequence_number())
        owners.append((*outer, [sites.backward]) if sites.backward else outer)
        lane, reading, failure, output = recorder.lane(), memory.read(), None, None
        start = perf_counter_ns()
        frame = lane.open(sites.forward, start, thread.args, reading)
        try:
            output = call(module, *args, **kwargs)
            return output
        except BaseException as error:
            failure = None if torch_internals.ends_recomputation(error) else type(error)
            raise
        finally:
            end = perf_counter_ns()
            lane.close(frame, end, memory.read(), failure)
            thread.forward_pass = enclosing
            first_numbers.append(next_sequence_number())
            owners.append(outer)
            # Inner outputs count too, since a loss may use what the model does not return.
            if sites.backward and first_numbers[-1] != first_numbers[0]:
                forward.attach_to(output, search=enclosing is None)
            recorder.budget.detail_cost_ns += start - entered + perf_counter_ns() - end

    return traced_module_call


def _adopt(module: torch.nn.Module) -> bool:
    """Decide whether an outermost module that is not watched should be, and return that."""
    original = torch_internals.compiled_original(module)
    if original is not None and id(original) in _sites:
        # The original may be compiled away, so its wrapper takes its place.
        _remember(module, _sites.pop(id(original)))
    elif on_unknown_model is not None and not torch_internals.is_in_backward():
        on_unknown_model(module)
    if original is not None and id(module) in _sites:
        note_compiled()
    return id(module) in _sites


def note_compiled() -> None:
    warn_once("compiled", "modules inside a compiled region have no spans of their own")


_detail_patch = Patch(torch.nn.Module, MODULE_CALL, _wrap_detail)
