"""Running NVIDIA's two programs."""

import os
import shutil
import subprocess
from collections.abc import Mapping

CONTROL = "nvidia-cuda-mps-control"


class Failure(Exception):
    """It may work later."""


class TimedOut(Failure):
    pass


def run(
    program: str, *arguments: str, input: str = "", variables: Mapping[str, str] | None = None, seconds: float = 60
) -> None:
    told = " ".join([program, *arguments]) + (f" ({input})" if input else "")
    if (path := shutil.which(program)) is None:
        raise Failure(f"there is no {program} on the PATH; NVIDIA's container runtime adds it")
    try:
        # Not a pipe, which a daemon that it starts would keep open.
        with open(os.memfd_create("output"), "w+", errors="replace") as output:  # noqa: PTH123
            code = subprocess.run(
                [path, *arguments],
                input=input.encode(),
                env=variables,
                stdout=output,
                stderr=output,
                timeout=seconds,
                check=False,
            ).returncode
            output.seek(0)
            said = output.read(500).strip()
    except subprocess.TimeoutExpired:
        raise TimedOut(f"{told} has not ended in {seconds:g} s") from None
    except OSError as error:
        raise Failure(f"cannot run {told}: {error.strerror}") from None
    if code:
        raise Failure(f"{told} ended with {code}: {said}")
