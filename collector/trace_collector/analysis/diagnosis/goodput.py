"""How much of a run's wall time went into steps that count, attempt by attempt."""

import itertools
from collections import defaultdict

import numpy as np

from trace_collector.analysis.diagnosis.case import Case, last_heard
from trace_collector.analysis.diagnosis.findings import Attempt, Goodput, TimeSpent
from trace_collector.model.runs import Stream
from trace_collector.model.status import run_status
from trace_collector.model.tables import values


def attempts(case: Case) -> list[Attempt]:
    """In each attempt, the rank that finished the most steps speaks for all. An imported file
    shows only a moment of a job, so it has no goodput."""
    by_attempt: defaultdict[int, list[Stream]] = defaultdict(list)
    for stream in case.view.streams:
        if not stream.is_file and not stream.helper and stream.first_ns is not None:
            by_attempt[stream.attempt].append(stream)
    found: list[Attempt] = []
    resumed_at = np.inf
    for number in sorted(by_attempt, reverse=True):
        next_start = found[0].start_ns + case.view.origin_ns if found else None
        found.insert(0, _attempt(case, by_attempt[number], resumed_at, next_start))
        if found[0].first_step is not None:
            resumed_at = min(resumed_at, found[0].first_step)
    from_zero = [each.attempt for each in found[1:] if each.first_step == 0]
    if from_zero and any(each.spent.redone_ns for each in found):
        case.note(
            f"Attempt {from_zero[-1]} counts its steps from 0, so all before it count as redone. "
            "If it resumed from a checkpoint, have it call set_step."
        )
    return found


def _attempt(
    case: Case, streams: list[Stream], resumed_at: float, next_start: int | None
) -> Attempt:
    start = min(stream.first_ns or 0 for stream in streams)
    end = max(map(last_heard, streams))
    end = max(min(end, next_start or end), start)
    steps = max(map(case.steps_of, streams), key=len)
    numbers, durations = values(steps, "step"), values(steps, "dur_ns")
    counts = numbers < resumed_at
    checkpoint = np.minimum(values(steps, "checkpoint_ns"), durations)
    compiling = np.minimum(values(steps, "compile_ns"), durations - checkpoint)
    wanted = {
        "startup_ns": int(values(steps, "start_ns").min()) - start if len(steps) else end - start,
        "checkpoint_ns": int(checkpoint[counts].sum()),
        "compile_ns": int(compiling[counts].sum()),
        "redone_ns": int(durations[~counts].sum()),
        "useful_ns": int((durations - checkpoint - compiling)[counts].sum()),
    }
    left, spent = end - start, {}
    for name, amount in wanted.items():
        spent[name] = min(max(amount, 0), left)
        left -= spent[name]
    downtime = max((next_start or end) - end, 0)
    time_spent = TimeSpent(**spent, unfinished_ns=left, downtime_ns=downtime)
    return Attempt(
        **dict(_goodput(time_spent, int(counts.sum()))),
        attempt=streams[0].attempt,
        status=run_status(streams),
        start_ns=start - case.view.origin_ns,
        end_ns=end - case.view.origin_ns,
        first_step=int(numbers[np.argmin(values(steps, "start_ns"))]) if len(steps) else None,
        last_step=int(numbers.max()) if len(steps) else None,
    )


def overall(each: list[Attempt]) -> Goodput | None:
    totals = {
        name: sum(getattr(one.spent, name) for one in each) for name in TimeSpent.model_fields
    }
    return (
        _goodput(TimeSpent(**totals), sum(one.useful_step_count for one in each)) if each else None
    )


def cost_of_failure(each: list[Attempt], attempt: int) -> float:
    """Return the share of wall time that went because this attempt did not go on."""
    wall, lost = max(sum(one.wall_ns for one in each), 1), 0
    for one, following in itertools.zip_longest(each, each[1:]):
        if one.attempt == attempt:
            lost = one.spent.redone_ns + one.spent.unfinished_ns + one.spent.downtime_ns
            lost += one.spent.startup_ns if one.first_step is None else 0
            lost += (
                following.spent.startup_ns if following and following.first_step is not None else 0
            )
    return round(lost / wall, 4)


def _goodput(spent: TimeSpent, useful_steps: int) -> Goodput:
    wall = sum(dict(spent).values())
    return Goodput(
        goodput=round(spent.useful_ns / max(wall, 1), 4),
        wall_ns=wall,
        useful_step_count=useful_steps,
        spent=spent,
    )
