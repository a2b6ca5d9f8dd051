"""Which containers hold each GPU, from the kubelet's pod-resources socket. It has no watch, so it is polled."""

import asyncio
import logging
from datetime import UTC
from pathlib import Path
from typing import Protocol

import grpc
from google.protobuf.message import DecodeError

from deviceapi._sockets import call_once
from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.hardware.gpu_state import GpuState
from deviceapi_server.hardware.inventory import Inventory

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
_PENDING_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 3.0
# An allocation that the kubelet has not listed by then belonged to a pod that failed admission.
PENDING_SECONDS = 30.0
# Confirmations are not news, so they are stored only this often.
_RECONFIRM_SECONDS = 60.0


class PodSource(Protocol):
    async def __call__(self) -> PodList:
        """Raises ConnectionError if the kubelet does not answer."""


def kubelet_at(socket: Path) -> PodSource:
    async def list_pods() -> PodList:
        if not socket.is_socket():  # noqa: ASYNC240 (one stat of a local file)
            raise ConnectionError(f"there is no socket at {socket}; mount it, or set --pod-resources-socket")
        try:
            return PodList.FromString(await call_once(socket, "/v1.PodResourcesLister/List", b"", _ANSWER_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"{socket} answers {error.code().name}") from None
        except DecodeError:
            raise ConnectionError(f"{socket} is not the kubelet's pod-resources socket") from None

    return list_pods


class Holders:
    def __init__(self, list_pods: PodSource | None, inventory: Inventory, clock: Clock) -> None:
        self._list_pods, self._inventory, self._clock = list_pods, inventory, clock
        self._pending: dict[str, tuple[str, float]] = {}
        self._due = asyncio.Event()
        self._lock = asyncio.Lock()
        self._problem = ""

    def note_allocation(self, gpu_uuid: str, device_id: str) -> None:
        """The device counts as held from now, though the kubelet has not yet said by whom."""
        state, was_idle = self._inventory.gpus[gpu_uuid], not self._pending
        self._pending[device_id] = gpu_uuid, self._clock.monotonic()
        if (unnamed := Allocation(device_id=device_id)) not in state.allocations:
            state.allocations.append(unnamed)
            self._inventory.changed(state, affects_service=False)
        if was_idle:
            self._due.set()

    async def run(self) -> None:
        await self._inventory.known.wait()
        while self._list_pods:
            self._due.clear()
            await self.refresh()
            expects_news = self._pending and not self._problem
            await self._clock.wait(self._due, _PENDING_POLL_SECONDS if expects_news else POLL_SECONDS)

    async def refresh(self) -> None:
        if self._list_pods is None:
            return
        async with self._lock:
            asked_at = self._clock.monotonic()
            try:
                listed = self._by_gpu(await self._list_pods())
            except OSError as error:
                if str(error) != self._problem:
                    log.warning("Who holds the GPUs is unknown: %s", error)
                self._problem = str(error)
                for state in self._inventory.gpus.values():
                    self._update(state, state.allocations, known=False)
                return
            self._problem = ""
            listed_ids = {held.device_id for allocations in listed.values() for held in allocations}
            self._pending = {
                id: (uuid, since)
                for id, (uuid, since) in self._pending.items()
                if since > asked_at or (id not in listed_ids and asked_at - since < PENDING_SECONDS)
            }
            for state in self._inventory.gpus.values():
                unnamed = [Allocation(device_id=id) for id, (uuid, _) in self._pending.items() if uuid == state.uuid]
                self._update(state, self._confirmed(state, listed.get(state.uuid, [])) + unnamed, known=True)

    def _by_gpu(self, pods: PodList) -> dict[str, list[Allocation]]:
        gpus = self._inventory.gpus.values()
        parents = {mig.uuid: state.uuid for state in gpus for mig in state.hardware.mig_devices}
        holds = {
            (pod.namespace, pod.name, container.name, id)
            for pod in pods.pods
            for container in pod.containers
            for devices in container.devices
            if devices.resource_name.startswith("nvidia.com/")
            for id in devices.device_ids
        }
        found: dict[str, list[Allocation]] = {}
        for namespace, pod, container, id in sorted(holds):
            uuid = id.partition("::")[0]
            held = Allocation(namespace=namespace, pod=pod, container=container, device_id=id)
            found.setdefault(parents.get(uuid, uuid), []).append(held)
        return found

    def _confirmed(self, state: GpuState, listed: list[Allocation]) -> list[Allocation]:
        now, before = self._clock.now(), [held for held in state.allocations if held.pod]
        if list(map(_holder, before)) == list(map(_holder, listed)) and all(
            0 <= (now - held.confirmed_time.ToDatetime(UTC)).total_seconds() < _RECONFIRM_SECONDS for held in before
        ):
            return before
        for held in listed:
            held.confirmed_time.FromDatetime(now)
        return listed

    def _update(self, state: GpuState, allocations: list[Allocation], *, known: bool) -> None:
        if (state.allocations, state.allocations_known) != (allocations, known):
            state.allocations, state.allocations_known = allocations, known
            self._inventory.changed(state, affects_service=False)


def _holder(held: Allocation) -> tuple[str, str, str, str]:
    return held.namespace, held.pod, held.container, held.device_id
