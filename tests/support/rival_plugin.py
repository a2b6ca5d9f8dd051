"""A device plugin with the manners of NVIDIA's: it takes its socket whoever has it, and registers only once."""

import asyncio
import contextlib
import sys
from pathlib import Path

import grpc

from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi_server.system import grpc_handlers
from deviceapi_server.system.sockets import listening

DEVICES = 20
RETRY_SECONDS = 5


@contextlib.asynccontextmanager
async def rival_plugin(kubelet_socket, name="gpu"):
    async def options(_):
        return b""

    async def list_and_watch(_):
        devices = [{"id": f"rival-{number}", "health": "Healthy"} for number in range(DEVICES)]
        yield wire.DeviceList(devices=devices).SerializeToString()
        await asyncio.Event().wait()

    handlers = {
        "GetDevicePluginOptions": grpc_handlers.unary(options),
        "ListAndWatch": grpc_handlers.streaming(list_and_watch),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)])
    socket = kubelet_socket.with_name(f"nvidia-{name}.sock")
    async with listening(server, socket, 0o660):
        request = wire.RegisterRequest(version="v1beta1", endpoint=socket.name, resource_name=f"nvidia.com/{name}")
        await call_once(kubelet_socket, "/v1beta1.Registration/Register", request.SerializeToString(), 30)
        yield


async def main():
    # The kubelet drops a Register during which another plugin's stream ends. NVIDIA's then tries again after 30 s.
    while True:
        try:
            async with rival_plugin(Path(sys.argv[1])):
                await asyncio.Event().wait()
        except grpc.aio.AioRpcError as error:
            print(error.details(), file=sys.stderr)
        await asyncio.sleep(RETRY_SECONDS)


if __name__ == "__main__":
    asyncio.run(main())
