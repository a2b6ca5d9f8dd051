"""Asks for a reboot by making the sentinel file that a reboot daemon, such as kured, watches."""

import contextlib
import logging
import os
import time
from pathlib import Path

log = logging.getLogger("device-agent")

_TEXT = "device-agent asks for a reboot, to repair a GPU (made at {})\n"


def request_reboot(sentinel: Path) -> None:
    if not sentinel.is_file():
        now = int(time.time())
        with sentinel.open("x") as file:
            file.write(_TEXT.format(now))
        os.utime(sentinel, (now, now))
        log.warning("Asked for a reboot, by making %s", sentinel)


def withdraw_reboot_request(sentinel: Path) -> None:
    """Removes the file, unless another program has asked for a reboot since by writing or touching it."""
    with contextlib.suppress(OSError):
        made, nanoseconds = divmod(sentinel.stat().st_mtime_ns, 10**9)
        if not nanoseconds and sentinel.read_bytes() == _TEXT.format(made).encode():
            sentinel.unlink()
            log.info("Withdrew its request for a reboot")
