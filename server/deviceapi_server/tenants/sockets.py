"""Opens a socket for each allocation, and closes it when its pod has ended."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from deviceapi.internal.runtime.addresses import POD_SOCKET_NAME
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import uninterrupted
from deviceapi.internal.vocabulary import DEVICES_VARIABLE, device_of
from deviceapi.runtime import Kind
from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GPU_NODE_KIND, PreparedClaim
from deviceapi_server.api.socket_quota import TENANT
from deviceapi_server.config.settings import Settings
from deviceapi_server.node.holders.kubelet import Checkpoint, Kubelet
from deviceapi_server.node.holders.tracker import PENDING_SECONDS, POLL_SECONDS, HolderTracker
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.store.history import Event
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.sockets import Identity, identity, listening
from deviceapi_server.system.triggers import Trigger
from deviceapi_server.tenants.access import Access, tenants_folder
from deviceapi_server.tenants.folders import TenantFolders
from deviceapi_server.tenants.private_api import Backend, PrivateApi

log = logging.getLogger(__name__)

# A pod starts even if its socket is late, since a job can do without one.
_OPENING_SECONDS = 2.0


class _Socket:
    """One tenant's API, and the gRPC server that listens for it."""

    def __init__(self, api: PrivateApi, folder: Path, wake: Callable[[], None]) -> None:
        self.api = api
        self._path = folder / POD_SOCKET_NAME
        self._wake = wake
        self._listening = contextlib.AsyncExitStack()
        self._bound: Identity | None = None

    async def ensure_open(self) -> None:
        """Raises OSError or SetupError."""
        if self._bound and identity(self._path) == self._bound:
            return
        await self.close()
        server = await self.api.grpc_server(self._note_overrun)
        self._bound = await self._listening.enter_async_context(listening(server, self._path, 0o666))

    async def close(self) -> None:
        self.api.watches.interrupt()
        self._bound = None
        await self._listening.aclose()

    def _note_overrun(self) -> None:
        """Has the socket opened anew, which drops the connections of a tenant that floods it."""
        self._bound = None
        self._wake()


class TenantSockets(Part):
    """Keeps one socket for each allocation whose pod may be running."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        inventory: Inventory,
        kubelet: Kubelet,
        *,
        holders: HolderTracker,
        claims: Callable[[], Sequence[PreparedClaim]],
    ) -> None:
        self._settings = settings
        self._folders = TenantFolders(tenants_folder(settings))
        self._holders = holders
        self._backend = backend
        self._inventory = inventory
        self._kubelet = kubelet
        self._claims = claims
        self.trigger = Trigger()
        self.may_serve = asyncio.Event()
        """It is set once the stored objects are current, so that no job takes an old verdict for today's."""
        self._sockets: dict[str, _Socket] = {}
        self._just_granted: dict[Access, float] = {}
        self._checkpoint = Checkpoint()
        self._checkpointed: dict[str, Access] = {}
        self._warnings = LogOnce(log)
        for kind in (GPU_KIND, GPU_NODE_KIND):
            backend.store.tables[kind].subscribe(functools.partial(self._follow, kind))

    def problems(self) -> dict[str, str]:
        return {"pod-sockets": self._warnings.text}

    def statistics(self) -> Iterator[Statistic]:
        watchers = sum(socket.api.service.watchers for socket in self._sockets.values())
        yield Statistic("watchers", "Open watches", ("socket",), {(TENANT.socket,): watchers})

    async def grant(self, grant: Grant, device_uuids: Collection[str]) -> None:
        """Adds a new socket to the device plugin's answer."""
        access = Access.new(device_uuids)
        mount = access.mount(self._settings)
        grant.mounts.add(container_path=mount.path, host_path=mount.host_path, read_only=True)
        grant.envs.update(access.variables | {DEVICES_VARIABLE: ",".join(device_uuids)})
        self._just_granted[access] = self._backend.clock.monotonic()
        await self.refresh()

    async def refresh(self) -> None:
        """Returns once the new allocations and claims have their sockets."""
        for access in (*self._just_granted, *self._of_claims()):
            with contextlib.suppress(OSError):  # A CDI mount of a folder that is not there fails the container.
                self._folders.make(self._with_its_gpus(access))
        self.trigger.fire()
        await self.trigger.wait_until_idle(_OPENING_SECONDS)

    async def run(self) -> None:
        await self.may_serve.wait()
        try:
            while True:
                await self._reconcile()
                await self.trigger.wait(POLL_SECONDS)
        finally:
            await uninterrupted(self._close(list(self._sockets)))

    def _follow(self, kind: Kind, change: Event) -> None:
        obj = kind.message.FromString(change.data)
        for socket in self._sockets.values():
            socket.api.follow(kind, change, obj)
        if kind is GPU_KIND:
            self.trigger.fire()

    async def _reconcile(self) -> None:
        is_checkpoint_known = await self._read_checkpoint()
        now = self._backend.clock.monotonic()
        self._just_granted = {
            access: time
            for access, time in self._just_granted.items()
            if access.id not in self._checkpointed and now - time < PENDING_SECONDS
        }
        running = [access for access in self._checkpointed.values() if self._may_be_running(access)]
        accesses = (*running, *self._just_granted, *self._of_unrecorded_claims(), *self._of_claims())
        wanted = {access.id: self._with_its_gpus(access) for access in accesses}
        if is_checkpoint_known:
            self._folders.remove_all_except(wanted.keys() | self._checkpointed.keys())
        problems = {await self._open(access) for access in wanted.values()}
        self._warnings.update(sorted(filter(None, problems)))
        await self._close(self._sockets.keys() - wanted.keys())

    async def _read_checkpoint(self) -> bool:
        """Returns whether it is known which folders the kubelet may still mount."""
        try:
            checkpoint = await self._kubelet.read_checkpoint()
        except ConnectionError:
            return False
        if checkpoint.version and checkpoint is not self._checkpoint:
            self._checkpoint = checkpoint
            found = filter(None, map(Access.of_checkpoint, checkpoint.grants))
            self._checkpointed = {access.id: access for access in found}
        return bool(checkpoint.version or self._settings.dra)

    def _of_claims(self) -> list[Access]:
        return [access for access in map(Access.of_claim, self._claims()) if access.device_uuids]

    def _of_unrecorded_claims(self) -> list[Access]:
        """The kubelet does not prepare a claim again whose record was lost with the database."""
        listed = self._holders.listed_claims
        recorded = {access.claim for access in self._of_claims()}
        unrecorded = [access for access in self._folders.noted.values() if access.claim not in ("", *recorded)]
        return [access for access in unrecorded if listed is None or any(access.claim == key for key, _ in listed)]

    def _with_its_gpus(self, access: Access) -> Access:
        records = self._inventory.records.values()
        found = {record.uuid for record in records if not access.device_uuids.isdisjoint(record.device_uuids)}
        return access._replace(gpu_uuids=self._folders.noted.get(access.id, access).gpu_uuids | found)

    def _may_be_running(self, access: Access) -> bool:
        """The checkpoint keeps an ended pod until the next allocation, so the holders must tell if they can."""
        existing = {uuid for record in self._inventory.records.values() for uuid in record.device_uuids}
        if not access.device_uuids <= existing:
            return True
        for record in self._inventory.records.values():
            if not record.allocations_known and not access.device_uuids.isdisjoint(record.device_uuids):
                return True
            for held in record.allocations:
                if held.pod_uid == access.pod_uid or (not held.pod_uid and device_of(held) in access.device_uuids):
                    return True
        return not self._inventory.is_known

    async def _open(self, access: Access) -> str:
        """Returns what went wrong, or an empty text."""
        if access.id not in self._sockets:
            api = PrivateApi(access, self._backend)
            self._sockets[access.id] = _Socket(api, self._folders.path_of(access), self.trigger.fire)
        socket = self._sockets[access.id]
        socket.api.update(access)
        try:
            self._folders.make(access)
            await socket.ensure_open()
        except (OSError, SetupError) as error:
            return f"a pod has no socket, so its job hears of no fault: {error}"
        return ""

    async def _close(self, ids: Collection[str]) -> None:
        await asyncio.gather(*(self._sockets.pop(id).close() for id in ids))
