"""Passes the GPUs' records on: to the view as verdicts, and to the store as the status of each `Gpu`."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from deviceapi.clock import Clock
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Condition, Gpu
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.gates import Gates
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.gpu_status import FromTheNode, NicEffects, write_record
from deviceapi_server.node.model.lost_state import LostStateHold
from deviceapi_server.node.model.node_conditions import conditions_for_gpus
from deviceapi_server.node.model.publisher import Publisher
from deviceapi_server.node.model.view_builder import ViewBuilder
from deviceapi_server.store.history import Event


class StatusUpdater:
    """Judges and publishes the GPUs for the inventory. It changes no record.

    Whether a GPU is in service is judged on the stored object with its record laid over it. So a client's condition
    counts once it is on disk, and a hardware fault counts at once.
    """

    def __init__(
        self,
        records: Mapping[str, GpuRecord],
        node_conditions: Sequence[Condition],
        *,
        gpus: Objects,
        publisher: Publisher,
        view_builder: ViewBuilder,
        gates: Gates,
        lost_state_hold: LostStateHold,
        clock: Clock,
    ) -> None:
        """`records` is the inventory's own mapping, so it is always current."""
        self._records = records
        self._gpus = gpus
        self._publisher = publisher
        self._view_builder = view_builder
        self._gates = gates
        self._lost_state_hold = lost_state_hold
        self._clock = clock
        self._conditions_for_gpus = conditions_for_gpus(node_conditions)
        self._nic_effects: Mapping[str, NicEffects] = {}
        gpus.subscribe(self._stored_changed)

    def judge(self, uuids: Iterable[str], allocatable: Allocatable | None = None) -> None:
        gpus = [self.as_it_will_be_stored(uuid) for uuid in uuids]
        self._view_builder.show_verdicts(gpus, self._nic_effects, allocatable)

    def publish(self, uuid: str, *, urgent: bool = True) -> None:
        self._publisher.publish(self._gpus, uuid, functools.partial(self._write_into, uuid), urgent=urgent)

    def publish_within(self, seconds: float, uuid: str) -> None:
        self._publisher.publish_within(seconds, self._gpus, uuid, functools.partial(self._write_into, uuid))

    def as_it_will_be_stored(self, uuid: str) -> Gpu:
        gpu = self._gpus.find(ObjectKey(uuid)) or Gpu()
        self._write_into(uuid, gpu)
        return gpu

    def from_the_node(self, uuid: str) -> FromTheNode:
        return FromTheNode(self._conditions_for_gpus, self._nic_effects.get(uuid, NicEffects()))

    def set_node_conditions(self, node_conditions: Sequence[Condition]) -> None:
        earlier = self._conditions_for_gpus
        self._conditions_for_gpus = conditions_for_gpus(node_conditions)
        if self._conditions_for_gpus != earlier:
            self._judge_again(list(self._records))

    def set_nic_effects(self, effects: Mapping[str, NicEffects]) -> None:
        changed = [uuid for uuid in self._records if effects.get(uuid) != self._nic_effects.get(uuid)]
        self._nic_effects = effects
        self._judge_again(changed)

    def _stored_changed(self, event: Event) -> None:
        if event.key.name in self._view_builder.view.verdicts and not event.deleted:
            self.judge([event.key.name])

    def _judge_again(self, uuids: Sequence[str]) -> None:
        """Follows a change of the node that concerns these GPUs. Any that has no verdict yet gets it when probed."""
        if judged := [uuid for uuid in uuids if uuid in self._view_builder.view.verdicts]:
            self.judge(judged)
        for uuid in uuids:
            self.publish(uuid)

    def _write_into(self, uuid: str, gpu: Gpu) -> None:
        self._lost_state_hold.apply_to(gpu)
        write_record(gpu, self._records[uuid], self._gates, self.from_the_node(uuid), self._clock.now())
