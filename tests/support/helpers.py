import asyncio
import inspect
import time

from deviceapi.conditions import find_condition
from deviceapi.internal.runtime.sockets import call_once
from deviceapi.v1alpha1 import Condition, Gpu, GpuSpec, GpuStatus, ObjectMeta
from deviceapi.wire import device_plugin_v1beta1 as wire


async def until(condition, timeout=30):
    """Polls a plain or async condition, and returns its first true value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {timeout} s: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.005)


async def take(events, count):
    async with asyncio.timeout(30):
        return [await anext(events) for _ in range(count)]


def summary(events):
    return [(event.type, event.object.metadata.name) for event in events]


def plain_gpu(name, uuid="", conditions=(), **labels):
    return Gpu(
        metadata=ObjectMeta(name=name, labels=labels),
        spec=GpuSpec(uuid=uuid),
        status=GpuStatus(conditions=list(conditions)),
    )


def condition(type, status, **rest):
    return Condition(type=type, status=str(status), **rest)


def statuses(obj):
    return {each.type: each.status for each in obj.status.conditions}


def ready(obj):
    return find_condition(obj, "Ready")


def unhealthy(kubelet, resource="nvidia.com/gpu"):
    return [id for id, health in kubelet.devices(resource).items() if health != "Healthy"]


class Recorder(list):
    """An informer's events, as (what, name)."""

    def __init__(self, informer, **options):
        super().__init__()
        self.registration = informer.add_event_handler(
            on_add=lambda obj: self.append(("add", obj.metadata.name)),
            on_update=lambda _, obj: self.append(("update", obj.metadata.name)),
            on_delete=lambda obj: self.append(("delete", obj.metadata.name)),
            **options,
        )


async def allocate(kubelet, *ids):
    """As a kubelet whose list is out of date would."""
    request = wire.Selections(containers=[wire.Selection(ids=ids)]).SerializeToString()
    return await call_once(kubelet.socket.with_name("nvidia-gpu.sock"), "/v1beta1.DevicePlugin/Allocate", request, 30)


async def checks(clientset):
    """The GpuNode's conditions, by the part of their type that tells them apart."""
    (node,) = (await clientset.device_v1alpha1.gpu_nodes.list()).items
    return {each.type.removeprefix("device.nvidia.com/"): each for each in node.status.conditions}


def inside(fake_server):
    """Its `Simulation`: for what the public controls cannot do, such as changing the node and telling nobody."""
    return fake_server._simulation  # noqa: SLF001


def statistic(fake_server, name, *labels):
    (value,) = [
        each.values[labels]
        for each in inside(fake_server).running.statistics()
        if each.name == name and labels in each.values
    ]
    return value


def create_in_cluster(cluster_api, key, metadata=None, **parts):
    """Stores an object in the fake API server. Unlike a real create, `metadata` may set its uid and its age."""
    metadata = {"name": key.name, **(metadata or {})}
    cluster_api.store.create(key, {"metadata": metadata, **parts})
    cluster_api.store.patch(key, {"metadata": metadata}, of_status=False)  # This is no write unless it sets those.
