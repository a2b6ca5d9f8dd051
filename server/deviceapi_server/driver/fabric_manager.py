"""Reads Fabric Manager's mode from its config file, since NVML does not report it."""

import contextlib
import re
from pathlib import Path

from deviceapi_server.driver.files.root import Root

_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_BOTTLEROCKETS_CONFIG = "/etc/nvidia/fabricmanager.cfg"
# A pod that is not given the driver's root sees a driver container's file, or else the host's, in one of these places.
_HOSTS_CONFIGS = (
    Path(f"/host/run/nvidia/driver{_CONFIG}"),
    Path(f"/host-run-nvidia/driver{_CONFIG}"),
    Path(f"/host{_CONFIG}"),
    Path(f"/host-usr{_CONFIG.removeprefix('/usr')}"),
)
_MODE = re.compile(r"^[ \t]*FABRIC_MODE[ \t]*=[ \t]*(\d+)", re.MULTILINE)


def registers_on_demand(driver_root: Root) -> bool:
    """Whether a GPU stays unregistered until its partition is activated, as it does in every mode but 0."""
    for path in (driver_root.seen(_CONFIG), driver_root.seen(_BOTTLEROCKETS_CONFIG), *_HOSTS_CONFIGS):
        with contextlib.suppress(OSError):
            modes = _MODE.findall(path.read_text("utf-8-sig", errors="replace"))
            return bool(modes) and modes[-1] != "0"
    return False
