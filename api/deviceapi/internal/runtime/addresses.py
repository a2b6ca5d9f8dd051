"""The addresses that servers listen on, and how they are parsed. Nothing here imports gRPC."""

import os
import re
from pathlib import Path

from deviceapi.internal.runtime.text import quote

TARGET_VARIABLE = "NVIDIA_DEVICE_API_TARGET"
DEFAULT_TARGET = "unix:///var/run/nvidia-device-api/device-api.sock"
READ_ONLY_FOLDER = Path("/var/run/nvidia-device-api-read-only")
READ_ONLY_TARGET = f"unix://{READ_ONLY_FOLDER}/device-api.sock"
POD_FOLDER = Path("/var/run/nvidia-device-api-pod")
"""In a container, it has a folder with a socket for each of that container's allocations."""
POD_SOCKET_NAME = "api.sock"
MAX_PATH_BYTES = 107  # This is the size of sockaddr_un.sun_path, without its NUL.


def socket_path(target: str) -> Path:
    """Returns the file that `unix:///path`, `unix:path` or an absolute path names. Anything else raises ValueError."""
    path = target.removeprefix("unix:").removeprefix("//") if target.startswith("unix:") else target
    if not path or "\0" in path or (path == target and not path.startswith("/")):
        raise ValueError(f"{quote(target)} is not a Unix socket address; write one like {DEFAULT_TARGET}")
    absolute = Path(path).absolute()
    if "," in str(absolute):
        raise ValueError(f"the socket path {absolute} has a comma, at which gRPC would split it; choose another")
    size = len(os.fsencode(absolute))
    if size > MAX_PATH_BYTES:
        raise ValueError(
            f"the socket path {absolute} is too long: {size} bytes, where a Unix socket takes {MAX_PATH_BYTES}; "
            "choose a shorter one"
        )
    return absolute


def obstacle(path: Path, error: OSError) -> str:
    """Returns a message that explains a failure to connect to the socket, and what to do about it."""
    if isinstance(error, PermissionError):
        return f"permission denied on {path}; join the socket's group, or use the server's read-only socket"
    found = (
        "nothing listens on" if isinstance(error, ConnectionRefusedError | BlockingIOError) else "there is no socket at"
    )
    if path.parent.parent.name == POD_FOLDER.name:
        return f"no Device API server: {found} {path}; the node's server is down, or fails its check pod-sockets"
    return (
        f"no Device API server: {found} {path}; start device-apiserver or device-fake-server, "
        f"or set {TARGET_VARIABLE} to where one listens"
    )


def host_and_port(address: str) -> tuple[str, int] | None:
    """Parses HOST:PORT or :PORT, and returns None for an empty address. Anything else raises ValueError."""
    if not address:
        return None
    host, colon, port = address.rpartition(":")
    if not colon or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{quote(address)} is not HOST:PORT or :PORT")
    return host.strip("[]"), int(port)
