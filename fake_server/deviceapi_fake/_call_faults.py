"""Delays and failures for a fake server's calls."""

import asyncio
from dataclasses import dataclass

from deviceapi.errors import ApiError
from deviceapi.runtime import Kind


@dataclass(eq=False)
class CallFault:
    """Delays calls of a verb until an event is set, or fails them. `times` is how many are left, or None for all."""

    verb: str
    times: int | None
    error: ApiError | None = None
    until: asyncio.Event | None = None


class CallFaults:
    """The hook that the server awaits before each call, which applies the active faults."""

    def __init__(self) -> None:
        self.active: list[CallFault] = []

    async def __call__(self, _: Kind, verb: str) -> None:
        for fault in list(self.active):
            if fault.verb not in ("*", verb.removesuffix("_batches")) or fault.times == 0:
                continue
            if fault.times is not None:
                fault.times -= 1
            if fault.until:
                await fault.until.wait()
            if fault.error:
                raise fault.error
