"""Names that the server and the client must agree on, and that the schema does not carry."""

from collections.abc import Container
from typing import Any

BUILT_IN_PACKAGE = "nvidia.nvsentinel.v1alpha1"

READ_VERBS = ("get", "list", "watch", "watch_batches")
WRITE_VERBS = ("create", "update", "update_status", "set_condition", "remove_condition", "patch", "delete")

# Types of a Gpu's conditions.
READY = "Ready"
NVML_READY = "NVMLReady"
CDI_READY = "CDIReady"
CORDON = "OperatorReady"
DEGRADED = "device.nvidia.com/Degraded"
OFFERED = "device.nvidia.com/Offered"
SERVER_CONDITIONS = (READY, NVML_READY, CDI_READY, DEGRADED, OFFERED)
"""The server owns these on a discovered GPU, so no setting may name one."""

RELEASED = "Released"
"""The reason why NVMLReady is False during a GPU's own release."""

# Of a Gpu's faults.
GPU_MISSING = "GpuMissing"
RECOVERY_XID = 154
"""It only announces that the driver's advice has changed."""
DRAIN_THEN_RESET = "a drain, then a GPU reset"
"""The driver's advice after a contained error, which ends a fault's message. The jobs that still run are sound."""

# How a container learns its devices: NVIDIA's two ways, and what --share-api-with-pods adds.
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
DEVICE_MOUNTS = "/var/run/nvidia-container-devices"
DEVICES_VARIABLE = "DEVICE_API_DEVICES"
SHARED_TARGET_VARIABLE = "DEVICE_API_SHARED_TARGET"
CONTAINER_ROOT_VARIABLE = "DEVICE_API_CONTAINER_ROOT"
"""Where a fake container's files are."""

# The writer of what the server itself does, and what the SDK adds to its user's own user agent.
SERVER_WRITER = "device-apiserver"
SDK_USER_AGENT = "node-device-api"


def device_of(allocation: Any) -> str:
    """The UUID of the GPU or the MIG device that is held. It takes a wire message or a dataclass."""
    return str(allocation.device_uuid or allocation.device_id.partition("::")[0])


def cordon_type(holder: str) -> str:
    """The type of a cordon that is one holder's own, or of the plain one."""
    return f"{holder}.{CORDON}" if holder else CORDON


def is_cordon(type: str) -> bool:
    return type == CORDON or type.endswith(f".{CORDON}")


def decides_readiness(type: str, gates: Container[str]) -> bool:
    """Whether a condition of this type takes its GPU out of service while it is False."""
    return type.endswith(READY) or type in gates
