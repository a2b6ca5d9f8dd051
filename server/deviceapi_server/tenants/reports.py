"""Takes tenants' reports of suspect GPUs: limits them, signs them, and has them recorded. They take no GPU out."""

import math
from collections import deque
from collections.abc import Awaitable, Callable

import cachetools

from deviceapi.clock import Clock
from deviceapi.errors import Unavailable
from deviceapi.internal.codec.event_notes import check_report
from deviceapi.wire.device_v1alpha1 import Allocation, EventNote, Gpu, JobReport
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.tenants.access import Access

MOST_REPORTS = 10
REPORT_SECONDS = 600.0
_MOST_TENANTS = 4096

AddReport = Callable[[str, JobReport, str], Awaitable[None]]
"""Records a report. It takes the GPU's name, the report and its message."""


class Reports:
    """Keeps the recent reports of each pod, which all of its containers share."""

    def __init__(self, inventory: Inventory, holders: HolderTracker, add_report: AddReport, clock: Clock) -> None:
        self._inventory = inventory
        self._holders = holders
        self._add_report = add_report
        self._clock = clock
        self._times: cachetools.LRUCache[str, deque[float]] = cachetools.LRUCache(_MOST_TENANTS)

    async def take(self, access: Access, gpu: Gpu, note: EventNote) -> None:
        check_report(note)
        self._count(access.pod_uid or access.id)
        name = gpu.metadata.name
        if not self._holder(access, name).pod:  # A pod can start before the next poll of the kubelet.
            await self._holders.refresh()
        holder = self._holder(access, name)
        await self._add_report(name, JobReport(reason=note.reason, holder=holder), note.message)
        self._inventory.record_job_report(name, holder)

    def _count(self, tenant: str) -> None:
        now = self._clock.monotonic()
        times = self._times.setdefault(tenant, deque(maxlen=MOST_REPORTS))
        if len(times) == MOST_REPORTS and (wait := times[0] + REPORT_SECONDS - now) > 0:
            raise Unavailable(
                f"the limit of {MOST_REPORTS} reports in {REPORT_SECONDS / 60:g} minutes from one pod is reached; "
                f"the next is taken in {math.ceil(wait)} s"
            )
        times.append(now)

    def _holder(self, access: Access, gpu_name: str) -> Allocation:
        """Names as much of the tenant as is certain. A claim that several pods share cannot tell them apart."""
        record = self._inventory.records.get(gpu_name)
        own = [held for held in (record.allocations if record else ()) if access.is_of(held)]
        holder = Allocation(pod_uid=access.pod_uid, container=access.container, claim=access.claim)
        if len({(held.namespace, held.pod) for held in own}) == 1:
            holder.namespace = own[0].namespace
            holder.pod = own[0].pod
            holder.pod_uid = own[0].pod_uid
        return holder
