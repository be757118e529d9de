"""Sees each call through a `TorchFunctionMode`, which patches nothing."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trace_client import session
from trace_client.lanes import ARGS, Site
from trace_client.messages import describe, warn_once
from trace_client.nsight import OP_CATEGORY
from trace_client.ops import call_sites, costs, operands
from trace_client.probes import torch_internals
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import MODULE_CALL, is_compiling
from trace_client.values import text

# Reading an attribute, such as `shape`, comes through the mode too, and is no call.
_ATTRIBUTES = ("__get__", "__set__", "__delete__")
# Written in Python, around products and attention that have costs of their own.
_COMPOSITES = (torch.nn.functional.multi_head_attention_forward,)
_RECURRENT = (torch.nn.RNNBase, torch.nn.RNNCellBase)

_enabled = False


class _Markers(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or not _enabled or getattr(func, "__name__", "") in _ATTRIBUTES:
            return func(*args, **kwargs)
        call = functools.partial(func, *args, **kwargs)
        if func in _COMPOSITES and hasattr(torch.overrides, "redispatch_function"):
            call = functools.partial(self._look_inside, func, types, args, kwargs)
        return _record(call, func, args, kwargs, sys._getframe(1))

    def _look_inside(self, *call: Any) -> Any:
        with self:
            return torch.overrides.redispatch_function(*call)


_mode = _Markers()


def enable(enabled: bool) -> None:
    """This applies to the calling thread, and to those that are started from now on."""
    global _enabled
    _enabled = enabled
    for patch in _patches:
        patch.set(enabled)
    _set_on_this_thread(enabled)


def _set_on_this_thread(enabled: bool) -> None:
    """It goes below the program's own modes, which expect to be on top when their blocks end, but
    above that of a default device, which insists on the bottom."""
    modes = torch_internals.function_modes()
    if enabled != (_mode in modes):
        others = [mode for mode in modes if mode is not _mode]
        place = int(bool(others) and others[0] is torch_internals.default_device_mode())
        torch_internals.set_function_modes([*others[:place], *[_mode] * enabled, *others[place:]])


def _record(
    call: Callable[[], Any],
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType,
    recurrent: torch.nn.Module | None = None,
) -> Any:
    recorder = session.recorder or session.start()
    if recorder is None or (recurrent is None and call_sites.is_own(caller)):
        return call()
    try:
        with torch_internals.without_function_modes():
            said = f"{call_sites.fields(caller, recurrent)},{operands.fields(args, kwargs)}"
        site = _site(func)
    except Exception as error:
        warn_once("markers", f"some calls have no marker ({describe(error)})")
        return call()
    recorder.steps.is_profiled = True
    lane = recorder.lane()
    frame = lane.open(site, perf_counter_ns(), f"{{{said}}}")
    try:
        result = call()
    except BaseException as error:
        lane.close(frame, perf_counter_ns(), error=type(error))
        raise
    end = perf_counter_ns()
    if cost := costs.of(recurrent or func, args, kwargs, result):
        frame[ARGS] = f'{{{said},"flops":{cost.flops},"bytes":{cost.bytes}}}'
    lane.close(frame, end)
    return result


@functools.lru_cache(4096)
def _site(func: Any) -> Site:
    if isinstance(func, type):
        return Site(
            text(f"{func.__module__.partition('.modules.')[0]}.{func.__name__}.forward"),
            OP_CATEGORY,
        )
    name = torch.overrides.resolve_name(func)
    if name is None or name.rpartition(".")[2] != getattr(func, "__name__", None):
        name = _own_name(func) or name or str(func)  # The table lists aliases too, such as `spmm`.
    return Site(text(name), OP_CATEGORY)


def _own_name(func: Any) -> str | None:
    name = getattr(func, "__name__", "")
    homes = {
        "torch": torch,
        "torch.Tensor": torch.Tensor,
        "torch.nn.functional": torch.nn.functional,
    }
    found = (f"{path}.{name}" for path, home in homes.items() if getattr(home, name, None) is func)
    if (known := next(found, None)) or not getattr(func, "__module__", "").startswith("torch."):
        return known
    return None if isinstance(func, torch._ops.OperatorBase) else f"{func.__module__}.{name}"


def _wrap_recurrent(call: Function) -> Function:
    def marked_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or _mode not in torch_internals.function_modes():
            return call(module, *args, **kwargs)
        bound = functools.partial(call, module, *args, **kwargs)
        return _record(bound, type(module), args, kwargs, sys._getframe(1), module)

    return marked_forward


def _wrap_thread(run: Function) -> Function:
    def run_with_markers(thread: threading.Thread) -> Any:
        _set_on_this_thread(_enabled)
        try:
            return run(thread)
        finally:
            _set_on_this_thread(False)

    return run_with_markers


_patches = [
    *(Patch(kind, MODULE_CALL, _wrap_recurrent) for kind in _RECURRENT),
    Patch(threading.Thread, "_bootstrap_inner", _wrap_thread),
]
