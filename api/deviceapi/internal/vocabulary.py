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
NODE_READY = "device.nvidia.com/NodeReady"
"""It sums up the conditions that clients have set on the GpuNode, while any counts against its GPUs."""
NODE_CORDON = f"device.nvidia.com/node.{CORDON}"
"""It does the same for the GpuNode's cordons."""
FROM_THE_NODE = (NODE_READY, NODE_CORDON)
NIC_READY = f"device.nvidia.com/nic.{CORDON}"
"""It is there, and False, only while a bad network port keeps new pods off the GPU.

It is no cordon. It is named like one so that, after a rollback, the earlier release evicts nobody for it.
"""
SERVER_CONDITIONS = (READY, NVML_READY, CDI_READY, DEGRADED, OFFERED, NIC_READY, *FROM_THE_NODE)
"""The server owns these on a discovered GPU, so no setting may name one."""
REPAIR_READY = "device.nvidia.com/RepairReady"
"""While False, it keeps the whole GPU out of service until its repair is over."""
REBOOT = "Reboot"
"""The `detail` of RepairReady while repair ends all of the GPU's pods for a reboot."""
BURN_IN_READY = "BurnInReady"
"""False once a burn-in has failed. As a gate, it is True once one has passed."""
BURN_IN_SLOW = "device.nvidia.com/BurnInSlow"
"""A warning, which is there while the GPU's last two tests both found it slow."""

LOST_STATE_CORDON = "database"
"""The name of the cordon that the server sets when a damaged database may have lost a fault or a cordon."""
LINKS_ACCEPTED = "device.nvidia.com/LinksAccepted"
"""While an operator has it True, the GPU's links are not compared with its siblings'."""

# Types of a GpuNode's conditions.
OUR_PREFIX = "device.nvidia.com/"
GPU_COUNT_READY = "device.nvidia.com/GpuCountReady"
NICS_READY = "device.nvidia.com/NicsReady"
HARDWARE_CHECKS = (GPU_COUNT_READY, NICS_READY, "device.nvidia.com/NvSwitchFirmwareReady")
"""The node is degraded while one of these fails. The other checks are about the server."""

# What the agent keeps on the Node.
HEALTH_LABEL = "device.nvidia.com/health"
UNHEALTHY_TAINT = "device.nvidia.com/unhealthy"
GPUS_READY = "device.nvidia.com/GpusReady"

RELEASED = "Released"
"""The reason why NVMLReady is False during a GPU's own release."""

# The reasons why NVMLReady is Unknown while the driver as a whole cannot be asked.
DRIVER_HUNG = "DriverHung"
DRIVER_SLOW = "DriverSlow"
DRIVER_UNAVAILABLE = "DriverUnavailable"
DRIVER_RELEASED = "DriverReleased"

UNREACHABLE = "Unreachable"
"""The `detail` of an Unknown NVMLReady that has lasted for so long that the GPU takes no new pods."""

JOB_REPORT = "JobReport"
"""The reason of every event that a job reports. It is fixed, so that no tenant can pass for the server."""
REBOOTED = "Rebooted"
"""The reason of the event that the server records when it finds that the node has rebooted."""

RECOVERY_XID = 154
"""This Xid only announces that the driver's recovery advice has changed."""

FABRIC_CHECK = "fabric"
"""The name of the check that fails while a GPU has a fabric, and is not registered with it."""

FATAL_SXID = "FatalSxid"
"""The reason of the fault that an NVSwitch's fatal error brings."""
REPEATED_FAULTS = "RepeatedFaults"
"""The reason of the fault of a GPU that keeps failing. Only a person ends it."""
SUSPECTED_BY_JOBS = "SuspectedByJobs"
"""The reason of the warning of a GPU on which unrelated jobs keep having errors."""
GPU_MISSING = "GpuMissing"
"""The reason of the fault of a GPU that the driver no longer lists."""
NIC_WARNING = "NicWarning"
"""The detail of a GPU's Degraded condition while one of its warnings is about a network port."""
NIC_MISSING = "Missing"
"""The state of a network port that has vanished."""

# How a container learns its devices: NVIDIA's two ways, and what --share-api-with-pods adds.
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
DEVICE_MOUNTS = "/var/run/nvidia-container-devices"
DEVICES_VARIABLE = "DEVICE_API_DEVICES"
SHARED_TARGET_VARIABLE = "DEVICE_API_SHARED_TARGET"
CONTAINER_ROOT_VARIABLE = "DEVICE_API_CONTAINER_ROOT"
"""Where a fake container's files are."""

# The first is the writer of the server's own changes. The SDK adds the second to a program's user agent.
SERVER_WRITER = "device-apiserver"
SDK_USER_AGENT = "node-device-api"

SHARE_INFIX = "-share-"
"""It comes between a shared device's DRA name and the number of one share, as in gpu-0-share-3."""

ADVISORY = "Advisory"
"""The `detail` of a failing check whose cause may be intended, for which `doctor` only warns."""


def device_of(allocation: Any) -> str:
    """Returns the UUID of the GPU or MIG device that is held. It takes a wire message or a dataclass."""
    return str(allocation.device_uuid or allocation.device_id.partition("::")[0])


def replica_of(allocation: Any) -> str:
    """Returns the number of the replica or DRA share that is held, or an empty string if the device is held whole."""
    return str(allocation.device_id.partition(SHARE_INFIX if allocation.claim else "::")[2])


def cordon_type(holder: str) -> str:
    """Returns the condition type of a named cordon, or of the plain cordon if the name is empty."""
    return f"{holder}.{CORDON}" if holder else CORDON


def is_cordon(type: str) -> bool:
    return type == CORDON or (type.endswith(f".{CORDON}") and type != NIC_READY)


def decides_readiness(type: str, gates: Container[str]) -> bool:
    """Whether a condition of this type takes its GPU out of service while it is False."""
    return type.endswith(READY) or type in gates


def is_check(type: str) -> bool:
    """Whether a GpuNode's condition of this type is the server's or the agent's. Clients may set any other."""
    return type == READY or type.startswith(OUR_PREFIX)
