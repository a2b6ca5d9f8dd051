"""The interface between the server and the driver's files on the node, real or simulated."""

from typing import NamedTuple, Protocol

from deviceapi_server.driver.files.edits import DeviceNode, Edits, Mount

NVIDIACTL = "/dev/nvidiactl"
UVM = "/dev/nvidia-uvm"
CONTROL_NODES = (NVIDIACTL, UVM, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


class IncompleteSpec(Exception):
    """Something that a container needs is missing, so no working CDI spec can be made. The message says what."""


class HookProgram(NamedTuple):
    """The path on the host of the program that CDI hooks run."""

    path: str
    problem: str = ""
    """Set if the host is known to lack the program."""
    is_unverified: bool = False
    """Whether the host's files cannot be seen, so that the program may be missing."""


class NodeFiles(Protocol):
    """Finds the driver's files on the node. Every method blocks, so call them on a worker thread."""

    def fingerprint(self) -> object:
        """Returns a cheap value that changes when a device node, a driver socket or the hook program comes or goes."""

    def device_nodes(self, *patterns: str) -> list[DeviceNode]: ...

    def has_own_node(self, path: str) -> bool:
        """Returns whether this process's /dev has the node, or would have it under NVIDIA's runtime."""

    def device_spec_path(self, path: str) -> str:
        """Returns a node's host path for the kubelet's device specs, which can differ from its path for CDI."""

    def driver_edits(self, version: str) -> Edits:
        """Returns the libraries, programs, firmware, sockets and hooks that every GPU needs."""

    def display_edits(self, pci_address: str) -> Edits:
        """Returns one GPU's DRM nodes and their symlinks."""

    def hook_program(self) -> HookProgram:
        """Finds the program that CDI hooks run on the host."""

    def gds_mounts(self) -> list[Mount]: ...
