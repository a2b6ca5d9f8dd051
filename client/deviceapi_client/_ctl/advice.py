"""What a person should do about a GPU, as `describe` tells it."""

from deviceapi.conditions import find_condition
from deviceapi.internal.repairs import BURN_IN, DRAIN_TIMED_OUT, NEEDS_PERSON, PROGRESS
from deviceapi.internal.summaries import is_mirrored
from deviceapi.internal.vocabulary import DEGRADED
from deviceapi.v1alpha1 import Condition, Gpu

_REMEDIES = {
    "COMPONENT_RESET": (
        "end its pods and turn persistence mode off, then{where}: "
        "device-ctl release {index} -- nvidia-smi --gpu-reset -i {uuid}"
    ),
    "RESTART_BM": "drain the node and reboot it",
    "RESTART_VM": "drain the node and restart its virtual machine",
    "CONTACT_SUPPORT": "read its events and the kernel's log",
}


def action_with_advice(gpu: Gpu) -> str:
    warning = find_condition(gpu, DEGRADED) or Condition()
    if not (action := gpu.status.recommended_action or warning.recommended_action) or not gpu.status.discovered:
        return action
    repair = find_condition(gpu, PROGRESS) or Condition()
    if repair.reason not in ("", "DryRun", NEEDS_PERSON):
        return f"{action}: leave it to repair, which is at the step {repair.reason}"
    if repair.message.startswith(DRAIN_TIMED_OUT):
        return f"{action}: repair goes on once the GPU is free. Wait for what its message names, or end that"
    sentences = _by_hand(gpu, action)
    if repair.reason == NEEDS_PERSON and (action == "COMPONENT_RESET" or find_condition(gpu, BURN_IN)):
        sentences.append(f"To let repair try again instead: {_ctl(gpu)} repair retry {gpu.status.hardware.index}")
    return ": ".join(filter(None, (action, ". ".join(sentences))))


def _by_hand(gpu: Gpu, action: str) -> list[str]:
    """The remedy, and then what returns the GPU if that alone does not."""
    status, index, where = gpu.status, gpu.status.hardware.index, ", on the node" * is_mirrored(gpu)
    sentences = [_REMEDIES[action].format(index=index, uuid=gpu.spec.uuid, where=where)] if action in _REMEDIES else []
    if status.faults and action == "CONTACT_SUPPORT":
        sentences.append(f"Once it is mended: {_ctl(gpu)} clear {index}")
    sentences += [
        f"To overrule {each.type}: {_ctl(gpu)} clear {index} --condition {each.type}"
        for each in status.conditions
        if each.status == "False" and each.recommended_action
    ]
    if action == status.client_action:
        sentences.append(f"A client recommends it. If that no longer holds{where}: device-ctl clear {index} --action")
    return sentences


def _ctl(gpu: Gpu) -> str:
    return f"device-ctl --cluster --node {gpu.status.hardware.node_name}" if is_mirrored(gpu) else "device-ctl"
