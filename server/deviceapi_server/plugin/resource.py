"""Answers the kubelet's calls for one resource from the node's view, without ever calling the driver."""

from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from deviceapi.errors import FailedPrecondition, Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi.wire.device_v1alpha1 import OfferedResource
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.devices import Device
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.plugin.grants import grant_auxiliary, grant_gpus
from deviceapi_server.plugin.offers import Offer
from deviceapi_server.plugin.replicas import choose_replicas
from deviceapi_server.plugin.topology import Topology


class OnAllocate(NamedTuple):
    """What the rest of the server does about an allocation."""

    note_holder: Callable[[str, str, Sequence[str]], None]
    """It takes a GPU's UUID, the resource name and the granted device IDs."""
    stop_burn_ins: Callable[[Collection[str], str], Awaitable[None]]
    """It takes GPUs' UUIDs and a reason, and returns once each is free of tests or withheld."""
    grant_socket: Callable[[wire.Grant, Sequence[str]], Awaitable[None]] | None
    """It takes one container's grant, which it adds to, and the UUIDs of its devices."""


class Resource:
    """Combines an offer with its devices' current health. An allocation is granted in full or refused in full."""

    def __init__(self, offer: Offer, allocatable: Allocatable, inventory: Inventory, on_allocate: OnAllocate) -> None:
        self.offer = offer
        self.settings = allocatable.settings
        self._allocatable = allocatable
        self._inventory = inventory
        self._on_allocate = on_allocate
        self._ids = dict.fromkeys(offer.ids)

    @property
    def options(self) -> wire.Options:
        return wire.Options(get_preferred_allocation_available=not self.offer.auxiliary)

    @cached_property
    def _topology(self) -> Topology:
        return Topology(self._allocatable.gpus or ())

    def device_list(self) -> wire.DeviceList:
        listed = wire.DeviceList()
        for id in self._ids:
            entry = listed.devices.add(id=id, health="Unhealthy" if self._why_out(id) else "Healthy")
            device = self.offer.devices.get(id)
            if device and device.numa_node is not None:
                entry.topology.nodes.add(id=device.numa_node)
        return listed

    def summary(self, *, registered: bool) -> OfferedResource:
        if self.offer.auxiliary:
            healthy = 0 if self._allocatable.auxiliaries[self.offer.auxiliary].problem else len(self._ids)
        else:
            healthy = sum(self.offer.replicas[device] for device in self.devices_in_service())
        return OfferedResource(name=self.offer.resource, devices=len(self._ids), healthy=healthy, registered=registered)

    @property
    def needs_mps(self) -> bool:
        return self.settings.sharing.mps and bool(self.offer.shared)

    def devices_in_service(self) -> list[Device]:
        return [device for device in self.offer.replicas if not self._inventory.view.why_out(device)]

    def prefer(self, request: wire.PreferenceRequest) -> wire.Selections:
        offer = self.offer
        answer = wire.Selections()
        for choice in request.containers:
            available = choice.available[:]
            required = choice.must_include[:]
            self._check_known([*available, *required])
            if not offer.auxiliary:
                view = self._inventory.view
                available, required = self._with_avoided_last(view.degraded, available, required, choice.size)
                if choice.size == 1:  # For several, the best-linked set matters more than a test.
                    available, required = self._with_avoided_last(view.under_test, available, required, choice.size)
            if offer.auxiliary:
                ids = []
            elif offer.shared or any(device.mig_profile for device in offer.devices.values()):
                ids = choose_replicas(offer, available, required, choice.size, self.settings.allocation_policy)
            else:
                ids = self._topology.choose(available, required, choice.size)
            answer.containers.add(ids=ids)
        return answer

    async def allocate(self, request: wire.Selections) -> wire.Grants:
        """The devices count as held before the first await, so that no release or test begins in between."""
        offer = self.offer
        answer = wire.Grants()
        selections = [selection.ids[:] for selection in request.containers]
        for ids in selections:
            self._check_allocatable(ids)
        granted: dict[str, list[str]] = {}
        for ids in selections:
            if offer.auxiliary:
                grant_auxiliary(answer.containers.add(), self._allocatable, offer.auxiliary)
                continue
            grant_gpus(answer.containers.add(), self._allocatable, offer, [offer.devices[id] for id in ids])
            for id in ids:
                granted.setdefault(offer.devices[id].gpu_uuid, []).append(id)
        for gpu_uuid, ids in granted.items():
            self._on_allocate.note_holder(gpu_uuid, offer.resource, ids)
        if not self._inventory.view.under_test.isdisjoint(granted):
            await self._on_allocate.stop_burn_ins(granted, "a pod needs the GPU")
            for ids in selections:  # The test may have failed, or be stuck.
                self._check_allocatable(ids)
        if self._on_allocate.grant_socket and not offer.auxiliary:
            for grant, ids in zip(answer.containers, selections, strict=True):
                await self._on_allocate.grant_socket(grant, list(dict.fromkeys(offer.devices[id].uuid for id in ids)))
        return answer

    def _with_avoided_last(
        self, gpu_uuids: Container[str], available: list[str], required: list[str], size: int
    ) -> tuple[list[str], list[str]]:
        """Returns `available` and `required`, adjusted so that these GPUs are chosen last.

        If there are enough other devices these are dropped, and otherwise all the others become required.
        """
        others = [id for id in available if self.offer.devices[id].gpu_uuid not in gpu_uuids]
        if len(others) == len(available):
            return available, required
        best = list(dict.fromkeys([*required, *others]))
        return (best, required) if len(best) >= size else (available, best)

    def _why_out(self, id: str) -> str:
        if self.offer.auxiliary:
            return self._allocatable.auxiliaries[self.offer.auxiliary].problem
        return self._inventory.view.why_out(self.offer.devices[id])

    def _check_known(self, ids: Iterable[str]) -> None:
        for id in ids:
            if id not in self._ids:
                raise Invalid(f"unknown device for {self.offer.resource}: {quote(id)}")

    def _check_allocatable(self, ids: list[str]) -> None:
        self._check_known(ids)
        if len(ids) > 1 and any("::" in id for id in ids) and self.settings.sharing.one_per_request:
            raise Invalid(
                f"the maximum request size for shared resources is 1; {len(ids)} {self.offer.resource} were asked for"
            )
        for id in ids:
            if why := self._why_out(id):
                raise FailedPrecondition(f"{id} is out of service: {why}")
