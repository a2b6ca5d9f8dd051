"""The binding of the Gpu kind: which fields a client may write, and the verbs that only a Gpu has."""

from collections.abc import Awaitable, Callable

from deviceapi.clock import Clock
from deviceapi.errors import Forbidden, Invalid
from deviceapi.internal.records import Ending
from deviceapi.internal.vocabulary import FROM_THE_NODE, NVML_READY, SERVER_CONDITIONS
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import (
    BurnInOutcome,
    BurnInTerms,
    Condition,
    EventNote,
    Gpu,
    GpuRequest,
    GpuStatus,
    Readings,
    ReleaseOutcome,
    ReleaseTerms,
)
from deviceapi_server.api import conditions
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.writers import current_writer
from deviceapi_server.generated.device_v1alpha1 import GpuBinding
from deviceapi_server.node.health import actions
from deviceapi_server.node.health.readiness import set_conditions
from deviceapi_server.node.kinds import condition_limits
from deviceapi_server.node.kinds.burn_ins import BurnIns
from deviceapi_server.node.kinds.repairs import Repairs
from deviceapi_server.node.kinds.requests import Requests
from deviceapi_server.node.model.gates import Gates
from deviceapi_server.node.model.service import outages

EXTERNAL_NVML_READY = "ExternalNVMLReady"


class GpuRules(GpuBinding):
    """Keeps clients from changing a discovered GPU's facts and verdicts. A Gpu that a client created is plain data."""

    def __init__(
        self,
        repairs: Repairs,
        gates: Gates,
        *,
        clock: Clock,
        burn_ins: BurnIns,
        gpus: Objects,
        take_readings: Callable[[str], Awaitable[Readings]],
        add_note: Callable[[Gpu, EventNote], Awaitable[None]],
    ) -> None:
        self._repairs = repairs
        self._gates = gates
        self._clock = clock
        self._burn_ins = burn_ins
        self._take_readings = take_readings
        self._add_note = add_note
        self._requests = Requests(gpus, self, repairs.clear_fault)

    def admit_create(self, proposed: Gpu) -> None:
        proposed.status.discovered = False

    def admit_update(self, current: Gpu, proposed: Gpu, *, blind: bool) -> None:
        if not current.status.discovered:
            proposed.status.discovered = False
            return
        if proposed.spec.uuid not in ("", current.spec.uuid):
            raise Invalid(f"spec.uuid: a discovered GPU's is {current.spec.uuid}, and cannot change")
        old = current.status
        given = proposed.status
        new = GpuStatus()
        new.CopyFrom(old)
        new.readiness_gates[:] = self._gates.kept_by(old)
        if given.recommended_action != old.recommended_action and (given.recommended_action or not blind):
            actions.set_client_action(new, given.recommended_action)
        servers = [condition for condition in old.conditions if condition.type in SERVER_CONDITIONS]
        set_conditions(new, servers, _merged(old, given) if blind else given.conditions)
        new.recommended_action = actions.recommended_action(new)
        condition_limits.check_counts(old.conditions, new.conditions)
        if old.record.HasField("since"):  # Otherwise the server has yet to make it from the events.
            outages.update(
                old, new, self._clock.now(), outages.ending_by(current_writer.get(), otherwise=Ending.MONITOR)
            )
        proposed.spec.uuid = current.spec.uuid
        proposed.status.CopyFrom(new)

    def admit_condition(self, current: Gpu, type: str) -> None:
        if current.status.discovered and type in FROM_THE_NODE:
            raise Invalid(f"{type} repeats the GpuNode's conditions, so change those, as with 'uncordon --all'")
        if current.status.discovered and type in SERVER_CONDITIONS:
            raise Invalid(
                f"{type} belongs to the server. To take the GPU out of service, set a condition of your own whose type "
                "ends in Ready, such as ThermalReady, to False. To end a hardware fault, call clear_fault"
            )

    def has_room_for(self, current: Gpu, condition: Condition) -> bool:
        """Whether the condition is exempt from the size quotas, so that a full store cannot keep a GPU in service."""
        return current.status.discovered and condition_limits.is_reserved(condition, self._gates.named)

    def admit_delete(self, current: Gpu) -> None:
        if current.status.discovered:
            raise Forbidden(
                f"{current.metadata.name} was discovered on this node, and cannot be deleted. Cordon it to take it out "
                "of service; if it has been removed, call clear_fault"
            )

    async def clear_fault(self, key: ObjectKey, resource_version: str) -> Gpu:
        return await self._repairs.clear_fault(key, resource_version)

    async def add_event(self, key: ObjectKey, resource_version: str, input: EventNote) -> Gpu:
        gpu = self.objects.get(key, resource_version)
        await self._add_note(gpu, input)
        return gpu

    async def obey(self, key: ObjectKey, resource_version: str, input: GpuRequest) -> Gpu:
        if not self.objects.get(key, resource_version).status.discovered:
            raise Invalid(f"{key} is plain data, not a GPU discovered on this node, and takes no requests")
        return await self._requests.obey(key, resource_version, input)

    async def readings(self, key: ObjectKey) -> Readings:
        if not self.objects.get(key).status.discovered:
            raise Invalid(f"{key} is plain data, not a GPU discovered on this node, and has no readings")
        return await self._take_readings(key.name)

    async def begin_release(self, key: ObjectKey, resource_version: str, input: ReleaseTerms) -> Gpu:
        return await self._repairs.begin_release(key, resource_version, input)

    async def end_release(self, key: ObjectKey, resource_version: str, input: ReleaseOutcome) -> Gpu:
        return await self._repairs.end_release(key, resource_version, input)

    async def begin_burn_in(self, key: ObjectKey, resource_version: str, input: BurnInTerms) -> Gpu:
        return await self._burn_ins.begin(key, resource_version, input)

    async def end_burn_in(self, key: ObjectKey, resource_version: str, input: BurnInOutcome) -> Gpu:
        return await self._burn_ins.end(key, resource_version, input)


def _merged(old: GpuStatus, given: GpuStatus) -> list[Condition]:
    """Adds the given conditions to the old.

    A writer that names no version has not seen those, so may not erase them.
    """
    merged = GpuStatus(conditions=old.conditions).conditions
    for condition in GpuStatus(conditions=given.conditions).conditions:
        if condition.type == NVML_READY and not _is_echo(old, given, condition):
            condition.type = EXTERNAL_NVML_READY  # This is the verdict of NVIDIA's NVML sidecar.
        conditions.put(merged, condition)
    return list(merged)


def _is_echo(old: GpuStatus, given: GpuStatus, condition: Condition) -> bool:
    """Whether the writer merely read our NVMLReady and sent it back. Kept as its own, it would outlive the fault."""
    ours = conditions.find(old.conditions, NVML_READY) or Condition()
    same = (condition.status, condition.reason, condition.message) == (ours.status, ours.reason, ours.message)
    return given.discovered or same
