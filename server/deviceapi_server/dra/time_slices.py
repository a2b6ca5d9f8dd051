"""Sets the time-slice intervals that claims ask for, and puts the default back when they have ended."""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterable, Mapping

from deviceapi.errors import Unavailable
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.wire.device_v1alpha1 import PreparedClaim
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.driver.interface import TIME_SLICE_INTERVALS, DriverError
from deviceapi_server.system.triggers import Trigger
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
_DEFAULT = TIME_SLICE_INTERVALS[0]
_HUNG_SECONDS = 60.0
_CATCH_UP_SECONDS = 10.0  # With Prepare's other waits, this stays within the kubelet's 45 s.


class TimeSlices:
    """Reconciles each GPU's interval with its prepared claims. Of those that share a GPU, the shortest wins.

    A failure fails a check and is retried. It fails no Prepare, since the pod could never be given another device.
    """

    def __init__(
        self,
        wiring: Wiring,
        claims: Callable[[], Iterable[PreparedClaim]],
        changed_earlier: Mapping[str, str],
        is_paused: Callable[[], bool],
    ) -> None:
        self._wiring = wiring
        self._claims = claims
        self._is_paused = is_paused
        self.changed = dict(changed_earlier)
        """The GPUs that may not have the default interval. It is stored first, so that no crash forgets one."""
        self._confirmed: dict[str, str] = {}
        self._errors = LogOnce(log)
        self.trigger = Trigger(wiring.clock)

    @property
    def problem(self) -> str:
        return self._errors.text

    async def catch_up(self) -> None:
        """Waits until the intervals have been set or have failed, but not for a hung driver."""
        if self._outdated():
            self.trigger.fire()
            await self.trigger.wait_until_idle(_CATCH_UP_SECONDS)

    async def run(self) -> None:
        with Worker("time slices") as worker:
            while True:
                errors = []
                for uuid, interval in self._outdated().items():
                    try:
                        await self._set(worker, uuid, interval)
                    except (DriverError, Unavailable) as error:
                        errors.append(f"cannot set the time-slice interval of {uuid} to {interval}: {error}")
                self._errors.update(errors)
                await self.trigger.wait(RETRY_SECONDS if self._outdated() else None)

    def _outdated(self) -> dict[str, str]:
        """Returns the wanted interval of each GPU that is not known to have it."""
        devices = [device for claim in self._claims() for device in claim.devices]
        devices = [device for device in devices if device.time_slice_interval and not device.admin_access]
        devices.sort(key=lambda device: TIME_SLICE_INTERVALS.index(device.time_slice_interval), reverse=True)
        wanted = dict.fromkeys(self.changed, _DEFAULT) | {each.gpu_uuid: each.time_slice_interval for each in devices}
        return {uuid: interval for uuid, interval in wanted.items() if interval != self._confirmed.get(uuid)}

    async def _set(self, worker: Worker, uuid: str, interval: str) -> None:
        inventory = self._wiring.inventory
        self._confirmed.pop(uuid, None)
        if uuid not in inventory.records:
            self.changed.pop(uuid, None)
            return
        # nvidia-smi opens every GPU, which would make a reset or an unload of the driver fail.
        if self._is_paused() or any(record.releases for record in inventory.records.values()):
            raise Unavailable("it is put off while the driver is released or upgraded")
        if interval != _DEFAULT:
            self.changed[uuid] = interval
            await self._wiring.save_gpu_node()
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                await worker.call(functools.partial(self._wiring.set_time_slice, uuid, interval))
        except TimeoutError:
            raise DriverError("nvidia-smi is stuck in the driver; see the kernel's log") from None
        log.info("The time-slice interval of %s is now %s", uuid, interval)
        if interval == _DEFAULT:
            del self.changed[uuid]
        else:
            self._confirmed[uuid] = interval
