"""Decides which GPUs are due for a test, and why."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from deviceapi.clock import Clock
from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.health import Action, Source, findings
from deviceapi.internal.burn_ins import REQUESTED, TEST_SUSPECTED, WAIVED, Cause, Verdict, is_current, last_with
from deviceapi.internal.vocabulary import OFFERED, READY, REPAIR_READY
from deviceapi.v1alpha1 import BurnIn, Condition, Event, Gpu
from deviceapi_agent._burn_in.conditions import is_at_gate, is_unconfirmed, readiness
from deviceapi_agent._burn_in.obstacles import may_be_held, why_not_recovered, why_not_testable
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._burn_in.program import HUNG_WITH_PEER
from deviceapi_agent._burn_in.rates import slowness_of

ALL_FAILED = "AllFailedAlike"
"""The reason of the condition that says that this node's own GPUs have made the test suspect."""
REFUSED_SECONDS = 10.0
_ROUTINE_REFUSED_SECONDS = 300.0
# A pod's replacement often follows within seconds, and would only make a routine test give way.
_SETTLING_SECONDS = 60.0
_BEFORE_A_REPEAT = timedelta(minutes=1)
_BETWEEN_REPORTS = timedelta(hours=1)
_FIRST_RETRY = timedelta(seconds=30)
_MOST_DOUBLINGS = 7


class Schedule:
    """Goes by the Gpus' own records, so a restart forgets only how long to wait."""

    def __init__(self, policy: BurnInPolicy, clock: Clock) -> None:
        self._policy = policy
        self._clock = clock
        self._free_since: dict[str, float] = {}
        self._reported_at: dict[str, datetime] = {}
        self._refused_until: dict[str, float] = {}
        self._tries_without_verdict = Counter[str]()

    def note_holders(self, gpu: Gpu) -> None:
        if may_be_held(gpu):
            self._free_since.pop(gpu.spec.uuid, None)
        else:
            self._free_since.setdefault(gpu.spec.uuid, self._clock.monotonic())

    def note_report(self, event: Event) -> None:
        if event.time:
            self._reported_at[event.object_name] = max(event.time, self._reported_at.get(event.object_name, event.time))

    def note_refusal(self, gpu: Gpu, cause: Cause) -> None:
        """A routine test waits longer, since each try costs the cluster a slot's writes."""
        is_pressing = cause in (Cause.GATE, Cause.REQUEST)
        pause = REFUSED_SECONDS if is_pressing else _ROUTINE_REFUSED_SECONDS
        self._refused_until[gpu.spec.uuid] = self._clock.monotonic() + pause

    def note_verdict(self, gpu: Gpu, verdict: str) -> None:
        if verdict == Verdict.NOT_RUN:
            self._tries_without_verdict[gpu.spec.uuid] += 1
        elif verdict != Verdict.GAVE_WAY:
            del self._tries_without_verdict[gpu.spec.uuid]

    def due(self, gpus: Sequence[Gpu]) -> list[tuple[Cause, Gpu]]:
        """Returns the GPUs that can and should be tested now, the most pressing first."""
        is_stopped = any((find_condition(gpu, TEST_SUSPECTED) or Condition()).reason == ALL_FAILED for gpu in gpus)
        found = []
        for gpu in filter(self._can_be_tested, gpus):
            if find_condition(gpu, REQUESTED):
                found.append((Cause.REQUEST, gpu))
            elif not (is_stopped or self._is_left_alone(gpu)) and (cause := self._cause_for(gpu, gpus)):
                found.append((cause, gpu))
        return sorted(found, key=lambda each: (list(Cause).index(each[0]), each[1].status.hardware.index))

    def can_be_compared(self, gpu: Gpu, since: datetime) -> bool:
        """Whether its test could still tell if a sibling's failure at that time was the test's fault."""
        has_been_tried = any(
            each.end_time and each.end_time >= since and each.reason != HUNG_WITH_PEER for each in gpu.status.burn_ins
        )
        is_open = not (has_been_tried or readiness(gpu).status == "False")
        return is_open and self._can_be_tested(gpu) and not self._is_left_alone(gpu)

    def peer_for(self, gpu: Gpu, gpus: Sequence[Gpu]) -> Gpu | None:
        """It is another than last time if possible, so that one slow peer does not make its siblings look slow."""
        if gpu.status.burn_ins and gpu.status.burn_ins[-1].verdict in (Verdict.GAVE_WAY, Verdict.NOT_RUN):
            return None  # The peer may be why the last try came to nothing.
        last_peer = (last_with(gpu.status, Verdict.PASSED) or BurnIn()).peer_uuid
        index = gpu.status.hardware.index
        peers = (
            each
            for each in gpus
            if each.spec.uuid != gpu.spec.uuid and self._can_be_tested(each) and _can_be_a_peer(each)
        )
        return min(
            peers,
            key=lambda each: (each.spec.uuid == last_peer, (each.status.hardware.index - index) % len(gpus)),
            default=None,
        )

    def _can_be_tested(self, gpu: Gpu) -> bool:
        hardware = gpu.status.hardware
        was_just_refused = self._clock.monotonic() < self._refused_until.get(gpu.spec.uuid, -math.inf)
        return not (
            was_just_refused
            or gpu.status.faults
            or gpu.status.running_burn_in
            or (hardware.mig_enabled and not hardware.mig_devices)
            or find_condition(gpu, REPAIR_READY)
            or why_not_testable(gpu)
            or why_not_recovered(gpu)
        )

    def _is_left_alone(self, gpu: Gpu) -> bool:
        """Only a request overrules this. Someone may be working on a GPU that is cordoned or not offered."""
        is_cordoned = any(each.source is Source.CORDON for each in findings(gpu))
        is_excluded = (find_condition(gpu, OFFERED) or Condition()).reason == "Excluded"
        return is_cordoned or is_excluded or bool(find_condition(gpu, TEST_SUSPECTED)) or self._is_backing_off(gpu)

    def _is_backing_off(self, gpu: Gpu) -> bool:
        last = last_with(gpu.status, Verdict.PASSED, Verdict.FAILED, Verdict.NOT_RUN)
        if last is None or last.verdict != Verdict.NOT_RUN or not is_current(last, gpu.status):
            return False
        if last.reason == HUNG_WITH_PEER:
            return False
        doublings = min(max(self._tries_without_verdict[gpu.spec.uuid] - 1, 0), _MOST_DOUBLINGS)
        return self._is_within(last, _FIRST_RETRY * 2**doublings)

    def _cause_for(self, gpu: Gpu, gpus: Sequence[Gpu]) -> Cause | None:
        last = last_with(gpu.status, Verdict.PASSED, Verdict.FAILED)
        is_outdated = last is not None and not is_current(last, gpu.status)
        if readiness(gpu).status == "False":
            needs_a_person = readiness(gpu).recommended_action == Action.CONTACT_SUPPORT
            return Cause.GATE if is_outdated and last.verdict == Verdict.FAILED and not needs_a_person else None
        if is_at_gate(gpu):
            return Cause.GATE
        if any(self.can_be_compared(gpu, failed_at(each)) for each in gpus if is_unconfirmed(each)):
            return Cause.COMPARISON
        return self._routine_cause(gpu, gpus, last) if self._policy.is_on else None

    def _routine_cause(self, gpu: Gpu, gpus: Sequence[Gpu], last: BurnIn | None) -> Cause | None:
        reported_at = self._reported_at.get(gpu.spec.uuid)
        is_reported = reported_at is not None and (last is None or reported_at >= (last.begin_time or reported_at))
        if is_reported and not (last and last.cause == Cause.REPORT and self._is_within(last, _BETWEEN_REPORTS)):
            return Cause.REPORT
        if last is None or not is_current(last, gpu.status):
            return Cause.ROUTINE
        every = self._policy.burn_in_every
        free_for = self._clock.monotonic() - self._free_since.get(gpu.spec.uuid, math.inf)
        if free_for < min(_SETTLING_SECONDS, every or math.inf):
            return None
        may_be_repeated = last.verdict == Verdict.PASSED and last.cause != Cause.SLOW
        if may_be_repeated and not self._is_within(last, _BEFORE_A_REPEAT) and slowness_of(gpu, gpus).once:
            return Cause.SLOW
        # Its failure was set aside with a suspected test, which is trusted again.
        needs_a_verdict = last.verdict == Verdict.FAILED and readiness(gpu).reason != WAIVED
        return (
            Cause.ROUTINE
            if needs_a_verdict or (every and not self._is_within(last, timedelta(seconds=every)))
            else None
        )

    def _is_within(self, burn_in: BurnIn, span: timedelta) -> bool:
        return burn_in.end_time is not None and abs(self._clock.now() - burn_in.end_time) < span


def failed_at(gpu: Gpu) -> datetime:
    failure = last_with(gpu.status, Verdict.FAILED)
    time: datetime | None = failure.end_time if failure else readiness(gpu).last_transition_time
    assert time is not None
    return time


def _can_be_a_peer(gpu: Gpu) -> bool:
    is_in_service = (find_condition(gpu, READY) or Condition()).status == "True"
    return is_in_service and not (gpu.status.hardware.mig_enabled or is_condition_false(gpu, OFFERED))
