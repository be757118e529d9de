"""The backward phase, and within it a span for each module call that it differentiates.

Autograd runs nodes from the highest sequence number down, so a call's backward span lasts while
the engine is inside the range that the call owns. One walk of the graph, as `backward` begins,
finds the nodes at which the owner changes, and only those get a hook. Tensors and modules get
none, so in-place operations and any kind of output work; and the hooks return nothing, so
gradients are untouched.
"""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from time import perf_counter_ns
from typing import Any

import torch

from trace_client import failures, session
from trace_client.lanes import SITE, Frame, Lane
from trace_client.messages import describe, warn_once
from trace_client.probes import forward_passes, memory, phases, torch_internals
from trace_client.probes.forward_passes import NO_CALL, Call
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import ACCUMULATOR, is_compiling, is_in_backward
from trace_client.recorder import Recorder

_enabled = False
_failed = False


class _Position:
    """Where one of the engine's threads is. There is a thread for each device."""

    __slots__ = ("call", "frames", "lane", "marks")

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.call = NO_CALL
        self.frames: list[Frame] = []
        self.marks: list[Any] = []  # The same spans, on the device.


class _BackwardPass:
    """Opens and closes module spans as the engine moves from one owner's nodes to another's."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._device = recorder.device
        self._positions: dict[int, _Position] = {}
        self._handles: list[Any] = []
        self._is_over = False
        self.cost_ns = 0

    def hook(self, outputs: Iterable[Any], every_node: bool) -> None:
        nodes = _numbered_nodes(outputs)
        if not nodes:
            return
        first_numbers, owners = forward_passes.ownership(
            nodes[-1][0], nodes[0][0], threading.current_thread()
        )
        if len(owners) == 1:
            return
        previous, move_to, handles = None, self._move_to, self._handles
        for number, node in nodes:
            owner = owners[bisect_right(first_numbers, number) - 1]
            if owner is not previous or every_node:
                handles.append(node.register_prehook(partial(move_to, owner)))
                previous = owner

    def finish(self, error: BaseException | None = None) -> None:
        self._is_over, now = True, perf_counter_ns()
        failure = None if error is None else type(error)
        for position in self._positions.values():
            if error is not None and position.frames:
                failures.note(self._recorder, error, position.frames[-1][SITE])
            while position.frames:
                position.lane.close(position.frames.pop(), now, memory.read(now), failure)
                self._end_on_device(position)

    def _end_on_device(self, position: _Position) -> None:
        if self._device and (mark := position.marks.pop()):
            self._device.end(mark)

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _move_to(self, target: Call, gradients: Any) -> None:
        now = perf_counter_ns()
        if self._is_over:
            return
        position = self._positions.get(threading.get_ident()) or self._first_position()
        call, lane, frames, reading = (
            position.call,
            position.lane,
            position.frames,
            memory.read(now),
        )
        position.call = target
        entered, device = [], self._device
        while target is not call:  # Both climb to the call that they have in common.
            if target[2] > call[2]:
                entered.append(target[0])
                target = target[1]
            else:
                lane.close(frames.pop(), now, reading)
                if device:
                    self._end_on_device(position)
                call = call[1]
        for site in reversed(entered):
            frames.append(lane.open(site, now, None, reading))
            if device:
                position.marks.append(device.begin(site))
        self.cost_ns += perf_counter_ns() - now

    def _first_position(self) -> _Position:
        if not self._positions:
            # Queued before DDP's callback, so that its wait is not put down to a layer.
            torch_internals.after_backward(self.finish)
        return self._positions.setdefault(threading.get_ident(), _Position(self._recorder.lane()))


def _numbered_nodes(outputs: Iterable[Any]) -> list[tuple[int, Any]]:
    """Return the nodes behind `outputs` with their numbers, in the order that they will run."""
    roots = (
        getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs
    )
    found = [node for node in roots if node is not None]
    seen, nodes = {None, *found}, []
    for node in found:
        number = node._sequence_nr()
        if number != ACCUMULATOR:  # That runs right after the node that feeds it, as part of it.
            nodes.append((number, node))
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    found.append(following)
    nodes.sort(key=itemgetter(0), reverse=True)
    return nodes


def enable(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    _patch.set(enabled)
    if enabled and not torch_internals.can_attribute_backward():
        raise RuntimeError(f"torch {torch.__version__} does not expose autograd's sequence numbers")


def _wrap(run_backward: Function) -> Function:
    def traced_backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _enabled or (recorder := session.recorder) is None:
            return run_backward(*args, **kwargs)
        entered, run = perf_counter_ns(), partial(_run_and_end_waits, run_backward)
        recorder.steps.has_gradients = True
        is_detailed = recorder.budget.detailed or recorder.steps.has_module_spans
        if is_detailed and not _failed and not torch_internals.autograd_is_compiled():
            run = partial(_run_with_module_spans, recorder, run)
        if is_in_backward():  # Reentrant checkpointing: the phase is open already.
            return run(*args, **kwargs)
        return phases.call_in_span(recorder, phases.BACKWARD, entered, run, args, kwargs)

    return traced_backward


def _run_and_end_waits(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except BaseException as error:
        # Where DDP's wait fails, autograd drops the callback that would have ended its span.
        if waits := sys.modules.get("trace_client.probes.waits"):
            waits.end_backward(error)
        raise


def _run_with_module_spans(recorder: Recorder, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    global _failed
    entered, backward = perf_counter_ns(), _BackwardPass(recorder)
    try:
        outputs, _, _, _, inputs, *_ = args
        # Where gradients are wanted for some inputs only, the engine may skip any node.
        backward.hook(outputs, every_node=bool(inputs))
    except Exception as error:
        _failed = True
        warn_once("backward", f"backward spans of modules are off ({describe(error)})")
    cost = perf_counter_ns() - entered
    try:
        return run(*args, **kwargs)
    except BaseException as error:
        backward.finish(error)
        raise
    finally:
        ended = perf_counter_ns()
        backward.finish()
        backward.unhook()
        recorder.budget.detail_cost_ns += cost + backward.cost_ns + perf_counter_ns() - ended


_patch = Patch(*torch_internals.BACKWARD_ENTRY, _wrap)
