"""GDS, GDRCopy and MOFED: device nodes that containers need beside their GPUs."""

from dataclasses import dataclass

from deviceapi.internal.vocabulary import READY
from deviceapi.wire.device_v1alpha1 import AuxiliaryDevice, AuxiliaryDeviceStatus, Condition
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import Edits
from deviceapi_server.driver.files.interface import NodeFiles

# The nodes of each, and the kernel module that makes them.
_AUXILIARIES = {
    "gdrcopy": (("/dev/gdrdrv",), "gdrdrv"),
    "gds": (("/dev/nvidia-fs*",), "nvidia_fs"),
    "mofed": (("/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm"), "ib_uverbs"),
}


@dataclass(frozen=True)
class Auxiliary:
    """What a container needs for one of these features, or why the node lacks it."""

    edits: Edits
    reason: str = "DeviceNodesFound"
    problem: str = ""
    """Why it cannot be given to a container."""


def find_auxiliaries(files: NodeFiles) -> dict[str, Auxiliary]:
    auxiliaries = {}
    for name, (patterns, module) in _AUXILIARIES.items():
        if nodes := files.device_nodes(*patterns):
            auxiliaries[name] = Auxiliary(Edits(nodes=nodes, mounts=files.gds_mounts() if name == "gds" else []))
        else:
            problem = f"there is no {patterns[0]}; load the {module} kernel module"
            auxiliaries[name] = Auxiliary(Edits(), "DeviceNodesMissing", problem)
    return auxiliaries


def write_auxiliary(device: AuxiliaryDevice, name: str, auxiliary: Auxiliary, settings: Settings) -> None:
    device.spec.enabled = name in settings.enabled_auxiliaries
    device.spec.resource_name = f"nvidia.com/{name}" if name in settings.auxiliary_resources else ""
    status = "False" if auxiliary.problem else "True"
    ready = Condition(type=READY, status=status, reason=auxiliary.reason, message=auxiliary.problem)
    device.status.CopyFrom(
        AuxiliaryDeviceStatus(conditions=[ready], device_nodes=[node.path for node in auxiliary.edits.nodes])
    )
