"""Shares out the process's file descriptors, so that no socket's peers can take those that the kubelet needs."""

import asyncio
import errno
import logging
import resource
from collections.abc import Awaitable, Callable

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
    """Runs it again for as long as it fails for want of a descriptor, which the whole machine may be out of."""
    has_warned = False
    while True:
        try:
            return await run()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            if not has_warned:
                log.warning("%s waits for a free file descriptor: %s", run.__qualname__, error.strerror)
            has_warned = True
        await asyncio.sleep(_RETRY_SECONDS)
