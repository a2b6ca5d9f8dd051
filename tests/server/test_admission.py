"""Each socket's peers have a share of calls and bytes, and using it up costs nobody else anything."""

import asyncio
import contextlib
import time

import grpc
import pytest

from deviceapi import errors
from deviceapi.wire.device_v1alpha1 import GPU_KIND
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from deviceapi_server.api import admission, byte_semaphore, socket_quota
from tests.support.bare_peer import BarePeer
from tests.support.helpers import condition, plain_gpu, until

pytestmark = pytest.mark.slow

PATHS = {verb: rpc.path for verb, rpc in GPU_KIND.rpcs.items()}


@pytest.fixture
def serve(folder, monkeypatch):
    """Gives a server whose sockets have these limits, the main socket's GPUs, and the read-only one's."""
    monkeypatch.setattr(byte_semaphore, "WAIT_SECONDS", 0.2)

    @contextlib.asynccontextmanager
    async def serving(socket, **limits):
        monkeypatch.setattr(socket_quota, socket, getattr(socket_quota, socket)._replace(**limits))
        async with (
            FakeServer(f"--bind-address={folder}/main", f"--read-only-bind-address={folder}/ro", gpus=1) as server,
            server.clientset() as main,
            Clientset(folder / "ro") as reader,
        ):
            yield server, main.device_v1alpha1.gpus, reader.device_v1alpha1.gpus

    return serving


async def refusal_of(call):
    try:
        await call
    except errors.Unavailable as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("limits", "missing_bytes", "refusal"),
    [
        ({"calls": 8}, 1000, "limit of 8 reads at once"),
        ({"call_bytes": 1_000_000}, 1000, "limit of 1000000 bytes of reads"),
        ({"call_bytes": 1_000_000}, 0, "limit of 1000000 bytes of reads"),
    ],
)
async def test_calls_that_are_half_sent_or_unread_count_until_their_peer_leaves(
    serve, folder, limits, missing_bytes, refusal
):
    async with serve("READ_ONLY", **limits) as (server, gpus, readers_gpus):
        await gpus.create(plain_gpu("large", "x" * 250_000))
        request, name = GPU_KIND.rpcs["get"].request(name="large").SerializeToString(), server.gpus[0]
        with contextlib.closing(await asyncio.to_thread(BarePeer, folder / "ro")) as peer:

            async def one_more_call():
                peer.call(PATHS["get"], request, missing_bytes=missing_bytes)
                return await refusal_of(readers_gpus.get(name))

            assert refusal in await until(one_more_call)
            assert len((await gpus.list()).items) == 2

        async def is_served():
            return not await refusal_of(readers_gpus.get(name))

        await until(is_served)


async def test_a_cordon_waits_behind_no_flood_of_objects(serve, folder):
    async with serve("MAIN", calls=4) as (server, gpus, _):
        with contextlib.closing(await asyncio.to_thread(BarePeer, folder / "main")) as peer:

            async def one_more_call():
                peer.call(PATHS["create"], missing_bytes=1000)
                return await refusal_of(gpus.patch(server.gpus[0], {}))

            assert "limit of 4 writes of whole objects" in await until(one_more_call)
            await gpus.set_condition(server.gpus[0], condition("OperatorReady", False))


async def test_a_client_that_froze_in_mid_burst_keeps_no_cordon_out(serve, folder, monkeypatch):
    monkeypatch.setattr(byte_semaphore, "_STALL_SECONDS", float("inf"))
    async with serve("MAIN") as (server, gpus, _):
        with contextlib.closing(await asyncio.to_thread(BarePeer, folder / "main")) as peer:
            for _ in range(100):
                peer.call(PATHS["set_condition"], missing_bytes=1000)

            def cordon():
                return refusal_of(gpus.set_condition(server.gpus[0], condition("OperatorReady", False)))

            assert "bytes of other writes" in await until(cordon)
            monkeypatch.setattr(byte_semaphore, "_STALL_SECONDS", 0)
            assert not await cordon()


async def test_a_burst_from_one_client_waits_its_turn_and_is_never_refused(serve, monkeypatch):
    monkeypatch.setattr(byte_semaphore, "WAIT_SECONDS", 30)
    async with serve("READ_ONLY") as (server, _, gpus):
        answers = await asyncio.gather(*(gpus.get(server.gpus[0]) for _ in range(3 * socket_quota.READ_ONLY.calls)))
        assert {each.metadata.name for each in answers} == set(server.gpus)


async def test_a_burst_from_several_clients_is_answered_or_refused_by_name(serve, folder):
    async with serve("READ_ONLY") as (server, _, _), contextlib.AsyncExitStack() as stack:
        clientsets = [await stack.enter_async_context(Clientset(folder / "ro")) for _ in range(4)]
        calls = [each.device_v1alpha1.gpus.get(server.gpus[0]) for each in clientsets for _ in range(320)]
        assert all("the limit of" in each for each in await asyncio.gather(*map(refusal_of, calls)) if each)


@pytest.mark.parametrize(
    ("limit", "path"),
    [
        ("MAX_HEALTH_WATCHES", "/grpc.health.v1.Health/Watch"),
        ("MAX_REFLECTION_STREAMS", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"),
    ],
)
async def test_the_standard_services_streams_are_limited_and_a_health_check_still_passes(
    serve, folder, monkeypatch, limit, path
):
    monkeypatch.setattr(admission, limit, 1)
    async with serve("READ_ONLY"), grpc.aio.insecure_channel(f"unix://{folder}/ro") as channel:
        await (first := channel.stream_stream(path)()).write(b"")
        await first.read()
        second = channel.stream_stream(path)()
        assert await second.code() == grpc.StatusCode.UNAVAILABLE
        assert "limit of 1 " in await second.details()
        assert await channel.unary_unary("/grpc.health.v1.Health/Check")(b"")


async def test_a_peer_that_reads_no_refusals_is_hung_up_on_and_the_socket_is_served_again(serve, folder, caplog):
    def flood():
        with contextlib.suppress(OSError), contextlib.closing(BarePeer(folder / "ro")) as peer:
            for _ in range(100_000):
                peer.call(PATHS["create"])
                time.sleep(0.0002)  # Any faster, and gRPC drops them before the server sees them.

    async with serve("READ_ONLY", calls=16) as (server, _, gpus):
        await asyncio.to_thread(flood)
        await until(lambda: "read no answers" in caplog.text)

        async def is_served():
            return not await refusal_of(gpus.get(server.gpus[0]))

        await until(is_served)
