"""Reads a PyTorch memory snapshot: a pickle that may hold only plain containers and scalars."""

import contextlib
import io
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from trace_collector.errors import InvalidInput, NotATrace, TooLarge

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Device = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
_Time = Annotated[int, msgspec.Meta(ge=0, le=3 * 10**15)]
_BYTES_PER_BYTE, _SPARE_BYTES = 40, 2**28


class Block(msgspec.Struct):
    size: _Size
    state: str
    requested_size: _Size | None = None
    address: int | None = None
    frames: Any = None  # Left unchecked here, since thousands of entries share each list.


class Segment(msgspec.Struct):
    total_size: _Size
    blocks: list[Block]
    device: _Device = 0
    address: int = 0


class Entry(msgspec.Struct):
    action: str
    size: _Size = 0
    addr: int = 0
    time_us: _Time | None = None
    frames: Any = None


class Annotation(msgspec.Struct):
    stage: str = ""
    name: str = ""
    time_us: _Time = 0


class Snapshot(msgspec.Struct):
    segments: list[Segment]
    device_traces: list[list[Entry]] = []
    external_annotations: list[Annotation] = []


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def check_head(head: bytes) -> None:
    """Refuse a checkpoint or a data set without loading it."""
    if not any(key in head for key in (b"segments", b"total_size", b"device_traces")):
        raise NotATrace(
            "the pickle is not a PyTorch memory snapshot, so it has no trace events. Pickled code "
            "is never run"
        )


def parse(data: bytes) -> Snapshot:
    try:
        # A few bytes of a pickle can ask for any amount of memory.
        with _memory_limit(_BYTES_PER_BYTE * len(data) + _SPARE_BYTES):
            loaded = _PlainUnpickler(io.BytesIO(data)).load()
            if isinstance(loaded, list) and loaded:  # `memory_snapshot()` gives only the segments.
                loaded = {"segments": loaded}
            return msgspec.convert(loaded, Snapshot)
    except NotATrace:
        raise
    except msgspec.ValidationError as error:
        raise NotATrace(f"the pickle is not a PyTorch memory snapshot: {error}") from None
    except MemoryError:
        raise TooLarge("the pickle needs far more memory than a snapshot of its size") from None
    except Exception as error:  # Damage shows as almost any kind of error.
        raise InvalidInput(f"the pickle is damaged or cut short: {str(error)[:200]}") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotATrace(
            f"the pickle refers to {f'{module}.{name}'[:200]!r}. A memory snapshot holds only "
            "plain data, and pickled code is never run"
        )


@contextlib.contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, ValueError):  # Only Linux says how much is in use.
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + more_bytes
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
