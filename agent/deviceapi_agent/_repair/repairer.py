"""The reconciler of automatic repair. It goes over all of the node's GPUs, and works on one of them at a time."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable

from deviceapi.errors import ApiError, NotFound
from deviceapi.health import Scope, Source, findings
from deviceapi.internal.cluster.shares import Fleet
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE, leases_path
from deviceapi.internal.fleet.needs import is_replaced, need_of
from deviceapi.internal.fleet.repairs import BRAKE, DRAINING, PROGRESS, RECOVERING, RETRY, SLOT_LABEL
from deviceapi.internal.vocabulary import REPAIR_READY
from deviceapi.v1alpha1 import Gpu
from deviceapi.wire.device_v1alpha1 import GPU_NODE_KIND
from deviceapi_agent._burn_in.tester import Tester
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._fleet_slot import FleetSlot
from deviceapi_agent._repair.gpu_repair import GpuRepair, RepairStatus
from deviceapi_agent._repair.ledger import Idle, Rebooting, Resetting, ledger_of
from deviceapi_agent._repair.limits.brake import Brake
from deviceapi_agent._repair.limits.fleet import ASK_AGAIN_SECONDS, FleetLimits
from deviceapi_agent._repair.monitors.clearing import Monitors, awaits_monitors
from deviceapi_agent._repair.monitors.pause import MonitorPause
from deviceapi_agent._repair.policy import Mode, Policy
from deviceapi_agent._repair.reboot_request import (
    resume_reboot_request,
    suspend_reboot_request,
    withdraw_reboot_request,
)
from deviceapi_agent._repair.shared_claims import SharedClaims
from deviceapi_agent._repair.steps.context import OtherRepairs, StepContext
from deviceapi_agent._repair.steps.draining import TellPod
from deviceapi_agent._repair.steps.eviction import PodEvictor
from deviceapi_agent._repair.steps.machine import StateMachine
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_agent._sources.reflector import ReflectorSource
from deviceapi_client import GpuClient, ObjectKey, Result

# This is within the 30 s that the kubelet gives a pod to stop.
_LAST_RESET_SECONDS = 20.0


class Repairer:
    """Advances every GPU's repair, and then releases the slot and the reboot request if none needs them."""

    def __init__(
        self,
        local: LocalInformers,
        caches: ClusterCaches,
        gpus: GpuClient,
        policy: Policy,
        *,
        runner: CommandRunner,
        tester: Tester,
        tell_pod: TellPod,
    ) -> None:
        self._local = local
        self._gpus = gpus
        self._policy = policy
        self._runner = runner
        self._has_a_test = tester.has_a_test
        self._is_stopping = False
        self.brake_reflector = ReflectorSource(
            caches.cluster, leases_path(caches.namespace), f"metadata.name={BRAKE}", caches.error_log
        )
        if policy.mode is Mode.ON:
            caches.reflectors.append(self.brake_reflector)
        fleet = Fleet(GPU_NODE_KIND)
        self.brake = Brake(caches, self.brake_reflector, policy, fleet)
        slot = FleetSlot(caches, policy.max_concurrent_repairs, fleet, prefix=BRAKE, label=SLOT_LABEL)
        self.brake_reflector.add_event_handler(
            on_add=self._obey_brake, on_update=self._obey_brake, on_delete=self._obey_brake
        )
        self._limits = FleetLimits(caches, self.brake, slot, is_on=policy.mode is Mode.ON)
        self._cluster = caches.cluster
        self.monitor_pause = MonitorPause(caches)
        monitors = Monitors(caches, self.monitor_pause)
        context = StepContext(caches.cluster, self._limits, runner, policy, caches.node, monitors, tester)
        self.shared_claims = SharedClaims(caches)
        self._machine = StateMachine(context, PodEvictor(caches, self.shared_claims), tell_pod)
        self.step_counts = Counter[str]()
        """How often each step was entered and each event recorded, for the metrics."""

    async def __call__(self, _: ObjectKey) -> Result | None:
        try:
            return await self._reconcile()
        except ApiError:
            # A node whose server or disk keeps failing must not keep other nodes from their repairs.
            if self._policy.mode is Mode.ON and not self._has_a_running_command():
                await self._limits.rest()
            raise

    def _obey_brake(self, *_: object) -> None:
        """This needs no answer from the node's server, which a reconcile does."""
        if self.brake.stops:
            withdraw_reboot_request(self._policy.reboot_sentinel)

    def _has_a_running_command(self) -> bool:
        ids = (ledger_of(gpu).command_id for gpu in self._local.gpus.lister.list())
        return any(self._runner.outcome(id).is_running for id in ids if id)

    async def _reconcile(self) -> Result | None:
        statuses = []
        delays = []
        repairs = []
        if any(map(self._needs_attention, self._local.gpus.lister.list())):
            # The cache may lag behind the last reconcile or the kubelet, so act only on what the server says.
            listed = await self._gpus.list(field_selector="status.discovered=true")
            self._limits.node_cordon = _node_cordon(listed.items)
            repairs = [GpuRepair(gpu, self._gpus, self.step_counts, self._cluster.now) for gpu in listed.items]
            for repair in repairs:
                repair.is_replaced = is_replaced(repair.gpu, listed.items)
                repair.has_a_test = self._has_a_test
            statuses = await self._advance(sorted(repairs, key=_priority, reverse=True))
            delays = [status.requeue_after for status in statuses if status.requeue_after]
            delays += [ASK_AGAIN_SECONDS for repair in repairs if repair.ledger.unreported_failures]
        self.monitor_pause.set_needed(any(map(self._needs_monitors_paused, repairs)))
        if self._policy.mode is not Mode.OFF and not any(status.wants_reboot for status in statuses):
            withdraw_reboot_request(self._policy.reboot_sentinel)
        if self._policy.mode is Mode.ON and not any(status.is_busy for status in statuses):
            await self._limits.rest()
        return Result(requeue_after=min(delays, default=None))

    def resume_reboot_request(self) -> None:
        """Asks again for the reboot that the last agent suspended. It needs no server, which a hung driver may stop."""
        is_cordoned = self._local.gpus.has_synced and _node_cordon(self._local.gpus.lister.list())
        if self.brake.is_followed and not (self.brake.stops or is_cordoned or self._is_stopping):
            resume_reboot_request(self._policy.reboot_sentinel)

    def suspend_reboot_request(self) -> None:
        """Call it as the agent stops, so that no request outlasts an uninstall."""
        self._is_stopping = True
        if self._policy.mode is Mode.ON:
            suspend_reboot_request(self._policy.reboot_sentinel)

    async def wait_for_running_reset(self) -> None:
        """Delays the agent's shutdown, since the end of its container would kill the reset."""
        gpus = self._local.gpus.lister.list() if self._local.gpus.has_synced else []
        states = [ledger_of(gpu).state for gpu in gpus]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_RESET_SECONDS):
                for command_id in (state.command_id for state in states if isinstance(state, Resetting)):
                    while self._runner.outcome(command_id).is_running:  # noqa: ASYNC110 (it may not be our child)
                        await asyncio.sleep(0.1)

    async def _advance(self, repairs: list[GpuRepair]) -> list[RepairStatus]:
        """Advances each in turn. An error on one GPU holds up the others only if its repair is under way."""
        statuses = []
        errors = []
        why_busy = ""
        for repair in repairs:
            if any(release.writer != EVENT_SOURCE for release in repair.gpu.status.releases):
                why_busy = f"someone has released the driver for {repair.title}"
        for repair in repairs:
            others = OtherRepairs(why_busy, awaits_reboot=any(map(_asks_for_a_reboot, repairs)))
            try:
                status = await self._machine.advance(repair, others)
                statuses += [status] if status else []
                is_busy = status is not None and status.is_busy
            except NotFound:  # A person has removed the GPU.
                continue
            except ApiError as error:
                errors.append(error)
                is_busy = not isinstance(repair.ledger.state, Idle)
            why_busy = f"the node is busy with {repair.title}" if is_busy else why_busy
        if errors:
            raise errors[0]
        return statuses

    def _needs_monitors_paused(self, repair: GpuRepair) -> bool:
        is_about_to_reset = awaits_monitors(repair, self._cluster.now()) and not self._limits.why_stopped()
        # A monitor that started before the MIG devices were made would not see them.
        is_making_the_layout = repair.ledger.owes_mig_devices and repair.shown_step == RECOVERING
        return is_about_to_reset or is_making_the_layout or isinstance(repair.ledger.state, Resetting)

    def _needs_attention(self, gpu: Gpu) -> bool:
        ledger = ledger_of(gpu)
        return bool(
            (self._policy.mode is not Mode.OFF and need_of(gpu))
            or any(condition.type in (PROGRESS, REPAIR_READY, RETRY) for condition in gpu.status.conditions)
            or any(release.writer == EVENT_SOURCE for release in gpu.status.releases)
            or not isinstance(ledger.state, Idle)
            or ledger.owes_burn_in
            or ledger.mig_layout
            or ledger.shared_reboot
            or ledger.unreported_failures
        )


def _node_cordon(gpus: Iterable[Gpu]) -> str:
    cordons = (
        each for gpu in gpus for each in findings(gpu) if each.source is Source.CORDON and each.scope is Scope.NODE
    )
    return next((cordon.message or cordon.reason for cordon in cordons if cordon.is_out_of_service), "")


def _asks_for_a_reboot(repair: GpuRepair) -> bool:
    ledger = repair.ledger
    return isinstance(ledger.state, Rebooting) and ledger.attempts[-1].boot_id == repair.gpu.status.boot_id


def _priority(repair: GpuRepair) -> tuple[bool, ...]:
    """Ranks a repair that is under way highest, then one for a fault, and then one for a warning."""
    need = need_of(repair.gpu)
    return (
        bool(repair.ledger.command_id),
        repair.shown_step in (DRAINING, RECOVERING),
        isinstance(repair.ledger.state, Rebooting),
        not isinstance(repair.ledger.state, Idle),
        need is not None and need.is_urgent,
    )
