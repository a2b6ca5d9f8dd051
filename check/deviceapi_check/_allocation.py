"""Checks that a kubelet can give each GPU to a pod, with GDS and GDRCopy."""

from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.internal.vocabulary import READY
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_check._gpus import described, name_of
from deviceapi_check._results import Difference, Result, counted, failed, not_checked, passed
from deviceapi_check._server import ScratchServer
from deviceapi_fake import AdmissionError
from deviceapi_server.driver.files.specs import device_name

_AUXILIARIES = ("gds", "gdrcopy")


class Device(NamedTuple):
    """A whole GPU or a MIG device."""

    name: str
    uuid: str
    gpu: Gpu


class AllocationCheck:
    """Admits one pod for each device, and remembers what those pods were given for the later checks."""

    def __init__(self, server: ScratchServer) -> None:
        self._server = server
        self.granted: dict[str, list[str]] = {}
        """The names of the CDI devices that each pod got, by the UUID of its device."""
        self.devices: list[Device] = []
        """Those that a pod got."""

    async def run(self) -> AsyncIterator[Result]:
        server = self._server
        gpus = described(server.gpus)
        for gpu in gpus:
            if gpu.status.hardware.mig_enabled and not gpu.status.hardware.mig_devices:
                yield not_checked("allocate", f"{name_of(gpu)} is in MIG mode, and has no MIG devices")
        devices = [device for gpu in gpus for device in _devices_of(gpu)]
        await server.wait_until(lambda: all(self._resource_of(device) for device in devices))
        problems = [problem for device in devices if (problem := await self._admit(device))]
        await server.wait_until(lambda: all(map(self._shows_holder, self.devices)))
        problems += [
            Difference(f"the holder of {device.name}", "none", "its pod")
            for device in self.devices
            if not self._shows_holder(device)
        ]
        if problems:
            yield failed("allocate", "a fake kubelet could not give every device to a pod", problems)
        elif devices:
            count = counted(len(devices), "device")
            yield passed("allocate", f"a fake kubelet gave {count} to pods, and the informer shows each holder")
        for name in _AUXILIARIES:
            yield await self._check_auxiliary(name)

    def _resource_of(self, device: Device) -> str | None:
        kubelet = self._server.kubelet
        return next((resource for resource in kubelet.device_lists if device.uuid in kubelet.devices(resource)), None)

    async def _admit(self, device: Device) -> Difference | None:
        resource = self._resource_of(device)
        if resource is None:
            return Difference(device.name, "that it is not offered", "an offer")
        if is_condition_false(device.gpu, READY):
            ready = find_condition(device.gpu, READY) or Condition()
            return Difference(device.name, f"it out of service ({ready.message})", "it in service")
        try:
            admission = await self._server.kubelet.admit(device.uuid.lower(), {resource: 1}, device_ids=[device.uuid])
        except AdmissionError as error:
            return Difference(device.name, f"a refusal ({error})", "a grant")
        wanted = device_name("gpu", device.uuid)
        if wanted not in admission.cdi_devices:
            return Difference(f"the CDI devices of {device.name}", ", ".join(admission.cdi_devices) or "none", wanted)
        self.granted[device.uuid] = admission.cdi_devices
        self.devices.append(device)
        return None

    def _shows_holder(self, device: Device) -> bool:
        holders = (holder for gpu in self._server.gpus for holder in gpu.status.allocations)
        return any((holder.device_id, holder.pod) == (device.uuid, device.uuid.lower()) for holder in holders)

    async def _check_auxiliary(self, name: str) -> Result:
        auxiliary = await self._server.clientset.device_v1alpha1.auxiliary_devices.get(name)
        nodes = auxiliary.status.device_nodes
        if not nodes:
            return not_checked(name, (find_condition(auxiliary, READY) or Condition()).message)
        if not self.devices:
            return not_checked(name, "no pod was admitted")
        wanted = device_name(name, "all")
        lacking = [
            Difference(f"the CDI devices of {device.name}", ", ".join(self.granted[device.uuid]), f"{wanted} too")
            for device in self.devices
            if wanted not in self.granted[device.uuid]
        ]
        if lacking:
            return failed(name, "not every pod got it", lacking)
        return passed(name, f"every pod got {nodes[0]}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""))


def _devices_of(gpu: Gpu) -> Iterator[Device]:
    if not gpu.status.hardware.mig_enabled:
        yield Device(name_of(gpu), gpu.spec.uuid, gpu)
    for mig in gpu.status.hardware.mig_devices:
        yield Device(f"{name_of(gpu)} MIG device {mig.index}", mig.uuid, gpu)
