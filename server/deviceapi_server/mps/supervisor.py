"""Keeps an MPS control daemon running for each shared resource. One daemon's failure does not stop the others.

A GPU is in exclusive mode only while its daemon starts or runs. A stop signal interrupts everything except `_stop`.
"""

import contextlib
import logging
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.load import Sources
from deviceapi_server.config.settings import Settings
from deviceapi_server.mps.daemon import Daemon, daemons_for, stop_all
from deviceapi_server.mps.modes import ComputeModes
from deviceapi_server.mps.programs import Failure
from deviceapi_server.system.errors import SetupError
from deviceapi_server.tools.discovery import discover_in_subprocess
from deviceapi_server.tools.tool import Stopped, Tool

log = logging.getLogger(__name__)

_POLL_SECONDS = 30.0
"""The interval for checking the daemons, restarting failed ones, and searching again for missing GPUs."""


class _Plan(NamedTuple):
    """The daemons that should run, given the settings and the GPUs that were discovered."""

    settings: Settings
    daemons: list[Daemon]
    saw_every_gpu: bool


class Supervisor:
    """The main loop of `device-mps-daemon`."""

    def __init__(self, tool: Tool, sources: Sources, root: Path) -> None:
        self._tool = tool
        self._sources = sources
        self._root = root
        self._modes = ComputeModes(root)
        self._warnings = LogOnce(log)
        self._running: dict[Path, Daemon] = {}
        """The daemons by folder. One is added before it starts, so that it is stopped even if its start fails."""

    def run(self) -> bool:
        """Runs until a stop signal arrives. Returns whether every GPU's compute mode was restored."""
        # Clean up after an earlier supervisor that was killed.
        self._stop([Daemon(folder) for folder in self._root.glob("nvidia.com/*")])
        try:
            with contextlib.suppress(Stopped):
                self._supervise()
        finally:
            are_modes_restored = self._stop(list(self._running.values()))
        return are_modes_restored

    def _supervise(self) -> None:
        plan = self._plan(self._tool.read(self._sources).settings)
        while True:
            for daemon in plan.daemons:
                self._keep_running(daemon)
            are_all_running = len(self._running) == len(plan.daemons)
            ready = self._root / ".ready"
            if are_all_running and not ready.exists():
                ready.touch()
                log.info("Ready" if plan.daemons else "Ready, with nothing to share by MPS")
            number = self._tool.wait(_POLL_SECONDS)
            self._tool.raise_if_stopped()
            if number == signal.SIGHUP:
                plan = self._reloaded(plan)
            elif not (are_all_running and plan.saw_every_gpu):
                plan = self._rediscovered(plan)

    def _plan(self, settings: Settings) -> _Plan:
        discovered = discover_in_subprocess(settings, self._tool.raise_if_stopped)
        self._warnings.update(discovered.problems)
        saw_every_gpu = not discovered.problems and all(gpu.is_present for gpu in discovered.gpus)
        return _Plan(settings, daemons_for(self._root, discovered, settings), saw_every_gpu)

    def _reloaded(self, old: _Plan) -> _Plan:
        try:
            new = self._plan(self._tool.read(self._sources).settings)
        except SetupError as error:
            log.error("The configuration was not reloaded, and the running one stays: %s", printable(str(error)))
            return old
        self._stop(list(self._running.values()))
        return new

    def _rediscovered(self, old: _Plan) -> _Plan:
        """Discovers the GPUs again, and returns a new plan. Only the daemons whose GPUs changed are stopped."""
        try:
            new = self._plan(old.settings)
        except SetupError as error:
            self._warnings.update(
                [f"Cannot update the MPS daemons for the current GPUs, so they stay as they are: {error}"]
            )
            return old
        wanted = {daemon.folder: daemon.uuids for daemon in new.daemons}
        if wanted != {daemon.folder: daemon.uuids for daemon in old.daemons}:
            self._stop([daemon for daemon in self._running.values() if daemon.uuids != wanted.get(daemon.folder)])
        return new

    def _keep_running(self, daemon: Daemon) -> None:
        self._tool.raise_if_stopped()
        try:
            if running := self._running.get(daemon.folder):
                running.check(self._tool.raise_if_stopped)
            else:
                self._running[daemon.folder] = daemon
                daemon.start(self._modes, self._tool.raise_if_stopped)
        except (Failure, OSError) as error:
            self._stop([self._running[daemon.folder]])
            cause = printable(str(error))
            log.error(
                "MPS is not running for %s, and is tried again in %g s: %s", daemon.resource, _POLL_SECONDS, cause
            )

    def _stop(self, daemons: Sequence[Daemon]) -> bool:
        """Stops daemons. Returns whether the compute mode was restored on every GPU that now has no daemon."""
        for daemon in daemons:
            self._running.pop(daemon.folder, None)
        try:
            try:
                (self._root / ".ready").unlink(missing_ok=True)
            finally:
                stop_all(daemons)
        except OSError as error:
            log.error("Cannot remove MPS's files: %s", printable(str(error)))
        return self._modes.restore(keep={uuid for daemon in self._running.values() for uuid in daemon.uuids})
