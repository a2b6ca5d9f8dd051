"""Reads what dcgm-exporter's metrics need, at each scrape."""

import asyncio
import functools
from collections.abc import Iterator, Mapping, Sequence

from deviceapi.wire.device_v1alpha1 import Readings
from deviceapi_server.driver.telemetry import Telemetry
from deviceapi_server.node.model.dcgm_statistics import dcgm_statistics
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.node.monitors.vitals import VitalsMonitor
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.worker import Worker

_ANSWER_SECONDS = 3.0


class DcgmMetrics(Part):
    """Asks the driver only when it is scraped, and leaves out whatever the driver does not give in time."""

    def __init__(
        self, node: str, monitor: NvmlMonitor, vitals: VitalsMonitor, worker: Worker, inventory: Inventory
    ) -> None:
        self._node = node
        self._monitor = monitor
        self._vitals = vitals
        self._worker = worker
        self._inventory = inventory
        self._calls: Mapping[str, asyncio.Future[Telemetry | None]] = {}
        self._telemetry: Mapping[str, Telemetry] = {}

    async def before_statistics(self) -> None:
        self._telemetry = await self._read(list(self._inventory.records))

    def statistics(self) -> Iterator[Statistic]:
        for uuid, record in list(self._inventory.records.items()):
            readings = self._vitals.scraped.get(uuid, Readings())
            yield from dcgm_statistics(self._node, record, readings, self._telemetry.get(uuid, Telemetry()))

    async def _read(self, uuids: Sequence[str]) -> dict[str, Telemetry]:
        # No call is queued behind one that hangs, or every scrape would add to the queue.
        if not uuids or self._monitor.is_hung or not all(call.done() for call in self._calls.values()):
            return {}
        self._calls = {uuid: self._worker.call(functools.partial(self._ask_driver, uuid)) for uuid in uuids}
        await asyncio.wait(self._calls.values(), timeout=_ANSWER_SECONDS)
        return {uuid: telemetry for uuid, call in self._calls.items() if call.done() and (telemetry := call.result())}

    def _ask_driver(self, uuid: str) -> Telemetry | None:
        return self._monitor.session.while_open(lambda driver: driver.telemetry(uuid))
