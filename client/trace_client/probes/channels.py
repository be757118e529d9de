"""Names the group that a collective runs in, so that all of its members give it the same number."""

import contextlib
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from trace_client.in_flight import Channel
from trace_client.probes import c10d_internals
from trace_client.values import text

_MAX_CHANNELS = 4096


@dataclass
class Group:
    members: list[int]  # Their ranks in the world.
    own_rank: int
    channel: Channel
    futureless: set[object] = field(default_factory=set)  # Operations that cannot be asked.
    _pairs: dict[tuple[int, int, int], Channel] = field(default_factory=dict)

    def between(self, peer: int, tag: int, *, sending: bool) -> Channel:
        """Sends and receives are matched in order, for each direction and tag."""
        other = self.members[peer]
        source, target = (self.own_rank, other) if sending else (other, self.own_rank)
        if (found := self._pairs.get((source, target, tag))) is None:
            name = f"{self.channel.group}:{source}>{target}" + (f"#{tag}" if tag else "")
            _make_room(self._pairs)
            found = self._pairs[source, target, tag] = _channel(name, [source, target], 0)
        return found


_groups: weakref.WeakKeyDictionary[Any, Group | None] = weakref.WeakKeyDictionary()
# A group that is destroyed and made again has its old name, so its numbers must carry on.
_channels: dict[tuple[str, str], Channel] = {}


def group_of(process_group: Any) -> Group | None:
    """Return None for a group of one, or one whose members torch does not list."""
    try:
        return _groups[process_group]
    except KeyError:
        group = None
    with contextlib.suppress(KeyError, ValueError):
        members = list(dist.get_process_group_ranks(process_group))
        if len(members) > 1:
            # Tracing may have begun at a different point on each rank.
            count = c10d_internals.collectives_so_far(process_group)
            channel = _channel(text(process_group.group_name, 128), members, count)
            group = Group(members, members[process_group.rank()], channel)
    _groups[process_group] = group
    return group


def forget() -> None:
    """Collectives will go unseen, so the counts no longer hold."""
    _groups.clear()
    _channels.clear()


def spelled(ranks: list[int]) -> str:
    """Return `0-3` for four ranks in a row, `0-24:8` for every eighth, and else a list."""
    ranks = sorted(ranks)
    strides = {second - first for first, second in itertools.pairwise(ranks)}
    if len(ranks) < 3 or len(strides) > 1:
        return ",".join(map(str, ranks))
    return f"{ranks[0]}-{ranks[-1]}" + ("" if strides == {1} else f":{strides.pop()}")


def _channel(name: str, members: list[int], count: int) -> Channel:
    key = (name, spelled(members))
    if key not in _channels:
        _make_room(_channels)
        _channels[key] = Channel(*key, count)
    return _channels[key]


def _make_room(channels: dict[Any, Channel]) -> None:
    if len(channels) >= _MAX_CHANNELS:  # A program may give each message a tag of its own.
        del channels[next(iter(channels))]
