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
        if _is_ours(sentinel):
            sentinel.unlink()
            log.info("Withdrew its request for a reboot")
        _suspended(sentinel).unlink(missing_ok=True)


def suspend_reboot_request(sentinel: Path) -> None:
    """Withdraws the request, but keeps it under another name, which a reboot removes too.

    An agent that stops cannot tell an uninstall from a restart. If another agent follows, that one asks again.
    """
    with contextlib.suppress(OSError):
        if _is_ours(sentinel):
            sentinel.replace(_suspended(sentinel))
            log.info("Suspended its request for a reboot")


def resume_reboot_request(sentinel: Path) -> None:
    with contextlib.suppress(OSError):  # The rebooting step reports a folder that cannot be written.
        if _suspended(sentinel).is_file():
            request_reboot(sentinel)
            _suspended(sentinel).unlink()


def _suspended(sentinel: Path) -> Path:
    return sentinel.with_name(f".{sentinel.name}.suspended")


def _is_ours(sentinel: Path) -> bool:
    if not sentinel.is_file():
        return False
    made, nanoseconds = divmod(sentinel.stat().st_mtime_ns, 10**9)
    return not nanoseconds and sentinel.read_bytes() == _TEXT.format(made).encode()
