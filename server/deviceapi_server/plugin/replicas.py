"""Chooses among the replicas of shared devices, and among MIG devices."""

from collections import Counter
from collections.abc import Collection

from deviceapi.errors import FailedPrecondition
from deviceapi_server.plugin.offers import Offer


def choose_replicas(
    offer: Offer, available: Collection[str], required: Collection[str], size: int, policy: str
) -> list[str]:
    """Returns `size` device IDs, beginning with the required ones.

    Each further replica comes from the least used device or, under the policy `packed`, from the most used. A tie goes
    to the device that this request has taken the fewest from.
    """
    chosen = list(dict.fromkeys(required))
    candidates = set(available).difference(required)
    if not len(chosen) <= size <= len(chosen) + len(candidates):
        raise FailedPrecondition(f"not enough {offer.resource} devices are available to choose {size}")
    free: dict[str, list[str]] = {}
    used: Counter[str] = Counter()
    for id, device in offer.devices.items():
        if id in candidates:
            free.setdefault(device.uuid, []).append(id)
        else:
            used[device.uuid] += 1
    picked: Counter[str] = Counter()
    direction = -1 if policy == "packed" else 1
    while len(chosen) < size:
        uuid = min(free, key=lambda uuid: (direction * (used[uuid] + picked[uuid]), picked[uuid]))
        chosen.append(free[uuid][picked[uuid]])
        picked[uuid] += 1
        if picked[uuid] == len(free[uuid]):
            del free[uuid]
    return chosen
