"""What a person should do about a GPU, as `describe` tells it."""

from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.internal.fleet.mirrors import NODE_SILENT, SERVER_DOWN
from deviceapi.internal.fleet.repairs import (
    BURN_IN,
    DRAIN_TIMED_OUT,
    NEEDS_PERSON,
    PROGRESS,
    REBOOT_REQUESTED,
    WAITING_FOR_IDLE,
)
from deviceapi.internal.fleet.summaries import is_mirrored
from deviceapi.internal.verdicts import (
    NO_ACTION,
    REBOOT_ACTIONS,
    RESET_ACTION,
    action_for,
    calls_for_action,
    causes_of,
    failing_monitors,
    resets_only_with_its_peers,
)
from deviceapi.internal.vocabulary import DEGRADED, GPU_MISSING, NVML_READY, READY, cordon_type, decides_readiness
from deviceapi.v1alpha1 import Condition, Gpu

_REMEDIES = {
    RESET_ACTION: (
        "end its pods and turn persistence mode off meanwhile, then{where}: "
        "device-ctl release {uuid} -- nvidia-smi --gpu-reset -i {uuid}"
    ),
    "RESTART_BM": "drain the node and reboot it",
    "RESTART_VM": "drain the node and restart its virtual machine",
    "CONTACT_SUPPORT": "read its events and the kernel's log",
}
_SILENCES = {NODE_SILENT: "its node's agent has stopped reporting", SERVER_DOWN: "its node's server does not answer"}
_RESET_HOLD = "reset"
"""The advised cordon has a name of its own, so that later advice can tell it from one that must stay."""


def action_with_advice(gpu: Gpu) -> str:
    if not gpu.status.discovered:
        return gpu.status.recommended_action
    action = action_for(gpu)
    sentences = _advice(gpu, action)
    if is_condition_false(gpu, cordon_type(_RESET_HOLD)):
        when = "Last" if sentences else "it needs no reset any more, so lift its cordon"
        sentences.append(f"{when}: {_uncordon_command(gpu)}")
    advice = ". ".join(sentences)
    if silence := silence_of(gpu):
        may_reboot = ", unless it is rebooting" if _repair_of(gpu).reason == REBOOT_REQUESTED else ""
        advice = f"{silence}, so look at the node first{may_reboot}" + (advice and f". Once it is back: {advice}")
    return ": ".join(filter(None, (action, advice)))


def silence_of(gpu: Gpu) -> str:
    """Why a mirror is only as last reported. Empty if it is current."""
    return _SILENCES.get((find_condition(gpu, READY) or Condition()).reason, "")


def is_missing(gpu: Gpu) -> bool:
    return any(fault.reason == GPU_MISSING for fault in gpu.status.faults)


def _repair_of(gpu: Gpu) -> Condition:
    return find_condition(gpu, PROGRESS) or Condition()


def _advice(gpu: Gpu, action: str) -> list[str]:
    repair, retry = _repair_of(gpu), _ctl(gpu, "repair retry")
    if repair.reason == WAITING_FOR_IDLE and not gpu.status.allocations:
        return ["no pod holds it, and repair waits until you have seen to what its message names"]
    if repair.reason == WAITING_FOR_IDLE and not _is_kept_out(gpu):
        return _behind_a_cordon(gpu, "leave it to repair, which resets it once no pod holds it")
    if repair.reason not in ("", "DryRun", NEEDS_PERSON):
        return [f"leave it to repair, which is at the step {repair.reason}"]
    if repair.message.startswith(DRAIN_TIMED_OUT):
        return [
            "repair goes on once the GPU is free, so end the pod or process that its message names, or let it finish",
            f"If the pod may now be evicted: {retry}",
        ]
    if any(not release.ended for release in gpu.status.releases):
        return ["wait for its release to end"]
    if gpu.status.releases:
        return [
            "its release has ended, so wait for its probe, which comes after every other release on its node",
            f"If there is none, check the driver{_where(gpu)}: device-ctl doctor",
        ]
    sentences = _remedy(gpu, action) + _what_returns_it(gpu, action)
    is_urgent = any(cause.is_urgent for cause in causes_of(gpu))
    is_for_repair = action == RESET_ACTION or (is_urgent and action in REBOOT_ACTIONS)
    if repair.reason == NEEDS_PERSON and (is_for_repair or find_condition(gpu, BURN_IN)):
        sentences.append(f"To let repair try again instead: {retry}")
    return sentences


def _remedy(gpu: Gpu, action: str) -> list[str]:
    if action not in _REMEDIES:
        return []
    if action == RESET_ACTION and resets_only_with_its_peers(gpu):
        return [f"it can be reset only together with its NVLink peers, so {_REMEDIES['RESTART_BM']}"]
    remedy = _REMEDIES[action].format(uuid=gpu.spec.uuid, where=_where(gpu))
    return _behind_a_cordon(gpu, remedy) if action == RESET_ACTION and not _is_kept_out(gpu) else [remedy]


def _behind_a_cordon(gpu: Gpu, remedy: str) -> list[str]:
    return [
        f"it may still take new pods, so first: {_ctl(gpu, 'cordon')} --as {_RESET_HOLD}",
        f"Next, {remedy}",
        f"Last: {_uncordon_command(gpu)}",
    ]


def _is_kept_out(gpu: Gpu) -> bool:
    """With all of its MIG devices. `Ready` does not tell: it is Unknown on a silent node, or during a release."""
    status = gpu.status
    false = {each.type for each in status.conditions if each.status == "False"} - {READY, NVML_READY}
    has_a_whole_fault = any(not fault.mig_uuid for fault in status.faults)
    return has_a_whole_fault or any(decides_readiness(type, status.readiness_gates) for type in false)


def _what_returns_it(gpu: Gpu, action: str) -> list[str]:
    """If the remedy alone does not."""
    status = gpu.status
    clear = _ctl(gpu, "clear")
    sentences = []
    if is_missing(gpu):
        sentences.append(f"If it is gone for good, this removes it: {clear}")
    elif status.faults and action == "CONTACT_SUPPORT":
        sentences.append(f"Once it is mended: {clear}")
    called = (each for each in status.conditions if calls_for_action(each, gpu))
    verdicts = {each.type for each in (*failing_monitors(gpu), *called)} - {READY, NVML_READY, DEGRADED}
    # A gate stays closed without its condition.
    for type in sorted(verdicts - set(status.readiness_gates)):
        sentences.append(f"To overrule {type}: {clear} --condition {type}")
    if action == status.client_action and action not in NO_ACTION:
        command = f"device-ctl clear {gpu.spec.uuid} --action"
        sentences.append(f"A client recommends it. If that no longer holds{_where(gpu)}: {command}")
    return sentences


def _uncordon_command(gpu: Gpu) -> str:
    return f"{_ctl(gpu, 'uncordon')} --as {_RESET_HOLD}"


def _where(gpu: Gpu) -> str:
    return ", on the node" if is_mirrored(gpu) else ""


def _ctl(gpu: Gpu, verb: str) -> str:
    """By UUID, since a missing GPU shares its index with the one that has moved up."""
    reach = f" --cluster --node {gpu.status.hardware.node_name}" if is_mirrored(gpu) else ""
    return f"device-ctl{reach} {verb} {gpu.spec.uuid}"
