"""Keeps the mirrors of the node's Gpus and GpuNode equal to the originals."""

import functools
from collections.abc import Callable, Iterator

from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet import mirror_status
from deviceapi.internal.fleet.mirrors import gpu_name
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_agent._reporting import documents
from deviceapi_agent._reporting.damping import Damping
from deviceapi_agent._reporting.mirror import NOT_FOUND, Content, MirrorWriter, Step, run_steps
from deviceapi_agent._sources.checks import AgentChecks
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS, LocalInformers
from deviceapi_client import ObjectKey, Result


class GpuMirrors:
    """The reconciler of the two kinds that the Lease waits for. Unlike others, they carry requests and our checks."""

    def __init__(self, local: LocalInformers, caches: ClusterCaches, checks: AgentChecks) -> None:
        self._checks = checks
        self._local = local
        self._caches = caches
        self._gpus = MirrorWriter(Gpu, caches.gpus, caches)
        self._gpu_nodes = MirrorWriter(GpuNode, caches.gpu_nodes, caches)
        self._statuses: dict[str, tuple[object, Document]] = {}
        self._damping = Damping(local.clock)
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
                await run_steps(self._steps(node) if is_up else self._steps_with_no_server(node))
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
            yield functools.partial(self._sync_gpu, name, gpu, node)
        for name in self._caches.gpus.objects.keys() - gpus.keys():
            yield functools.partial(self._remove_gpu, name, server_has_no_gpus=not gpus)
        if gpu_node := self._local.gpu_node():
            yield functools.partial(self._sync_gpu_node, gpu_node, node)

    def _steps_with_no_server(self, node: Document) -> Iterator[Step]:
        name = self._caches.name
        if name not in self._caches.gpu_nodes.objects:  # Show a server that has never come up, too.
            yield functools.partial(self._gpu_nodes.create, name, documents.metadata_of(GpuNode(), node), None)
        yield from self._gpus.steps_with_no_server()
        yield from self._gpu_nodes.steps_with_no_server()

    async def _sync_gpu(self, name: str, gpu: Gpu, node: Document) -> None:
        # In the GPU Operator's pod the server knows only the host's name, which may differ from the Node's.
        gpu.status.hardware.node_name = self._caches.name
        status = self._status_of(name, gpu, gpu.metadata.resource_version)
        spec = {"uuid": gpu.metadata.name, "nodeName": self._caches.name}
        content = Content(documents.metadata_of(gpu, node), spec, status)
        is_due = self._damping.is_due(name, status, self._caches.gpus.objects.get(name))
        # Once it is created, the spec belongs to those who make requests.
        found = await self._gpus.sync(name, content, updates_spec=False, is_due=is_due)
        await self._gpus.remove_answered_requests(found)

    async def _sync_gpu_node(self, gpu_node: GpuNode, node: Document) -> None:
        name = self._caches.name
        own_checks = self._checks.conditions()
        gpu_node.status.conditions += own_checks
        status = self._status_of(name, gpu_node, (gpu_node.metadata.resource_version, own_checks))
        is_due = self._damping.is_due(name, status, self._caches.gpu_nodes.objects.get(name))
        content = Content(documents.metadata_of(gpu_node, node), None, status)
        await self._gpu_nodes.remove_answered_requests(await self._gpu_nodes.sync(name, content, is_due=is_due))

    def _status_of(self, name: str, obj: Gpu | GpuNode, version: object) -> Document:
        if name not in self._statuses or self._statuses[name][0] != version:
            self._statuses[name] = version, mirror_status.status_of(obj, self._caches.namespace)
        return self._statuses[name][1]

    async def _remove_gpu(self, name: str, *, server_has_no_gpus: bool) -> None:
        """Deletes the mirror of a GPU that the server does not have.

        A server that has lost its database has no GPUs until its driver answers. A mirror with a pending request, such
        as a cordon, is kept until then.
        """
        requests = self._caches.gpus.objects.get(name, {}).get("spec", {}).get("requests", ())
        if server_has_no_gpus and any("clear" not in request for request in requests):
            await self._gpus.mark_unknown(name, NOT_FOUND)
        else:
            await self._gpus.remove(name)
