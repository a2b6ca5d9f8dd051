"""Small servers that behave as NVIDIA's do."""

import asyncio
import uuid
from collections import Counter

import grpc

from tests.support.nvidia_schema import SERVICE, current, first


class SqliteServer:
    """NVIDIA's SQLite server: a correct plain watch, and none of our RPCs, selectors or preconditions."""

    schema = current
    methods = ("GetGpu", "ListGpus", "WatchGpus", "CreateGpu", "UpdateGpu", "UpdateGpuStatus", "DeleteGpu")
    buffer = 0

    def __init__(self, path):
        self.target = f"unix://{path}"
        self.objects, self.revision, self.history = {}, 0, []
        self.calls, self.queues, self.metadata = Counter(), [], {}
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.before_write = None

    async def __aenter__(self):
        handlers = {}
        for name in self.methods:
            handler = (
                grpc.unary_stream_rpc_method_handler if name == "WatchGpus" else grpc.unary_unary_rpc_method_handler
            )
            request = getattr(self.schema, f"{name}Request")
            handlers[name] = handler(
                getattr(self, name), request.FromString, lambda message: message.SerializeToString()
            )
        self._server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE.strip("/"), handlers)])
        self._server.add_insecure_port(self.target)
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self._server.stop(0)

    def put(self, name, gpu_uuid="", conditions=()):
        old = self.objects.get(name)
        gpu = self.schema.Gpu(spec={"uuid": gpu_uuid}, status={"conditions": conditions})
        gpu.metadata.name, gpu.metadata.uid = name, old.metadata.uid if old else str(uuid.uuid4())
        self.objects[name] = gpu
        return self.emit("MODIFIED" if old else "ADDED", gpu)

    def remove(self, name):
        self.emit("DELETED", self.objects.pop(name))

    def emit(self, type, gpu):
        self.revision += 1
        gpu.metadata.resource_version = str(self.revision)
        self.history.append(event := self.schema.WatchGpusResponse(type=type, object=gpu))
        for queue in self.queues:
            if not queue.full():
                queue.put_nowait(event)
        return gpu

    async def backlog(self, request, context):
        if version := int(request.opts.resource_version or 0):
            return self.history[version:]
        return [self.schema.WatchGpusResponse(type="ADDED", object=gpu) for gpu in self.objects.values()]

    async def GetGpu(self, request, context):
        if request.name not in self.objects:
            await context.abort(grpc.StatusCode.NOT_FOUND, "not found")
        return self.schema.GetGpuResponse(gpu=self.objects[request.name])

    async def ListGpus(self, request, context):
        self.calls["list"] += 1
        self.metadata = dict(context.invocation_metadata())
        listed = self.schema.GpuList(metadata={"resource_version": str(self.revision)}, items=self.objects.values())
        return self.schema.ListGpusResponse(gpu_list=listed)

    async def WatchGpus(self, request, context):
        self.calls["watch"] += 1
        backlog, queue = await self.backlog(request, context), asyncio.Queue(self.buffer)
        self.queues.append(queue)
        try:
            for event in backlog:
                await context.write(event)
            while await self.flowing.wait():
                await context.write(await queue.get())
        finally:
            self.queues.remove(queue)

    async def CreateGpu(self, request, context):
        return self.put(request.gpu.metadata.name, request.gpu.spec.uuid, request.gpu.status.conditions)

    async def _current(self, request, context):
        if self.before_write:
            self.before_write, interfere = None, self.before_write
            interfere()
        stored = self.objects[request.gpu.metadata.name]
        if request.gpu.metadata.resource_version not in ("", stored.metadata.resource_version):
            await context.abort(grpc.StatusCode.ABORTED, "conflict")
        return stored

    async def UpdateGpu(self, request, context):
        stored = await self._current(request, context)
        return self.put(stored.metadata.name, request.gpu.spec.uuid, stored.status.conditions)

    async def UpdateGpuStatus(self, request, context):
        stored = await self._current(request, context)
        return self.put(stored.metadata.name, stored.spec.uuid, request.gpu.status.conditions)

    async def DeleteGpu(self, request, context):
        self.remove(request.name)
        return self.schema.Empty()


class InMemoryServer(SqliteServer):
    """Cannot resume, sends nothing that exists, and silently drops events once 100 are waiting."""

    buffer = 100

    async def backlog(self, request, context):
        if request.opts.resource_version not in ("", "0"):
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "too old")
        return []


class FirstLayoutServer(SqliteServer):
    """Only reads, and crashes on a watch that has no options."""

    schema = first
    methods = ("GetGpu", "ListGpus", "WatchGpus")

    async def backlog(self, request, context):
        if not request.HasField("opts"):
            self.calls["crash"] += 1
            await context.abort(grpc.StatusCode.INTERNAL, "nil pointer dereference")
        return await super().backlog(request, context)
