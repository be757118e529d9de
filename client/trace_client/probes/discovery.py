"""Finds the models and optimizers of a program that makes no call to the client."""

import gc
import weakref
from typing import Any

import torch
from torch import nn

from trace_client.compiling import hide_from_compiler
from trace_client.messages import describe, warn_once
from trace_client.probes import modules, optimizers, watching
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import compiled_original, is_compiling
from trace_client.recorder import Recorder

# Each search reads the whole heap, and a program may make new modules without end.
_MAX_PARENT_SEARCHES = 8

_considered: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_parent_searches = 0


def start() -> None:
    """Nothing is recorded, and no thread starts, in a process that never trains: a launcher."""
    modules.on_unknown_model = _consider
    modules.on_model_return = _count_as_step
    for created_by in ("__init__", "__setstate__"):
        Patch(torch.optim.Optimizer, created_by, _then_watch).apply()
    watching.keep_looking()
    hide_from_compiler()


def _then_watch(create: Function) -> Function:
    def create_and_watch(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = create(optimizer, *args, **kwargs)
        if not is_compiling():
            watching.watch([], [optimizer])
        return result

    return create_and_watch


def _consider(module: nn.Module) -> None:
    if id(module) in _considered or torch.utils.data.get_worker_info() is not None:
        return
    _considered[id(module)] = module
    try:
        # One without parameters is a loss, a metric or a transform.
        if next(nn.Module.parameters(module), None) is not None:
            watching.watch([_outermost_owner(_unwrapped(module))], [])
    except Exception as error:
        warn_once("discovery", f"a {type(module).__name__} is not traced ({describe(error)})")


def _unwrapped(module: nn.Module) -> nn.Module:
    """Paths should be those that the program's author knows."""
    inner = module.module if isinstance(module, modules.REPLICATORS) else compiled_original(module)
    return module if inner is None else _unwrapped(inner)


def _outermost_owner(module: nn.Module) -> nn.Module:
    """A loop may call a model's parts and never the model."""
    global _parent_searches
    _parent_searches += 1
    if _parent_searches > _MAX_PARENT_SEARCHES:
        return module
    everything = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
    owners = {
        id(child): owner
        for owner in everything
        for child in vars(owner).get("_modules", {}).values()
    }
    while (owner := owners.pop(id(module), None)) is not None:
        module = owner
    return _unwrapped(module)


def _count_as_step(recorder: Recorder, now: int) -> None:
    if not optimizers.are_any_watched():
        recorder.steps.end_by_probe(now)
