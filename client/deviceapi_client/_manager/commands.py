"""Running a program from a reconcile."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence

from deviceapi.internal.runtime.tasks import uninterrupted


async def run_command(command: Sequence[str], /, **variables: str) -> int:
    """Runs it with no shell and these further variables, and returns its exit code.

    A cancellation kills it and its children, so that no reset goes on after its release has ended.
    """
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | variables, process_group=0)
    try:
        return await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await uninterrupted(process.wait())
        raise
