"""The seam between the server and the files that the driver has put on the node, real or simulated."""

from typing import NamedTuple, Protocol

from deviceapi_server.driver.files.edits import DeviceNode, Edits, Mount

NVIDIACTL = "/dev/nvidiactl"
UVM = "/dev/nvidia-uvm"
CONTROL_NODES = (NVIDIACTL, UVM, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


class IncompleteSpec(Exception):
    """A container made from what is there now would not work. The message says what is missing."""


class HookProgram(NamedTuple):
    path: str
    problem: str = ""
    """Set if the host is seen to lack it."""


class NodeFiles(Protocol):
    """Its methods block."""

    def fingerprint(self) -> object:
        """Cheap, and changes when a device node, one of the driver's sockets or the hook program comes or goes."""

    def device_nodes(self, *patterns: str) -> list[DeviceNode]: ...

    def has_own_node(self, path: str) -> bool:
        """Whether this process's own /dev has the node, or would if NVIDIA's runtime had filled it."""

    def device_spec_path(self, path: str) -> str:
        """A node's host path for the kubelet's device specs. It can differ from the one for CDI."""

    def driver_edits(self, version: str) -> Edits:
        """The libraries, programs, firmware, sockets and hooks that every GPU needs."""

    def display_edits(self, pci_address: str) -> Edits:
        """One GPU's DRM nodes, and their links."""

    def hook_program(self) -> HookProgram:
        """Where the host has the program that CDI hooks run."""

    def gds_mounts(self) -> list[Mount]: ...
