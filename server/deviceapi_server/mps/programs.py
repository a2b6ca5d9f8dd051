"""Runs nvidia-cuda-mps-control and nvidia-smi, with a timeout."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Mapping

from deviceapi_server.tools.tool import Interrupt, wait_for

CONTROL = "nvidia-cuda-mps-control"
_KILL_WAIT_SECONDS = 1.0
"""How long to wait after SIGKILL. A program that is stuck in the driver survives it, and is then abandoned."""


class Failure(Exception):
    """A program could not be run, or failed. A retry may work."""


class TimedOut(Failure):
    pass


def run(
    program: str,
    *arguments: str,
    input: str = "",
    variables: Mapping[str, str] | None = None,
    seconds: float = 60,
    interrupt: Interrupt | None = None,
) -> None:
    """Runs a program to completion. Raises Failure unless it exits with 0 within `seconds`."""
    if interrupt:
        interrupt()
    description = " ".join([program, *arguments]) + (f" ({input})" if input else "")
    path = shutil.which(program)
    if path is None:
        raise Failure(f"there is no {program} on the PATH; NVIDIA's container runtime adds it")
    try:
        # Output goes to a memory file, because a daemon that the program starts would keep a pipe open.
        with open(os.memfd_create("output"), "w+", errors="replace") as output:  # noqa: PTH123
            process = subprocess.Popen(
                [path, *arguments], env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
            try:
                assert process.stdin
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(input.encode())
                if not wait_for(functools.partial(_has_ended, process), seconds, interrupt):
                    raise TimedOut(f"{description} has not ended in {seconds:g} s")
            finally:
                process.kill()
                _has_ended(process, _KILL_WAIT_SECONDS)
            output.seek(0)
            printed = output.read(500).strip()
    except OSError as error:
        raise Failure(f"cannot run {description}: {error.strerror}") from None
    if process.returncode:
        raise Failure(f"{description} ended with {process.returncode}: {printed}")


def _has_ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
