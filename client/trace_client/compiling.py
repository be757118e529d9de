"""Keeps the client out of what `torch.compile` traces, without importing torch."""

import sys
import types
from collections.abc import Callable, Iterator

from trace_client.messages import describe, warn_once

_hidden: set[str] = set()


def _ask_torch_if_loaded() -> bool:
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # An old torch, or one that is still being imported.
        return False


# Whether dynamo is tracing the caller, as opposed to Python running it. This is on the hot path,
# so torch is asked directly where it was imported first.
is_compiling: Callable[[], bool] = getattr(
    sys.modules.get("torch.compiler"), "is_dynamo_compiling", _ask_torch_if_loaded
)


def is_torch_loaded() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and not getattr(torch.__spec__, "_initializing", False)


def hide_from_compiler() -> bool:
    """Tell dynamo to run the client's functions as they are, and still compile what they call.

    After a graph break dynamo would otherwise compile them as frames of their own, reach its
    recompile limit there, and leave parts of the model uncompiled. Returns whether torch is loaded.
    """
    if not is_torch_loaded():
        return False
    try:
        from trace_client.probes.torch_internals import skip_when_compiling

        for name, module in sys.modules.copy().items():
            if name.partition(".")[0] == __package__ and name not in _hidden:
                _hidden.add(name)
                for code in _code_objects(vars(module), name):
                    skip_when_compiling(code)
    except Exception as error:
        warn_once("compile", f"tracing may cause torch.compile to recompile ({describe(error)})")
    return True


def _code_objects(namespace: "dict[str, object]", module: str) -> Iterator[types.CodeType]:
    for value in list(namespace.values()):
        if isinstance(value, property):
            value = value.fget
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if isinstance(value, types.FunctionType) and value.__globals__["__name__"] == module:
            yield from _with_nested(value.__code__)
        elif isinstance(value, type) and value.__module__ == module:
            yield from _code_objects(dict(vars(value)), module)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
