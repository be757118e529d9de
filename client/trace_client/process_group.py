"""Looks at `torch.distributed`, if the program has loaded it."""

import sys
from typing import Any

from trace_client.launchers import Placement


def default_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    try:
        return distributed and distributed.group.WORLD
    except AttributeError:  # A build without it, or one that is still being imported.
        return None


def placement() -> Placement | None:
    group = default_group()
    return None if group is None else Placement(group.rank(), world_size=group.size())


def store() -> Any:
    """Return the store under all prefixes, which under torchrun outlives restarts."""
    found = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
    while (inner := getattr(found, "underlying_store", None)) is not None:
        found = inner
    return found
