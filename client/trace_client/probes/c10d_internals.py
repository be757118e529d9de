"""The private parts of `torch.distributed` and the dispatcher that the client relies on."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from trace_client.probes.patching import Function

_C: Any = torch._C
# Every call passes this key, after autograd and all modes, and no collective has a kernel for it.
_KEY = "BackendSelect"
_BELOW = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_META, _CPU, _SPARSE_CPU = _C.DispatchKey.Meta, _C.DispatchKey.CPU, _C.DispatchKey.SparseCPU
WORK = _C._distributed_c10d.Work

# Takes the names of an operator's arguments and the function that hands a call on.
Observer = Callable[[list[str], Function], Function]


def observe_operators(observers: dict[str, Observer]) -> Callable[[], None]:
    """Register those that this torch has, and return the function that undoes it."""
    libraries: dict[str, Any] = {}
    for full_name, observer in observers.items():
        namespace, _, name = full_name.partition("::")
        operator = getattr(getattr(getattr(torch.ops, namespace), name, None), "default", None)
        if operator is None or _C._dispatch_has_kernel_for_dispatch_key(full_name, _KEY):
            continue
        arguments = [argument.name for argument in operator._schema.arguments]
        if any(argument.kwarg_only for argument in operator._schema.arguments):
            continue
        kernel = observer(arguments, _handing_on(operator._handle.redispatch_boxed))
        if namespace not in libraries:
            libraries[namespace] = torch.library.Library(namespace, "IMPL")
        libraries[namespace].impl(name, kernel, _KEY, with_keyset=True)

    def unregister() -> None:
        for library in libraries.values():
            library._destroy()

    return unregister


def _handing_on(redispatch: Function) -> Function:
    return lambda keys, *args: redispatch(keys & _BELOW, *args)


def is_meta(keys: Any) -> bool:
    """Whether the call is on fake tensors, as while compiling."""
    return bool(keys.has(_META))


def is_on_cpu(keys: Any) -> bool:
    return bool(keys.has(_CPU) or keys.has(_SPARSE_CPU))


def unbox_group(boxed: Any) -> Any:
    return _C._distributed_c10d.ProcessGroup.unbox(boxed)


def unbox_work(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else WORK.unbox(boxed)


def sender_of(work: Any) -> int:
    return int(work._source_rank())


def collectives_so_far(group: Any) -> int:
    with contextlib.suppress(Exception):  # Only some backends count.
        return int(group._get_sequence_number_for_group())
    return 0


def blocking_collectives() -> list[tuple[Any, str]]:
    """DDP calls these, and they wait in C++."""
    targets = [(dist, "_broadcast_coalesced"), (dist, "_verify_params_across_processes")]
    return [
        each
        for each in (*targets, (_C._distributed_c10d.Reducer, "_rebuild_buckets"))
        if hasattr(*each)
    ]
