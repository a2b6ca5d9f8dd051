"""A fake kubelet for a server in DRA mode. It also acts as the scheduler, so `admit` works as with a device plugin."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc

from deviceapi.errors import DeadlineExceeded
from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire import dra_v1 as wire
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_fake._cluster_store import ClusterStore, Document, Key, Refusal
from deviceapi_fake._kubelet import Admission, AdmissionError, AttachedKubelet
from deviceapi_fake._settling import POLL_SECONDS
from deviceapi_server.node.model.assignments import GPU_RESOURCE
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.system.sockets import Identity, identity

_CALL_SECONDS = 45.0


class ClaimingKubelet(AttachedKubelet):
    """Admits pods through DRA. Each container gets its own ResourceClaim, called POD-CONTAINER."""

    def __init__(
        self, socket: Path, catch_up: Callable[[], Awaitable[None]], registry: Path, store: ClusterStore, node: str
    ) -> None:
        super().__init__(socket, catch_up, "accept", store.uid_of_pod)
        self._registry = registry
        self._store = store
        self._node = node
        self._driver: tuple[Path, Identity | None] | None = None
        self._claims: dict[tuple[str, str, str], tuple[wire.ClaimName, wire.Preparation, bool]] = {}
        self._uids: dict[tuple[str, str], str] = {}

    def devices(self, resource: str = GPU_RESOURCE) -> dict[str, str]:
        """Returns the health of the devices in the ResourceSlices, by UUID or slot name. Omitted devices are absent."""
        return {
            _id_of(device): "Unhealthy" if device.get("taints") else "Healthy" for _, device in self._listed(resource)
        }

    async def wait_for_allocatable(self, count: int, resource: str = GPU_RESOURCE, *, timeout: float = 10) -> None:
        deadline = asyncio.get_running_loop().time() + timeout
        while (found := self.allocatable(resource)) != count:
            if asyncio.get_running_loop().time() > deadline:
                raise DeadlineExceeded(f"after {timeout} s {resource} has {found} healthy, and {count} were waited for")
            await asyncio.sleep(POLL_SECONDS)

    async def admit(
        self,
        pod: str,
        requests: int | Mapping[str, int] = 1,
        *,
        namespace: str = "default",
        container: str = "main",
        device_ids: Sequence[str] = (),
        init: bool = False,
        uid: str = "",
    ) -> Admission:
        async with self._admitting:
            if (namespace, pod, container) in self._claims:
                raise AdmissionError(f"{namespace}/{pod} already has a container called {container}")
            admission = Admission()
            results = []
            for resource, count in ({GPU_RESOURCE: requests} if isinstance(requests, int) else requests).items():
                chosen = self._choose(resource, count, device_ids)
                request = re.sub(r"\W", "-", resource.partition("/")[2])
                admission.device_ids[resource] = [_id_of(device) for _, device in chosen]
                results += [
                    {"request": request, "driver": DRIVER, "pool": pool, "device": device["name"]}
                    for pool, device in chosen
                ]
            if unplaced := set(device_ids).difference(*admission.device_ids.values()):
                raise AdmissionError(f"{min(unplaced)} is not a free, healthy device among those requested")
            uid = self._uids.get((namespace, pod)) or uid or self._uid_for(namespace, pod)
            user = {"resource": "pods", "name": pod, "uid": uid}
            name = self._make_claim(namespace, f"{pod}-{container}", user, results)
            try:
                prepared = (await self._call("NodePrepareResources", name, wire.Preparations)).claims[name.uid]
                if prepared.error:
                    raise AdmissionError(f"the driver refused the claim: {prepared.error}")
            except AdmissionError:
                self._store.delete(Key("resourceclaims", namespace, name.name))
                raise
            self._uids[namespace, pod] = uid
            self._claims[namespace, pod, container] = name, prepared, init
            admission.cdi_devices = [id for device in prepared.devices for id in device.cdi_device_ids]
        await self._after_pod_change()
        return admission

    async def end(self, pod: str, *, namespace: str = "default") -> None:
        """Ends a pod, and unprepares its claims. As with a real kubelet, that fails while the driver is down."""
        keys = [key for key in self._claims if key[:2] == (namespace, pod)]
        if not keys:
            raise KeyError(f"there is no pod {namespace}/{pod}")
        for key in keys:
            name = self._claims[key][0]
            await self._call("NodeUnprepareResources", name, wire.Endings)
            del self._claims[key]
            with contextlib.suppress(Refusal):
                self._store.delete(Key("resourceclaims", namespace, name.name))
        self._uids.pop((namespace, pod), None)
        await self._after_pod_change()

    async def start(self) -> None:
        """Starts the kubelet, which deletes the node's ResourceSlices as a real one does."""
        await super().start()
        self._driver = None
        for key, _ in self._slices():
            self._store.delete(key)
        await self.register_drivers()

    async def register_drivers(self) -> None:
        """Registers any new DRA socket. It must be called, whereas a real kubelet is notified by inotify."""
        for path in sorted(self._registry.glob("*.sock")) if self.is_running else ():
            if (path, identity(path)) != self._driver:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    service = "/pluginregistration.Registration"
                    registered = wire.RegistrationStatus(registered=True)
                    if wire.PluginInfo.FromString(await call_once(path, f"{service}/GetInfo", b"", 1)).name == DRIVER:
                        await call_once(path, f"{service}/NotifyRegistrationStatus", registered.SerializeToString(), 1)
                        self._driver = path, identity(path)

    async def _call(self, method: str, claim: wire.ClaimName, answer: Any) -> Any:
        await self.register_drivers()
        if self._driver is None:
            raise AdmissionError(f"the driver {DRIVER} is not registered")
        request = wire.ClaimNames(claims=[claim]).SerializeToString()
        path = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}"
        try:
            return answer.FromString(await call_once(self._driver[0], path, request, _CALL_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise AdmissionError(f"the driver {DRIVER} does not answer: {error.details()}") from None

    def _slices(self) -> list[tuple[Key, Document]]:
        found = ((key, document) for key, document in self._store.objects.items() if key.plural == "resourceslices")
        return [(key, document["spec"]) for key, document in found if document["spec"]["nodeName"] == self._node]

    def _listed(self, resource: str) -> Iterator[tuple[str, Document]]:
        for _, spec in self._slices():
            yield from (
                (spec["pool"]["name"], device) for device in spec.get("devices", ()) if _resource_of(device) == resource
            )

    def _choose(self, resource: str, count: int, wanted: Sequence[str]) -> list[tuple[str, Document]]:
        held = {
            (device.pool_name, device.device_name)
            for _, prepared, _ in self._claims.values()
            for device in prepared.devices
        }
        free = [
            (pool, device)
            for pool, device in self._listed(resource)
            if not (device.get("taints") or (pool, device["name"]) in held)
        ]
        if not 0 < count <= len(free):
            raise AdmissionError(f"{count} {resource} were requested, and {len(free)} healthy ones are free")
        return sorted(free, key=lambda listed: _id_of(listed[1]) not in wanted)[:count]

    def _make_claim(self, namespace: str, name: str, user: Document, results: list[dict[str, str]]) -> wire.ClaimName:
        requests = dict.fromkeys(result["request"] for result in results)
        spec = {"devices": {"requests": [{"name": request} for request in requests]}}
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": [user]}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": user["name"], "uid": user["uid"]}
        metadata = {"name": name, "ownerReferences": [owner]}
        claim = self._store.create(
            Key("resourceclaims", namespace, name), {"metadata": metadata, "spec": spec, "status": status}
        )
        return wire.ClaimName(namespace=namespace, name=name, uid=claim["metadata"]["uid"])

    async def _list_pods(self, request: bytes) -> bytes:
        answer = PodList.FromString(await super()._list_pods(request))
        for (namespace, pod, container), (name, prepared, is_init) in self._claims.items():
            listed = answer.pods.add(name=pod, namespace=namespace)
            if not is_init:
                devices = [{"driver": DRIVER, "name": device.device_name} for device in prepared.devices]
                listed.containers.add(name=container).claims.add(name=name.name, namespace=namespace, devices=devices)
        return answer.SerializeToString()


def _id_of(device: Document) -> str:
    """Returns the ID that the device plugin would give this device."""
    attributes = device["attributes"]
    id = str(attributes.get("uuid", {}).get("string", device["name"]))
    return f"{id}::{attributes['share']['int']}" if "share" in attributes else id


def _resource_of(device: Document) -> str:
    """Returns the resource name that the device plugin would give this device with `mixed` and `renameByDefault`."""
    type = device["attributes"].get("type", {}).get("string", "")
    profile = device["attributes"].get("profile", {}).get("string", "")
    name = f"mig-{profile.replace('+', '.')}" if profile else type.removeprefix("shared-")
    return f"nvidia.com/{name}.shared" if "share" in device["attributes"] else f"nvidia.com/{name}"
