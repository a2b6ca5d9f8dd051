"""Keeps the cluster's ResourceSlices as they should be. Each pool has one, so that a change is one write."""

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from deviceapi.errors import AlreadyExists, ApiError, Conflict, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_server.dra.offers import TAINT
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

PATH = "/apis/resource.k8s.io/v1/resourceslices"
_PAUSES = 0.5, 10.0
# A kubelet that restarts deletes them, and that is undone at once. A rival that does so for ever is not raced.
_MOST_REPEATS = 8
_REPEAT_SECONDS = 30.0

Wanted = dict[str, list[Document]]


class Slices:
    def __init__(self, cluster: Cluster, node: str, wanted: Callable[[], Wanted | None], *, taints: bool) -> None:
        """`wanted` returns None while the slices are not ours to touch."""
        self._cluster = cluster
        self._node = node
        self._wanted = wanted
        self.trigger = Trigger(cluster.clock)
        self.follower = JsonReflector(cluster, PATH, f"spec.nodeName={node},spec.driver={DRIVER}", Backoff(*_PAUSES))
        self.follower.on_change = lambda _: self.trigger.fire()
        self.follower.on_connection = self.trigger.fire
        self.uses_taints: bool | None = None if taints else False
        """None until the cluster has been asked."""
        self.writes = 0
        self._problem = "the ResourceSlices have not been written yet"
        self._written: dict[str, tuple[list[Document], Document]] = {}
        self._repeats = defaultdict[str, deque[float]](lambda: deque(maxlen=_MOST_REPEATS))

    @property
    def problem(self) -> str:
        return self.follower.problem or self._problem

    def published(self) -> Iterator[tuple[str, Document]]:
        """Each device that the cluster lists, with its pool."""
        for found in self.follower.objects.values():
            yield from ((found["spec"]["pool"]["name"], each) for each in _devices_in(found["spec"]))

    async def run(self) -> None:
        backoff = Backoff(*_PAUSES)
        pause = None
        async with TaskScope() as tasks:
            tasks.spawn(self.follower.run(), "slices")
            while True:
                await self.trigger.wait(pause)
                try:
                    if self.follower.lists:
                        await self._reconcile()
                    backoff.reset()
                    pause = None
                except ApiError as error:
                    # After a restore of the cluster its watch is silent, and only a refused write shows that.
                    if is_outdated := isinstance(error, AlreadyExists | Conflict | NotFound):
                        self.follower.list_again()
                    problem = f"cannot write the ResourceSlices: {error}"
                    if problem != self._problem:
                        log.log(logging.DEBUG if is_outdated else logging.WARNING, "%s", problem)
                    self._problem = problem
                    pause = backoff.next_pause()

    async def _reconcile(self) -> None:
        if self.uses_taints is None:
            self.uses_taints = await self._keeps_taints()
        wanted = self._wanted()
        if wanted is None:
            return
        for pool, devices in wanted.items():
            await self._keep(pool, devices)
        # Such as those of NVIDIA's driver, which ours replaces.
        for name in self.follower.objects.keys() - set(map(_name_of, wanted)):
            if found := self.follower.objects.get(name):
                with contextlib.suppress(NotFound):
                    await self._write("DELETE", f"{PATH}/{name}")
                self.follower.drop(found)
        self._problem = ""

    async def _keep(self, pool: str, devices: list[Document]) -> None:
        name = _name_of(pool)
        objects = self.follower.objects
        found = objects.get(name)
        # The scheduler ignores all but a pool's newest generation.
        others = [
            each["spec"]["pool"]
            for each in objects.values()
            if each is not found and each["spec"]["pool"]["name"] == pool
        ]
        generation = max(
            [found["spec"]["pool"]["generation"] if found else 1, *(each["generation"] + 1 for each in others)]
        )
        spec = self._spec(pool, devices, generation)
        is_a_repeat = name in self._written and self._written[name][0] == devices
        # The API server may spell it in a way of its own.
        is_as_written = found and is_a_repeat and not others and found["spec"] == self._written[name][1]
        if is_as_written or (found and found["spec"] | {"devices": _devices_in(found["spec"])} == spec):
            return
        if is_a_repeat:
            self._check_no_fight(self._repeats[pool])
        if found:
            written = await self._write("PUT", f"{PATH}/{name}", found | {"spec": spec})
        else:
            written = await self._write(
                "POST", PATH, _slice({"name": name, "ownerReferences": [await self._owner()]}, spec)
            )
        self._written[name] = devices, self.follower.take(written)["spec"]
        if _taints_in(written["spec"]) != _taints_in(spec):
            log.warning("The cluster has dropped a taint, so devices that are out of service are left out from now on")
            self.uses_taints = False
            self.trigger.fire()

    def _spec(self, pool: str, devices: list[Document], generation: int = 1) -> Document:
        pool_spec = {"name": pool, "generation": generation, "resourceSliceCount": 1}
        return {"driver": DRIVER, "nodeName": self._node, "pool": pool_spec, "devices": devices}

    def _check_no_fight(self, repeats: deque[float]) -> None:
        now = self._cluster.clock.monotonic()
        if len(repeats) == _MOST_REPEATS and now - repeats[0] < _REPEAT_SECONDS:
            raise Unavailable(f"something keeps changing them; is there another driver {DRIVER} for this node?")
        repeats.append(now)

    async def _write(self, method: str, path: str, body: Document | None = None) -> Document:
        answer = await self._cluster.request(method, path, body)
        self.writes += 1
        return answer

    async def _keeps_taints(self) -> bool:
        """Without its feature gate, a cluster drops them without a word. So a dry run tries it."""
        spec = self._spec(self._node, [{"name": "trial", "taints": [{"key": TAINT, "effect": "NoSchedule"}]}])
        answer = await self._cluster.request(
            "POST", PATH, _slice({"name": f"{_name_of(self._node)}-trial"}, spec), query={"dryRun": "All"}
        )
        keeps = bool(_taints_in(answer["spec"]))
        if not keeps:
            log.warning("The cluster drops taints of devices, so those that are out of service are left out")
        return keeps

    async def _owner(self) -> Document:
        """A pod's token names its Node, so no right to read Nodes is needed."""
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        answer = await self._cluster.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        if uids := answer["status"]["userInfo"].get("extra", {}).get("authentication.kubernetes.io/node-uid"):
            uid = uids[0]
        else:
            uid = (await self._cluster.get(f"/api/v1/nodes/{self._node}"))["metadata"]["uid"]
        return {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid, "controller": True}


def _name_of(pool: str) -> str:
    node, _, auxiliary = pool.partition("/")
    return f"{node}.{auxiliary or 'gpu'}.nvidia.com"


def _slice(metadata: Document, spec: Document) -> Document:
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def _devices_in(spec: Document) -> list[Document]:
    """Kubernetes 1.34 gives an empty list back as null, and later ones leave it out."""
    return spec.get("devices") or []


def _taints_in(spec: Document) -> int:
    return sum(len(device.get("taints", ())) for device in _devices_in(spec))
