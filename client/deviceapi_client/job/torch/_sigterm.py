"""Lets a rank outlive SIGTERM, and keeps that signal from its DataLoader's workers.

torchrun signals each rank's whole process group. A worker that dies of it makes its rank raise before it can save.
"""

import os
import signal
import threading
from typing import Any

_MADE_BY_TORCHRUN = "TORCHELASTIC_RUN_ID"


def shield_worker(_worker_id: int = 0) -> None:
    """A DataLoader's `worker_init_fn`. Only workers that are spawned, or that start before the guard, need it."""
    if _MADE_BY_TORCHRUN in os.environ and os.getpgrp() != os.getpid():
        os.setpgid(0, 0)


class SigtermCatcher:
    """Notes a SIGTERM in place of the process's own handler."""

    def __init__(self) -> None:
        self.has_come = False
        self.is_open = True
        self._earlier: Any = None
        os.register_at_fork(after_in_child=self._after_fork)

    def install(self) -> bool:
        """Returns False on any thread but the main one, where Python allows no handler."""
        if threading.current_thread() is not threading.main_thread():
            return False
        self._earlier = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
        return True

    def close(self) -> None:
        self.is_open = False
        is_ours = signal.getsignal(signal.SIGTERM) == self._note
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._earlier)

    def _note(self, *_: object) -> None:
        self.has_come = True

    def _after_fork(self) -> None:
        if self.is_open:
            shield_worker()
            self.close()
