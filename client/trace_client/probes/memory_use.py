"""What holds the memory, at the moment that it runs out. Nothing here allocates on the device."""

from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from typing import Any

import torch

from trace_client.probes import memory, watching
from trace_client.probes.torch_internals import local_part


def by_kind() -> dict[str, Any]:
    device, allocated, reserved = memory.read(perf_counter_ns())
    models, optimizers = watching.watched()
    parameters = [parameter for model in models for parameter in model.parameters()]
    for optimizer in optimizers:
        parameters += (
            p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]
        )
    states = (state for each in optimizers for state in getattr(each, "state", {}).values())
    tensors: dict[str, Iterable[Any]] = {
        "parameters": [*parameters, *(buffer for model in models for buffer in model.buffers())],
        "gradients": (parameter.grad for parameter in parameters if parameter.is_leaf),
        "optimizer_state": (
            item for state in states if isinstance(state, dict) for item in state.values()
        ),
    }
    kind, seen = device.name.partition(":")[0] if device else "cpu", set[int]()
    return {
        "device": device and device.name,
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
        **{f"{name}_bytes": sum(_sizes(each, kind, seen)) for name, each in tensors.items()},
    }


def _sizes(tensors: Iterable[Any], device_kind: str, seen: set[int]) -> Iterator[int]:
    """Count each storage once: gradients may be views of DDP's buckets, and weights may be tied."""
    for tensor in tensors:
        tensor = local_part(tensor)
        if isinstance(tensor, torch.Tensor) and tensor.device.type == device_kind:
            try:
                storage = tensor.untyped_storage()
                address, size = storage.data_ptr(), storage.nbytes()
            except Exception:  # A sparse or a quantised tensor.
                continue
            if address not in seen:
                seen.add(address)
                yield size
