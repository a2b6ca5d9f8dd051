"""Calls the disk on a thread of its own, and notices when it fails, hangs or loses its data."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from deviceapi_server.store.disk import ContentsLost, Disk, DiskError, OutcomeUnknown, Row
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

HANG_SECONDS = 10.0


class DiskKeeper:
    """Commits to the disk. If that has lost its contents, restores them from memory before acknowledging a write."""

    def __init__(self, disk: Disk, worker: Worker, stored_rows: Callable[[], Iterable[Row]]) -> None:
        self._disk = disk
        self._worker = worker
        self._stored_rows = stored_rows
        self._hung_call: asyncio.Future[None] | None = None
        self.problem = ""

    async def save(self, revision: int, rows: Sequence[Row]) -> None:
        """Commits the rows, or raises DiskError. While an earlier call hangs, it raises at once.

        With no rows it only checks the disk, or tests whether it has recovered.
        """
        if self._hung_call and not self._hung_call.done():
            raise DiskError(self.problem)
        disk = self._disk
        must_commit = bool(rows or self.problem)
        try:
            try:
                await self._call(lambda: disk.commit(revision, rows) if must_commit else disk.check())
            except ContentsLost as loss:
                everything = [*self._stored_rows(), *rows]
                await self._call(lambda: disk.restore(revision, everything))
                log.error("The database has been written again from memory, since %s", loss)
        except OutcomeUnknown as error:
            self._note(f"{error}; see the kernel's log")
            raise
        except DiskError as error:
            self._note(f"{error}; free space on its disk, or make it writable")
            raise
        self._note("")

    async def _call(self, function: Callable[[], None]) -> None:
        call = self._worker.call(function)
        try:
            async with asyncio.timeout(HANG_SECONDS):
                await call
        except TimeoutError:
            self._hung_call = self._worker.call(lambda: None)  # The thread gets to this once the disk has answered.
            raise OutcomeUnknown(f"the disk has not answered for {HANG_SECONDS:g} s") from None

    def _note(self, problem: str) -> None:
        if problem and not self.problem:
            log.error("Writes fail until the disk recovers; reads and allocation go on: %s", problem)
        elif self.problem and not problem:
            log.info("The disk takes writes again")
        self.problem = problem
