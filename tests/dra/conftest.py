import asyncio
import contextlib

import grpc
import pytest

from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire import dra_v1 as wire
from deviceapi_fake import FakeServer
from deviceapi_fake._cluster_store import Key
from deviceapi_server.system.sockets import listening
from tests.support.helpers import checks, inside, until

DRIVER = "gpu.nvidia.com"
GPU_CONFIG = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}


class DraNode:
    """A fake server in DRA mode, with what a scheduler and a kubelet that are out of date could ask of it."""

    def __init__(self, server, kubelet, clientset):
        self.server, self.kubelet, self.clientset = server, kubelet, clientset
        self.gpus, self.cluster = clientset.device_v1alpha1.gpus, inside(server).cluster
        self.socket = inside(server).running.settings.registry_folder / f"{DRIVER}-device-api-reg.sock"

    def slices(self):
        found = (each for key, each in self.cluster.store.objects.items() if key.plural == "resourceslices")
        return {each["spec"]["pool"]["name"]: each for each in found}

    def listed(self, pool="fake-node"):
        return {each["name"]: each for each in self.slices()[pool]["spec"].get("devices", ())}

    def claim(self, name, *devices, config=None, terms=None, **result):
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": "fake-node", "device": each} | result for each in devices
        ]
        configs = [{"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": config}}] if config else []
        users = [{"resource": "pods", "name": f"{name}-pod", "uid": f"uid-of-{name}"}]
        claim = {
            "metadata": {"name": name},
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": terms or {}}]}},
            "status": {"allocation": {"devices": {"results": results, "config": configs}}, "reservedFor": users},
        }
        uid = self.cluster.store.create(Key("resourceclaims", "default", name), claim)["metadata"]["uid"]
        return wire.ClaimName(namespace="default", name=name, uid=uid)

    def list_as_running(self, claim, *devices):
        """As a kubelet does with a claim that it once prepared."""
        prepared = wire.Preparation(devices=[{"pool_name": "fake-node", "device_name": each} for each in devices])
        self.kubelet._claims["default", f"{claim.name}-pod", "main"] = claim, prepared, False  # noqa: SLF001

    def delete(self, claim):
        self.cluster.store.delete(Key("resourceclaims", claim.namespace, claim.name))

    async def prepare(self, *claims):
        """Each one's error, or an empty text."""
        answer = wire.Preparations.FromString(await self._call("NodePrepareResources", claims))
        return [answer.claims[each.uid].error for each in claims]

    async def unprepare(self, *claims):
        await self._call("NodeUnprepareResources", claims)

    async def holders(self, index=0):
        await self.server.settle()
        return [each.claim for each in (await self.gpus.get(self.server.gpus[index])).status.allocations]

    async def _call(self, method, claims):
        request = wire.ClaimNames(claims=claims).SerializeToString()
        return await call_once(self.socket, f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}", request, 30)


async def problems(dra):
    await dra.server.settle()
    return {name: each.message for name, each in (await checks(dra.clientset)).items() if each.status != "True"}


@contextlib.asynccontextmanager
async def rival_at(socket, driver=DRIVER):
    async def info(*_):
        return wire.PluginInfo(type="DRAPlugin", name=driver).SerializeToString()

    methods = {"GetInfo": grpc.unary_unary_rpc_method_handler(info)}
    handler = grpc.method_handlers_generic_handler("pluginregistration.Registration", methods)
    socket.parent.mkdir(exist_ok=True)
    async with listening(grpc.aio.server(handlers=[handler]), socket, 0o600):
        yield


async def with_time_passing(dra, call):
    task = asyncio.create_task(call)
    await until(lambda: dra.server.clock.advance(2) or task.done())
    return task.result()


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(*flags, gpus=2, **options):
            server = await stack.enter_async_context(FakeServer("--dra", *flags, gpus=gpus, **options))
            kubelet = await stack.enter_async_context(server.kubelet())
            return DraNode(server, kubelet, await stack.enter_async_context(server.clientset()))

        yield start


@pytest.fixture
async def dra(start):
    return await start()
