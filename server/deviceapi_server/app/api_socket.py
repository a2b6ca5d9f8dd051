"""Serves one of the Device API's Unix sockets, and recreates it if it is removed or its clients flood it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Self

import grpc

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_server.system.descriptors import retry_on_fd_exhaustion
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import Identity, claim, identity, listening
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0

NewServer = Callable[[Callable[[], None]], Awaitable[grpc.aio.Server]]
"""Builds a gRPC server. Its argument is the callback with which that server asks to drop all its connections."""


class ApiSocket:
    """One Unix socket of the Device API, which is served for as long as `serving` is open.

    Entering the object only locks the path, so that a second server fails early, before it opens the driver or the
    store.
    """

    def __init__(self, path: Path, flag: str, mode: int, group: int | None = None) -> None:
        self.path = path
        self._flag = flag
        self._mode = mode
        self._group = group
        self._claim = contextlib.ExitStack()
        self._listening = contextlib.AsyncExitStack()
        self._bound: Identity | None = None
        self._trigger = Trigger()
        self._is_overrun = False
        self._errors = LogOnce(log, "New clients cannot connect, since %s", logging.ERROR)

    @property
    def problem(self) -> str:
        return self._errors.text

    def __enter__(self) -> Self:
        self._claim.enter_context(claim(self.path, self._flag))
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.close()

    @contextlib.asynccontextmanager
    async def serving(self, new_server: NewServer) -> AsyncIterator[None]:
        try:
            await self._listen(new_server)
            async with TaskScope() as tasks:
                tasks.spawn(retry_on_fd_exhaustion(lambda: self._supervise(new_server)), self._flag)
                yield
        finally:
            await self._listening.aclose()

    async def _listen(self, new_server: NewServer) -> None:
        """Starts a new gRPC server on the path, and only then stops the old one, so that clients can reconnect."""
        async with contextlib.AsyncExitStack() as new:
            server = listening(await new_server(self._note_overrun), self.path, self._mode, self._group)
            self._bound = await new.enter_async_context(server)
            old = self._listening
            self._listening = new.pop_all()
        await old.aclose()
        self._is_overrun = False

    def _note_overrun(self) -> None:
        self._is_overrun = True
        self._trigger.fire()

    def is_in_place(self) -> bool:
        """Returns whether the path is still our socket.

        It compares only the inode, which cannot be reused while we listen, so that a `touch` does not count as a
        replacement.
        """
        found = identity(self.path)
        return bool(found and self._bound and found[0] == self._bound[0])

    async def _supervise(self, new_server: NewServer) -> None:
        while True:
            await self._trigger.wait(POLL_SECONDS)
            if self.is_in_place():
                self._errors.clear()
                if self._is_overrun:
                    await self._close_connections(new_server)
                continue
            try:
                self._claim.close()  # The lock file may have been removed too.
                self._claim.enter_context(claim(self.path, self._flag))
                await self._listen(new_server)
            except SetupError as error:
                self._errors.update([f"the socket {self.path} is gone: {error}"])
            else:
                self._errors.clear()
                log.warning("Something removed or replaced the socket %s, which is served again", self.path)

    async def _close_connections(self, new_server: NewServer) -> None:
        """Restarts the gRPC server.

        The old one stops first, because its clients would fill the memory while a new one started.
        """
        await self._listening.aclose()
        log.warning("Peers of %s make calls and read no answers, so every connection to it is closed", self.path)
        with contextlib.suppress(SetupError):  # The next poll retries, and reports the error.
            await self._listen(new_server)
