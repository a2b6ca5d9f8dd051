"""The binding of the Nic kind, which clients only read, but for one verb."""

from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Nic
from deviceapi_server.generated.device_v1alpha1 import NicBinding
from deviceapi_server.node.model.nics import Nics
from deviceapi_server.node.monitors.nics import NicMonitor


class NicRules(NicBinding):
    def __init__(self, nics: Nics, monitor: NicMonitor) -> None:
        self._nics = nics
        self._monitor = monitor

    async def accept(self, key: ObjectKey, resource_version: str) -> Nic:
        self.objects.get(key, resource_version)
        await self._monitor.refresh()  # The last poll may be from before the operator pulled the cable.
        return await self._nics.accept(key)
