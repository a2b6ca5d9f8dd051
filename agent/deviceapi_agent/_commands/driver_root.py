"""Lets a command run the driver's own programs, which must match the kernel module and so cannot be in our image."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from deviceapi.internal.driver_roots import find_driver_root, find_library, find_program, path_in
from deviceapi_agent._commands import mount_driver_root

_CHROOT = "/usr/sbin/chroot"


@dataclass(frozen=True)
class DriverRoot:
    """The folder in which the driver is installed.

    It is looked up on each use, since a driver container can restart.
    """

    path: Path = Path("/")
    host_root: Path | None = None
    """Where the host's / is mounted, if the agent is in a container. `path` is then a path of the host."""

    def mounted_for(self, command: str, *, with_device_nodes: bool = False) -> str:
        """Returns a shell command that runs this one with the driver's root at /driver-root.

        `with_device_nodes` also gives it the driver's /dev, since a container's own has only those from its start.
        """
        if self.host_root is None:
            return command
        on_host = find_driver_root(self.host_root, str(self.path))
        variables = [f"DEVICE_API_HOST_ROOT={self.host_root}", f"NVIDIA_DRIVER_ROOT={on_host}"]
        root = path_in(self.host_root, on_host)
        mounter = [sys.executable, "-m", mount_driver_root.__name__, str(root), command]
        if with_device_nodes:
            mounter.append(str((root if (root / "dev/nvidiactl").exists() else self.host_root) / "dev"))
        return shlex.join(["exec", "env", *variables, *mounter])

    def library(self, name: str) -> str:
        """Returns the path of one of the driver's libraries, or else its name, for the loader to find."""
        if self.host_root is None:
            root = self.path
        else:
            root = path_in(self.host_root, find_driver_root(self.host_root, str(self.path)))
        return str(find_library(root, name) or name)

    def smi_function(self) -> str:
        """Returns shell code that defines `smi`, which runs nvidia-smi on $GPU_UUID. It works inside `mounted_for`."""
        return f'smi() {{ {self._nvidia_smi()} "$@" -i "$GPU_UUID"; }}'

    def _nvidia_smi(self) -> str:
        """Returns the shell words that run the driver's nvidia-smi."""
        if self.host_root is None:
            return "nvidia-smi" if self.path == Path("/") else f"{_CHROOT} {shlex.quote(str(self.path))} nvidia-smi"
        # A root with no /sys, such as GKE's, cannot be entered. The image's nvidia-smi runs the driver's in place.
        root = mount_driver_root.MOUNT_POINT
        return f"$(test -d {root}/sys && echo {_CHROOT} {root}) nvidia-smi"

    def why_no_nvidia_smi(self) -> str:
        """Returns an empty string unless it is known to be missing, as it is while a driver container restarts."""
        if self.host_root is None:
            return ""
        on_host = find_driver_root(self.host_root, str(self.path))
        if find_program(path_in(self.host_root, on_host), "nvidia-smi"):
            return ""
        return f"the driver root {on_host} has no nvidia-smi"
