"""A pass over the node's GPUs, in which one at most is being repaired."""

import asyncio
import contextlib
from collections import Counter

from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE, leases_path
from deviceapi.internal.fleet.repairs import BRAKE, HOLD, PROGRESS, REBOOT_REQUESTED, RETRY
from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._repair import host
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Step, ledger_of
from deviceapi_agent._repair.limits.brake import Brake
from deviceapi_agent._repair.limits.fleet import ASK_AGAIN_SECONDS, FleetLimits
from deviceapi_agent._repair.limits.slots import RepairSlot
from deviceapi_agent._repair.needs import need_of
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_agent._repair.steps.draining import TellPod
from deviceapi_agent._repair.steps.machine import Node, Steps
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_agent._sources.reflector import JsonReflector
from deviceapi_client import GpuClient, ObjectKey, Result

# Within the 30 s that the kubelet gives a pod to stop.
_LAST_RESET_SECONDS = 20.0


class Repairer:
    def __init__(
        self,
        local: LocalInformers,
        caches: ClusterCaches,
        gpus: GpuClient,
        policy: Policy,
        *,
        jobs: CommandRunner,
        tell_pod: TellPod,
    ) -> None:
        self._local = local
        self._gpus = gpus
        self._policy = policy
        self._jobs = jobs
        self.follower = JsonReflector(
            caches.cluster, leases_path(caches.namespace), f"metadata.name={BRAKE}", caches.error_log
        )
        if policy.mode is Mode.ON:
            caches.followers.append(self.follower)
        self.brake = Brake(caches, self.follower, policy)
        self._fleet = FleetLimits(
            caches, self.brake, RepairSlot(caches, policy.max_concurrent_repairs), is_on=policy.mode is Mode.ON
        )
        self._steps = Steps(caches, self._fleet, jobs, policy, tell_pod)
        self.tally = Counter[str]()
        """How often each step and event has come."""

    async def __call__(self, _: ObjectKey) -> Result | None:
        standings = []
        pauses = []
        if any(map(self._has_business, self._local.gpus.lister.list())):
            # From the server, since a cache may be behind the last pass, or the kubelet.
            cases = [GpuRepair(gpu, self._gpus, self.tally) for gpu in await self._discovered()]
            standings = await self._advance(sorted(cases, key=_precedence))
            pauses = [each.look_again for each in standings if each.look_again]
            pauses += [ASK_AGAIN_SECONDS for case in cases if case.ledger.unreported_failures]
        if self._policy.mode is not Mode.OFF and not any(each.wants_reboot for each in standings):
            host.withdraw_reboot_request(self._policy.reboot_sentinel)
        if self._policy.mode is Mode.ON and not any(each.is_busy for each in standings):
            await self._fleet.rest()
        return Result(requeue_after=min(pauses, default=None))

    async def let_a_reset_end(self) -> None:
        """For an agent that stops, and whose container's end would kill it. The next one learns how it went."""
        ledgers = list(map(ledger_of, self._local.gpus.lister.list())) if self._local.gpus.has_synced else []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_RESET_SECONDS):
                for job in (ledger.job for ledger in ledgers if ledger.step is Step.RESETTING):
                    while self._jobs.outcome(job).is_running:  # noqa: ASYNC110 (it may be an earlier agent's child)
                        await asyncio.sleep(0.1)

    async def _discovered(self) -> list[Gpu]:
        return (await self._gpus.list(field_selector="status.discovered=true")).items

    async def _advance(self, cases: list[GpuRepair]) -> list[RepairStatus]:
        """One GPU that the server refuses does not hold up the rest, unless its repair is under way."""
        standings = []
        errors = []
        node = Node()
        for case in cases:
            if any(each.writer != EVENT_SOURCE for each in case.gpu.status.releases):
                node = Node(f"someone has released the driver for {case.title}")
        for case in cases:
            try:
                if standing := await self._steps.advance(case, node):
                    standings.append(standing)
                is_busy = standing is not None and standing.is_busy
            except NotFound:  # A person has removed it.
                continue
            except ApiError as error:
                errors.append(error)
                is_busy = case.ledger.step is not Step.IDLE
            busy_with = f"the node is busy with {case.title}" if is_busy else node.busy_with
            node = Node(busy_with, node.awaits_reboot or case.shown_step == REBOOT_REQUESTED)
        if errors:
            raise errors[0]
        return standings

    def _has_business(self, gpu: Gpu) -> bool:
        ledger = ledger_of(gpu)
        return bool(
            (self._policy.mode is not Mode.OFF and need_of(gpu))
            or any(each.type in (PROGRESS, HOLD, RETRY) for each in gpu.status.conditions)
            or any(each.writer == EVENT_SOURCE for each in gpu.status.releases)
            or ledger.step is not Step.IDLE
            or ledger.owes_burn_in
            or ledger.unreported_failures
        )


def _precedence(case: GpuRepair) -> tuple[bool, ...]:
    """What is under way comes first, then faults, and then warnings."""
    need = need_of(case.gpu)
    is_under_way = (
        bool(case.ledger.job),
        case.shown_step == "Draining",
        case.ledger.step is Step.REBOOTING,
        case.ledger.step is not Step.IDLE,
    )
    return tuple(not each for each in (*is_under_way, need is not None and need.is_urgent))
