"""Tells a person what to do about a GPU or a network port, for `describe`."""

from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.health import Action, Severity, Source, findings
from deviceapi.internal.fleet.mirrors import NODE_SILENT, SERVER_DOWN, node_of
from deviceapi.internal.fleet.needs import Remedy, is_missing, need_of, resets_only_with_its_peers
from deviceapi.internal.fleet.repairs import (
    DRAIN_TIMED_OUT,
    DRY_RUN,
    NEEDS_PERSON,
    PROGRESS,
    REBOOT_REQUESTED,
    STILL_WAITING,
    WAITING,
    WAITING_FOR_IDLE,
)
from deviceapi.internal.fleet.summaries import action_of
from deviceapi.internal.vocabulary import (
    BURN_IN_READY,
    BURN_IN_SLOW,
    DEGRADED,
    NIC_READY,
    NIC_WARNING,
    NODE_CORDON,
    NODE_READY,
    READY,
    REPEATED_FAULTS,
    SERVER_CONDITIONS,
    UNREACHABLE,
    cordon_type,
)
from deviceapi.v1alpha1 import Condition, Gpu, Nic

_INSTRUCTIONS: dict[str, str] = {
    Action.COMPONENT_RESET: (
        "{free_it} and turn persistence mode off meanwhile, then{where}: "
        "device-ctl release {uuid} -- nvidia-smi --gpu-reset -i {uuid}"
    ),
    Action.RESTART_BM: "drain the node and reboot it",
    Action.RESTART_VM: "drain the node and restart its virtual machine",
    Action.CONTACT_SUPPORT: "read its events and the kernel's log",
}
_SILENCES = {NODE_SILENT: "its node's agent has stopped reporting", SERVER_DOWN: "its node's server does not answer"}
_ON_THE_NODE = ", on the node"
_RESET_CORDON = "reset"
"""The cordon that is advised for a reset has this name, so that later advice can tell it from one that must stay."""


def action_with_advice(gpu: Gpu) -> str:
    """Returns the GPU's recommended action, followed by the commands that carry it out."""
    action = action_of(gpu)
    if not gpu.status.discovered:
        return action
    sentences = _advice(gpu, action)
    if is_condition_false(gpu, cordon_type(_RESET_CORDON)):
        when = "Last" if sentences else "it needs no reset any more, so lift its cordon"
        sentences.append(f"{when}: {_uncordon_command(gpu)}")
    advice = ". ".join(sentences)
    if silence := silence_of(gpu):
        may_reboot = ", unless it is rebooting" if _repair_progress(gpu).reason == REBOOT_REQUESTED else ""
        advice = f"{silence}, so look at the node first{may_reboot}" + (advice and f". Once it is back: {advice}")
    return ": ".join(filter(None, (action, advice)))


def how_to_reach_the_node(advice: str, mirror: Gpu | Nic) -> str:
    """Returns how to run the commands that `advice` wants run on the mirror's node, or an empty string if none."""
    if _ON_THE_NODE not in advice:
        return ""
    selectors = f"-l device.nvidia.com/component=server --field-selector spec.nodeName={_node_of(mirror)}"
    return f"kubectl exec -n NAMESPACE POD -- COMMAND, with the pod from: kubectl get pods -A {selectors}"


def nic_advice(nic: Nic) -> str:
    """Returns what to do about a port's problems, or an empty string if it has none."""
    if silence := silence_of(nic):
        return f"{silence}, so look at the node first"
    if not nic.status.problems:
        return ""
    return (
        "have its cable, card and switch port checked. The problem ends by itself once the port is well. "
        f"If it is this way on purpose{_where(nic)}: device-ctl accept-nic {nic.status.device}"
    )


def silence_of(mirror: Gpu | Nic) -> str:
    """Returns why a mirror may be out of date, or an empty string if it is current."""
    return _SILENCES.get((find_condition(mirror, READY) or Condition()).reason, "")


def _node_of(obj: Gpu | Nic) -> str:
    """Returns a mirror's node. An object that was read on its own node has none in its name."""
    return node_of(obj._kind, obj.metadata.name)


def _repair_progress(gpu: Gpu) -> Condition:
    return find_condition(gpu, PROGRESS) or Condition()


def _advice(gpu: Gpu, action: str) -> list[str]:
    repair = _repair_progress(gpu)
    retry = _command(gpu, "repair retry")
    if repair.reason == WAITING and is_condition_false(gpu, NODE_CORDON):
        return [f"repair waits until the node's maintenance ends: {_node_command(gpu, 'uncordon --all')}"]
    if repair.reason == WAITING_FOR_IDLE and not gpu.status.allocations:
        return ["no pod holds it, and repair waits until you have seen to what its message names"]
    if repair.reason == WAITING_FOR_IDLE and not _takes_no_new_pods(gpu):
        return _behind_a_cordon(gpu, "leave it to repair, which resets it once no pod holds it")
    if repair.reason not in ("", DRY_RUN, NEEDS_PERSON):
        return [f"leave it to repair, which is at the step {repair.reason}"]
    if repair.detail == STILL_WAITING:
        return ["repair goes on by itself once it can, so see to what its message says that it waits for"]
    if repair.detail == DRAIN_TIMED_OUT:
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
    sentences = _instructions(gpu, action) + _overrides(gpu, action) + _about_the_node(gpu)
    if any(finding.reason == UNREACHABLE for finding in findings(gpu)):
        sentences.append(
            "it returns by itself once the driver answers. Read the kernel's log, and reboot if that lasts"
        )
    need = need_of(gpu)
    repair_can_act = need is not None and need.remedy is not Remedy.PERSON
    if repair.reason == NEEDS_PERSON and (repair_can_act or is_condition_false(gpu, BURN_IN_READY)):
        sentences.append(f"To let repair try again instead: {retry}")
    return sentences


def _instructions(gpu: Gpu, action: str) -> list[str]:
    if action not in _INSTRUCTIONS:
        return []
    if action == Action.COMPONENT_RESET and resets_only_with_its_peers(gpu):
        return [f"it can be reset only together with its NVLink peers, so {_INSTRUCTIONS[Action.RESTART_BM]}"]
    found = findings(gpu)
    may_finish = any(each.is_out_of_service and each.calls_for_action for each in found) and not any(
        each.affects_running_pods for each in found
    )
    free_it = "let its pods finish," if may_finish else "end its pods"
    instruction = _INSTRUCTIONS[action].format(free_it=free_it, uuid=gpu.spec.uuid, where=_where(gpu))
    if action == Action.COMPONENT_RESET and not _takes_no_new_pods(gpu):
        return _behind_a_cordon(gpu, instruction)
    return [instruction]


def _behind_a_cordon(gpu: Gpu, instruction: str) -> list[str]:
    return [
        f"it may still take new pods, so first: {_command(gpu, 'cordon')} --as {_RESET_CORDON}",
        f"Next, {instruction}",
        f"Last: {_uncordon_command(gpu)}",
    ]


def _takes_no_new_pods(gpu: Gpu) -> bool:
    """Whether the GPU and all of its MIG devices will stay out of service. Some holds may end at any time."""
    passing = (Source.RELEASE, Source.GATE, Source.NIC)
    return any(each.is_out_of_service and not each.mig_uuid and each.source not in passing for each in findings(gpu))


def _overrides(gpu: Gpu, action: str) -> list[str]:
    """Returns the commands that put the GPU back in service, where the action alone does not."""
    status = gpu.status
    clear = _command(gpu, "clear")
    sentences = []
    if is_missing(gpu):
        sentences.append(f"If it is gone for good, this removes it: {clear}")
    elif any(fault.reason == REPEATED_FAULTS for fault in status.faults):
        sentences.append(f"For its vendor{_where(gpu)}: device-ctl bundle {gpu.spec.uuid}")
        sentences.append(f"To keep it instead, have it reset if another fault stands, and then: {clear}")
    elif status.faults:
        if action == Action.CONTACT_SUPPORT:
            sentences.append(f"For its vendor{_where(gpu)}: device-ctl bundle {gpu.spec.uuid}")
        if all(fault.source == Source.CHECK for fault in status.faults):
            mended = "is mended and " if action == Action.CONTACT_SUPPORT else ""
            sentences.append(f"It returns by itself once it {mended}passes its checks")
        elif action == Action.CONTACT_SUPPORT:
            sentences.append(f"Once it is mended: {clear}")
    types = {each.condition for each in findings(gpu) if each.severity is Severity.FAULT or each.calls_for_action}
    # The server's own conditions cannot be removed, and a gate stays closed without its condition.
    for type in sorted(types - {"", BURN_IN_READY, BURN_IN_SLOW, *SERVER_CONDITIONS, *status.readiness_gates}):
        sentences.append(f"To overrule {type}: {clear} --condition {type}")
    if types & {BURN_IN_READY, BURN_IN_SLOW} and status.burn_ins:
        sentences.append(f"To test it again: {_command(gpu, 'burn-in')}")
    if BURN_IN_READY in types and (status.burn_ins or BURN_IN_READY not in status.readiness_gates):
        sentences.append(f"To overrule its burn-in: {_command(gpu, 'burn-in')} --waive")
    if action == status.client_action and action not in ("", Action.NONE):
        command = f"device-ctl clear {gpu.spec.uuid} --action"
        sentences.append(f"A client recommends it. If that no longer holds{_where(gpu)}: {command}")
    return sentences


def _about_the_node(gpu: Gpu) -> list[str]:
    sentences = []
    if is_condition_false(gpu, NODE_CORDON):
        sentences.append(f"Its whole node is cordoned. To end that: {_node_command(gpu, 'uncordon --all')}")
    if is_condition_false(gpu, NODE_READY):
        sentences.append(f"To overrule a condition of its node: {_node_command(gpu, 'clear --all --condition TYPE')}")
    if is_condition_false(gpu, NIC_READY):
        sentences.append(f"It returns by itself once its network port is mended: {_node_command(gpu, 'get nics')}")
    elif (find_condition(gpu, DEGRADED) or Condition()).detail == NIC_WARNING:
        sentences.append(f"A warning is about a network port: {_node_command(gpu, 'get nics --degraded')}")
    return sentences


def _uncordon_command(gpu: Gpu) -> str:
    return f"{_command(gpu, 'uncordon')} --as {_RESET_CORDON}"


def _where(obj: Gpu | Nic) -> str:
    return _ON_THE_NODE if _node_of(obj) else ""


def _command(gpu: Gpu, verb: str) -> str:
    """Names the GPU by its UUID, since a missing GPU shares its index with the one that has moved up."""
    return _node_command(gpu, f"{verb} {gpu.spec.uuid}")


def _node_command(gpu: Gpu, arguments: str) -> str:
    reach = f" --cluster --node {node}" if (node := _node_of(gpu)) else ""
    return f"device-ctl{reach} {arguments}"
