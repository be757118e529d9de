"""For Lightning: `Trainer(profiler=CollectorProfiler())`."""

from trace_client.lightning.profiler import CollectorProfiler

__all__ = ["CollectorProfiler"]
