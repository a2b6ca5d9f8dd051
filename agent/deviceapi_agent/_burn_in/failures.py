"""Decides whether a failure is the GPU's or the test's.

A GPU that fails goes out of service at once, but gets its action for repair only when that is decided. Meanwhile its
free siblings are tested, until one of them passes.
"""

import logging
from collections.abc import Sequence

from deviceapi.conditions import find_condition
from deviceapi.internal.burn_ins import TEST_SUSPECTED, Cause, Verdict, is_current, last_with
from deviceapi.internal.vocabulary import REPAIR_READY
from deviceapi.v1alpha1 import BurnIn, Gpu
from deviceapi_agent._burn_in.conditions import Conditions, is_at_gate, is_unconfirmed, readiness
from deviceapi_agent._burn_in.fleet import FleetBudget
from deviceapi_agent._burn_in.schedule import ALL_FAILED, Schedule, failed_at

log = logging.getLogger("device-agent")

_MANY_NODES_FAILED = "ManyNodesFailed"
# Where pods hold the others, this many failures and no pass stand for all of the node's GPUs.
_ENOUGH_ALIKE = 3


class Failures:
    """Its methods return whether they have changed a Gpu."""

    def __init__(self, conditions: Conditions, schedule: Schedule, fleet: FleetBudget, test: str) -> None:
        self._conditions = conditions
        self._schedule = schedule
        self._fleet = fleet
        self._test = test

    async def decide(self, gpus: Sequence[Gpu]) -> bool:
        unconfirmed = list(filter(is_unconfirmed, gpus))
        if not unconfirmed:
            return False
        first = min(unconfirmed, key=failed_at)
        alike = [gpu for gpu in gpus if self._has_failed_like(gpu, _failure_of(first), gpus)]
        if any(gpu not in alike for gpu in unconfirmed):
            return await self._confirm(unconfirmed)
        are_enough = len(alike) >= min(max(len(gpus), 2), _ENOUGH_ALIKE)
        # Once enough have failed, no further GPU is risked. One at its gate is out of service anyway.
        untried = (gpu for gpu in gpus if is_at_gate(gpu) or not are_enough)
        if any(self._schedule.can_be_compared(gpu, failed_at(first)) for gpu in untried):
            return False
        if not are_enough:
            return await self._confirm(unconfirmed)
        evidence = f"{len(alike)} GPUs have failed it alike, and none has passed: {_failure_of(first).message}"
        log.warning("The burn-in is suspected, and this node's tests stop: %s", evidence)
        for gpu in filter(_may_be_withdrawn, alike):
            await self._conditions.withdraw_failure(gpu, ALL_FAILED, f"the test is suspected, since {evidence}")
        await self._fleet.count_failure(_failure_of(first).reason)
        return True

    async def end_suspicion_if_over(self, gpus: Sequence[Gpu]) -> bool:
        """Another test, a reboot, a reset or a new driver ends it. A pass ends the node's, and a person the fleet's."""
        has_changed = False
        for gpu in gpus:
            if suspicion := find_condition(gpu, TEST_SUSPECTED):
                failure = _failure_of(gpu)
                is_over = failure.test != self._test or not is_current(failure, gpu.status)
                if suspicion.reason == ALL_FAILED:
                    is_over = is_over or self._has_a_pass_since(gpu, gpus)
                else:
                    is_over = is_over or self._has_a_pass_since(gpu, [gpu]) or await self._fleet.trusts_the_test_again()
                if is_over:
                    await self._conditions.remove(gpu, TEST_SUSPECTED)
                    has_changed = True
        return has_changed

    async def _confirm(self, failed: Sequence[Gpu]) -> bool:
        for gpu in failed:
            if evidence := await self._fleet.count_failure(_failure_of(gpu).reason):
                log.warning("The burn-in is suspected, and the fleet's routine tests stop: %s", evidence)
                await self._conditions.withdraw_failure(
                    gpu, _MANY_NODES_FAILED, f"the test is suspected, since {evidence}"
                )
            else:
                await self._conditions.confirm_failure(gpu)
        return True

    def _has_failed_like(self, gpu: Gpu, failure: BurnIn, gpus: Sequence[Gpu]) -> bool:
        """Earlier failures count too. On a busy node the GPUs come free, and fail, one at a time."""
        own = last_with(gpu.status, Verdict.PASSED, Verdict.FAILED) or BurnIn()
        is_alike = (own.verdict, own.test, own.reason) == (Verdict.FAILED, failure.test, failure.reason)
        return is_alike and not self._has_a_pass_since(gpu, gpus)

    def _has_a_pass_since(self, failed: Gpu, gpus: Sequence[Gpu]) -> bool:
        lasts = (last_with(gpu.status, Verdict.PASSED, Verdict.FAILED) for gpu in gpus)
        passes = (each for each in lasts if each and each.verdict == Verdict.PASSED and each.test == self._test)
        return any(each.begin_time >= failed_at(failed) for each in passes)


def _failure_of(gpu: Gpu) -> BurnIn:
    return last_with(gpu.status, Verdict.FAILED) or BurnIn()


def _may_be_withdrawn(gpu: Gpu) -> bool:
    """A GPU that repair has had a hand in may have a fault of its own."""
    is_repairs = find_condition(gpu, REPAIR_READY) or _failure_of(gpu).cause == Cause.REPAIR
    return readiness(gpu).status == "False" and (is_unconfirmed(gpu) or not is_repairs)
