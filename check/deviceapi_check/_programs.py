"""Runs child processes, any of which a faulty driver may hang."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_POLL_SECONDS = 0.01
_KILL_SECONDS = 2.0


class ProgramFailed(Exception):
    """A child process gave no usable answer. The message says why."""


class Finished(NamedTuple):
    """What a child process left."""

    code: int
    output: str
    errors: str

    def describe(self) -> str:
        """How it ended, with the last line that it wrote."""
        ending = f"was killed ({signal.strsignal(-self.code)})" if self.code < 0 else f"exited with {self.code}"
        lines = (self.errors.strip() or self.output.strip()).splitlines()
        return f"{ending}: {lines[-1][:300]}" if lines else ending


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules, with nothing imported from the working folder and no bytecode saved."""
    return [sys.executable, "-P", "-B", "-m", name]


async def run(command: Sequence[str], variables: Mapping[str, str], scratch: Path, timeout: float) -> Finished:
    """Raises ProgramFailed if the program cannot be started, or does not end in time."""
    with (
        tempfile.TemporaryFile("w+", dir=scratch, errors="replace") as output,
        tempfile.TemporaryFile("w+", dir=scratch, errors="replace") as errors,
    ):
        process = start(command, os.environ | variables, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        try:
            if not await ends_within(process, timeout):
                raise ProgramFailed(f"did not end in {timeout:g} s")
        finally:
            await kill(process)
        output.seek(0)
        errors.seek(0)
        return Finished(process.returncode, output.read(), errors.read())


def start(command: Sequence[str], variables: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    """Avoids asyncio's subprocesses, which wait for ever for a child that is stuck in the kernel."""
    try:
        return subprocess.Popen(command, env=variables, **streams)
    except OSError as error:
        raise ProgramFailed(f"cannot be started: {error.strerror}") from None


async def ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while process.poll() is None:  # noqa: ASYNC110 (Popen has no event to wait for)
                await asyncio.sleep(_POLL_SECONDS)
    return process.returncode is not None


async def kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    await ends_within(process, _KILL_SECONDS)
