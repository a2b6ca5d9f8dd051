"""The checks of a GPU's vitals, and the delays after which a failing check begins and ceases to count."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import NamedTuple

from deviceapi.health import Action
from deviceapi.wire.device_v1alpha1 import CheckState, Hardware, Vitals
from deviceapi_server.config.checks import CheckRule


class Verdict(NamedTuple):
    """The result of one check at one moment."""

    problem: str
    """Empty for a pass."""
    is_final: bool = False
    """Waiting cannot cure the problem, so it counts at once."""


_PASS = Verdict("")


class Surroundings(NamedTuple):
    """What the checks of one GPU need to know of the node's other GPUs."""

    has_split_peer: bool = False
    """A GPU that is, or may be, at the other end of its NVLinks is in MIG mode, which turns those off."""
    sibling_pcie_width: int = 0
    """The most lanes that a GPU of the same model has had. Like the next, it is 0 if there is nothing to compare."""
    sibling_nvlinks: int = 0


class Check(NamedTuple):
    """One row of the table. The config file says by its name whether it warns or is a fault."""

    name: str
    reason: str
    action: Action
    judge: Callable[[Vitals, Hardware, Surroundings], Verdict | None]
    """Returns None if the GPU does not report what the check needs."""
    spares_running_pods: bool = False


def _remap_failed(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.remap_failed:
        return Verdict("a row of memory could not be remapped")
    return _PASS if vitals.HasField("remap_failed") else None


def _sram_threshold(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.sram_threshold_exceeded:
        return Verdict("its SRAM has had more uncorrectable errors than NVIDIA allows, which is a ground for a return")
    return _PASS if vitals.HasField("sram_threshold_exceeded") else None


def _unrepairable_memory(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.unrepairable_memory:
        return Verdict("some of its memory cannot be repaired, which is a ground for a return")
    return _PASS if vitals.HasField("unrepairable_memory") else None


def _remap_pending(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.remap_pending or vitals.retirement_pending:
        return Verdict(f"a {'row remap' if vitals.remap_pending else 'page retirement'} waits for a reset")
    return _PASS if vitals.HasField("remap_pending") or vitals.HasField("retirement_pending") else None


def _uncorrectable_ecc(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.uncorrectable_ecc_errors:
        return Verdict("its memory has had uncorrectable errors since the last reset")
    has_no_ecc = vitals.HasField("ecc_enabled") and not vitals.ecc_enabled
    return _PASS if vitals.HasField("uncorrectable_ecc_errors") or has_no_ecc else None


def _slowdown(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.thermal_slowdown:
        return Verdict("the hardware is slowing it down, because it is too hot")
    if vitals.power_brake_slowdown:
        return Verdict("the hardware is slowing it down, because the power supply asks for that")
    return _PASS if vitals.HasField("thermal_slowdown") or vitals.HasField("power_brake_slowdown") else None


def _pcie_width(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if not vitals.HasField("pcie_width"):
        return None
    if vitals.pcie_width < vitals.best_pcie_width:
        return Verdict(f"its PCIe link fell from {vitals.best_pcie_width} lanes to {vitals.pcie_width}")
    return _PASS


def _nvlink_down(vitals: Vitals, hardware: Hardware, around: Surroundings) -> Verdict | None:
    if hardware.mig_enabled or around.has_split_peer:  # MIG mode turns NVLink off.
        return _PASS
    if not vitals.HasField("nvlinks_up"):
        return None
    if vitals.nvlinks_up < vitals.best_nvlinks_up:
        return Verdict(f"its NVLinks that are up fell from {vitals.best_nvlinks_up} to {vitals.nvlinks_up}")
    return _PASS


def _fewer_links(vitals: Vitals, hardware: Hardware, around: Surroundings) -> Verdict:
    """Compares the best that each has had, since the two checks above judge what it has lost since."""
    lanes = max(vitals.pcie_width, vitals.best_pcie_width)
    nvlinks = max(vitals.nvlinks_up, vitals.best_nvlinks_up)
    slot_allows_more = not vitals.HasField("max_pcie_width") or lanes < vitals.max_pcie_width
    has_nvlink_on = not (hardware.mig_enabled or around.has_split_peer or vitals.fabric_on_demand)
    problems = []
    if 0 < lanes < around.sibling_pcie_width and slot_allows_more:
        problems.append(f"{lanes} PCIe lanes where a like GPU has {around.sibling_pcie_width}")
    if vitals.HasField("nvlinks_up") and nvlinks < around.sibling_nvlinks and has_nvlink_on:
        problems.append(f"{nvlinks} NVLinks up where a like GPU has {around.sibling_nvlinks}")
    if not problems:
        return _PASS
    return Verdict(f"it has {' and '.join(problems)}; if that is by design, run 'device-ctl accept-links' on it")


def _fabric(vitals: Vitals, hardware: Hardware, _: Surroundings) -> Verdict | None:
    if hardware.mig_enabled or vitals.fabric_state == "Completed":
        return _PASS
    if vitals.fabric_state == "Failed":
        cause = f": {vitals.fabric_error}" if vitals.fabric_error else ""
        return Verdict(f"its registration with the NVLink fabric failed{cause}", is_final=True)
    if vitals.fabric_on_demand:
        return _PASS
    if vitals.fabric_state:
        return Verdict("it is not registered with the NVLink fabric, so CUDA cannot start; see Fabric Manager")
    # A GPU that answers other queries and reports no fabric has none, as after its NVLink was turned off.
    return _PASS if vitals.HasField("max_pcie_width") and "fabric" not in vitals.unreadable else None


_FABRIC_FAILURES = {
    "RouteUnhealthy": "its routes through the NVLink fabric could not be recovered",
    "AccessTimeoutRecovery": "it is recovering from timeouts in the NVLink fabric",
    "IncorrectConfiguration": "its NVLink fabric is configured incorrectly",
}
_FABRIC_WARNINGS = {
    "DegradedBandwidth": "its bandwidth in the NVLink fabric is degraded",
    "RouteRecovery": "its routes through the NVLink fabric are being recovered",
}


def _health_mask(
    meanings: Mapping[str, str], vitals: Vitals, hardware: Hardware, around: Surroundings
) -> Verdict | None:
    if hardware.mig_enabled:
        return _PASS
    if vitals.fabric_state != "Completed":  # The mask is valid only then.
        return _PASS if _fabric(vitals, hardware, around) == _PASS else None
    return Verdict("; ".join(meaning for name, meaning in meanings.items() if name in vitals.fabric_problems))


_fabric_health = functools.partial(_health_mask, _FABRIC_FAILURES)
_fabric_degraded = functools.partial(_health_mask, _FABRIC_WARNINGS)


def _unreadable(vitals: Vitals, _: Hardware, __: Surroundings) -> Verdict | None:
    if vitals.unreadable:
        return Verdict(
            f"the driver fails to give these vitals, so they are not checked: {', '.join(vitals.unreadable)}"
        )
    return _PASS


# fmt: off
CHECKS = (
    #     name                  reason                recommended action
    Check("remapFailed",        "RemapFailed",        Action.CONTACT_SUPPORT, _remap_failed),
    Check("sramThreshold",      "SramThreshold",      Action.CONTACT_SUPPORT, _sram_threshold),
    Check("unrepairableMemory", "UnrepairableMemory", Action.CONTACT_SUPPORT, _unrepairable_memory),
    Check("remapPending",       "RemapPending",       Action.COMPONENT_RESET, _remap_pending),
    Check("uncorrectableEcc",   "UncorrectableEcc",   Action.COMPONENT_RESET, _uncorrectable_ecc),
    Check("slowdown",           "Slowdown",           Action.CONTACT_SUPPORT, _slowdown),
    Check("pcieWidth",          "PcieWidth",          Action.CONTACT_SUPPORT, _pcie_width),
    Check("nvlinkDown",         "NvlinkDown",         Action.CONTACT_SUPPORT, _nvlink_down),
    Check("fewerLinks",         "FewerLinks",         Action.NONE,            _fewer_links),
    Check("fabric",             "Fabric",             Action.CONTACT_SUPPORT, _fabric, spares_running_pods=True),
    Check("fabricHealth",       "FabricHealth",       Action.CONTACT_SUPPORT, _fabric_health, spares_running_pods=True),
    Check("fabricDegraded",     "FabricDegraded",     Action.CONTACT_SUPPORT, _fabric_degraded),
    Check("vitalsUnreadable",   "VitalsUnreadable",   Action.CONTACT_SUPPORT, _unreadable),
)
# fmt: on
CHECK_REASONS = frozenset(check.reason for check in CHECKS)


class Moment(NamedTuple):
    """One instant on both clocks. The time of day is shown, and the monotonic clock is what counts."""

    time: datetime
    monotonic: float


def next_state(
    name: str, state: CheckState | None, verdict: Verdict | None, rule: CheckRule, now: Moment
) -> CheckState | None:
    """Returns None while there is nothing to remember.

    A check that cannot tell ends nothing, and restarts its delay.
    """
    if not (state and state.raised) and not (verdict and verdict.problem):
        return None
    new = CheckState(name=name)
    if state:
        new.CopyFrom(state)
    is_failing = verdict is None or bool(verdict.problem)
    if is_failing != new.failing:
        new.failing = is_failing
        new.monotonic_since = now.monotonic
        new.since.FromDatetime(now.time)
    if verdict is None:
        return new
    is_due = seconds_until_due(new, rule, now.monotonic) <= 0
    if not is_failing:
        return new if new.raised and not is_due else None
    # Once it is raised its message stays, so that a reading which wavers causes no writes.
    if not new.raised:
        new.message = verdict.problem
        new.raised = is_due or verdict.is_final
    return new


def seconds_until_due(state: CheckState, rule: CheckRule, monotonic: float) -> float:
    wait = rule.for_seconds if state.failing else rule.clear_after_seconds
    return round(state.monotonic_since + wait - monotonic, 3)
