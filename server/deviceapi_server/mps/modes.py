"""Sets the GPUs' compute modes for MPS, and restores them afterwards."""

import logging
from collections.abc import Collection
from pathlib import Path

from deviceapi.internal.runtime.text import printable
from deviceapi_server.mps.programs import Failure, run
from deviceapi_server.system.folders import names_in
from deviceapi_server.tools.tool import Interrupt

log = logging.getLogger(__name__)

# The timeout for each GPU. The chart's terminationGracePeriodSeconds depends on it.
_RESTORE_SECONDS = 10.0


class ComputeModes:
    """Writes a marker file before it makes a GPU exclusive, so that the mode can be restored even after a crash."""

    def __init__(self, root: Path) -> None:
        self._markers = root / ".exclusive"

    def make_exclusive(self, uuid: str, interrupt: Interrupt) -> None:
        self._markers.mkdir(exist_ok=True)
        (self._markers / uuid).touch()
        run("nvidia-smi", "-i", uuid, "-c", "EXCLUSIVE_PROCESS", interrupt=interrupt)

    def restore(self, *, keep: Collection[str]) -> bool:
        """Restores the default mode of every marked GPU except `keep`, and returns whether all succeeded.

        A GPU that fails keeps its marker, and does not stop the others.
        """
        for uuid in self._marked(keep):
            try:
                run("nvidia-smi", "-i", uuid, "-c", "DEFAULT", seconds=_RESTORE_SECONDS)
                (self._markers / uuid).unlink()
            except Failure as error:
                log.error("%s may still be exclusive: %s", uuid, printable(str(error)))
        return not self._marked(keep)

    def _marked(self, excluding: Collection[str]) -> list[str]:
        return [uuid for uuid in names_in(self._markers) if uuid not in excluding]
