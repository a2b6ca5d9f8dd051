"""The fake cluster's running pods, which tie a Pod in the API server to its devices on a node's kubelet."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from deviceapi.clock import Clock, Timer
from deviceapi.internal.codec.names import check_name, check_namespace
from deviceapi.internal.runtime.arguments import check_text
from deviceapi.internal.runtime.tasks import stop_task
from deviceapi.keys import DEFAULT_NAMESPACE
from deviceapi_fake._cluster_store import GRACE_SECONDS, Change, ClusterStore, Document, Key
from deviceapi_fake._kubelet import Admission, FakeKubelet
from deviceapi_server.node.model.assignments import GPU_RESOURCE


def key_named(plural: str, name: str) -> Key:
    """Reads NAMESPACE/NAME, or a bare name in default."""
    check_text("name", name)
    namespace, _, name = name.rpartition("/")
    check_name(name, "name")
    check_namespace(namespace or DEFAULT_NAMESPACE, "the namespace of name")
    return Key(plural, namespace or DEFAULT_NAMESPACE, name)


def requests_for(
    gpus: int | Sequence[int | str] | Mapping[str, int], uuids: Sequence[str], kubelet: FakeKubelet
) -> tuple[Mapping[str, int], list[str]]:
    """Returns how many devices of each resource a pod asks for, and those of them that are named."""
    if isinstance(gpus, int):
        return {GPU_RESOURCE: gpus} if gpus else {}, []
    if isinstance(gpus, Mapping):
        return gpus, []
    if isinstance(gpus, str) or not all(isinstance(each, str) or each in range(len(uuids)) for each in gpus):
        raise ValueError(f"gpus must be a number, or a list of device IDs or indexes below {len(uuids)}, not {gpus!r}")
    device_ids = [each if isinstance(each, str) else uuids[each] for each in gpus]
    resources = {id: resource for resource in kubelet.device_lists for id in kubelet.devices(resource)}
    return Counter(resources.get(id, GPU_RESOURCE) for id in device_ids), device_ids


@dataclass
class _RunningPod:
    uid: str
    kubelet: FakeKubelet
    shutdown_seconds: float
    shutdown: Timer | None = None


class RunningPods:
    """Does the kubelets' part: it ends a pod that is evicted, deleted or done, frees its devices, and removes it."""

    def __init__(self, store: ClusterStore, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self.pods: dict[Key, _RunningPod] = {}
        self._endings: dict[Key, asyncio.Task[None]] = {}
        store.on_change.append(self._follow)

    async def run(
        self,
        key: Key,
        kubelet: FakeKubelet,
        node: str,
        requests: Mapping[str, int],
        device_ids: Sequence[str],
        metadata: Document,
        shutdown_seconds: float,
    ) -> Admission:
        if key in self._store.objects or key in self.pods:
            raise ValueError(f"there is a pod {key.namespace}/{key.name} already")
        namespace = Key("namespaces", "", key.namespace)
        if namespace not in self._store.objects:
            self._store.create(namespace, {"metadata": {"name": key.namespace}})
        limits = {resource: str(count) for resource, count in requests.items()}
        spec = {
            "nodeName": node,
            "containers": [{"name": "main", "image": "job", "resources": {"limits": limits, "requests": limits}}],
            "terminationGracePeriodSeconds": max(GRACE_SECONDS, round(shutdown_seconds)),
        }
        document = {"metadata": metadata | {"name": key.name}, "spec": spec, "status": {"phase": "Pending"}}
        uid = self._store.create(key, document)["metadata"]["uid"]
        try:
            admission = await kubelet.admit(key.name, requests, namespace=key.namespace, device_ids=device_ids, uid=uid)
        except BaseException:
            self._store.delete(key)
            raise
        self.pods[key] = _RunningPod(uid, kubelet, shutdown_seconds)
        if key in self._store.objects:  # A controller may have been quick to delete it.
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            self._store.patch(key, {"status": status}, of_status=True)
        else:
            self._end(key)
        return admission

    def unfinished(self) -> Iterator[str]:
        """Describes each pod that is being removed. Raises the error of one whose removal has failed."""
        for key, task in list(self._endings.items()):
            if task.done():
                self._endings.pop(key).result()
            else:
                yield f"the pod {key.namespace}/{key.name} is ending"

    async def close(self) -> None:
        for pod in self.pods.values():
            if pod.shutdown:
                pod.shutdown.cancel()
        self.pods.clear()
        while self._endings:
            await stop_task(self._endings.popitem()[1])

    def _follow(self, change: Change) -> None:
        pod = self.pods.get(change.key)
        if pod is None:
            return
        if change.new is None or change.new.get("status", {}).get("phase") in ("Succeeded", "Failed"):
            self._end(change.key)
        elif "deletionTimestamp" in change.new["metadata"] and pod.shutdown is None:
            seconds = min(pod.shutdown_seconds, change.new["metadata"].get("deletionGracePeriodSeconds", 0))
            if seconds:
                pod.shutdown = self._clock.call_later(seconds, lambda: self._end(change.key))
            else:
                self._end(change.key)

    def _end(self, key: Key) -> None:
        pod = self.pods.pop(key)
        if pod.shutdown:
            pod.shutdown.cancel()
        self._endings[key] = asyncio.create_task(self._remove(key, pod))

    async def _remove(self, key: Key, pod: _RunningPod) -> None:
        # The server only polls the kubelet, so on a real node the Pod usually goes before its allocation does.
        metadata = self._store.objects.get(key, {}).get("metadata", {})
        if metadata.get("uid") == pod.uid and "deletionTimestamp" in metadata:
            self._store.request_deletion(key)
        await pod.kubelet.end(key.name, namespace=key.namespace)
