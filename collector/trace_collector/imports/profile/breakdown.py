"""Splits each step by what was active: for the overview, for overlap, and into phases."""

import numpy as np

from trace_collector.imports.profile.activities import Activities
from trace_collector.imports.scratch import Columns
from trace_collector.imports.step_bounds import StepBounds
from trace_collector.imports.vocabulary import Kind, Topic
from trace_collector.model import records
from trace_collector.model.forest import Rows
from trace_collector.model.intervals import Cover, shares

_CPU_EXEC = (Kind.OPERATOR, Kind.ANNOTATION, Kind.LEGACY_PYTHON)


class _Events:
    def __init__(self, columns: Columns) -> None:
        self.kind, self.topic = columns["kind"], columns["topic"]
        self._starts, self._ends = columns["start"], columns.ends()

    def cover(self, mask: Rows) -> Cover:
        return Cover.of(self._starts[mask], self._ends[mask])


def step_columns(activities: Activities, steps: StepBounds, messages: Cover) -> dict[str, Rows]:
    """`messages` is the time of all communication. The host's part of it is `is_message`."""
    host, device = _Events(activities.host), _Events(activities.device)
    bounds, runtime = (steps.starts, steps.ends), activities.runtime
    is_kernel, computes = device.kind == Kind.KERNEL, device.topic != Topic.COLLECTIVE
    kernels, loading = device.cover(is_kernel & computes), host.cover(host.topic == Topic.LOADER)
    is_message = activities.host["is_message"]
    executing = host.cover(
        np.isin(host.kind, _CPU_EXEC) & (host.topic != Topic.LOADER) & ~is_message
    )
    copies = [device.cover(device.kind == kind) for kind in (Kind.MEMCPY, Kind.MEMSET)]
    calling = Cover.of(runtime["start"], runtime.ends())
    parts = shares([kernels, *copies, messages, calling, loading, executing], *bounds)
    columns = {f"breakdown_{n}_ns": part for n, part in zip(records.BREAKDOWN, parts, strict=True)}

    computing, exposed, idle = shares(
        [kernels if is_kernel.any() else executing, messages], *bounds
    )
    hidden = messages.within(*bounds) - exposed
    overlap = zip(records.OVERLAP, (computing - hidden, hidden, exposed, idle), strict=True)
    columns |= {f"overlap_{name}_ns": part for name, part in overlap}

    on_host = {
        "data": loading,
        "optimizer": host.cover(np.isin(host.topic, (Topic.OPTIMIZER_STEP, Topic.OPTIMIZER))),
        "backward": host.cover(host.topic == Topic.AUTOGRAD),
        "forward": host.cover(np.isin(host.kind, (Kind.OPERATOR, Kind.MODULE)) & ~is_message),
    }
    on_device = _by_launch(device, computes, activities.device["launched"], on_host)
    # The host runs ahead of a device, so it matters only while the device has nothing to do.
    waiting, working = [("communication", messages)], list(on_host.items())
    ranked = on_device + waiting + working if is_kernel.any() else working + waiting
    for (phase, _), part in zip(ranked, shares([c for _, c in ranked], *bounds), strict=False):
        columns[f"{phase}_ns"] = columns.get(f"{phase}_ns", 0) + part
    return columns


def _by_launch(
    device: _Events, left: Rows, launched: Rows, on_host: dict[str, Cover]
) -> list[tuple[str, Cover]]:
    found = []
    for phase, cover in on_host.items():
        taken = left if phase == "forward" else left & cover.holds(launched)
        found.append((phase, device.cover(taken)))
        left = left & ~taken
    return found
