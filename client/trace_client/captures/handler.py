"""The handler for a program's own `torch.profiler`."""

from time import perf_counter_ns
from typing import Any

from trace_client import session
from trace_client.captures import export
from trace_client.captures.orders import OPTIONS, Order
from trace_client.messages import describe


def upload_profile(profiler: Any) -> None:
    """Pass this as `on_trace_ready`. Each profile becomes a capture of the run."""
    recorder = session.recorder or session.start(since_import=True)
    if recorder is None or recorder.captures.uploader is None:
        return
    session.look_for_process_group()
    counted, recent = recorder.steps, list(recorder.recent_step_ns)
    finished = list(counted.while_profiling)
    counted.while_profiling.clear()
    counted.is_profiled = True
    order = Order(
        f"profile-{next(recorder.captures.profile_numbers)}",
        finished[0][0] if finished else recorder.step,
        max(len(finished), 1),
        frozenset(name for name, theirs in OPTIONS.items() if getattr(profiler, theirs, False)),
        by_job=True,
    )
    # A loop whose steps the client does not see keeps the profiler's.
    steps = [*finished, (recorder.step, counted.started, perf_counter_ns())] if recent else []
    try:
        export.hand_over(recorder, order, profiler, steps, min(recent, default=0))
    except Exception as error:
        recorder.captures.report(order, "failed", describe(error))
