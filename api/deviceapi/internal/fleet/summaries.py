"""A Gpu or a GpuNode in a few words, for tables."""

from collections.abc import Sequence

from deviceapi.conditions import find_condition
from deviceapi.internal.vocabulary import DEGRADED, OFFERED
from deviceapi.v1alpha1 import Allocation, Condition, Gpu, GpuNode


def reason_of(gpu: Gpu) -> str:
    ready = find_condition(gpu, "Ready") or Condition()
    causes = [] if ready.status == "True" else [(ready.message or ready.reason).removeprefix("NVMLReady: ")]
    causes += [each.message for each in gpu.status.conditions if each.type in (DEGRADED, OFFERED)]
    numbers = {mig.uuid: mig.index for mig in gpu.status.hardware.mig_devices}
    causes += [
        f"MIG {numbers.get(fault.mig_uuid, fault.mig_uuid)}: {fault.message}"
        for fault in gpu.status.faults
        if fault.mig_uuid
    ]
    return "; ".join(causes)


def holders_of(gpu: Gpu) -> list[str]:
    pods = list(map(_holder, gpu.status.allocations))
    if gpu.status.discovered and not gpu.status.allocations_known:
        pods.append("<unknown>")
    return list(dict.fromkeys(pods))


def _holder(held: Allocation) -> str:
    if held.pod:
        return f"{held.namespace}/{held.pod}"
    return f"<init:{held.pod_uid}>" if held.pod_uid else "<starting>"


def some(names: Sequence[str]) -> str:
    return ",".join(names) if len(names) <= 2 else f"{names[0]},{names[1]},+{len(names) - 2}"


def failing_checks(node: GpuNode) -> str:
    """The names of those that do not pass, or else why none can be told."""
    ready = find_condition(node, "Ready") or Condition()
    if ready.status == "Unknown":
        return ready.message
    failing = (each for each in node.status.conditions if each.status != "True" and each is not ready)
    return "; ".join(each.type.rpartition("/")[2] for each in failing)


def is_mirrored(gpu: Gpu) -> bool:
    """Whether it is a cluster's copy, whose name is not its UUID."""
    return gpu.status.discovered and gpu.metadata.name != gpu.spec.uuid
