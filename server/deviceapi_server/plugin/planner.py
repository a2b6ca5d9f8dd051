"""Keeps one consistent plan of what can be allocated, as the GPUs, the node's files and the settings change."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import AUXILIARY_DEVICE_KIND, AuxiliaryDevice, AuxiliaryDeviceStatus, Condition
from deviceapi_server.cdi.node_files import NodeFiles
from deviceapi_server.cdi.root import Root
from deviceapi_server.config.settings import Settings
from deviceapi_server.errors import SetupError
from deviceapi_server.hardware.inventory import Inventory
from deviceapi_server.plugin.offers import KnownGpu, Offer, build_offers, usable_devices
from deviceapi_server.plugin.supplies import Supplies, take_stock, write_specs
from deviceapi_server.publisher import Publisher
from deviceapi_server.sockets import is_served
from deviceapi_server.worker import Worker

log = logging.getLogger(__name__)

# Polled, because the folders themselves come and go with the driver, and a watch on one would go with it.
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    settings: Settings
    files: NodeFiles
    gpus: Sequence[KnownGpu]
    offers: dict[str, Offer]
    supplies: Supplies
    rival: Path | None
    """A socket of ours on which another plugin still serves. Until it goes, its CDI specs are left alone too."""
    fingerprint: object

    @functools.cached_property
    def usable(self) -> set[str]:
        return usable_devices(self.gpus, self.settings)

    @property
    def is_complete(self) -> bool:
        unwritten = any(each.reason == "SpecIncomplete" for each in self.supplies.auxiliaries.values())
        return not (self.rival or self.supplies.gpu_problems or unwritten)


class Planner:
    def __init__(
        self,
        settings: Settings,
        files_for: Callable[[Settings], NodeFiles],
        inventory: Inventory,
        publisher: Publisher,
        worker: Worker,
    ) -> None:
        self._settings, self._files_for, self._inventory = settings, files_for, inventory
        self._publisher, self._worker = publisher, worker
        self._lock = asyncio.Lock()
        self._due = asyncio.Event()
        self._warnings: set[str] = set()
        self._served_before = False
        self.plan: Plan | None = None
        self.on_plan: list[Callable[[], None]] = []
        inventory.on_layout_change.append(self._due.set)

    async def run(self) -> None:
        while True:
            self._due.clear()
            plan = self.plan
            if (
                plan is None
                or not plan.is_complete
                or plan.gpus != self._known_gpus()
                or plan.fingerprint
                != await self._worker.call(functools.partial(_fingerprint, plan.settings, plan.files))
            ):
                await self.refresh()
            await Clock().wait(self._due, _POLL_SECONDS)

    async def refresh(self, new_settings: Settings | None = None) -> None:
        """Raises SetupError, and changes nothing, if the first settings or new ones do not fit the node."""
        async with self._lock:
            settings, gpus, warnings = new_settings or self._settings, self._known_gpus(), []
            strict = new_settings is not None or not self._served_before
            try:
                offers = (
                    build_offers(gpus, settings) if settings.kubelet_socket and self._inventory.known.is_set() else {}
                )
            except SetupError as error:
                if strict or self.plan is None:
                    raise
                offers = self.plan.offers
                warnings.append(f"The GPUs have changed, and new devices are not offered: {error}")
            plan = await self._worker.call(functools.partial(self._make_plan, settings, gpus, offers, strict))
            self._settings, self.plan = settings, plan
            self._served_before |= bool(offers) and not plan.rival
            self._announce(plan)
            self._warn([*warnings, *_doubts(plan)])

    def _known_gpus(self) -> list[KnownGpu]:
        states = self._inventory.gpus.values() if self._inventory.known.is_set() else ()
        gpus = [KnownGpu(state.uuid, state.hardware, state.present) for state in states]
        return sorted(gpus, key=lambda gpu: (gpu.hardware.index, gpu.uuid))

    def _make_plan(self, settings: Settings, gpus: list[KnownGpu], offers: dict[str, Offer], strict: bool) -> Plan:
        files = self._files_for(settings)
        fingerprint, supplies = _fingerprint(settings, files), take_stock(settings, files)
        if strict and offers and settings.imex_required and len(supplies.imex_channels) < len(settings.imex_channels):
            raise SetupError(
                "the required IMEX channel /dev/nvidia-caps-imex-channels/channel0 does not exist; create it, "
                "or turn --imex-required off"
            )
        rival = None
        if settings.kubelet_socket and not self._served_before:
            rival = next(filter(is_served, (offer.socket(settings.kubelet_socket) for offer in offers.values())), None)
        if offers and settings.uses_cdi and not rival:
            write_specs(settings, files, gpus, supplies)
        return Plan(settings, files, gpus, offers, supplies, rival, fingerprint)

    def _announce(self, plan: Plan) -> None:
        for state in self._inventory.gpus.values():
            if state.cdi_problem != (problem := plan.supplies.gpu_problems.get(state.uuid, "")):
                state.cdi_problem = problem
                self._inventory.changed(state)
        for listener in self.on_plan:
            listener()
        for name in plan.supplies.auxiliaries:
            self._publisher.publish(AUXILIARY_DEVICE_KIND, name, functools.partial(_fill_auxiliary, plan, name))

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%s", warning)
        self._warnings = set(warnings)


def _fingerprint(settings: Settings, files: NodeFiles) -> object:
    return files.fingerprint(), settings.uses_cdi and Root(Path("/"), "/").names(settings.cdi_root)


def _doubts(plan: Plan) -> list[str]:
    settings, supplies, doubts = plan.settings, plan.supplies, []
    if plan.rival:
        doubts.append(f"Another device plugin serves {plan.rival}; waiting until it is removed from this node")
    for name in (*settings.bundled_auxiliaries, *settings.auxiliary_resources):
        if problem := supplies.auxiliaries[name].problem:
            doubts.append(f"{name} is enabled, but {problem}")
    doubts += [
        f"IMEX channel {each} does not exist yet"
        for each in settings.imex_channels
        if each not in supplies.imex_channels
    ]
    if plan.offers:
        offered = {resource.removesuffix(".shared") for resource in plan.offers}
        doubts += [
            f"sharing names {name}, which this node does not have"
            for name in settings.sharing.replicas
            if name not in offered
        ]
        split = (gpu.hardware for gpu in plan.gpus if gpu.hardware.mig_enabled and settings.mig_strategy != "none")
        doubts += [
            f"GPU {gpu.index} is in MIG mode and has no MIG devices to offer" for gpu in split if not gpu.mig_devices
        ]
    return doubts


def _fill_auxiliary(plan: Plan, name: str, device: AuxiliaryDevice) -> None:
    auxiliary, as_resource = plan.supplies.auxiliaries[name], name in plan.settings.auxiliary_resources
    device.spec.enabled = as_resource or name in plan.settings.bundled_auxiliaries
    device.spec.resource_name = f"nvidia.com/{name}" if as_resource else ""
    ready = Condition(
        type="Ready",
        status="False" if auxiliary.problem else "True",
        reason=auxiliary.reason or "DeviceNodesFound",
        message=auxiliary.problem,
    )
    device.status.CopyFrom(
        AuxiliaryDeviceStatus(conditions=[ready], device_nodes=[node.path for node in auxiliary.edits.nodes])
    )
