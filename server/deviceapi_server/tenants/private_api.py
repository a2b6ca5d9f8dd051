"""The Device API as one tenant has it.

It is the ordinary read path on a small store of its own. So no request, whatever it selects, can reach a neighbour's
object, and no flood can use up a neighbour's quota.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc

from deviceapi.clock import Clock
from deviceapi.errors import Forbidden
from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND, CheckList, EventNote, Gpu, Readings
from deviceapi_server.api.catalog import Catalog
from deviceapi_server.api.service import BeforeCall, Service
from deviceapi_server.api.socket_quota import TENANT, SocketQuota
from deviceapi_server.api.transport import grpc_server
from deviceapi_server.api.watches import Watches
from deviceapi_server.generated.device_v1alpha1 import BINDINGS, GpuBinding
from deviceapi_server.store.history import Event
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Recorder
from deviceapi_server.tenants import views
from deviceapi_server.tenants.access import Access
from deviceapi_server.tenants.reports import Reports


class Backend(NamedTuple):
    """What every tenant's API needs of the server."""

    store: Store
    reports: Reports
    take_readings: Callable[[str], Awaitable[Readings]]
    recorder: Recorder
    clock: Clock
    before_call: BeforeCall | None


class PrivateApi:
    """Keeps one tenant's copies of its Gpus and of the GpuNode, and serves them. Every other kind is empty."""

    def __init__(self, access: Access, backend: Backend) -> None:
        self.access = access
        self._backend = backend
        self._store = Store([binding.kind for binding in BINDINGS], None, None, Recorder())
        self.watches = Watches(self._store)
        self.service = Service(SocketQuota(TENANT), backend.recorder, backend.before_call)
        self._catalog = Catalog(self._store, self.watches, [self.service], backend.clock)
        for binding in BINDINGS:
            rules = _TenantGpuRules(self, backend) if binding.kind is GPU_KIND else binding
            self._catalog.serve(rules, expires_conditions=False)
        self._copy_all()

    def update(self, access: Access) -> None:
        if access != self.access:
            self.access = access
            self._copy_all()

    def follow(self, kind: Kind, change: Event, obj: Any) -> None:
        """Takes a change in the server's store, with its object."""
        self._copy(kind, change.key, None if change.deleted else obj)

    async def grpc_server(self, on_overrun: Callable[[], None]) -> grpc.aio.Server:
        return await grpc_server(self.service, self._catalog, _refuse_checks, on_overrun)

    def _copy_all(self) -> None:
        for kind in (GPU_KIND, GPU_NODE_KIND):
            table = self._backend.store.tables[kind]
            for key in table.sorted_keys:
                self._copy(kind, key, table.get(key))

    def _copy(self, kind: Kind, key: ObjectKey, obj: Any | None) -> None:
        """A GPU stays in view when it or the tenant's MIG device is removed, so that the job learns why."""
        if kind is GPU_NODE_KIND:
            self._store.write_in_memory(kind, key, lambda _: obj and views.node_view(obj))
        elif obj and (key in self._store.tables[kind].objects or views.is_concerned(self.access, obj)):
            self._store.write_in_memory(kind, key, lambda _: views.gpu_view(self.access, obj))


def _refuse_checks() -> CheckList:
    raise Forbidden("a pod's own socket does not show the server's checks; ask on the node")


class _TenantGpuRules(GpuBinding):
    """Each method first gets the tenant's own copy, which raises NotFound for anyone else's GPU."""

    def __init__(self, api: PrivateApi, backend: Backend) -> None:
        self._api = api
        self._backend = backend

    async def add_event(self, key: ObjectKey, resource_version: str, input: EventNote) -> Gpu:
        gpu = self.objects.get(key, resource_version)
        await self._backend.reports.take(self._api.access, gpu, input)
        return gpu

    async def readings(self, key: ObjectKey) -> Readings:
        self.objects.get(key)
        gpu = self._backend.store.tables[GPU_KIND].get(key)
        if gpu is None or not views.is_exclusive(self._api.access, gpu):
            raise Forbidden(f"{key} is not known to be this pod's alone, so its readings could show a neighbour's work")
        return await self._backend.take_readings(key.name)
