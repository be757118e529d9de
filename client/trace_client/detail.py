"""Measures what tracing costs, and chooses the steps that get module spans."""

from collections import deque
from statistics import median_low

ALWAYS_DETAILED_STEPS = 10
# The share of step time that module spans may take. The rest of the 1 % is left for phases,
# delivery, and what no stopwatch inside a probe can see, such as evicted caches.
_DETAIL_SHARE = 0.003
# A step that never ends, such as a long evaluation, must not stay detailed for good.
_MAX_DETAILED_MODEL_CALLS = 256
_MAX_STRIDE = 2**16


class DetailBudget:
    def __init__(self, level: str) -> None:
        self._automatic = level == "auto"
        self.level = level
        self.detailed = level != "steps"
        self.stride = 1
        # Probes add the time that they spend on the training thread to these two.
        self.phase_cost_ns = 0
        self.detail_cost_ns = 0
        self._detail_cost_at_step_start = 0
        self._steps_done = 0
        self.model_calls = 0
        self._detail_costs: deque[int] = deque(maxlen=5)
        self._durations: deque[int] = deque(maxlen=5)

    @property
    def is_starting(self) -> bool:
        return self._steps_done < ALWAYS_DETAILED_STEPS

    def record_everything(self) -> None:
        self._automatic, self.level, self.detailed, self.stride = False, "full", True, 1

    def next_step(self, step: int, last_duration_ns: int) -> bool:
        """Choose the detail of `step`, and return whether the probes need to change."""
        self.model_calls = 0
        self._steps_done += 1
        just_started = self._steps_done == ALWAYS_DETAILED_STEPS
        if not self._automatic:
            return just_started
        cost = self.detail_cost_ns - self._detail_cost_at_step_start
        self._durations.append(last_duration_ns - cost)
        if cost:
            self._detail_cost_at_step_start = self.detail_cost_ns
            self._detail_costs.append(cost)
        if self._detail_costs and (self.detailed or not step % 16):
            self.stride = self._affordable_stride()
        was_detailed = self.detailed
        # Strides are powers of two, so ranks with different ones still share detailed steps.
        self.detailed = self.is_starting or not step % self.stride
        return self.detailed != was_detailed or just_started

    def note_model_call(self) -> bool:
        """Return whether this call ends the detail of the current step."""
        self.model_calls += 1
        if self._automatic and self.detailed and self.model_calls > _MAX_DETAILED_MODEL_CALLS:
            self.detailed = False
            return True
        return False

    def _affordable_stride(self) -> int:
        allowance = max(median_low(self._durations), 1) * _DETAIL_SHARE
        needed = int(median_low(self._detail_costs) / allowance)
        return min(1 << needed.bit_length(), _MAX_STRIDE)
