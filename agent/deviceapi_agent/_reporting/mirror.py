"""Keeps the cluster's copies equal to the node's objects."""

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
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LOOK_SECONDS, SERVER_DOWN, LocalInformers
from deviceapi_agent._sources.reflector import JsonReflector
from deviceapi_client import ObjectKey, Result

# Xids' counts follow once a storm has been over for the first of these, and at most once in the second.
_CALM_SECONDS = 60.0
_COUNTS_SECONDS = 600.0
_NOT_FOUND_YET = "NotFound", "the node's server has not found it"

Step = Callable[[], Awaitable[object]]


class Mirror:
    def __init__(self, local: LocalInformers, caches: ClusterCaches) -> None:
        self._local = local
        self._caches = caches
        self._cluster: Cluster = caches.cluster
        self._followers: dict[type[Gpu | GpuNode], JsonReflector] = {Gpu: caches.gpus, GpuNode: caches.gpu_nodes}
        self._statuses: dict[str, tuple[str, Document]] = {}
        self._counts: dict[str, tuple[object, float]] = {}
        self._counts_written_at: dict[str, float] = {}
        self._write_guard = WriteLoopGuard(local.clock)
        self.has_passed = False
        """Whether its last pass left nothing undone."""
        self.on_pass: list[Callable[[], None]] = []

    @property
    def is_current(self) -> bool:
        return self.has_passed and self._caches.gpus.connected and self._caches.gpu_nodes.connected

    async def __call__(self, _: ObjectKey) -> Result:
        node = self._caches.node()
        is_up = self._local.is_up()
        if is_up is not None:
            try:
                if node is None:  # Whatever it owned would be collected at once.
                    raise NotFound(f"the cluster has no node {self._caches.name!r}; check --node-name")
                await _all_of(self._steps(node) if is_up else self._steps_with_no_server(node))
            except ApiError:
                self.has_passed = False
                raise
            had_passed = self.has_passed
            self.has_passed = True
            for callback in () if had_passed else self.on_pass:
                callback()
        return Result(requeue_after=LOOK_SECONDS)

    def _steps(self, node: Document) -> Iterator[Step]:
        gpus = {gpu_name(self._caches.name, gpu.metadata.name): gpu for gpu in self._local.gpus.lister.list()}
        for name, gpu in gpus.items():
            gpu.status.hardware.node_name = self._caches.name  # In the operator's pod, the server goes by the host's.
            yield functools.partial(self._reflect, name, gpu, node)
        for name in self._caches.gpus.objects.keys() - gpus.keys():
            yield functools.partial(self._retire, name, is_alone=not gpus)
        if gpu_node := self._local.gpu_node():
            yield functools.partial(self._reflect, self._caches.name, gpu_node, node)

    def _steps_with_no_server(self, node: Document) -> Iterator[Step]:
        if self._caches.name not in self._caches.gpu_nodes.objects:  # A server that has never come up must show too.
            yield functools.partial(self._create, self._caches.name, GpuNode(), documents.metadata_of(GpuNode(), node))
        for cls, follower in self._followers.items():
            for name in list(follower.objects):
                yield functools.partial(self._doubt, cls, name, SERVER_DOWN)

    async def _reflect(self, name: str, obj: Gpu | GpuNode, node: Document) -> None:
        follower = self._followers[type(obj)]
        path = path_of(obj._kind, name)
        metadata = documents.metadata_of(obj, node)
        found = follower.objects.get(name) or await self._create(name, obj, metadata)
        if patch := documents.metadata_patch(found["metadata"], metadata):
            with self._write_guard.writing(f"the metadata of {name}", metadata):
                found = follower.take(await self._cluster.patch(path, {"metadata": patch}))
        if self._statuses.get(name, ("",))[0] != (version := obj.metadata.resource_version):
            self._statuses[name] = version, documents.status_of(obj, self._caches.namespace)
        status, written = self._statuses[name][1], found.get("status", {})
        has_news = documents.without_volatile_fields(status) != documents.without_volatile_fields(written)
        if self._are_counts_due(name, status, written) or has_news:
            found = await self._write_status(type(obj), found, status, version)
        answered = {outcome["id"] for outcome in status.get("requests", ())}
        await self._take_out(found, lambda request: request["id"] in answered)

    async def _create(self, name: str, obj: Gpu | GpuNode, metadata: Document) -> Document:
        kind = obj._kind
        follower = self._followers[type(obj)]
        new: Document = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata | {"name": name}}
        if isinstance(obj, Gpu):
            new["spec"] = {"uuid": obj.metadata.name, "nodeName": self._caches.name}
        try:
            return follower.take(await self._cluster.request("POST", path_of(kind), new))
        except AlreadyExists:
            return follower.take(await self._cluster.get(path_of(kind, name)))

    def _are_counts_due(self, name: str, status: Document, written: Document) -> bool:
        now = self._local.clock.monotonic()
        counts = (status.get("xids"), status.get("sxids"))
        if self._counts.get(name, (None,))[0] != counts:
            self._counts[name] = counts, now
        due = max(self._counts[name][1] + _CALM_SECONDS, self._counts_written_at.get(name, -math.inf) + _COUNTS_SECONDS)
        if is_due := counts != (written.get("xids"), written.get("sxids")) and now >= due:
            self._counts_written_at[name] = now
        return is_due

    async def _write_status(
        self, cls: type[Gpu | GpuNode], found: Document, status: Document, source: object
    ) -> Document:
        """Under no version, so that a request which comes meanwhile does not delay it."""
        path = path_of(cls._kind, found["metadata"]["name"])
        follower = self._followers[cls]
        try:
            with self._write_guard.writing(f"the status of {found['metadata']['name']}", source):
                written = await self._cluster.patch(
                    f"{path}/status", [{"op": "add", "path": "/status", "value": status}]
                )
        except NotFound:
            follower.drop(found)
            raise
        follower.take(written)
        if documents.without_volatile_fields(written.get("status", {})) != documents.without_volatile_fields(status):
            raise Invalid(f"the cluster's definition of {cls._kind.name} is older than this agent; apply the new one")
        return written

    async def _take_out(self, found: Document, is_done: Callable[[Document], bool]) -> None:
        patch: list[Document] = []
        for index, request in reversed(list(enumerate(found.get("spec", {}).get("requests", ())))):
            if is_done(request):
                patch.append({"op": "test", "path": f"/spec/requests/{index}/id", "value": request["id"]})
                patch.append({"op": "remove", "path": f"/spec/requests/{index}"})
        if patch:
            self._caches.gpus.take(await self._cluster.patch(path_of(Gpu._kind, found["metadata"]["name"]), patch))

    async def _retire(self, name: str, *, is_alone: bool) -> None:
        """A server that has lost its memory has no GPU until its driver answers. A cordon must wait for that."""
        found = self._caches.gpus.objects.get(name)
        if found is None:
            return
        if is_alone and any("clear" not in request for request in found["spec"].get("requests", ())):
            await self._doubt(Gpu, name, _NOT_FOUND_YET)
            return
        with contextlib.suppress(NotFound):
            if not found["metadata"].get("deletionTimestamp"):
                await self._cluster.request("DELETE", path_of(Gpu._kind, name))
        if found["metadata"].get("finalizers"):
            await self._doubt(Gpu, name, _NOT_FOUND_YET)
        else:
            self._caches.gpus.drop(found)

    async def _doubt(self, cls: type[Gpu | GpuNode], name: str, why: tuple[str, str]) -> None:
        if found := self._followers[cls].objects.get(name):
            written = found.get("status", {})
            status = documents.unknown_status(cls, written, why, self._local.clock.now(), self._caches.namespace)
            if status != written:
                await self._write_status(cls, found, status, why)


async def _all_of(steps: Iterator[Step]) -> None:
    """One object that the cluster refuses does not hold up the rest."""
    refusals = []
    for step in steps:
        try:
            await step()
        except Unavailable:
            raise
        except ApiError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
