"""The calls of older tracers, so that moving over means changing one import."""

from trace_client.compat.module_tracer import SKIPED_MODULES, get_trace_api

__all__ = ["SKIPED_MODULES", "get_trace_api"]
