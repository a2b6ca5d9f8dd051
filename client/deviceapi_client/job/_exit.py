"""How a rank tells `device-job` that the hardware is at fault, since torchrun turns every exit code into 1."""

import contextlib
import os
from pathlib import Path

HARDWARE_EXIT_CODE = 75
"""The exit code of a job that stops for its hardware. It is EX_TEMPFAIL."""

VERDICT_VARIABLE = "DEVICE_API_JOB_VERDICT"
"""The path of a file that `device-job` keeps in memory, so that it works where no folder can be written."""


def blame_the_hardware(cause: str) -> None:
    """Does nothing unless the process runs under `device-job`."""
    with contextlib.suppress(KeyError, OSError), Path(os.environ[VERDICT_VARIABLE]).open("ab") as verdict:
        verdict.write(f"{cause}\n".encode(errors="replace"))
