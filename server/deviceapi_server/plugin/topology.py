"""Chooses whole GPUs that are well linked to each other, and leaves well-linked sets for the next pods."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import cachetools

from deviceapi_server.node.model.devices import KnownGpu

# These are the weights of NVIDIA's best-effort policy, so that pods are placed as under NVIDIA's plugin.
_PCIE_SCORES = {"Board": 60, "Switch": 50, "Switches": 40, "HostBridge": 30, "NumaNode": 20, "System": 10}
_NVLINK_SCORE = 100
# Up to this many free GPUs, every partition is tried. Beyond it there are too many, and a local search is used.
_EXHAUSTIVE_GPUS = 10
_SEARCH_STARTS = 4

_Group = tuple[int, ...]


class Topology:
    """Picks GPUs by their links.

    It partitions the free GPUs into sets of the requested size, maximizing the total link score, and returns the best
    set of that partition.
    """

    def __init__(self, gpus: Sequence[KnownGpu]) -> None:
        self._uuids = [gpu.uuid for gpu in gpus]
        self._positions = {uuid: position for position, uuid in enumerate(self._uuids)}
        seen = [[_link_score(gpu, peer) for peer in gpus] for gpu in gpus]
        # A missing GPU's links are stale, so the two ends may disagree.
        self._scores = [[min(seen[a][b], seen[b][a]) for b in range(len(gpus))] for a in range(len(gpus))]
        self._choices: cachetools.LRUCache[tuple[_Group, _Group, int], _Group] = cachetools.LRUCache(1024)

    def choose(self, available: Collection[str], required: Collection[str], size: int) -> list[str]:
        """Returns the UUIDs of the best set. If there is none, the empty list leaves the choice to the kubelet."""
        free = tuple(sorted({self._positions[uuid] for uuid in (*available, *required)}))
        pinned = tuple(sorted({self._positions[uuid] for uuid in required}))
        if size < 1 or not len(pinned) <= size <= len(free):
            return []
        if (free, pinned, size) not in self._choices:
            self._choices[free, pinned, size] = self._choose(free, pinned, size)
        return [self._uuids[position] for position in self._choices[free, pinned, size]]

    def _choose(self, free: _Group, pinned: _Group, size: int) -> _Group:
        if len(pinned) == size:
            return pinned
        if size == 1:  # A single GPU needs no links, so take the one that is least linked to the rest.
            return (min(free, key=lambda gpu: self._affinity(gpu, free)),)
        search = self._try_every_split if len(free) <= _EXHAUSTIVE_GPUS else self._local_search
        return search(free, pinned, size)

    def _affinity(self, gpu: int, group: Collection[int]) -> int:
        """Returns the total score of the links between a GPU and a group."""
        return sum(map(self._scores[gpu].__getitem__, group))

    def _score(self, group: Collection[int]) -> int:
        return sum(self._scores[a][b] for a, b in itertools.combinations(group, 2))

    def _try_every_split(self, free: _Group, pinned: _Group, size: int) -> _Group:
        score = functools.cache(self._score)

        @functools.cache
        def best_split(gpus: _Group) -> int:
            if len(gpus) <= size:
                return score(gpus)
            # The first GPU goes into a full set, or into the one short set of leftovers.
            sizes = {size, len(gpus) % size or size}
            groups = ((gpus[0], *others) for count in sizes for others in itertools.combinations(gpus[1:], count - 1))
            return max(score(group) + best_split(_without(gpus, group)) for group in groups)

        candidates = (
            tuple(sorted(pinned + more)) for more in itertools.combinations(_without(free, pinned), size - len(pinned))
        )
        return max(candidates, key=lambda group: (score(group) + best_split(_without(free, group)), score(group)))

    def _local_search(self, free: _Group, pinned: _Group, size: int) -> _Group:
        """Builds a greedy partition from each of a few starting GPUs, improves it by swaps, and keeps the best."""
        others = _without(free, pinned)
        outcomes = []
        stride = math.ceil(len(others) / _SEARCH_STARTS)
        for first in others[::stride]:
            split = list(self._grow_groups(free, [*pinned, first], size))
            self._improve(split, pinned)
            best = max((group for group in split if len(group) == size and set(pinned) <= set(group)), key=self._score)
            outcomes.append((sum(map(self._score, split)), self._score(best), best))
        return tuple(sorted(max(outcomes, key=lambda outcome: outcome[:2])[2]))

    def _grow_groups(self, free: _Group, group: list[int], size: int) -> Iterator[list[int]]:
        left = list(_without(free, group))
        while group:
            while left and len(group) < size:
                group.append(max(left, key=functools.partial(self._affinity, group=group)))
                left.remove(group[-1])
            yield group
            group = left[:1]
            left = left[1:]

    def _improve(self, split: list[list[int]], pinned: _Group) -> None:
        """Swaps GPUs between sets while that raises the total, for a bounded number of rounds."""
        for _ in range(8):
            improved = False
            for one, other in itertools.combinations(split, 2):
                for i, j in itertools.product(range(len(one)), range(len(other))):
                    a = one[i]
                    b = other[j]
                    gain = (
                        self._affinity(a, other)
                        + self._affinity(b, one)
                        - self._affinity(a, one)
                        - self._affinity(b, other)
                    )
                    if gain > 2 * self._scores[a][b] and a not in pinned:
                        one[i] = b
                        other[j] = a
                        improved = True
            if not improved:
                return


def _without(gpus: _Group, taken: Collection[int]) -> _Group:
    return tuple(gpu for gpu in gpus if gpu not in taken)


def _link_score(gpu: KnownGpu, peer: KnownGpu) -> int:
    for link in gpu.hardware.links:
        if link.peer_uuid == peer.uuid:
            switched = min(gpu.hardware.nvswitch_links, peer.hardware.nvswitch_links)
            return _PCIE_SCORES.get(link.pcie, 0) + _NVLINK_SCORE * (link.nvlinks + switched)
    return 0
