"""The private parts of torch that the client relies on, apart from those for collectives.

Callers handle a missing one.
"""

import gc
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

MODULE_CALL = "_call_impl"
COMPILED_MODULE_CALL = "_compiled_call_impl"
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
LOADER_NEXT = (getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None), "__next__")

# True only in code that dynamo is tracing.
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
# Also true while a model is run on fake tensors, to be exported.
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", is_compiling)
# The number that this thread's next autograd node will get.
next_sequence_number: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)
# The same number for all of one `backward` call, and -1 outside.
backward_id: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)
# Autograd gives this number to the nodes that accumulate a parameter's gradient.
ACCUMULATOR = 2**64 - 1


def can_attribute_backward() -> bool:
    return next_sequence_number is not int and hasattr(torch.autograd.graph.Node, "_sequence_nr")


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_is_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def has_compiled_anything() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(frames, "FRAME_COUNTER", True))


def ends_recomputation(error: BaseException) -> bool:
    """Checkpointing raises this on purpose, once it has recomputed all that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def compiled_original(module: Any) -> torch.nn.Module | None:
    """Return the module that `torch.compile` wrapped in `module`, if it did."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    original: torch.nn.Module | None = module._orig_mod if is_wrapper else None
    return original


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def out_of_tree_backend() -> str:
    return str(getattr(torch._C, "_get_privateuse1_backend_name", str)())


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def local_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def skip_when_compiling(code: types.CodeType) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    else:
        frames.skip_code(code)


def _loaded(*targets: tuple[str, str]) -> list[tuple[Any, str]]:
    found = [(sys.modules.get(module), name) for module, name in targets]
    return [(module, name) for module, name in found if name in getattr(module, "__dict__", ())]


def checkpoint_savers() -> list[tuple[Any, str]]:
    """These lie below the public functions, which programs import by name."""
    return _loaded(
        ("torch.serialization", "_save"),
        ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
        ("safetensors.torch", "serialize_file"),
    )


def compile_callbacks() -> list[tuple[Any, str]]:
    """Callbacks that are merely registered would be cleared by `torch._dynamo.reset()`."""
    return [
        (getattr(module, name), method)
        for module, name in _loaded(("torch._dynamo.callback", "CompilationCallbackHandler"))
        for method in ("run_start_callbacks", "run_end_callbacks")
    ]


def is_profiling() -> bool:
    """Whether any thread runs a profiler, or emits ranges for one."""
    is_anywhere = getattr(torch.autograd.profiler, "_is_profiler_enabled", False)
    return bool(is_anywhere or torch._C._autograd._profiler_enabled())


def profiler_starts() -> list[tuple[Any, str]]:
    """What every kind of profiler calls first."""
    profiler, legacy = torch.autograd.profiler, sys.modules.get("torch.autograd.profiler_legacy")
    return [
        (profiler.profile, "_prepare_trace"),
        *((kind, "__enter__") for kind in (profiler.emit_nvtx, profiler.emit_itt)),
        *([(legacy.profile, "__enter__")] if legacy else []),
    ]


def profiler_marker(name: str) -> Any:
    """Unlike `record_function`, this is no operator, which modes and compilers would see."""
    return getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)(name)


def drop_profile(profiler: Any) -> None:
    """Stop this thread's profiler without waiting for the device."""
    try:
        profiler.profiler.entered = False
        torch._C._autograd._disable_profiler()
    finally:
        torch.autograd.profiler._run_on_profiler_stop()
        break_cycles(profiler)


def is_profiler_warming_up() -> bool:
    """torch keeps no record of a profiler that has been prepared and not yet started."""
    inner, outer = torch.autograd.profiler.profile, torch.profiler.profile
    for found in gc.get_referrers(inner, outer):
        if type(found) is inner and getattr(found, "entered", False) and not found.kineto_results:
            return True
        is_reused = type(found) is outer and getattr(found, "acc_events", False)
        if is_reused and found.current_action == torch.profiler.ProfilerAction.WARMUP:
            return True
    return False


def keeping_stacks() -> Any:
    """Without this, stacks reach the trace but not the tables."""
    return torch._C._profiler._ExperimentalConfig(verbose=True)


def mute_profiler() -> None:
    """For a forked child, where stopping would wait for threads that are not there."""
    torch._C._autograd._enable_record_function(False)
    torch.autograd.profiler._run_on_profiler_stop()
    sys.setprofile(None)


def function_modes() -> list[Any]:
    """Return this thread's `TorchFunctionMode`s, the outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def default_device_mode() -> Any:
    return getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def break_cycles(profiler: Any, events: Iterable[Any] = ()) -> None:
    """Let a finished profile be freed with its last reference, not by a rare full collection."""
    getattr(profiler, "action_map", {}).clear()
    for event in events:
        event.cpu_parent = None
