"""Health that changes at random, to watch a controller at work."""

import asyncio
import random
from collections.abc import Callable

from deviceapi_fake._node import SimulatedNode

_HARMLESS_XIDS = (13, 31, 43)
_RESET_XIDS = (48, 95, 119)


async def churn(node: SimulatedNode, seed: int, interval: float, wake: Callable[[], None]) -> None:
    """Each step mends a broken GPU, or gives a sound one an Xid. The same seed takes the same steps."""
    dice = random.Random(seed)
    while node.gpus:
        await asyncio.sleep(interval)
        broken = [uuid for uuid, action in node.recovery_actions.items() if action]
        gpu = dice.choice(broken if broken and dice.random() < 0.5 else list(node.gpus))
        if gpu in broken:
            node.reset(gpu)
        elif dice.random() < 0.3:
            node.raise_xid(gpu, dice.choice(_HARMLESS_XIDS))
        else:
            node.require_recovery(gpu)
            node.raise_xid(gpu, dice.choice(_RESET_XIDS))
        wake()
