"""A peer or the driver that asks for much leaves the event loop, and the descriptors, to the kubelet."""

import asyncio
import contextlib
import itertools
import logging
import re
import resource
import socket
from types import SimpleNamespace

import grpc
import pytest

from deviceapi import errors
from deviceapi.internal.runtime import probes
from deviceapi.wire.device_v1alpha1 import GPU_KIND
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from deviceapi_server.api import byte_semaphore, pacer, socket_quota, watches
from deviceapi_server.api.requests import Scope
from deviceapi_server.node.model.inventory import Inventory
from tests.support.helpers import inside, plain_gpu, summary, take, until

COUNT = 40


@contextlib.contextmanager
def calls_in_each_turn(monkeypatch, owner, name):
    """Gives a list of how often the method was called in each turn of the event loop in which it was."""
    method, counts, is_new_turn = getattr(owner, name), [], True

    def end_turn():
        nonlocal is_new_turn
        is_new_turn = True

    def counted(*arguments, **options):
        nonlocal is_new_turn
        if is_new_turn:
            is_new_turn = False
            counts.append(0)
            asyncio.get_running_loop().call_soon(end_turn)
        counts[-1] += 1
        return method(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield counts


@pytest.mark.device_server(gpus=0)
@pytest.mark.parametrize("read", ["list", "watch", "replay"])
async def test_a_costly_selector_is_worked_off_in_turns_and_misses_nothing(gpus, monkeypatch, read):
    start, names = (await gpus.list()).metadata.resource_version, [f"g{number:02}" for number in range(COUNT)]
    for name in names:
        await gpus.create(plain_gpu(name))
    for module in (pacer, watches):
        monkeypatch.setattr(module, "TURN_SECONDS", -1)  # As if each object used up a turn.
    monkeypatch.setattr(pacer, "_TURNS_PER_WINDOW", 1)
    with calls_in_each_turn(monkeypatch, Scope, "contains") as counts:
        if read == "list":
            assert [each.metadata.name for each in (await gpus.list(label_selector="!spare")).items] == names
        else:
            async with gpus.watch(label_selector="!spare", resource_version=start * (read == "replay")) as events:
                assert summary(await take(events, COUNT)) == [("ADDED", name) for name in names]
    assert max(counts) < COUNT / 2


@pytest.mark.device_server(gpus=0)
async def test_one_reader_whose_turns_outlast_their_window_still_lets_go(gpus, monkeypatch):
    for number in range(COUNT):
        await gpus.create(plain_gpu(f"g{number}"))
    monkeypatch.setattr(pacer, "TURN_SECONDS", -1)
    monkeypatch.setattr(pacer, "_WINDOW_SECONDS", 0)
    with calls_in_each_turn(monkeypatch, Scope, "contains") as counts:
        assert len((await gpus.list()).items) == COUNT
    assert max(counts) <= 2


@pytest.mark.parametrize("allows_bursts", [False, True])
async def test_only_a_burst_serves_a_new_queue_with_no_rest_and_it_still_yields(monkeypatch, allows_bursts):
    monkeypatch.setattr(pacer, "_BURST_SECONDS", 3600)
    monkeypatch.setattr(pacer, "_WINDOW_SECONDS", 3600)
    monkeypatch.setattr(pacer, "time", SimpleNamespace(monotonic=lambda: 7200.0))
    limiter = pacer.Pacer(allows_bursts=allows_bursts)
    turns = [asyncio.create_task(limiter.turn()) for _ in range(100)]
    served = []
    for _ in range(50):
        await asyncio.sleep(0)
        served.append(sum(turn.done() for turn in turns))
    for turn in turns:
        turn.cancel()
    assert served[-1] == (100 if allows_bursts else 8)
    assert max(after - before for before, after in itertools.pairwise(served)) <= 8


async def test_a_server_that_can_open_nothing_waits_and_then_registers_again(processes, kubelet):
    server = await processes.fake()
    await kubelet.wait_for_allocatable(8)
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    await kubelet.restart()
    await server.logs("waits for a free file descriptor")
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
    await server.logs("Registered nvidia.com/gpu", times=2)
    await kubelet.wait_for_allocatable(8)


async def test_a_burst_of_xids_is_taken_a_few_at_a_time_and_counted_whole(device_server, gpus, monkeypatch):
    monkeypatch.setattr(pacer, "TURN_SECONDS", -1)  # As if each line of the kernel's log used up a turn.
    monkeypatch.setattr(pacer, "_TURNS_PER_WINDOW", 1)
    with calls_in_each_turn(monkeypatch, Inventory, "record_xid") as counts:
        for _ in range(500):
            inside(device_server).node.raise_xid(0, 13)
        await device_server.settle()
    assert [xid.count for xid in (await gpus.get(device_server.gpus[0])).status.xids] == [500]
    assert max(counts) <= 10


async def test_idle_connections_to_one_socket_leave_descriptors_for_the_rest(processes, kubelet):
    path = processes.folder / "read-only/api.sock"
    await processes.fake(f"--read-only-bind-address=unix://{path}", prefix=("prlimit", "--nofile=200:200"))
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            await asyncio.to_thread(idle.enter_context(socket.socket(socket.AF_UNIX)).connect, str(path))
        await kubelet.restart()
        await kubelet.wait_for_allocatable(8)
        async with Clientset(processes.target) as clientset:
            assert len((await clientset.device_v1alpha1.gpus.list()).items) == 8


async def test_unread_lists_use_up_only_their_own_sockets_room(folder, monkeypatch):
    monkeypatch.setattr(socket_quota, "READ_ONLY", socket_quota.READ_ONLY._replace(unread_bytes=1_500_000))
    monkeypatch.setattr(byte_semaphore, "WAIT_SECONDS", 0.05)
    target = f"unix://{folder}/read-only/api.sock"
    async with (
        FakeServer(f"--read-only-bind-address={target}", gpus=0) as server,
        server.clientset() as writer,
        Clientset(target) as reader,
    ):
        for number in range(4):
            await writer.device_v1alpha1.gpus.create(plain_gpu(f"g{number}", "x" * 250_000))

        async def is_refused():
            try:
                await reader.device_v1alpha1.gpus.list()
            except errors.Unavailable as error:
                return "limit of 1500000 bytes of unread lists" in str(error)
            return False

        async with asyncio.timeout(30):
            small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
            async with grpc.aio.insecure_channel(target, small_window) as channel:
                unread = []
                while not await is_refused():
                    unread.append(channel.unary_stream(GPU_KIND.rpcs["list"].path)(b""))
                assert len((await writer.device_v1alpha1.gpus.list()).items) == 4
                assert (await reader.device_v1alpha1.gpus.list(label_selector="none")).items == []
                async with reader.device_v1alpha1.gpus.watch() as events:
                    assert len(await take(events, 4)) == 4
            while await is_refused():
                pass


async def test_idle_connections_to_the_metrics_port_make_way_for_a_probe(caplog):
    caplog.set_level(logging.INFO)
    async with FakeServer("--metrics-bind-address=127.0.0.1:0", gpus=1), contextlib.AsyncExitStack() as stack:
        port, readers = int(re.search(r"on port (\d+)", caplog.text)[1]), []
        for _ in range(2 * probes.MAX_CONNECTIONS):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            readers.append(reader)
        writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert b" 200 " in await reader.readline()
        await until(lambda: sum(each.at_eof() for each in readers) >= probes.MAX_CONNECTIONS, timeout=3)


async def test_long_headers_are_refused_before_they_end(caplog):
    caplog.set_level(logging.INFO)
    async with FakeServer("--metrics-bind-address=127.0.0.1:0", gpus=1):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(re.search(r"on port (\d+)", caplog.text)[1]))
        with contextlib.closing(writer):
            writer.write(b"GET /healthz HTTP/1.0\r\nA: " + b"x" * (probes.MAX_HEAD_BYTES - 5) + b"\r\n")
            assert b" 431 " in await reader.readline()
