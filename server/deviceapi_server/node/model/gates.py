"""Decides which readiness gates a GPU has, and when it must pass them again."""

from collections.abc import Sequence
from typing import NamedTuple

from deviceapi.health import Action, Finding, Source
from deviceapi.internal.burn_ins import REQUESTED, TEST_SUSPECTED, Verdict, is_current
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.vocabulary import BURN_IN_READY, BURN_IN_SLOW
from deviceapi.wire.device_v1alpha1 import Condition, GpuStatus
from deviceapi_server.node.model.devices import has_new_driver
from deviceapi_server.node.model.gpu_record import GpuRecord


class Gates(NamedTuple):
    """The settings `--readiness-gates` and `--burn-in-gate`."""

    named: tuple[str, ...]
    burn_in: bool

    def of(self, old: GpuStatus, new: GpuStatus, record: GpuRecord) -> list[str]:
        """`--burn-in-gate` begins at a GPU's next reboot, reset or new driver, so that turning it on harms no job."""
        is_due = (
            BURN_IN_READY in old.readiness_gates or _was_reset(old, new) or has_new_driver(old.hardware, new.hardware)
        )
        # On a first install, a pod may have got the GPU from another plugin.
        was_in_use_before = (
            record.is_new_here and not record.burn_ins and any(held.container for held in record.allocations)
        )
        is_spared = record.is_excluded or (was_in_use_before and not _has_condition(old))
        return self._with_burn_in(is_due and not is_spared)

    def kept_by(self, old: GpuStatus) -> list[str]:
        """Returns the gates after a client's write, which decides nothing of the above."""
        return self._with_burn_in(BURN_IN_READY in old.readiness_gates)

    def _with_burn_in(self, applies: bool) -> list[str]:
        return list(dict.fromkeys([*self.named, *([BURN_IN_READY] if self.burn_in and applies else [])]))


def conditions_that_stand(old: GpuStatus, new: GpuStatus) -> list[Condition]:
    """Returns the old conditions, without those of the gates that the GPU must pass again."""
    gates = set(new.readiness_gates)
    lapsed_with_the_driver = gates & {BURN_IN_READY} if has_new_driver(old.hardware, new.hardware) else set()
    lapsed = gates if _was_reset(old, new) else lapsed_with_the_driver
    is_gate_gone = BURN_IN_READY in old.readiness_gates and BURN_IN_READY not in gates
    if is_gate_gone:  # The agent may be gone too, and then nothing else would end these.
        lapsed = lapsed | {REQUESTED, BURN_IN_SLOW}
    if is_gate_gone or _was_reset(old, new):
        lapsed = lapsed | {TEST_SUSPECTED}

    def stands(condition: Condition) -> bool:
        if condition.type == BURN_IN_READY and is_gate_gone:
            return condition.status == "False"
        return condition.type not in lapsed or _needs_a_person(condition)

    return list(filter(stands, old.conditions))


def awaits_its_first_test(status: GpuStatus, found: Sequence[Finding]) -> bool:
    """Whether only the gate of burn-in keeps the GPU out, and no test has yet been tried."""
    holds = {(each.source, each.condition) for each in found if each.is_out_of_service}
    has_been_tried = any(is_current(each, status) and each.verdict != Verdict.GAVE_WAY for each in status.burn_ins)
    return holds == {(Source.GATE, BURN_IN_READY)} and not has_been_tried


def _needs_a_person(condition: Condition) -> bool:
    """A fault that comes and goes must not return to service with the next reboot and one lucky pass."""
    is_the_agents = (condition.type, condition.status, condition.writer) == (BURN_IN_READY, "False", EVENT_SOURCE)
    return is_the_agents and condition.recommended_action == Action.CONTACT_SUPPORT


def _was_reset(old: GpuStatus, new: GpuStatus) -> bool:
    """A GPU that is new here counts too."""
    return (old.boot_id, old.last_reset_time) != (new.boot_id, new.last_reset_time)


def _has_condition(status: GpuStatus) -> bool:
    return any(condition.type == BURN_IN_READY for condition in status.conditions)
