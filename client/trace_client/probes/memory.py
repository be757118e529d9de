"""Reads the memory of the accelerator in use, or else of the process. It never starts a device."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trace_client.lanes import NO_READING, MemoryDevice, Reading
from trace_client.messages import describe, warn_once

# Takes the time on the monotonic clock.
Reader = Callable[[int], Reading]

_CHOICE_NS = 10**9
# Asking the kernel costs several times the rest of a span. Resident memory moves a page fault at
# a time, so a reading this young is within about a megabyte, which is all the kernel knows anyway.
_RESIDENT_FRESH_NS = 250_000
_BACKENDS = ("cuda", "xpu", "npu", "vacc", "mtia", "hpu")
_STATM = "/proc/self/statm"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_readers: dict[tuple[str, int | None], Reader] = {}
_model_device: tuple[str, int | None] | None = None


def _read_first(now: int) -> Reading:
    choose()
    return read(now)


# Rebound by `choose`, so that a reading costs one call.
read: Reader = _read_first
# When it is next worth looking whether the model has moved.
chosen_until = 0


def choose(model_device: Any = None) -> None:
    """Follow the device that a model is on, or else the current one of a started accelerator."""
    global read, chosen_until, _model_device
    chosen_until = time.perf_counter_ns() + _CHOICE_NS
    if model_device is not None and model_device.type not in ("cpu", "meta"):
        _model_device = (model_device.type, model_device.index)
    key = _model_device or _current_accelerator() or ("cpu", None)
    if key not in _readers:
        _readers[key] = _open_reader(*key)
    read = _readers[key]


def _current_accelerator() -> tuple[str, int | None] | None:
    namespace = getattr(sys.modules.get("torch"), "__dict__", None)
    if namespace is None:
        return None
    from trace_client.probes.torch_internals import out_of_tree_backend

    for name in (*_BACKENDS, out_of_tree_backend()):
        if (backend := namespace.get(name)) is not None:
            try:
                if (getattr(backend, "is_initialized", None) or backend.is_available)():
                    return name, backend.current_device() if hasattr(
                        backend, "current_device"
                    ) else 0
            except Exception:
                continue
    return None


def _open_reader(kind: str, index: int | None) -> Reader:
    try:
        reader = _process_reader() if kind == "cpu" else _accelerator_reader(kind, index or 0)
        reader(time.perf_counter_ns())
    except Exception as error:
        return _switch_off((kind, index), error)
    return reader


def _switch_off(key: tuple[str, int | None], error: Exception) -> Reader:
    global read
    warn_once("memory", f"memory on {key[0]} is not recorded ({describe(error)})")
    read = _readers[key] = lambda _: NO_READING
    return read


def _accelerator_reader(kind: str, index: int) -> Reader:
    backend = getattr(sys.modules["torch"], kind)
    device = MemoryDevice(f"{kind}:{index}", "allocator", _accelerator_capacity(backend, index))

    def from_statistics() -> Reading:
        # `memory_allocated` flattens this whole dictionary first, which takes far longer.
        statistics = backend.memory_stats_as_nested_dict(index)
        if not statistics:
            return device, 0, 0
        allocated = statistics["allocated_bytes"]["all"]["current"]
        return device, allocated, statistics["reserved_bytes"]["all"]["current"]

    def from_totals() -> Reading:
        allocated = int(backend.memory_allocated(index))
        has_reserved = hasattr(backend, "memory_reserved")
        return device, allocated, int(backend.memory_reserved(index)) if has_reserved else allocated

    def from_metal() -> Reading:
        return device, backend.current_allocated_memory(), backend.driver_allocated_memory()

    source = from_statistics if hasattr(backend, "memory_stats_as_nested_dict") else from_totals
    source = from_metal if kind == "mps" else source

    def guarded(now: int) -> Reading:
        try:
            return source()
        except Exception as error:
            return _switch_off((kind, index), error)(now)

    return guarded


def _accelerator_capacity(backend: Any, index: int) -> int | None:
    with contextlib.suppress(Exception):
        return int(backend.get_device_properties(index).total_memory)
    with contextlib.suppress(Exception):
        return int(backend.recommended_max_memory())
    return None


def _process_reader() -> Reader:
    """Resident memory stands for both allocated and reserved: a process has no second figure."""
    device = MemoryDevice("cpu", "process", _host_capacity())
    resident_bytes, reading, fresh_until = _resident_source(), NO_READING, 0

    def from_process(now: int) -> Reading:
        nonlocal reading, fresh_until
        if now >= fresh_until:
            try:
                resident = resident_bytes()
            except Exception as error:  # The program may have closed all descriptors.
                return _switch_off(("cpu", None), error)(now)
            reading, fresh_until = (device, resident, resident), now + _RESIDENT_FRESH_NS
        return reading

    return from_process


def _resident_source() -> Callable[[], int]:
    try:
        statm, page_bytes = os.open(_STATM, os.O_RDONLY), os.sysconf("SC_PAGE_SIZE")
    except OSError:
        import psutil  # macOS and Windows have no /proc, and depend on this instead.

        process = psutil.Process()
        return lambda: int(process.memory_info().rss)
    return lambda: int(os.pread(statm, 64, 0).split(None, 2)[1]) * page_bytes


def _host_capacity() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def _forget_parent() -> None:
    global read, chosen_until, _model_device
    read, chosen_until, _model_device = _read_first, 0, None  # The open file describes the parent.
    _readers.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_parent)
