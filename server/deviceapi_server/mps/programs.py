"""Running NVIDIA's two programs."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Mapping

from deviceapi_server.tools.waiting import Interrupt, wait_for

CONTROL = "nvidia-cuda-mps-control"
_DYING_SECONDS = 1.0
"""A program that is stuck in the driver outlives SIGKILL, and is then left behind."""


class Failure(Exception):
    """It may work later."""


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
    if interrupt:
        interrupt()
    told = " ".join([program, *arguments]) + (f" ({input})" if input else "")
    path = shutil.which(program)
    if path is None:
        raise Failure(f"there is no {program} on the PATH; NVIDIA's container runtime adds it")
    try:
        # Not a pipe, which a daemon that it starts would keep open.
        with open(os.memfd_create("output"), "w+", errors="replace") as output:  # noqa: PTH123
            process = subprocess.Popen(
                [path, *arguments], env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
            try:
                assert process.stdin
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(input.encode())
                if not wait_for(functools.partial(_has_ended, process), seconds, interrupt):
                    raise TimedOut(f"{told} has not ended in {seconds:g} s")
            finally:
                process.kill()
                _has_ended(process, _DYING_SECONDS)
            output.seek(0)
            said = output.read(500).strip()
    except OSError as error:
        raise Failure(f"cannot run {told}: {error.strerror}") from None
    if process.returncode:
        raise Failure(f"{told} ended with {process.returncode}: {said}")


def _has_ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
