"""The device plugin's top level, which decides the resources to offer and runs an endpoint for each."""

import asyncio
import logging

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope, stop_task
from deviceapi_server.node.kinds.gpu_node import Offered
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins, describe_competitor
from deviceapi_server.plugin.endpoint import Endpoint
from deviceapi_server.plugin.offers import Offer, build_offers, warnings_about
from deviceapi_server.plugin.registrar import Registrar
from deviceapi_server.plugin.resource import OnAllocate, Resource
from deviceapi_server.system.descriptors import retry_on_fd_exhaustion
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Recorder
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)


class DevicePlugin(Part):
    """Offers the allocatable devices to the kubelet, and starts and stops endpoints as resources come and go."""

    def __init__(
        self,
        registrar: Registrar,
        inventory: Inventory,
        competing_plugins: CompetingPlugins,
        recorder: Recorder,
        on_allocate: OnAllocate,
    ) -> None:
        self._registrar = registrar
        self._inventory = inventory
        self._competing_plugins = competing_plugins
        self._recorder = recorder
        self._on_allocate = on_allocate
        self.trigger = Trigger()
        self.resources: dict[str, Resource] = {}
        self.endpoints: dict[str, Endpoint] = {}
        self._offers: dict[str, Offer] = {}
        self._warnings = LogOnce(log)
        self._offer_error = ""
        self._must_register = False
        inventory.subscribe(self._on_view_change)

    def problems(self) -> dict[str, str]:
        allocatable = self._inventory.view.allocatable
        if allocatable and allocatable.competitor:
            return {"kubelet": f"{describe_competitor(allocatable.competitor)}; remove it from this node"}
        if self.endpoints:
            kubelet = "; ".join(endpoint.problem for endpoint in self.endpoints.values() if endpoint.problem)
        elif allocatable and allocatable.excluded and not allocatable.assignments:
            kubelet = ""
        else:
            kubelet = "there are no devices to offer the kubelet; check the driver, and --mig-strategy"
        problems = {"kubelet": kubelet, "offers": self._why_not_all_offered()}
        if wedged := self._registrar.wedged_resources:
            problems["handover"] = (
                f"the kubelet has not let go of an earlier plugin of {', '.join(sorted(wedged))}, and may go on "
                "offering the devices when this one is gone; restart the kubelet"
            )
        return problems

    def offered(self) -> Offered:
        watched = {name for name, endpoint in self.endpoints.items() if not endpoint.problem} & self.resources.keys()
        return Offered(
            [self.resources[name].summary(registered=name in watched) for name in sorted(self.resources)],
            {device.gpu_uuid for name in watched for device in self.resources[name].devices_in_service()},
        )

    def resend_devices(self) -> bool:
        """Sends the kubelet an unchanged device list, to make it checkpoint. Returns whether it was watching any."""
        service = next((endpoint.service for endpoint in self.endpoints.values() if endpoint.service.is_watched), None)
        if service:
            service.resend_devices()
        return service is not None

    @property
    def is_changing(self) -> bool:
        """Whether some endpoint is still to be stopped, started, or watched by the kubelet."""
        watched = {name for name, endpoint in self.endpoints.items() if not endpoint.problem}
        return self._must_register or watched != self.resources.keys()

    def register_again(self) -> None:
        self._must_register = True
        self.trigger.fire()

    async def run(self) -> None:
        running: dict[str, asyncio.Task[None]] = {}
        async with TaskScope() as tasks:
            while True:
                await self.trigger.wait()
                ending = [name for name in running if self._must_register or name not in self.resources]
                self._must_register = False
                self.endpoints = {name: self.endpoints[name] for name in running if name not in ending}
                await asyncio.gather(*(stop_task(running.pop(name)) for name in ending))
                for name in self.resources.keys() - running.keys():
                    self.endpoints[name] = Endpoint(
                        self.resources[name], self._registrar, self._competing_plugins, self._recorder
                    )
                    running[name] = tasks.spawn(retry_on_fd_exhaustion(self.endpoints[name].run), name)

    def _why_not_all_offered(self) -> str:
        view = self._inventory.view
        if view.allocatable is None or view.allocatable.gpus != view.gpus:
            return ""  # The offers are about to be rebuilt for the new GPUs.
        offered = {device.gpu_uuid for resource in self.resources.values() for device in resource.devices_in_service()}
        in_service = [gpu for gpu in view.gpus or () if not view.verdicts[gpu.uuid][gpu.uuid]]
        offered |= view.allocatable.excluded  # An excluded GPU's own conditions explain why it is not offered.
        offered |= {
            assigned.gpu.uuid for assigned in view.allocatable.assignments if assigned.device.uuid in view.withheld
        }
        left_out = [str(gpu.hardware.index) for gpu in in_service if gpu.uuid not in offered]
        if not left_out:
            return self._offer_error and f"the GPUs have changed, and new devices are not offered: {self._offer_error}"
        cause = self._offer_error or "in MIG mode, a GPU needs MIG devices"
        return f"in service, but not offered: GPU {', '.join(left_out)} ({cause})"

    def _on_view_change(self, old: NodeView, new: NodeView) -> None:
        if new.allocatable and new.allocatable is not old.allocatable:
            self._rebuild_offers(new.allocatable)
        for endpoint in self.endpoints.values():
            endpoint.service.devices_changed()

    def _rebuild_offers(self, allocatable: Allocatable) -> None:
        try:
            self._offers = build_offers(allocatable)
            self._offer_error = ""
        except SetupError as error:
            self._offer_error = str(error)
        warnings = (
            [f"The GPUs have changed, and new devices are not offered: {self._offer_error}"]
            if self._offer_error
            else []
        )
        self._warnings.update([*warnings, *warnings_about(allocatable, self._offers)])
        offers = {} if allocatable.competitor else self._offers
        self.resources = {
            name: Resource(offer, allocatable, self._inventory, self._on_allocate) for name, offer in offers.items()
        }
        for name in self.endpoints.keys() & offers.keys():
            if self.resources[name].needs_mps and not self.endpoints[name].resource.needs_mps:
                self._must_register = True  # Restart the endpoint, so that it waits for the MPS daemon.
            else:
                self.endpoints[name].resource = self.resources[name]
        self.trigger.fire()
