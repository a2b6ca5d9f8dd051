"""Writes what the server knows of the node into the store, and retries while the disk fails."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from deviceapi.errors import Unavailable
from deviceapi.keys import ObjectKey
from deviceapi_server.api.objects import Edit, Objects
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

_COALESCE_SECONDS = 1.0
_RETRY_SECONDS = 0.5


class Publisher(Part):
    """Writes each changed object until the write succeeds. Many changes to one object make one write."""

    def __init__(self) -> None:
        self.trigger = Trigger()
        self._changed: dict[tuple[Objects, str], Edit] = {}
        self._has_routine_changes = False
        self._quiet_until = 0.0
        self._writing = asyncio.Lock()

    def publish(self, objects: Objects, name: str, edit: Edit, *, urgent: bool = True) -> None:
        """Queues a write. `edit` fills in the server's part of the object from the state at the time of that write.

        Changes that are not urgent go out at once too, but then no more than once a second.
        """
        self._changed[objects, name] = edit
        if urgent:
            self.trigger.fire()
        else:
            self._has_routine_changes = True
            self.trigger.timer.start(max(self._quiet_until - time.monotonic(), 0))

    def publish_within(self, seconds: float, objects: Objects, name: str, edit: Edit) -> None:
        """Queues a write that should wait for a further change, which is about to come."""
        self._changed[objects, name] = edit
        self.trigger.timer.start(seconds)

    def forget(self, objects: Objects, name: str) -> None:
        self._changed.pop((objects, name), None)

    async def run(self) -> None:
        while True:
            await self.trigger.wait()
            with contextlib.suppress(Unavailable):
                await self.flush()

    async def flush(self) -> None:
        """Returns once every change so far is on disk."""
        async with self._writing:
            changed = self._changed
            self._changed = {}
            if self._has_routine_changes:
                self._has_routine_changes = False
                self._quiet_until = time.monotonic() + _COALESCE_SECONDS
            try:
                writes = (objects.modify_or_create(ObjectKey(name), edit) for (objects, name), edit in changed.items())
                for outcome in await asyncio.gather(*writes, return_exceptions=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
            except BaseException:
                self._changed = changed | self._changed
                self.trigger.timer.start(_RETRY_SECONDS)
                raise

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Holds writes back while a change goes to the disk first and to memory after.

        A write between would undo it.
        """
        async with self._writing:
            yield
