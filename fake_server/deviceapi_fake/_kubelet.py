"""The kubelet's side of the device plugin and pod-resources protocols."""

import asyncio
import base64
import contextlib
import json
import os
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, get_args

import grpc

from deviceapi.errors import ApiError, DeadlineExceeded
from deviceapi.internal.runtime.arguments import as_iterable, check_int, check_seconds, check_text, check_type
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi.wire.pod_resources_v1 import HealthyDevices, Pod, PodList
from deviceapi_fake._plugins import Plugins, SecondRegister
from deviceapi_server.node.model.assignments import GPU_RESOURCE
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.sockets import listening

# A real node always has some pod. The server would take an empty list for a kubelet that has not synced yet.
SYSTEM_POD = Pod(name="kube-proxy", namespace="kube-system")


class AdmissionError(Exception):
    """The pod was refused, as a real one would be with UnexpectedAdmissionError."""


@dataclass(kw_only=True)
class Admission:
    """What the plugin gave a container."""

    device_ids: dict[str, list[str]] = field(default_factory=dict)
    """The allocated device IDs, by resource."""
    envs: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)
    """Host paths by container path."""
    mounts: dict[str, str] = field(default_factory=dict)
    """Host paths by container path."""
    annotations: dict[str, str] = field(default_factory=dict)


@dataclass
class _Pod:
    uid: str
    containers: dict[str, Admission] = field(default_factory=dict)
    init_containers: set[str] = field(default_factory=set)
    grants: dict[tuple[str, str], wire.Grant] = field(default_factory=dict)
    """The plugin's answers, by container and resource."""


class FakeKubelet:
    """Accepts plugins' registrations, keeps their device lists, and admits pods, inside `async with`.

    `FakeServer.kubelet()` makes one for that server. For a server in another process, pass its `--kubelet-socket`.

    Args:
        second_register: What it does with a Register on a socket that it is still connected to. Kubelets up to 1.34
            "accept" it. Later ones "refuse" it, and then never disconnect from that socket, or "ignore" it.
    """

    def __init__(self, socket: str | os.PathLike[str], *, second_register: SecondRegister = "accept") -> None:
        if second_register not in get_args(SecondRegister):
            raise ValueError(f"second_register must be one of {', '.join(get_args(SecondRegister))}")
        self.socket = Path(socket).absolute()
        """The path of the kubelet's registration socket."""
        self.device_lists: dict[str, list[dict[str, str]]] = {}
        """Every device list received so far, by resource. Each list maps device IDs to their health."""
        self.registrations: list[str] = []
        """The resource of each registration so far."""
        self._plugins = Plugins(second_register, self._on_device_list)
        self._pods: dict[tuple[str, str], _Pod] = {}
        self._ended: list[_Pod] = []
        """Ended pods stay in the checkpoint until the next List call or allocation, as on a real kubelet."""
        self._uids_in_checkpoint: set[str] = set()
        self._changed = asyncio.Event()
        self._admitting = asyncio.Lock()
        self._running: contextlib.AsyncExitStack | None = None

    def devices(self, resource: str = GPU_RESOURCE) -> dict[str, str]:
        """Returns Healthy or Unhealthy by device ID.

        As on a real kubelet, all are Unhealthy while the plugin is down.
        """
        check_text("resource", resource)
        last = self.device_lists.get(resource, [{}])[-1]
        return dict(self._plugins.lists.get(resource, dict.fromkeys(last, "Unhealthy")))

    def allocatable(self, resource: str = GPU_RESOURCE) -> int:
        """Returns how many devices are healthy, whether or not they are held, like the Node's allocatable."""
        return list(self.devices(resource).values()).count("Healthy")

    async def wait_for_allocatable(self, count: int, resource: str = GPU_RESOURCE, *, timeout: float = 10) -> None:
        """Returns once the resource's plugin is connected, and has that many healthy devices."""
        check_int("count", count)
        check_seconds("timeout", timeout)
        try:
            async with asyncio.timeout(timeout):
                while resource not in self._plugins.lists or self.allocatable(resource) != count:
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            found = (
                f"has {self.allocatable(resource)} healthy" if resource in self._plugins.lists else "is not registered"
            )
            raise DeadlineExceeded(f"after {timeout} s {resource} {found}, and {count} were waited for") from None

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
        """Allocates a number of GPUs, or numbers by resource, to a pod's container. `device_ids` are taken first.

        An `init` container holds its devices until its pod ends, but the kubelet does not list it. The pod's later
        containers get those devices first. The pod's `uid` is by default that of the pod of this name in a
        `FakeCluster`, or else a new one.
        """
        for argument, value in (("pod", pod), ("namespace", namespace), ("container", container), ("uid", uid)):
            check_text(argument, value)
        check_type("requests", requests, (int, Mapping), "a number of GPUs, or a dict of numbers by resource")
        for count in () if isinstance(requests, int) else requests.values():
            check_int("each number in requests", count)
        device_ids = list(as_iterable("device_ids", device_ids, "device IDs"))
        for id in device_ids:
            check_text("each of device_ids", id)
        async with self._admitting:
            record = self._pods.get((namespace, pod)) or _Pod(uid or self._uid_for(namespace, pod))
            if container in record.containers:
                raise AdmissionError(f"{namespace}/{pod} already has a container called {container}")
            admission = Admission()
            self._ended.clear()
            for resource, count in ({GPU_RESOURCE: requests} if isinstance(requests, int) else requests).items():
                try:
                    grant = await self._allocate(record, admission, resource, count, device_ids)
                    record.grants[container, resource] = grant
                except grpc.aio.AioRpcError as error:
                    raise AdmissionError(f"the plugin refused {resource}: {error.details()}") from None
                except grpc.aio.UsageError:
                    raise AdmissionError(f"the plugin of {resource} is gone") from None
            if unplaced := set(device_ids).difference(*admission.device_ids.values()):
                raise AdmissionError(f"{min(unplaced)} is not a free, healthy device among those requested")
            self._pods[namespace, pod] = record
            record.containers[container] = admission
            if init:
                record.init_containers.add(container)
            if self._uids_in_checkpoint - {each.uid for each in self._pods.values()}:
                # A real kubelet lists the pod before it writes, so a poll can find ended pods on the pod's devices.
                await self._after_pod_change()
            self._write_checkpoint()
        await self._after_pod_change()
        return admission

    async def end(self, pod: str, *, namespace: str = "default") -> None:
        """Ends a pod, and frees its devices."""
        check_text("pod", pod)
        if (namespace, pod) not in self._pods:
            raise KeyError(f"there is no pod {namespace}/{pod}")
        self._ended.append(self._pods.pop((namespace, pod)))
        await self._after_pod_change()

    async def restart(self) -> None:
        """Stops, deletes every plugin's socket as a real kubelet does, and starts again. Pods stay."""
        await self.stop()
        await self.start()

    async def stop(self) -> None:
        """Stops the kubelet until `start`."""
        running = self._running
        self._running = None
        if running:
            await running.aclose()
        await self.drop_plugins()

    async def start(self) -> None:
        """Starts the kubelet, as after `stop`."""
        pod_resources = self.socket.parent.parent / "pod-resources/kubelet.sock"
        self._running = contextlib.AsyncExitStack()
        listers = {"List": self._list_pods, "GetAllocatableResources": self._list_healthy_devices}
        for path, service, answers in (
            (pod_resources, "v1.PodResourcesLister", listers),
            (self.socket, "v1beta1.Registration", {"Register": self._register}),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            for stale in filter(Path.is_socket, path.parent.iterdir()):
                stale.unlink(missing_ok=True)
            handler = grpc.method_handlers_generic_handler(
                service, {method: grpc_handlers.unary(answer) for method, answer in answers.items()}
            )
            await self._running.enter_async_context(listening(grpc.aio.server(handlers=[handler]), path, 0o660))

    async def drop_plugins(self) -> None:
        """Closes the connection to every plugin, and leaves their sockets in place."""
        await self._plugins.drop_all()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _after_pod_change(self) -> None:
        """A hook for subclasses, which is called after a pod is admitted or ends."""

    def _uid_for(self, namespace: str, pod: str) -> str:
        return str(uuid.uuid4())

    async def _allocate(
        self, owner: _Pod, admission: Admission, resource: str, count: int, wanted: Sequence[str]
    ) -> wire.Grant:
        held = set()
        reusable = []
        for pod in self._pods.values():
            for name, earlier in pod.containers.items():
                ids = earlier.device_ids.get(resource, [])
                if pod is owner and name in pod.init_containers:
                    reusable += ids
                else:
                    held.update(ids)
        wanted = list(dict.fromkeys([*wanted, *reusable]))
        free = [id for id, health in self.devices(resource).items() if health == "Healthy" and id not in held]
        if not 0 < count <= len(free):
            raise AdmissionError(f"{count} {resource} were requested, and {len(free)} healthy ones are free")
        plugin = self._plugins.serving(resource)
        chosen = [id for id in wanted if id in free][:count]
        if plugin.options.get_preferred_allocation_available:
            request = wire.PreferenceRequest(containers=[wire.Choice(available=free, must_include=chosen, size=count)])
            chosen += (await plugin.call("GetPreferredAllocation", request, wire.Selections)).containers[0].ids
        ids = list(dict.fromkeys([*chosen, *free]))[:count]
        admission.device_ids[resource] = ids
        grants = await plugin.call("Allocate", wire.Selections(containers=[wire.Selection(ids=ids)]), wire.Grants)
        grant: wire.Grant = grants.containers[0]
        admission.envs |= dict(sorted(grant.envs.items()))
        admission.annotations |= grant.annotations
        admission.cdi_devices += [device.name for device in grant.cdi_devices]
        admission.devices |= {device.container_path: device.host_path for device in grant.devices}
        admission.mounts |= {mount.container_path: mount.host_path for mount in grant.mounts}
        return grant

    async def _register(self, data: bytes) -> bytes:
        request = wire.RegisterRequest.FromString(data)
        if request.version != "v1beta1":
            raise ApiError(f"version {request.version!r} is not supported")
        if await self._plugins.register(request.resource_name, self.socket.with_name(request.endpoint)):
            self.registrations.append(request.resource_name)
        return b""

    def _on_device_list(self, resource: str, devices: dict[str, str]) -> None:
        self.device_lists.setdefault(resource, []).append(devices)
        self._write_checkpoint()
        self._changed.set()

    def _write_checkpoint(self) -> None:
        """Writes the checkpoint.

        Like a real kubelet's, it is written after an allocation or a device list, but not when a pod ends.
        """
        pods = [*self._pods.values(), *self._ended]
        self._uids_in_checkpoint = {pod.uid for pod in pods}
        entries = [
            {
                "PodUID": pod.uid,
                "ContainerName": container,
                "ResourceName": resource,
                "DeviceIDs": {"-1": ids},
                "AllocResp": base64.b64encode(pod.grants[container, resource].SerializeToString()).decode(),
            }
            for pod in pods
            for container, admission in pod.containers.items()
            for resource, ids in admission.device_ids.items()
        ]
        unfinished = self.socket.with_name(".checkpoint")
        unfinished.write_text(json.dumps({"Data": {"PodDeviceEntries": entries or None}}))
        unfinished.replace(self.socket.with_name("kubelet_internal_checkpoint"))

    async def _list_pods(self, _: bytes) -> bytes:
        self._ended.clear()
        answer = PodList(pods=[SYSTEM_POD])
        for (namespace, name), pod in self._pods.items():
            listed = answer.pods.add(name=name, namespace=namespace)
            for container_name, admission in pod.containers.items():
                if container_name not in pod.init_containers:
                    container = listed.containers.add(name=container_name)
                    for resource, ids in admission.device_ids.items():
                        container.devices.add(resource_name=resource, device_ids=ids)
        return answer.SerializeToString()

    async def _list_healthy_devices(self, _: bytes) -> bytes:
        answer = HealthyDevices()
        for resource, devices in self._plugins.lists.items():
            answer.devices.add(resource_name=resource, device_ids=[id for id in devices if devices[id] == "Healthy"])
        return answer.SerializeToString()


class AttachedKubelet(FakeKubelet):
    """The kubelet of a `FakeServer`. Its `admit` and `end` return only once the server has stored the change."""

    def __init__(
        self,
        socket: Path,
        catch_up: Callable[[], Awaitable[None]],
        second_register: SecondRegister,
        uid_in_cluster: Callable[[str, str], str],
    ) -> None:
        """`uid_in_cluster` takes a pod's namespace and name, and returns "" if the cluster has no such pod."""
        super().__init__(socket, second_register=second_register)
        self._catch_up = catch_up
        self._uid_in_cluster = uid_in_cluster

    async def register_drivers(self) -> None:
        """Registers DRA drivers. Only `ClaimingKubelet` has any to register."""

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def current_lists(self) -> Mapping[str, Mapping[str, str]]:
        """The device lists of the plugins that are connected."""
        return self._plugins.lists

    async def _after_pod_change(self) -> None:
        await self._catch_up()

    def _uid_for(self, namespace: str, pod: str) -> str:
        return self._uid_in_cluster(namespace, pod) or super()._uid_for(namespace, pod)
