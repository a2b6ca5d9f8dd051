"""The `device-mps-daemon` command, which stands in for NVIDIA's mps-control-daemon."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from deviceapi.internal.text import printable
from deviceapi_server.config.load import Sources
from deviceapi_server.mps.daemon import Daemon, daemons_for
from deviceapi_server.mps.modes import ComputeModes
from deviceapi_server.mps.programs import Failure
from deviceapi_server.mps.shm import mount_shm
from deviceapi_server.system.errors import SetupError
from deviceapi_server.tools.glance import glance
from deviceapi_server.tools.tool import Tool

log = logging.getLogger(__name__)

DESCRIPTION = "Runs NVIDIA's MPS control daemon for each resource that the config file shares by MPS."
_LOOK_SECONDS = 30.0
"""Between checks that the daemons live, and between tries to start them."""


def main() -> None:
    tool = Tool("device-mps-daemon", DESCRIPTION, {})
    tool.parser.add_argument("verb", nargs="?", choices=["mount-shm"], help="only mount their shared memory")
    tool.parser.add_argument("--folder", type=Path, default="/mps", help="where the MPS root is mounted (default /mps)")
    sources = tool.sources()
    root = Path(str(sources.flags["folder"])).absolute()
    with tool.ending_on_errors():
        if sources.flags["verb"]:
            mount_shm(root / "shm")
        elif not root.is_dir():
            raise SetupError(f"there is no {root}; mount the host's MPS root there, such as /run/nvidia/mps")
        elif not _Supervisor(tool, sources, root).run():
            sys.exit(1)


class _Supervisor:
    def __init__(self, tool: Tool, sources: Sources, root: Path) -> None:
        self._tool, self._sources, self._root = tool, sources, root
        self._modes, self._are_modes_back = ComputeModes(root), True
        self._next: list[Daemon] | None = None

    def run(self) -> bool:
        """Until it is told to stop. Returns whether every compute mode is back."""
        self._stop([Daemon(folder) for folder in self._root.glob("nvidia.com/*")])  # What a killed one has left.
        self._next = self._plan()
        while (daemons := self._next) is not None:
            try:
                with self._running(daemons):
                    while self._stays():
                        for daemon in daemons:
                            daemon.check()
            except (Failure, OSError) as error:
                log.error("MPS is not running, and is tried again in %g s: %s", _LOOK_SECONDS, printable(str(error)))
                if self._stays():
                    self._plan_again()
        return self._are_modes_back

    def _plan(self) -> list[Daemon]:
        settings = self._tool.read(self._sources).settings
        seen = glance(settings)
        for problem in seen.problems:
            log.warning("%s", problem)
        return daemons_for(self._root, seen.gpus, settings)

    def _plan_again(self) -> bool:
        try:
            self._next = self._plan()
        except SetupError as error:
            log.error("The configuration was not reloaded, and the running one stays: %s", printable(str(error)))
            return False
        return True

    def _stays(self) -> bool:
        """Waits a while. False if it must stop, or start on a new plan."""
        if (number := self._tool.wait(_LOOK_SECONDS)) == signal.SIGHUP:
            return not self._plan_again()
        if number:
            self._next = None
        return number is None

    @contextlib.contextmanager
    def _running(self, daemons: Sequence[Daemon]) -> Iterator[None]:
        try:
            for daemon in daemons:
                daemon.start(self._modes)
            (self._root / ".ready").touch()
            log.info("Ready" if daemons else "Ready, with nothing to share by MPS")
            yield
        finally:
            self._stop(daemons)

    def _stop(self, daemons: Sequence[Daemon]) -> None:
        try:
            (self._root / ".ready").unlink(missing_ok=True)
            for daemon in daemons:
                daemon.stop()
        finally:
            self._are_modes_back = self._modes.put_back()
