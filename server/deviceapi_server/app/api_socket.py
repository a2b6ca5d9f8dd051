"""One of the Device API's sockets, put back whenever something removes it, or its peers overrun it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Self

import grpc

from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_server.system.descriptors import retry_on_fd_exhaustion
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import Identity, claim, identity, listening
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0

NewServer = Callable[[Callable[[], None]], Awaitable[grpc.aio.Server]]
"""It is given what to call if its peers must all be hung up on."""


class ApiSocket:
    """Entering it claims the path, which is worth doing before there is anything to serve."""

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
        self.problem = ""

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
                tasks.spawn(retry_on_fd_exhaustion(lambda: self._keep(new_server)), self._flag)
                yield
        finally:
            await self._listening.aclose()

    async def _listen(self, new_server: NewServer) -> None:
        """Clients that are still connected are served until they have somewhere else to go."""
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
        """By its inode alone, which no other file can get while we listen on it. A `touch` is no loss."""
        found = identity(self.path)
        return bool(found and self._bound and found[0] == self._bound[0])

    async def _keep(self, new_server: NewServer) -> None:
        while True:
            await self._trigger.wait(POLL_SECONDS)
            if self.is_in_place():
                self.problem = ""
                if self._is_overrun:
                    await self._hang_up(new_server)
                continue
            try:
                self._claim.close()  # Its lock file may have gone too.
                self._claim.enter_context(claim(self.path, self._flag))
                await self._listen(new_server)
            except SetupError as error:
                problem = f"the socket {self.path} is gone: {error}"
                if problem != self.problem:
                    log.error("New clients cannot connect, since %s", problem)
                self.problem = problem
            else:
                self.problem = ""
                log.warning("Something removed or replaced the socket %s, which is served again", self.path)

    async def _hang_up(self, new_server: NewServer) -> None:
        """The old server stops first, since its peers would fill the memory while a new one started."""
        await self._listening.aclose()
        log.warning("Peers of %s make calls and read no answers, so every connection to it is closed", self.path)
        with contextlib.suppress(SetupError):  # The next round tries again, and reports it.
            await self._listen(new_server)
