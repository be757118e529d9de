"""Records what a PyTorch job does and ships it to a Trace Collector.

Set ``TRACE_COLLECTOR_URL`` to switch tracing on. Without it every call does nothing.
Only the names in ``__all__`` here and in ``trace_client.compat`` are public.
"""

from trace_client.calls import counter, set_layout, set_step, step, watch
from trace_client.session import flush, run
from trace_client.spans import begin, end, span

__all__ = [
    "begin",
    "counter",
    "end",
    "flush",
    "run",
    "set_layout",
    "set_step",
    "span",
    "step",
    "watch",
]
