"""Reads a tensor's value for a counter without making the host wait for the device."""

from typing import Any

import torch

from trace_client.recorder import PendingCounter, Recorder

_MAX_PENDING = 4096


def record(recorder: Recorder, name: str, now: int, step: int, tensor: Any) -> None:
    if tensor.numel() != 1:
        raise ValueError(f"the tensor has shape {list(tensor.shape)}")
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # Gathering a distributed tensor would be a collective.
        tensor = tensor.to_local()
    if tensor.device.type == "cpu":
        recorder.add_counter(name, now, step, float(tensor.item()))
        return
    backend = getattr(torch, tensor.device.type)
    if is_capturing(backend):
        return
    recorder.read_pending_counters()
    if len(recorder.pending_counters) >= _MAX_PENDING:
        recorder.losses.add(1, now, now)
        return
    copy, copied = tensor.to("cpu", non_blocking=True), backend.Event()
    if hasattr(backend, "current_stream"):
        copied.record(backend.current_stream(tensor.device))
    else:
        copied.record()

    def has_arrived() -> bool:
        return not is_capturing(backend) and copied.query()

    recorder.pending_counters.append(
        PendingCounter(name, now, step, has_arrived, lambda: float(copy.item()))
    )


def is_capturing(backend: Any) -> bool:
    """Recording or querying an event would break the capture of a CUDA graph."""
    return hasattr(backend, "is_current_stream_capturing") and backend.is_current_stream_capturing()
