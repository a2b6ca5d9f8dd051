"""Breaks and repairs simulated GPUs at random, for `device-fake-server --churn`."""

import asyncio
import random
from collections.abc import Callable

from deviceapi_fake._node import SimulatedNode

_HARMLESS_XIDS = (13, 31, 43)
_RESET_XIDS = (48, 95, 119)


async def churn(node: SimulatedNode, seed: int, interval: float, wake: Callable[[], None]) -> None:
    """At each interval, resets a broken GPU or raises an Xid on a healthy one. The same seed gives the same steps."""
    rng = random.Random(seed)
    while node.gpus:
        await asyncio.sleep(interval)
        broken = [uuid for uuid, action in node.recovery_actions.items() if action]
        gpu = rng.choice(broken if broken and rng.random() < 0.5 else list(node.gpus))
        if gpu in broken:
            node.reset(gpu)
        elif rng.random() < 0.3:
            node.raise_xid(gpu, rng.choice(_HARMLESS_XIDS))
        else:
            node.require_recovery(gpu)
            node.raise_xid(gpu, rng.choice(_RESET_XIDS))
        wake()
