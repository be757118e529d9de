"""The list of what is watched, and the probes that this list needs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trace_client import session, steps
from trace_client.compiling import hide_from_compiler
from trace_client.lanes import Mirror, Site
from trace_client.messages import describe, warn_once
from trace_client.ops import switch
from trace_client.phase_clock import OPTIMIZER
from trace_client.probes.patching import reference
from trace_client.values import text

_watches: list[Watch] = []
_probes_are_loaded = False
_is_looking = False


@dataclass(frozen=True)
class Style:
    """How a watch names its spans. The default is that of `trace_client.watch`."""

    category: str | None = None
    mirror: Mirror | None = None
    forward_only: bool = False
    # Returns the class name to show, or None to leave the module out.
    class_name: Callable[[Any], str | None] = lambda module: type(module).__name__


class Watch:
    """The handle that `watch` returns. It keeps neither models nor optimizers alive."""

    def __init__(self, models: list[Any], optimizers: list[Any], style: Style) -> None:
        self._models, self._optimizers = _references(models), _references(optimizers)
        self._style = style

    def detach(self) -> None:
        """Stop watching. Once nothing is watched, torch is as it was."""
        with session.lock:
            if self in _watches:
                _watches.remove(self)
                refresh()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def watch(models: list[Any], optimizers: list[Any], style: Style | None = None) -> Watch:
    torch = sys.modules.get("torch")
    usable_models = [model for model in models if torch and isinstance(model, torch.nn.Module)]
    usable_optimizers = [item for item in optimizers if callable(getattr(item, "step", None))]
    if len(usable_models) < len(models) or len(usable_optimizers) < len(optimizers):
        warn_once(
            "watch", "watch takes torch modules and objects with a step method; skipped others"
        )
    new = Watch(usable_models, usable_optimizers, style or Style())
    with session.lock:
        _watches[:] = [old for old in _watches if _alive(old._models + old._optimizers)]
        same = next((old for old in _watches if _is_same(old, new)), None)
        if same is None:
            _watches.append(new)
        session.look_at_environment_again()
        session.start()
        session.look_for_process_group()
        if _is_looking and session.recorder is not None:  # More may be about to appear.
            session.recorder.budget.start_again()
        refresh(modules_too=bool(usable_models))
        switch.follow_environment()
    return same or new


def watched() -> tuple[list[Any], list[Any]]:
    """Return the models and the optimizers."""
    models = [model for watch in _watches for model in _alive(watch._models)]
    return models, [optimizer for watch in _watches for optimizer in _alive(watch._optimizers)]


def keep_looking() -> None:
    """Keep installed the probes that notice models and loaders that are not watched yet."""
    global _is_looking
    _is_looking = True
    refresh()


def refresh(*, modules_too: bool = True) -> None:
    """Install exactly the probes that the current watches need."""
    global _probes_are_loaded
    with session.lock:
        watches = _watches if session.recorder is not None else []
        if not (watches or _probes_are_loaded or _is_looking):
            return
        try:
            from trace_client.probes import backward, data, modules, optimizers, process_wide
        except Exception as error:
            warn_once("probes", f"nothing can be watched ({describe(error)})")
            return
        if modules_too or not _probes_are_loaded:
            hide_from_compiler()
        _probes_are_loaded = True
        guard = process_wide.guard
        process_wide.refresh(is_watching=bool(watches))
        roots = [model for watch in watches for model in _alive(watch._models)]
        if modules_too:  # This walks every model, and a loop may make an optimizer in each step.
            guard("module", lambda: modules.track(_module_sites(watches), roots))
        guard("backward", lambda: backward.enable(bool(roots)))
        guard("optimizer", lambda: optimizers.track(_optimizer_sites(watches)))
        guard("module", _follow_budget)
        guard("data loading", lambda: data.enable(bool(watches) or _is_looking))


def _follow_budget() -> None:
    if not _probes_are_loaded:
        return
    from trace_client.probes import modules, optimizers

    recorder = session.recorder
    if recorder is None or not (_watches or _is_looking):
        modules.intercept(_is_looking, detailed=False)
        return
    if any(watch._style.mirror for watch in _watches):  # Log files promise every call.
        recorder.budget.record_everything()
    # With no optimizer, steps come only from known models, so a new one might never get its turn.
    may_find_more = recorder.budget.is_starting or not optimizers.are_any_watched()
    detailed = recorder.budget.detailed
    modules.intercept(detailed or (_is_looking and may_find_more), detailed=detailed)


def _in_order_of_precedence(watches: list[Watch]) -> list[Watch]:
    """Where watches overlap, the last in this list names the spans."""
    return sorted(watches[::-1], key=lambda watch: watch._style.mirror is not None)


def _module_sites(watches: list[Watch]) -> list[tuple[Any, Any]]:
    from trace_client.probes.torch_internals import compiled_original

    named = []
    for watch in _in_order_of_precedence(watches):
        style = watch._style
        for model in _alive(watch._models):
            submodules = list(model.named_modules())
            # The wrapper that `torch.compile` puts around a module stands in for it.
            originals = {id(compiled_original(module)) for _, module in submodules}
            for path, module in submodules:
                original = compiled_original(module)
                name = style.class_name(module if original is None else original)
                if name is not None and id(module) not in originals:
                    forward, backward = (
                        Site(
                            text(f"{name}.{side}"),
                            style.category or "module",
                            text(path),
                            style.mirror,
                        )
                        for side in ("forward", "backward")
                    )
                    sites = (forward, None if style.forward_only else backward)
                    named.append((len(submodules), module, sites))
    # A part that is also watched alone keeps its path in the whole.
    return [(module, sites) for _, module, sites in sorted(named, key=lambda entry: entry[0])]


def _optimizer_sites(watches: list[Watch]) -> list[tuple[Any, dict[str, Site]]]:
    found = {}
    for watch in _in_order_of_precedence(watches):
        category, mirror = watch._style.category or "optimizer", watch._style.mirror
        for optimizer in _alive(watch._optimizers):
            sites = {
                method: Site(
                    text(f"{type(optimizer).__name__}.{method}"), category, None, mirror, OPTIMIZER
                )
                for method in ("step", "reduce_gradients")
                if callable(getattr(optimizer, method, None))
            }
            found[id(optimizer)] = (optimizer, sites)
    return list(found.values())


def _references(targets: list[Any]) -> list[Callable[[], Any]]:
    return [reference(target) for target in targets]


def _alive(references: list[Callable[[], Any]]) -> list[Any]:
    return [target for get in references if (target := get()) is not None]


def _is_same(one: Watch, other: Watch) -> bool:
    def identities(watch: Watch) -> list[int]:
        return [id(target) for target in _alive(watch._models + watch._optimizers)]

    return one._style == other._style and identities(one) == identities(other)


session.listeners.append(refresh)
steps.detail_listeners.append(_follow_budget)
