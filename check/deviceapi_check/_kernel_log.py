"""Checks that the server can read the kernel's log, if this user may."""

import os
from pathlib import Path

from deviceapi_check._results import Result, failed, not_checked, passed
from deviceapi_check._server import ScratchServer


def why_unreadable(path: Path | None) -> str:
    """Why the log is beyond this process, which is no fault of the server's. Empty if it is not."""
    if path is None:
        return "--kernel-log turns it off"
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return f"this process cannot open {path}: {error.strerror}"
    return ""


def check_kernel_log(server: ScratchServer) -> Result:
    path = server.settings.kernel_log
    position = server.node.status.kernel_log
    if problem := server.problem("KernelLogReady"):
        return failed("kernel-log", f"{path}: {problem}")
    if position is None or not position.next_line:
        return not_checked("kernel-log", f"{path} opens, and has no line")
    return passed("kernel-log", f"the server read {path} up to line {position.next_line - 1}")
