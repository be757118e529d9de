"""Runs the passes over one process's profile, in the order in which they need each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trace_collector.imports import vocabulary
from trace_collector.imports.events import Events
from trace_collector.imports.profile import (
    allocations,
    backward,
    breakdown,
    communication,
    device_use,
    kernels,
    steps,
)
from trace_collector.imports.profile.call_tree import CallTree
from trace_collector.imports.profile.calls import Calls, number_nodes
from trace_collector.imports.profile.module_paths import name_modules
from trace_collector.imports.profile.stacks import Stacks
from trace_collector.imports.recording import Part, Process
from trace_collector.imports.scratch import Columns
from trace_collector.imports.timeline import Timeline
from trace_collector.imports.vocabulary import Kind
from trace_collector.model import ranges, records
from trace_collector.model.intervals import Cover
from trace_collector.model.tables import values


@dataclass
class Profile:
    events: Events
    process: Process
    device_noun: str = "GPU"
    # The kinds of record that the profiler has worked out itself.
    omitted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.host_steps = steps.on_host(self.events.activities)

    def parts(self) -> Iterator[Part]:
        return (part for part in self._parts() if part[0] not in self.omitted)

    def _parts(self) -> Iterator[Part]:
        events, activities, host_steps = self.events, self.events.activities, self.host_steps
        timeline = Timeline(events, [self.process], np.zeros(len(events.threads), np.int32))
        tree = CallTree(activities)
        nodes = tree.nodes
        events.problems.add(
            "call{s} that outlast the caller {were} left out of the operator views",
            tree.crossing_count,
        )
        name_modules(nodes, events.names)
        kernels.link_to_host(activities, tree, events.threads.pids)
        del tree
        allocations.link_to_host(activities, nodes)
        stacks = Stacks(activities, nodes)
        self._describe(nodes, timeline)
        yield from self._steps()
        self._annotate_spans(nodes)
        if len(nodes):
            backward.regroup(nodes, timeline.flows, events.names, _training_lane(nodes))
        number_nodes(nodes)
        calls = Calls(nodes, activities, host_steps)
        activities.device["eligible"] = calls.is_innermost_eligible(activities.device["owner"])
        yield from calls.parts(timeline, stacks)
        del calls
        yield from kernels.parts(activities)
        memory = activities.memory
        yield from allocations.readings(memory, events.names, host_steps, timeline.first_lanes)
        lives = allocations.paired(memory, events.first_ns, events.last_ns)
        yield from allocations.parts(lives, events.names, host_steps)
        yield from timeline.parts({0: host_steps})

    def _steps(self) -> Iterator[Part]:
        activities = self.events.activities
        bounds, on_device = steps.with_device(activities, self.host_steps)
        messages = communication.collectives(activities, self.host_steps)
        starts = values(messages, "start_ns")
        busy = Cover.of(starts, starts + values(messages, "dur_ns"))
        table = records.STEPS.table(
            **breakdown.step_columns(activities, bounds, busy),
            step=bounds.numbers,
            start_ns=bounds.starts,
            dur_ns=bounds.ends - bounds.starts,
            on_device=on_device,
            detailed=True,
        )
        yield records.STEPS.name, table
        yield records.COMMUNICATION.name, messages
        yield from device_use.parts(activities, bounds, self.device_noun)

    def _annotate_spans(self, nodes: Columns) -> None:
        """A device event is of the step that launched it, and a module call has its path."""
        spans = self.events.spans
        for name, source in (("step", self.events.activities.device), ("module", nodes)):
            cells, rows, found = spans[name].copy(), source["row"], source[name]
            is_known = (rows >= 0) & (found >= 0)
            cells[rows[is_known]] = found[is_known]
            spans[name] = cells

    def _describe(self, nodes: Columns, timeline: Timeline) -> None:
        activities, names = self.events.activities, self.events.names
        used = {names.entries[code] for code in np.unique(activities.host["name"]).tolist()}
        self.process.details["profile"] = {
            "data_parallel": vocabulary.DATA_PARALLEL in used,
            "distributed": vocabulary.DISTRIBUTED in used,
            "nccl": any(name.startswith("nccl:") for name in used),
            "device_numbers": np.unique(activities.device["device"]).tolist(),
            "host_lanes": ranges.merged(timeline.lanes_of(np.unique(activities.host["lane"]))),
            "training_thread": timeline.thread_name(_training_lane(nodes)) if len(nodes) else None,
        }


def _training_lane(nodes: Columns) -> int:
    lanes, is_step = nodes["lane"], nodes["kind"] == Kind.STEP
    return int(np.bincount(lanes[is_step] if is_step.any() else lanes).argmax())
