"""Keeps a control daemon running for each shared resource. One's trouble stops no other.

A GPU is exclusive only while its daemon runs or starts. A signal to stop interrupts everything but `_stop`.
"""

import contextlib
import logging
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.load import Sources
from deviceapi_server.config.settings import Settings
from deviceapi_server.mps.daemon import Daemon, daemons_for, stop_all
from deviceapi_server.mps.modes import ComputeModes
from deviceapi_server.mps.programs import Failure
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.standing_warnings import StandingWarnings
from deviceapi_server.tools.discovery import discover_in_subprocess
from deviceapi_server.tools.tool import Stopped, Tool

log = logging.getLogger(__name__)

_LOOK_SECONDS = 30.0
"""Between checks that the daemons live, tries to start them, and looks for a GPU that is missing."""


class _Plan(NamedTuple):
    settings: Settings
    daemons: list[Daemon]
    saw_every_gpu: bool


class Supervisor:
    def __init__(self, tool: Tool, sources: Sources, root: Path) -> None:
        self._tool = tool
        self._sources = sources
        self._root = root
        self._modes = ComputeModes(root)
        self._warnings = StandingWarnings(log)
        self._running: dict[Path, Daemon] = {}
        """By folder. One that is starting is here too, so that it is stopped however its start ends."""

    def run(self) -> bool:
        """Until it is told to stop. Returns whether every compute mode is back."""
        self._stop([Daemon(folder) for folder in self._root.glob("nvidia.com/*")])  # What a killed one has left.
        try:
            with contextlib.suppress(Stopped):
                self._supervise()
        finally:
            are_modes_back = self._stop(list(self._running.values()))
        return are_modes_back

    def _supervise(self) -> None:
        plan = self._plan(self._tool.read(self._sources).settings)
        while True:
            for daemon in plan.daemons:
                self._keep_running(daemon)
            do_all_run = len(self._running) == len(plan.daemons)
            if do_all_run and not (ready := self._root / ".ready").exists():
                ready.touch()
                log.info("Ready" if plan.daemons else "Ready, with nothing to share by MPS")
            number = self._tool.wait(_LOOK_SECONDS)
            self._tool.raise_if_stopped()
            if number == signal.SIGHUP:
                plan = self._reloaded(plan)
            elif not (do_all_run and plan.saw_every_gpu):
                plan = self._with_todays_gpus(plan)

    def _plan(self, settings: Settings) -> _Plan:
        seen = discover_in_subprocess(settings, self._tool.raise_if_stopped)
        self._warnings.update(seen.problems)
        saw_every_gpu = not seen.problems and all(gpu.is_present for gpu in seen.gpus)
        return _Plan(settings, daemons_for(self._root, seen, settings), saw_every_gpu)

    def _reloaded(self, old: _Plan) -> _Plan:
        try:
            new = self._plan(self._tool.read(self._sources).settings)
        except SetupError as error:
            log.error("The configuration was not reloaded, and the running one stays: %s", printable(str(error)))
            return old
        self._stop(list(self._running.values()))
        return new

    def _with_todays_gpus(self, old: _Plan) -> _Plan:
        """Stops only the daemons whose GPUs have changed."""
        try:
            new = self._plan(old.settings)
        except SetupError as error:
            self._warnings.update([f"Cannot plan for today's GPUs, and the last plan stays: {error}"])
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
            told = printable(str(error))
            log.error("MPS is not running for %s, and is tried again in %g s: %s", daemon.resource, _LOOK_SECONDS, told)

    def _stop(self, daemons: Sequence[Daemon]) -> bool:
        """Returns whether the compute mode is back of every GPU that now has no daemon."""
        for daemon in daemons:
            self._running.pop(daemon.folder, None)
        try:
            try:
                (self._root / ".ready").unlink(missing_ok=True)
            finally:
                stop_all(daemons)
        except OSError as error:
            log.error("Cannot remove MPS's files: %s", printable(str(error)))
        return self._modes.put_back(keep={uuid for daemon in self._running.values() for uuid in daemon.uuids})
