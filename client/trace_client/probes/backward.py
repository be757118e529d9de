"""The backward phase, and within it a span for each module call that it differentiates.

Autograd numbers its nodes as the forward pass creates them, and runs them from the highest
number down. So a module call owns a range of numbers, and its backward span lasts while the
engine is inside that range. The forward pass only notes the ranges. When `backward` is called,
one walk of the graph finds the nodes at which the owner changes, and only those get a hook.
Tensors and modules get none, so in-place operations and any kind of output work, and the hooks
return nothing, so gradients are untouched.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from trace_client import session
from trace_client.lanes import Frame, Lane, Site
from trace_client.messages import describe, warn_once
from trace_client.probes import memory, phases, torch_internals
from trace_client.probes.patching import Function, Patch
from trace_client.probes.torch_internals import ACCUMULATOR, is_compiling
from trace_client.recorder import Recorder

# One call of a module: a one-element list, whose identity tells it from other calls of the site.
Call = list[Site]
# The calls that were in progress at some moment, outermost first.
Chain = tuple[Call, ...]

_TAG = "trace_client"
_MAX_OUTPUT_ITEMS = 256
_enabled = False
_failed = False


class ForwardPass:
    """Who owns which sequence numbers during one outermost module call.

    It holds no tensor or node. The graph holds it, so it lasts exactly as long as it is needed.
    """

    __slots__ = ("first_numbers", "owners")

    def __init__(self) -> None:
        self.first_numbers: list[int] = []
        self.owners: list[Chain] = []

    def attach_to(self, output: Any, *, search: bool) -> None:
        """Let a later walk of the graph find this pass, if it goes through `output`."""
        if not search:
            try:
                if output.__class__ is torch.Tensor and (node := output.grad_fn) is not None:
                    self._tag(node)
            except RuntimeError:  # Autograd refuses to name the node of some modified views.
                pass
            return
        pending, budget = [output], _MAX_OUTPUT_ITEMS
        with contextlib.suppress(Exception):  # Outputs are the user's objects, and can do anything.
            while pending and (budget := budget - 1):
                item = pending.pop()
                if isinstance(item, torch.Tensor):
                    # An in-place operation on a view drops the view's node, but not its base's.
                    for tensor in (item, torch_internals.view_base(item)):
                        if tensor is not None and (node := tensor.grad_fn) is not None:
                            self._tag(node)
                else:
                    pending += _parts(item)

    def _tag(self, node: Any) -> None:
        if node._sequence_nr() >= self.first_numbers[0]:  # Not an input that was passed through.
            node.metadata[_TAG] = self


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, tuple | list):
        return item[:_MAX_OUTPUT_ITEMS]
    if isinstance(item, Mapping):
        return item.values()
    return () if isinstance(item, torch.nn.Module) else getattr(item, "__dict__", {}).values()


class _BackwardPass:
    """Opens and closes module spans as the engine moves from one owner's nodes to another's."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # The engine has a thread for each device, and each is in one place at a time.
        self._threads: dict[int, tuple[Lane, list[Call], list[Frame]]] = {}
        self._handles: list[Any] = []
        self._end_is_queued = False

    def hook(self, outputs: Iterable[Any], every_node: bool) -> None:
        nodes, passes = _walk(outputs)
        if not passes:
            return
        first_numbers, owners = _merge(passes)
        previous: Chain | None = None
        for number, node in sorted(nodes, key=lambda entry: entry[0], reverse=True):
            owner = owners[bisect_right(first_numbers, number) - 1]
            if owner is not previous or every_node:
                self._handles.append(node.register_prehook(partial(self._move_to, owner)))
                previous = owner

    def finish(self, error: type[BaseException] | None = None) -> None:
        now, reading = perf_counter_ns(), memory.read()
        for lane, calls, frames in self._threads.values():
            calls.clear()
            while frames:
                lane.close(frames.pop(), now, reading, error)

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _move_to(self, chain: Chain, gradients: Any) -> None:
        now = perf_counter_ns()
        if (thread := self._threads.get(get_ident())) is None:
            thread = self._threads[get_ident()] = (self._recorder.lane(), [], [])
            if not self._end_is_queued:
                # Queued before DDP's callback, so that its wait is not put down to a layer.
                self._end_is_queued = True
                torch_internals.after_backward(self.finish)
        lane, calls, frames = thread
        depth = len(calls)
        if depth == len(chain) and (not depth or calls[-1] is chain[-1]):
            return
        reading = memory.read()
        while depth > len(chain) or (depth and calls[-1] is not chain[depth - 1]):
            calls.pop()
            lane.close(frames.pop(), now, reading)
            depth -= 1
        for call in chain[depth:]:
            calls.append(call)
            frames.append(lane.open(call[0], now, None, reading))
        self._recorder.budget.detail_cost_ns += perf_counter_ns() - now


def _walk(outputs: Iterable[Any]) -> tuple[list[tuple[int, Any]], set[ForwardPass]]:
    """Return the numbered nodes behind `outputs`, and the forward passes that made them."""
    roots = (
        getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs
    )
    pending = [node for node in roots if node is not None]
    seen = {None, *pending}
    nodes, passes = [], set()
    while pending:
        node = pending.pop()
        number = node._sequence_nr()
        if number == ACCUMULATOR:  # It runs right after the node that feeds it, as part of that.
            continue
        nodes.append((number, node))
        passes.add(node.metadata.get(_TAG))
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                pending.append(following)
    passes.discard(None)
    return nodes, passes


def _merge(passes: set[ForwardPass]) -> tuple[list[int], list[Chain]]:
    first_numbers: list[int] = [-1]
    owners: list[Chain] = [()]
    for forward in sorted(passes, key=lambda forward: forward.first_numbers[0]):
        # Each thread counts on its own, so ranges can collide; a wrong span is worse than none.
        if forward.first_numbers[0] >= first_numbers[-1]:
            first_numbers += forward.first_numbers
            owners += forward.owners
    return first_numbers, owners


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
        entered = perf_counter_ns()
        run = run_backward
        is_detailed = recorder.budget.detailed or recorder.steps.has_module_spans
        if is_detailed and not torch_internals.autograd_is_compiled():
            run = partial(_run_with_module_spans, recorder, run_backward)
        if torch_internals.is_in_backward():  # Reentrant checkpointing: the phase is open already.
            return run(*args, **kwargs)
        return phases.call_in_span(recorder, phases.BACKWARD, entered, run, args, kwargs)

    return traced_backward


def _run_with_module_spans(recorder: Recorder, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    global _failed
    entered, backward, failure = perf_counter_ns(), _BackwardPass(recorder), None
    try:
        if not _failed:
            # Where gradients are wanted for some inputs only, the engine may skip any node.
            backward.hook(args[0], every_node=len(args) > 4 and bool(args[4]))
    except Exception as error:
        _failed = True
        warn_once("backward", f"backward spans of modules are off ({describe(error)})")
    recorder.budget.detail_cost_ns += perf_counter_ns() - entered
    try:
        return run(*args, **kwargs)
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        ended = perf_counter_ns()
        backward.finish(failure)
        backward.unhook()
        recorder.budget.detail_cost_ns += perf_counter_ns() - ended


_patch = Patch(*torch_internals.BACKWARD_ENTRY, _wrap)
