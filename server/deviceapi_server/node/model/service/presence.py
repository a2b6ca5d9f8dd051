"""Notes that the server runs, so that its next start can tell for how long nobody watched the GPUs."""

import contextlib
import os
from pathlib import Path

from deviceapi.clock import Clock
from deviceapi_server.system.parts import Part
from deviceapi_server.system.worker import Worker

_PERIOD_SECONDS = 60.0
_SHORTEST_GAP_SECONDS = 300


class Presence(Part):
    """Keeps the time in a file's timestamp. A write of an object would wake every watcher."""

    def __init__(self, database: Path, clock: Clock) -> None:
        self._path = Path(f"{database}.seen")
        self._clock = clock
        self.gap: tuple[int, int] | None = None
        """The Unix times between which the server did not run, if that was longer than a restart."""
        with contextlib.suppress(OSError):
            last, now = int(self._path.stat().st_mtime), int(clock.now().timestamp())
            self.gap = (last, now) if now - last > _SHORTEST_GAP_SECONDS else None

    async def run(self) -> None:
        with Worker("presence") as thread:  # The disk may hang.
            while True:
                with contextlib.suppress(OSError):
                    await thread.call(self._touch)
                await self._clock.sleep(_PERIOD_SECONDS)

    def _touch(self) -> None:
        self._path.touch(0o600)
        os.utime(self._path, (self._clock.now().timestamp(),) * 2)
