"""Takes a stopped profiler's trace to the uploader. This is all that the training thread does."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_client.captures.orders import Order

if TYPE_CHECKING:
    from trace_client.recorder import Recorder

# Number, start and end, on the monotonic clock.
StepTimes = tuple[int, int, int]


def hand_over(
    recorder: Recorder,
    order: Order,
    profiler: Any,
    steps: Sequence[StepTimes],
    shortest_step_ns: int = 0,
) -> None:
    """Writing holds the interpreter lock, so another thread would stall training just the same."""
    if (uploader := recorder.captures.uploader) is None:
        return
    uploader.require_room()
    offset, trace = recorder.epoch_offset_ns, Path(tempfile.mkdtemp("-capture")) / "trace.json"
    provenance = {
        "id": order.id,
        "first_step": order.first_step,
        # The profiler follows the wall clock, which may have been set since the recorder began.
        "clock_shift_ns": time.perf_counter_ns() + offset - time.time_ns(),
        "shortest_step_ns": shortest_step_ns,
        "steps": [(number, start + offset, end + offset) for number, start, end in steps],
    }
    try:
        profiler.export_chrome_trace(str(trace))
        if not trace.exists():
            raise OSError(f"the profiler wrote nothing to {trace.parent}; is that disk full?")
    except BaseException:
        shutil.rmtree(trace.parent, ignore_errors=True)
        raise
    recorder.captures.report(order, "uploading")
    uploader.submit(order, trace, provenance)
