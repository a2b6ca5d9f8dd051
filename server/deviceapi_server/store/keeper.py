"""Calls the disk on a thread of its own, and notices when it fails, hangs or loses its data."""

import logging
from collections.abc import Callable, Iterable, Sequence

from deviceapi_server.store.disk import ContentsLost, Disk, DiskError, Row
from deviceapi_server.system.triggers import Timer
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

HANG_SECONDS = 10.0


class DiskKeeper:
    """Commits to the disk. If that has lost its contents, restores them from memory before acknowledging a write."""

    def __init__(
        self, disk: Disk, worker: Worker, stored_rows: Callable[[], Iterable[Row]], on_hang: Callable[[], None]
    ) -> None:
        self._disk = disk
        self._worker = worker
        self._stored_rows = stored_rows
        self._on_hang = on_hang
        self._watchdog = Timer(self._note_hang)
        self.problem = ""
        self.is_hung = False

    async def save(self, revision: int, rows: Sequence[Row]) -> None:
        """Commits the rows, or raises DiskError.

        With no rows it only checks the disk, or tests whether it has recovered.
        """
        disk = self._disk
        must_commit = bool(rows or self.problem)
        self._watchdog.start(HANG_SECONDS)
        try:
            try:
                await self._worker.call(lambda: disk.commit(revision, rows) if must_commit else disk.check())
            except ContentsLost as loss:
                everything = [*self._stored_rows(), *rows]
                await self._worker.call(lambda: disk.restore(revision, everything))
                log.error("Nothing is lost, though %s: it has been written again from memory", loss)
        except DiskError as error:
            self._note(f"{error}; free space on its disk, or make it writable")
            raise
        finally:
            self._watchdog.cancel()
            self.is_hung = False
        self._note("")

    def _note_hang(self) -> None:
        self.is_hung = True
        self._note(f"the disk has not answered for {HANG_SECONDS:g} s; see the kernel's log")
        self._on_hang()

    def _note(self, problem: str) -> None:
        if problem and not self.problem:
            log.error("Writes fail until the disk recovers; reads and allocation go on: %s", problem)
        elif self.problem and not problem:
            log.info("The disk takes writes again")
        self.problem = problem
