"""Checks that the server can read the kernel's log, if this user may."""

import os
from pathlib import Path

from deviceapi_check._results import Result, counted, failed, not_checked, passed
from deviceapi_check._server import ScratchServer
from deviceapi_server.driver.syslog import read_all


def why_unreadable(setting: Path | bool) -> str:
    """Why the log is beyond this process, which is no fault of the server's. Empty if it is not."""
    if not setting:
        return "--kernel-log turns it off"
    try:
        if isinstance(setting, Path):
            os.close(os.open(setting, os.O_RDONLY | os.O_NONBLOCK))
        else:
            read_all()
    except OSError as error:
        return f"this process cannot open {_name_of(setting)}: {error.strerror}"
    return ""


def check_kernel_log(server: ScratchServer) -> Result:
    name = _name_of(server.settings.kernel_log)
    mark = server.node.status.kernel_log_mark
    if problem := server.problem("KernelLogReady"):
        return failed("kernel-log", f"{name}: {problem}")
    if mark is None or not mark.lines:
        return not_checked("kernel-log", f"{name} opens, and has no line")
    return passed("kernel-log", f"the server read {counted(mark.lines, 'line')} of {name}")


def _name_of(setting: Path | bool) -> str:
    return str(setting) if isinstance(setting, Path) else "the kernel's log"
