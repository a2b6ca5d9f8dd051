"""Prepares the server's environment in the image's `nvidia-device-plugin`. It never overrides a variable."""

import contextlib
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import NamedTuple

from deviceapi_deploy._device_nodes import make_missing_device_nodes

# The operator's pod mounts no other persistent folder. The kubelet deletes the sockets here, but not in subfolders.
_PERSISTENT_FOLDER = "/var/lib/kubelet/device-plugins"
_POD_RESOURCES = "/host/var/lib/kubelet/pod-resources/kubelet.sock"
_MODULE_SWITCHES = {"gdrdrv": ("GDRCOPY_ENABLED",), "nvidia_fs": ("GDS_ENABLED", "MOFED_ENABLED")}


class Launch(NamedTuple):
    """This tells the image's script whether to start the fake server or the real one."""

    is_fake: bool


def prepare(arguments: list[str], variables: MutableMapping[str, str], root: Path = Path("/")) -> Launch:
    defaults = {
        "NVIDIA_DEVICE_API_TARGET": f"unix://{_PERSISTENT_FOLDER}/device-api/device-api.sock",
        "DEVICE_API_DATASTORE_ENDPOINT": f"sqlite://{_PERSISTENT_FOLDER}/device-api-state/state.db",
        "DEVICE_API_POD_RESOURCES_SOCKET": _POD_RESOURCES,
        "KUBELET_SOCKET": f"{_PERSISTENT_FOLDER}/kubelet.sock",
        # When a node moves from one DaemonSet to another, both pods run for a while, in no fixed order.
        "DEVICE_API_OWN_PLUGIN_SOCKETS": "true",
    }
    # The operator does not tell the pod its node, and the pod's own host name changes with each pod.
    with contextlib.suppress(OSError, ValueError, StopIteration):
        lines = map(str.strip, (root / "host/etc/hostname").read_text().splitlines())
        defaults["NODE_NAME"] = next(line for line in lines if line and not line.startswith("#"))
    if report := variables.get("DEVICE_API_DRIVER_REPORT"):
        defaults |= _driver_report(Path(report)) | _switches_for(root / "proc/modules")
    for name, value in defaults.items():
        variables.setdefault(name, value)

    gpus = variables.get("DEVICE_API_FAKE_GPUS")
    profile = variables.get("DEVICE_API_FAKE_PROFILE")
    if gpus:
        arguments[1:1] = [f"--gpus={gpus}", *([f"--profile={profile}"] if profile else [])]
    elif variables.get("DEVICE_API_HOST_ROOT") and variables.get("NVIDIA_VISIBLE_DEVICES") == "void":
        host_root = Path(variables["DEVICE_API_HOST_ROOT"])
        make_missing_device_nodes(host_root, variables.get("NVIDIA_DRIVER_ROOT") or "/", root / "proc")
    return Launch(is_fake=bool(gpus))


def _driver_report(path: Path) -> dict[str, str]:
    """Reads the NAME=VALUE lines in which the operator's validator says where it found the driver."""
    try:
        lines = path.read_text().splitlines()
    except OSError as error:
        sys.exit(f"nvidia-device-plugin: cannot read {path}: {error.strerror}; has the operator validated the driver?")
    return dict(line.split("=", 1) for line in lines if "=" in line)


def _switches_for(modules: Path) -> dict[str, str]:
    """Turns on the feature of each loaded kernel module, whoever installed it, as the operator does."""
    loaded = [line.partition(" ")[0] for line in modules.read_text().splitlines()] if modules.exists() else []
    return {switch: "true" for module in loaded for switch in _MODULE_SWITCHES.get(module, ())}
