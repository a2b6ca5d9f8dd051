"""The GPUs' compute modes. Each is noted before it is changed, so that a daemon's successor can put it back."""

import logging
from collections.abc import Collection
from pathlib import Path

from deviceapi.internal.runtime.text import printable
from deviceapi_server.mps.programs import Failure, run
from deviceapi_server.system.folders import names_in
from deviceapi_server.tools.waiting import Interrupt

log = logging.getLogger(__name__)

# For each GPU. The chart's terminationGracePeriodSeconds counts on it.
_PUT_BACK_SECONDS = 10.0


class ComputeModes:
    def __init__(self, root: Path) -> None:
        self._notes = root / ".exclusive"

    def make_exclusive(self, uuid: str, interrupt: Interrupt) -> None:
        self._notes.mkdir(exist_ok=True)
        (self._notes / uuid).touch()
        run("nvidia-smi", "-i", uuid, "-c", "EXCLUSIVE_PROCESS", interrupt=interrupt)

    def put_back(self, *, keep: Collection[str]) -> bool:
        """Returns whether all but `keep` are back. One that fails stays noted, and holds up no other."""
        for uuid in self._noted(keep):
            try:
                run("nvidia-smi", "-i", uuid, "-c", "DEFAULT", seconds=_PUT_BACK_SECONDS)
                (self._notes / uuid).unlink()
            except Failure as error:
                log.error("%s may still be exclusive: %s", uuid, printable(str(error)))
        return not self._noted(keep)

    def _noted(self, but_for: Collection[str]) -> list[str]:
        return [uuid for uuid in names_in(self._notes) if uuid not in but_for]
