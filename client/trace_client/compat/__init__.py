"""The calls of older tracers, so that moving over means changing one import."""

from trace_client.compat.first_failure import wait_for_failure
from trace_client.compat.module_tracer import SKIPED_MODULES, get_trace_api
from trace_client.compat.worker_methods import decorate_class_func, monitor_error, timeit

__all__ = [
    "SKIPED_MODULES",
    "decorate_class_func",
    "get_trace_api",
    "monitor_error",
    "timeit",
    "wait_for_failure",
]
