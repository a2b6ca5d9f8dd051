"""Budgets the process's file descriptors, so that API clients cannot use up those that the kubelet's calls need."""

import asyncio
import errno
import logging
import resource
from collections.abc import Awaitable, Callable

from deviceapi.internal.runtime.log_once import LogOnce

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_RETRY_SECONDS = 1.0


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connections_per_socket() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, soft // 4)


async def retry_on_fd_exhaustion(run: Callable[[], Awaitable[None]]) -> None:
    """Calls `run`, and retries for as long as it fails because the process or the machine is out of descriptors."""
    warnings = LogOnce(log)
    while True:
        try:
            return await run()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            warnings.update([f"{run.__qualname__} waits for a free file descriptor: {error.strerror}"])
        await asyncio.sleep(_RETRY_SECONDS)
