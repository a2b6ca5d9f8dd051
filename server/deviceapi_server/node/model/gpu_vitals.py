"""Runs the checks on a GPU's new vitals, and puts their warnings and faults into its record."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from deviceapi.health import Source
from deviceapi.wire.device_v1alpha1 import CheckState, Fault, Vitals
from deviceapi_server.config.checks import FAIL, OFF, WARN, CheckRule
from deviceapi_server.node.health.checks import CHECKS, Check, Moment, Surroundings, next_state, seconds_until_due
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote

# Two checks compare a vital with the best that it has been. These are the names of both fields.
_BESTS = {"pcieWidth": ("pcie_width", "best_pcie_width"), "nvlinkDown": ("nvlinks_up", "best_nvlinks_up")}


def after_vitals(record: GpuRecord, read: Vitals, rules: Mapping[str, CheckRule], now: Moment) -> GpuRecord:
    vitals = _with_bests(read, record.vitals, rules)
    peers = {link.peer_uuid for link in record.hardware.links if link.nvlinks}
    vitals.best_nvlink_peers[:] = sorted(peers.union(record.vitals.best_nvlink_peers))
    states = {}
    faults = record.faults
    for check in CHECKS:
        rule = rules[check.name]
        if record.was_reset_since_vitals:  # A pass after a reset is a cure, and need not be waited out.
            rule = replace(rule, clear_after_seconds=0)
        verdict = check.judge(vitals, record.hardware, record.surroundings)
        earlier = _state_of(check, record)
        if earlier and not record.has_read_vitals and seconds_until_due(earlier, rule, now.monotonic) < 0:
            earlier = earlier if earlier.raised else None  # Its delay ran out while the server was down.
        state = None if rule.action == OFF else next_state(check.name, earlier, verdict, rule, now)
        has_its_fault = any(fault.reason == check.reason for fault in faults)
        if state and rule.action == FAIL and not (state.failing or has_its_fault):
            state = None  # A warning that is ending does not become a fault when the rule changes.
        if state:
            states[check.name] = state
        if state and state.raised and rule.action == FAIL:
            fault = Fault(reason=check.reason, message=state.message, recommended_action=check.action)
            fault.source = Source.CHECK
            fault.spares_running_pods = check.spares_running_pods
            fault.boot_id = record.boot_id
            fault.time.FromDatetime(now.time)
            faults = faults.with_report(fault)
        else:
            faults = faults.without_reason(check.reason)
    return replace(
        record,
        vitals=vitals,
        checks=states,
        faults=faults,
        vital_warnings=warnings_of(states, rules),
        has_read_vitals=True,
        was_reset_since_vitals=record.was_reset_since_vitals and not record.probe.answered,
        vitals_outdated=record.vitals_outdated and not record.probe.answered,
    )


def surroundings_of(record: GpuRecord, others: Sequence[GpuRecord], *, compares_links: bool) -> Surroundings:
    present = [other for other in others if other.is_present]
    split = {other.uuid for other in present if other.hardware.mig_enabled}
    peers = record.vitals.best_nvlink_peers
    # If a peer was split before we first saw the GPU, nothing tells which one it is.
    has_split_peer = bool(split.intersection(peers) if peers else split) and not record.hardware.nvswitch_links
    model = record.hardware.product_name
    siblings = [other.vitals for other in present if compares_links and other.hardware.product_name == model]
    return Surroundings(
        has_split_peer=has_split_peer,
        sibling_pcie_width=max((max(each.pcie_width, each.best_pcie_width) for each in siblings), default=0),
        sibling_nvlinks=max((max(each.nvlinks_up, each.best_nvlinks_up) for each in siblings), default=0),
    )


def warnings_of(states: Mapping[str, CheckState], rules: Mapping[str, CheckRule]) -> tuple[HealthNote, ...]:
    return tuple(
        HealthNote(check.reason, state.message, check.action)
        for check in CHECKS
        if (state := states.get(check.name)) and state.raised and rules[check.name].action == WARN
    )


def failing_checks(record: GpuRecord) -> list[str]:
    """Returns the problems of the checks that keep the GPU out, and that its latest vitals still do not pass."""
    reasons = {fault.reason for fault in record.faults}
    failed = (check for check in CHECKS if check.reason in reasons)
    verdicts = {check.name: check.judge(record.vitals, record.hardware, record.surroundings) for check in failed}
    problems = (each.problem if each else f"the check {name} cannot tell" for name, each in verdicts.items())
    return list(filter(None, problems))


def _state_of(check: Check, record: GpuRecord) -> CheckState | None:
    """Returns the check's state. After a reboot only its fault is left, so the state is rebuilt from that."""
    fault = next((fault for fault in record.faults if fault.reason == check.reason), None)
    if check.name in record.checks or fault is None:
        return record.checks.get(check.name)
    return CheckState(name=check.name, failing=True, raised=True, since=fault.time, message=fault.message)


def _with_bests(read: Vitals, earlier: Vitals, rules: Mapping[str, CheckRule]) -> Vitals:
    """Adds the best values. Turning a check off forgets its best, which is how an operator accepts less."""
    vitals = Vitals()
    vitals.CopyFrom(read)
    for check, (present, best) in _BESTS.items():
        known = [getattr(read, present)] if read.HasField(present) else []
        known += [getattr(earlier, best)] if earlier.HasField(best) else []
        vitals.ClearField(best)
        if known and rules[check].action != OFF:
            setattr(vitals, best, max(known))
    return vitals
