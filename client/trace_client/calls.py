"""The public calls for counters, steps and models."""

from __future__ import annotations

import operator
import sys
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from trace_client import session
from trace_client.compiling import is_compiling
from trace_client.layout import coordinates
from trace_client.messages import describe, warn_once
from trace_client.values import text

if TYPE_CHECKING:
    from trace_client.ops.switch import OpTracing
    from trace_client.probes.watching import Watch


def counter(name: object, value: Any) -> None:
    """Record a number or a one-element tensor. A tensor on a device is never waited for."""
    if is_compiling() or (recorder := session.recorder or session.start()) is None:
        return
    sample = (text(name), perf_counter_ns(), recorder.steps.counter_step)
    recorder.lane().counter_count += 1
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            from trace_client.probes import scalars

            scalars.record(recorder, *sample, value)
        else:
            recorder.add_counter(*sample, float(value))
    except Exception as error:
        warn_once("counter", f"counter {sample[0]!r} needs one number ({describe(error)})")


def step() -> None:
    """End the current step. Only loops without a watched optimizer need this."""
    if not is_compiling() and (recorder := session.recorder or session.start(since_import=True)):
        recorder.steps.end_by_user()
        if recorder.budget.detailed or recorder.budget.is_starting:
            session.look_for_process_group()


def set_step(step: int) -> None:
    """Give the current step this number, as after resuming from a checkpoint."""
    if is_compiling() or (recorder := session.recorder or session.start()) is None:
        return
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if 0 <= number < 2**53:
        recorder.steps.renumber(number)
    else:
        warn_once("set_step", f"set_step needs a whole number from 0 up, not {text(step)}")


def set_layout(layout: Any) -> None:
    """State this rank's place in the layout: a `DeviceMesh`, or as in `{"pp": 1, "dp": 0}`.

    Ranks are compared only with those that have the same `pp`.
    """
    if is_compiling() or (recorder := session.recorder or session.start()) is None:
        return
    try:
        recorder.layout = coordinates(layout)
    except Exception as error:
        wanted = "a DeviceMesh with named dimensions, or a mapping from names to whole numbers"
        warn_once("set_layout", f"set_layout needs {wanted} ({describe(error)})")


def watch(model: Any = None, optimizer: Any = None) -> Watch:
    """Record the steps, modules, data loading and memory of a training loop.

    Either argument may be a list. Call `detach()` on the result, or use it in a `with` block,
    to stop. Watching the same objects again changes nothing, except that new submodules are found.
    """
    from trace_client.probes import watching

    return watching.watch(_as_list(model), _as_list(optimizer))


def trace_ops() -> OpTracing:
    """From now on, record every call of torch with its arguments and call site.

    Call `detach()` on the result, or use it in a `with` block, to stop.
    """
    from trace_client.ops import switch

    return switch.switch_on()


def _as_list(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if item is not None]
