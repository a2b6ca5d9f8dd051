"""Budgets the process's file descriptors, so that API clients cannot use up those that the kubelet's calls need."""

import asyncio
import errno
import logging
import math
import resource
from collections.abc import Awaitable, Callable

from deviceapi.clock import Clock
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi_server.system.parts import Part

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# A part that runs again never says that it has recovered, so a shortage is over once none has failed for this long.
SHORTAGE_SECONDS = 30.0


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connections_per_socket() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft // 4


class DescriptorShortage(Part):
    """Fails a check while the server's parts keep running out of file descriptors."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lasts_until = -math.inf

    def note(self) -> None:
        self._lasts_until = self._clock.monotonic() + SHORTAGE_SECONDS

    def problems(self) -> dict[str, str]:
        if self._clock.monotonic() >= self._lasts_until:
            return {}
        return {"descriptors": "the server's work stalls for lack of file descriptors; raise its limit, or fs.file-max"}


async def retry_on_fd_exhaustion(
    run: Callable[[], Awaitable[None]], on_shortage: Callable[[], None] = lambda: None
) -> None:
    """Calls `run`, and retries for as long as it fails because the process or the machine is out of descriptors."""
    warnings = LogOnce(log)
    while True:
        try:
            return await run()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            on_shortage()
            warnings.update([f"{run.__qualname__} waits for a free file descriptor: {error.strerror}"])
        await asyncio.sleep(_RETRY_SECONDS)
