"""Runs an external program from a reconcile."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence

from deviceapi.internal.runtime.arguments import as_iterable
from deviceapi.internal.runtime.tasks import uninterrupted


async def run_command(command: Sequence[str], /, **variables: str) -> int:
    """Runs the command with no shell and with these extra environment variables, and returns its exit code.

    A cancellation kills the command and its children, so that a GPU's reset cannot outlast the driver's release.
    """
    words = as_iterable("command", command, "words")
    process = await asyncio.create_subprocess_exec(*words, env=os.environ | variables, process_group=0)
    try:
        return await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await uninterrupted(process.wait())
        raise
