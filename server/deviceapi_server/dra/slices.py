"""Publishes the node's devices as ResourceSlices. Each pool has one slice, so that a change is one write."""

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from deviceapi.errors import AlreadyExists, ApiError, Conflict, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_server.dra.node_watch import NodeWatch
from deviceapi_server.dra.offers import TAINT
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

PATH = "/apis/resource.k8s.io/v1/resourceslices"
_BACKOFF_SECONDS = 0.5, 10.0
# A kubelet that restarts deletes the slices, and we restore them at once. These limit how often, so that we do not
# fight another driver that keeps changing them.
_MOST_REPEATS = 8
_REPEAT_SECONDS = 30.0

Wanted = dict[str, list[Document]]
"""The devices that should be published, by pool."""


class Slices:
    """Watches the node's ResourceSlices, and rewrites them whenever they differ from the wanted devices."""

    def __init__(self, cluster: Cluster, node: NodeWatch, wanted: Callable[[], Wanted | None], *, taints: bool) -> None:
        """`wanted` returns None while this server must leave the slices alone."""
        self._cluster = cluster
        self.node = node
        self._wanted = wanted
        self.trigger = Trigger(cluster.clock)
        self.reflector = JsonReflector(
            cluster, PATH, f"spec.nodeName={node.name},spec.driver={DRIVER}", Backoff(*_BACKOFF_SECONDS)
        )
        self.reflector.on_change = lambda _: self.trigger.fire()
        self.reflector.on_connection = self.trigger.fire
        self.uses_taints: bool | None = None if taints else False
        """Whether devices that are out of service are tainted or left out. It is None until a dry run has shown."""
        self.writes = 0
        self._problem = "the ResourceSlices have not been written yet"
        self._errors = LogOnce(log)
        self._written: dict[str, tuple[list[Document], Document]] = {}
        self._repeats = defaultdict[str, deque[float]](lambda: deque(maxlen=_MOST_REPEATS))

    @property
    def problem(self) -> str:
        return self.reflector.problem or self.node.problem or self._problem

    def published(self) -> Iterator[tuple[str, Document]]:
        """Yields the pool and the device, for each device that the cluster lists."""
        for found in self.reflector.objects.values():
            yield from ((found["spec"]["pool"]["name"], device) for device in _devices_in(found["spec"]))

    async def run(self) -> None:
        backoff = Backoff(*_BACKOFF_SECONDS)
        pause = None
        async with TaskScope() as tasks:
            tasks.spawn(self.reflector.run(), "slices")
            while True:
                await self.trigger.wait(pause)
                try:
                    if self.reflector.lists:
                        await self._reconcile()
                    backoff.reset()
                    pause = None
                except ApiError as error:
                    self._problem = f"cannot write the ResourceSlices: {error}"
                    # After the cluster is restored from a backup, the watch is silent. Only a refused write shows that.
                    if isinstance(error, AlreadyExists | Conflict | NotFound):
                        self.reflector.list_again()
                        log.debug("%s", self._problem)
                    else:
                        self._errors.update([self._problem])
                    pause = backoff.next_pause()

    async def _reconcile(self) -> None:
        if self.uses_taints is None:
            self.uses_taints = await self._cluster_keeps_taints()
        wanted = self._wanted()
        if wanted is None:
            return
        for pool, devices in wanted.items():
            await self._reconcile_pool(pool, devices)
        # Any other slices are deleted, such as those of NVIDIA's driver, which ours replaces.
        for name in self.reflector.objects.keys() - set(map(_name_of, wanted)):
            if found := self.reflector.objects.get(name):
                with contextlib.suppress(NotFound):
                    await self._write("DELETE", f"{PATH}/{name}")
                self.reflector.drop(found)
        self._problem = ""
        self._errors.clear()

    async def _reconcile_pool(self, pool: str, devices: list[Document]) -> None:
        name = _name_of(pool)
        objects = self.reflector.objects
        found = objects.get(name)
        # The scheduler ignores all but a pool's newest generation.
        others = [
            other["spec"]["pool"]
            for other in objects.values()
            if other is not found and other["spec"]["pool"]["name"] == pool
        ]
        own_generation = found["spec"]["pool"]["generation"] if found else 1
        generation = max([own_generation, *(other["generation"] + 1 for other in others)])
        spec = self._spec(pool, devices, generation)
        is_a_repeat = name in self._written and self._written[name][0] == devices
        # The API server may normalize a spec, so it is also compared with the response to our last write.
        is_as_written = found and is_a_repeat and not others and found["spec"] == self._written[name][1]
        is_as_wanted = found and found["spec"] | {"devices": _devices_in(found["spec"])} == spec
        # A Node that was deleted and made again has a new UID, and the garbage collector removes the old one's slices.
        owners = self.node.owner_references()
        is_owned = found and (not owners or found["metadata"].get("ownerReferences") == owners)
        if (is_owned and (is_as_written or is_as_wanted)) or not (found or owners):
            return
        if is_a_repeat:
            self._check_for_write_loop(self._repeats[pool])
        if found:
            metadata = found["metadata"] | ({"ownerReferences": owners} if owners else {})
            written = await self._write("PUT", f"{PATH}/{name}", _slice(metadata, spec))
        else:
            written = await self._write("POST", PATH, _slice({"name": name, "ownerReferences": owners}, spec))
        self._written[name] = devices, self.reflector.take(written)["spec"]
        if _taints_in(written["spec"]) != _taints_in(spec):
            log.warning("The cluster has dropped a taint, so devices that are out of service are left out from now on")
            self.uses_taints = False
            self.trigger.fire()

    def _spec(self, pool: str, devices: list[Document], generation: int = 1) -> Document:
        pool_spec = {"name": pool, "generation": generation, "resourceSliceCount": 1}
        return {"driver": DRIVER, "nodeName": self.node.name, "pool": pool_spec, "devices": devices}

    def _check_for_write_loop(self, repeats: deque[float]) -> None:
        now = self._cluster.clock.monotonic()
        if len(repeats) == _MOST_REPEATS and now - repeats[0] < _REPEAT_SECONDS:
            raise Unavailable(f"something keeps changing them; is there another driver {DRIVER} for this node?")
        repeats.append(now)

    async def _write(self, method: str, path: str, body: Document | None = None) -> Document:
        response = await self._cluster.request(method, path, body)
        self.writes += 1
        return response

    async def _cluster_keeps_taints(self) -> bool:
        """Finds out by a dry run whether the cluster keeps device taints.

        Without the feature gate it drops them silently.
        """
        spec = self._spec(self.node.name, [{"name": "trial", "taints": [{"key": TAINT, "effect": "NoSchedule"}]}])
        response = await self._cluster.request(
            "POST", PATH, _slice({"name": f"{_name_of(self.node.name)}-trial"}, spec), query={"dryRun": "All"}
        )
        keeps = bool(_taints_in(response["spec"]))
        if not keeps:
            log.warning("The cluster drops taints of devices, so those that are out of service are left out")
        return keeps


def _name_of(pool: str) -> str:
    node, _, part = pool.partition("/")
    return f"{node}.{part or 'gpu'}.nvidia.com"


def _slice(metadata: Document, spec: Document) -> Document:
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def _devices_in(spec: Document) -> list[Document]:
    """Returns a slice's devices. Kubernetes 1.34 returns an empty list as null, and later versions leave it out."""
    return spec.get("devices") or []


def _taints_in(spec: Document) -> int:
    return sum(len(device.get("taints", ())) for device in _devices_in(spec))
