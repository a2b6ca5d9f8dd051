"""`open` and `close`, for where one `async with` block cannot span the work, as in a notebook."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, Any, Self

from deviceapi.internal.runtime.tasks import stop_task

log = logging.getLogger("deviceapi_client")

# The event loop holds tasks only weakly, and a notebook drops an open object whenever its cell is run again.
_holders: dict[asyncio.Task[None], "Openable"] = {}


def left_open() -> list["Openable"]:
    """Returns what `open` has opened on this event loop and is still open, the oldest first."""
    loop = asyncio.get_running_loop()
    return [opened for holder, opened in list(_holders.items()) if holder.get_loop() is loop]


async def close_all() -> None:
    """Closes everything that `open()` has left open, the newest first, even what no variable names any more."""
    async with contextlib.AsyncExitStack() as stack:
        for opened in left_open():
            stack.push_async_callback(opened.close)


class Openable:
    """Gives an async context manager `open` and `close`, which different tasks may call.

    A task of its own stays inside the `async with` block, since a task group must be left by the task that entered it.
    """

    _holder: asyncio.Task[None] | None = None

    if TYPE_CHECKING:

        async def __aenter__(self) -> Self: ...

        async def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...

    async def open(self) -> Self:
        """Does what entering `async with` does, until `close`. Use it in a notebook, whose cells share no block."""
        if self._holder and not self._holder.done():
            raise RuntimeError(f"the {type(self).__name__} is already open")
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._must_close = asyncio.Event()
        holder = asyncio.create_task(self._hold_open(opened), name=f"open {type(self).__name__}")
        self._holder = holder
        _holders[holder] = self
        holder.add_done_callback(_holders.pop)
        try:
            await asyncio.wait([opened, holder], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await stop_task(holder)
            raise
        if holder.done():
            await self.close()
        return self

    async def close(self) -> None:
        """Ends what `open` began. If one of its tasks has died meanwhile, this raises that error."""
        holder = self._holder
        if holder is None:
            raise RuntimeError(f"close() ends only what open() began, and this {type(self).__name__} has had no open()")
        if not self._must_close.is_set():
            self._must_close.set()
            await holder

    async def _hold_open(self, opened: asyncio.Future[None]) -> None:
        try:
            async with self:
                opened.set_result(None)
                await self._must_close.wait()
        except Exception as error:
            if opened.done() and not self._must_close.is_set():  # Nobody is waiting who could be told.
                log.error("The %s has closed, because one of its tasks died: %s", type(self).__name__, error)
            raise
