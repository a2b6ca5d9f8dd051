"""The GPUs' compute modes. Each is noted before it is changed, so that a daemon's successor can put it back."""

import logging
from pathlib import Path

from deviceapi.internal.text import printable
from deviceapi_server.mps.programs import Failure, run
from deviceapi_server.system.folders import names_in

log = logging.getLogger(__name__)


class ComputeModes:
    def __init__(self, root: Path) -> None:
        self._notes = root / ".exclusive"

    def make_exclusive(self, uuid: str) -> None:
        self._notes.mkdir(exist_ok=True)
        (self._notes / uuid).touch()
        run("nvidia-smi", "-i", uuid, "-c", "EXCLUSIVE_PROCESS")

    def put_back(self) -> bool:
        """Returns whether all are back. One that fails stays noted, and holds up no other."""
        for uuid in names_in(self._notes):
            try:
                run("nvidia-smi", "-i", uuid, "-c", "DEFAULT", seconds=10)
                (self._notes / uuid).unlink()
            except Failure as error:
                log.error("%s may still be exclusive: %s", uuid, printable(str(error)))
        return not names_in(self._notes)
