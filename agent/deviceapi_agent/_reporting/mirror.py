"""Keeps the mirrors, which are the cluster's copies of the node's Gpus and GpuNode, equal to the originals."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterator

from deviceapi.errors import AlreadyExists, ApiError, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.fleet.mirrors import gpu_name, path_of
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._reporting import documents
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.checks import AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, SERVER_DOWN, LocalInformers
from deviceapi_agent._sources.reflector import ReflectorSource
from deviceapi_client import ObjectKey, Result

# A change of Xid counts alone is written once they have stopped changing, and at most once in each interval.
_COUNTS_QUIET_SECONDS = 60.0
_COUNTS_INTERVAL_SECONDS = 600.0
_NOT_FOUND_YET = "NotFound", "the node's server has not found it"

Step = Callable[[], Awaitable[object]]


class Mirror:
    """The reconciler that creates, updates and deletes this node's mirrors."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, checks: AgentChecks) -> None:
        self._checks = checks
        self._local = local
        self._caches = caches
        self._cluster: Cluster = caches.cluster
        self._reflectors: dict[type[Gpu | GpuNode], ReflectorSource] = {Gpu: caches.gpus, GpuNode: caches.gpu_nodes}
        self._statuses: dict[str, tuple[object, Document]] = {}
        self._counts: dict[str, tuple[object, float]] = {}
        self._counts_written_at: dict[str, float] = {}
        self._write_guard = WriteLoopGuard(local.clock)
        self.is_in_sync = False
        """Whether the last reconcile has made every write that was needed."""
        self.on_sync: list[Callable[[], None]] = []
        """These are called whenever `is_in_sync` becomes true."""

    @property
    def is_current(self) -> bool:
        return self.is_in_sync and self._caches.gpus.connected and self._caches.gpu_nodes.connected

    async def __call__(self, _: ObjectKey) -> Result:
        node = self._caches.node()
        is_up = self._local.is_up()
        if is_up is not None:
            try:
                if node is None:  # The garbage collector would at once delete mirrors whose owner is missing.
                    raise NotFound(f"the cluster has no node {self._caches.name!r}; check --node-name")
                await _run_steps(self._steps(node) if is_up else self._steps_with_no_server(node))
            except ApiError:
                self.is_in_sync = False
                raise
            was_in_sync = self.is_in_sync
            self.is_in_sync = True
            if not was_in_sync:
                for callback in self.on_sync:
                    callback()
        return Result(requeue_after=POLL_SECONDS)

    def _steps(self, node: Document) -> Iterator[Step]:
        gpus = {gpu_name(self._caches.name, gpu.metadata.name): gpu for gpu in self._local.gpus.lister.list()}
        for name, gpu in gpus.items():
            # In the GPU Operator's pod the server knows only the host's name, which may differ from the Node's.
            gpu.status.hardware.node_name = self._caches.name
            yield functools.partial(self._sync, name, gpu, node)
        for name in self._caches.gpus.objects.keys() - gpus.keys():
            yield functools.partial(self._remove_mirror, name, server_has_no_gpus=not gpus)
        if gpu_node := self._local.gpu_node():
            yield functools.partial(self._sync, self._caches.name, gpu_node, node)

    def _steps_with_no_server(self, node: Document) -> Iterator[Step]:
        if self._caches.name not in self._caches.gpu_nodes.objects:  # Show a server that has never come up, too.
            yield functools.partial(self._create, self._caches.name, GpuNode(), documents.metadata_of(GpuNode(), node))
        for cls, reflector in self._reflectors.items():
            for name in list(reflector.objects):
                yield functools.partial(self._mark_unknown, cls, name, SERVER_DOWN)

    async def _sync(self, name: str, obj: Gpu | GpuNode, node: Document) -> None:
        reflector = self._reflectors[type(obj)]
        path = path_of(obj._kind, name)
        metadata = documents.metadata_of(obj, node)
        found = reflector.objects.get(name) or await self._create(name, obj, metadata)
        if patch := documents.metadata_patch(found["metadata"], metadata):
            with self._write_guard.writing(f"the metadata of {name}", metadata):
                found = reflector.take(await self._cluster.patch(path, {"metadata": patch}))
        own_checks = self._checks.conditions() if isinstance(obj, GpuNode) else []
        obj.status.conditions += own_checks
        version = obj.metadata.resource_version, own_checks
        if name not in self._statuses or self._statuses[name][0] != version:
            self._statuses[name] = version, documents.status_of(obj, self._caches.namespace)
        _, status = self._statuses[name]
        written = found.get("status", {})
        has_changed = documents.without_volatile_fields(status) != documents.without_volatile_fields(written)
        if self._are_counts_due(name, status, written) or has_changed:
            found = await self._write_status(type(obj), found, status, version)
        answered = {outcome["id"] for outcome in status.get("requests", ())}
        await self._remove_requests(found, lambda request: request["id"] in answered)

    async def _create(self, name: str, obj: Gpu | GpuNode, metadata: Document) -> Document:
        kind = obj._kind
        reflector = self._reflectors[type(obj)]
        new: Document = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata | {"name": name}}
        if isinstance(obj, Gpu):
            new["spec"] = {"uuid": obj.metadata.name, "nodeName": self._caches.name}
        try:
            return reflector.take(await self._cluster.request("POST", path_of(kind), new))
        except AlreadyExists:
            return reflector.take(await self._cluster.get(path_of(kind, name)))

    def _are_counts_due(self, name: str, status: Document, written: Document) -> bool:
        now = self._local.clock.monotonic()
        counts = (status.get("xids"), status.get("sxids"))
        if name not in self._counts or self._counts[name][0] != counts:
            self._counts[name] = counts, now
        _, changed_at = self._counts[name]
        written_at = self._counts_written_at.get(name, -math.inf)
        due_at = max(changed_at + _COUNTS_QUIET_SECONDS, written_at + _COUNTS_INTERVAL_SECONDS)
        is_due = counts != (written.get("xids"), written.get("sxids")) and now >= due_at
        if is_due:
            self._counts_written_at[name] = now
        return is_due

    async def _write_status(
        self, cls: type[Gpu | GpuNode], found: Document, status: Document, source: object
    ) -> Document:
        """Replaces a mirror's status.

        It sends no resource version, so that a new request in the spec causes no conflict.
        """
        path = path_of(cls._kind, found["metadata"]["name"])
        reflector = self._reflectors[cls]
        try:
            with self._write_guard.writing(f"the status of {found['metadata']['name']}", source):
                written = await self._cluster.patch(
                    f"{path}/status", [{"op": "add", "path": "/status", "value": status}]
                )
        except NotFound:
            reflector.drop(found)
            raise
        reflector.take(written)
        if documents.without_volatile_fields(written.get("status", {})) != documents.without_volatile_fields(status):
            raise Invalid(f"the cluster's definition of {cls._kind.name} is older than this agent; apply the new one")
        return written

    async def _remove_requests(self, found: Document, is_done: Callable[[Document], bool]) -> None:
        patch: list[Document] = []
        for index, request in reversed(list(enumerate(found.get("spec", {}).get("requests", ())))):
            if is_done(request):
                patch.append({"op": "test", "path": f"/spec/requests/{index}/id", "value": request["id"]})
                patch.append({"op": "remove", "path": f"/spec/requests/{index}"})
        if patch:
            self._caches.gpus.take(await self._cluster.patch(path_of(Gpu._kind, found["metadata"]["name"]), patch))

    async def _remove_mirror(self, name: str, *, server_has_no_gpus: bool) -> None:
        """Deletes the mirror of a GPU that the server does not have.

        A server that has lost its database has no GPUs until its driver answers. A mirror with a pending request, such
        as a cordon, is kept until then.
        """
        found = self._caches.gpus.objects.get(name)
        if found is None:
            return
        if server_has_no_gpus and any("clear" not in request for request in found["spec"].get("requests", ())):
            await self._mark_unknown(Gpu, name, _NOT_FOUND_YET)
            return
        with contextlib.suppress(NotFound):
            if not found["metadata"].get("deletionTimestamp"):
                await self._cluster.request("DELETE", path_of(Gpu._kind, name))
        if found["metadata"].get("finalizers"):
            await self._mark_unknown(Gpu, name, _NOT_FOUND_YET)
        else:
            self._caches.gpus.drop(found)

    async def _mark_unknown(self, cls: type[Gpu | GpuNode], name: str, reason_and_message: tuple[str, str]) -> None:
        if found := self._reflectors[cls].objects.get(name):
            written = found.get("status", {})
            status = documents.unknown_status(
                cls, written, reason_and_message, self._local.clock.now(), self._caches.namespace
            )
            if status != written:
                await self._write_status(cls, found, status, reason_and_message)


async def _run_steps(steps: Iterator[Step]) -> None:
    """Runs every step and then raises the first error, so that one refused object does not hold up the rest."""
    errors = []
    for step in steps:
        try:
            await step()
        except Unavailable:
            raise
        except ApiError as error:
            errors.append(error)
    if errors:
        raise errors[0]
