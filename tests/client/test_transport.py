import asyncio
import contextlib
import gc
import math
import signal
import socket
import sys
import textwrap
import time

import pytest
from prometheus_client import CollectorRegistry

from deviceapi import errors
from deviceapi.internal.runtime.sockets import call_once
from deviceapi_client import Clientset, Controller, InformerFactory, Interceptor
from deviceapi_client.metrics import instrument
from deviceapi_fake import FakeServer
from tests.support.helpers import plain_gpu, statistic, take, until
from tests.support.processes import run_async


async def list_at(target):
    async with Clientset(target) as clientset:
        return await clientset.device_v1alpha1.gpus.list()


async def test_a_missing_server_is_named_with_the_remedy(folder):
    with pytest.raises(errors.Unavailable, match=f"there is no socket at {folder}/s; start device-apiserver"):
        await list_at(f"unix://{folder}/s")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{folder}/s")
    with pytest.raises(errors.Unavailable, match="nothing listens on"):
        await list_at(folder / "s")


@pytest.mark.parametrize(
    ("target", "cause"),
    [("localhost:80", "not a Unix socket address"), ("unix:///" + "x" * 120, "too long: 121 bytes"), ("/a,b", "comma")],
)
async def test_an_impossible_target_is_refused(target, cause):
    with pytest.raises(errors.Invalid, match=cause):
        await list_at(target)


async def test_the_target_comes_from_the_variable_and_may_hold_what_a_uri_escapes(folder, monkeypatch):
    monkeypatch.setenv("NVIDIA_DEVICE_API_TARGET", target := f"unix://{folder}/a b%20?#é/s")
    async with FakeServer(f"--bind-address={target}", gpus=2):
        assert len((await list_at(None)).items) == 2


@pytest.mark.parametrize("dial", [list_at, lambda path: call_once(path, "/v1beta1.Registration/Register", b"", 30)])
async def test_the_authority_is_localhost_for_the_api_and_the_kubelet(folder, dial):
    loop, received = asyncio.get_running_loop(), b""
    with socket.create_server(f"{folder}/s", family=socket.AF_UNIX) as listener:
        listener.setblocking(False)
        call = asyncio.gather(dial(folder / "s"), return_exceptions=True)
        while b"application/grpc" not in received:
            with (await loop.sock_accept(listener))[0] as peer, contextlib.suppress(ConnectionError):
                await loop.sock_sendall(peer, b"\0\0\0\4\0\0\0\0\0")  # An empty SETTINGS frame.
                while b"application/grpc" not in received and (data := await loop.sock_recv(peer, 4096)):
                    received += data
    await call
    assert b":authority\x09localhost" in received


async def test_calls_have_a_default_deadline(device_server):
    async with Clientset(device_server.target, timeout=0.05) as clientset:
        with device_server.delaying_calls(), pytest.raises(errors.DeadlineExceeded, match=r"list within 0\.05 s"):
            await clientset.device_v1alpha1.gpus.list()


@pytest.mark.parametrize("timeout", [math.inf, sys.maxsize, 1e9])
async def test_an_endless_timeout_has_not_passed_already(gpus, timeout):
    assert len((await gpus.list(timeout=timeout)).items) == 8


async def test_the_first_call_after_the_servers_return_succeeds(device_server, gpus):
    await gpus.list()
    await device_server.stop()
    for _ in range(20):
        with pytest.raises(errors.Unavailable):
            await gpus.list()
    await device_server.start()
    assert len((await gpus.list()).items) == 8


async def test_leaving_a_watch_leaves_no_stream_and_no_task(device_server, gpus, loop_errors):
    await gpus.list()
    before = len(asyncio.all_tasks())
    for _ in range(200):
        async with gpus.watch() as events:
            async for _ in events:
                break
    gc.collect()
    await until(lambda: statistic(device_server, "watchers", "main") == 0 and len(asyncio.all_tasks()) <= before)


async def test_closing_the_clientset_under_a_watch_is_an_error_not_a_cancellation(device_server):
    async with device_server.clientset() as clientset:
        watch = await clientset.device_v1alpha1.gpus.watch(label_selector="none").__aenter__()
        waiting = asyncio.create_task(anext(watch))
        await clientset.device_v1alpha1.gpus.list()
    with pytest.raises(errors.Unavailable):
        await waiting
    await watch.__aexit__()


async def test_use_outside_its_block_or_its_loop_is_a_plain_error(device_server, gpus):
    with pytest.raises(RuntimeError, match="not open"):
        await device_server.clientset().device_v1alpha1.gpus.list()
    with pytest.raises(RuntimeError, match="not open"):
        await anext(gpus.watch())
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, gpus.list())


async def run_script(server, body):
    head = "import asyncio, os, subprocess\nfrom deviceapi_client import *\nclientset = Clientset()\n"
    done = await run_async("python", "-c", head + textwrap.dedent(body), NVIDIA_DEVICE_API_TARGET=server.target)
    assert done.returncode == 0, done.stderr
    return done


async def test_a_clientset_built_at_import_serves_two_event_loops_in_turn(device_server):
    script = """
        async def count():
            async with clientset:
                print(len((await clientset.device_v1alpha1.gpus.list()).items))
        asyncio.run(count())
        asyncio.run(count())
    """
    done = await run_script(device_server, script)
    assert done.stdout == "8\n8\n"
    assert done.stderr == ""


async def test_the_watches_of_one_event_loop_leave_nothing_for_the_next(device_server):
    script = """
        import contextlib
        async def watch_a_while():
            async with clientset, contextlib.AsyncExitStack() as stack:
                for _ in range(5):
                    factory = await stack.enter_async_context(InformerFactory(clientset))
                    informer = factory.device_v1alpha1.gpus
                while not informer.connected:
                    await asyncio.sleep(0.001)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # So that gRPC's threads lag, as under load.
        for _ in range(30):
            asyncio.run(watch_a_while())
    """
    assert (await run_script(device_server, script)).stderr == ""


async def test_subprocesses_work_and_a_forked_child_is_told_why_it_cannot(device_server):
    script = """
        async def in_child():
            try:
                async with Clientset():
                    pass
            except RuntimeError as error:
                print(error, flush=True)
        async def main():
            async with clientset, InformerFactory(clientset) as informers:
                async def reconcile(key):
                    await (await asyncio.create_subprocess_exec("echo", "ran")).wait()
                    controller.stop()
                controller = Controller(reconcile, informers.device_v1alpha1.gpus)
                await controller.run()
        asyncio.run(main())
        if os.fork() == 0:
            asyncio.run(in_child())
            os._exit(0)
        os.wait()
    """
    ran, complaint = (await run_script(device_server, script)).stdout.splitlines()
    assert ran == "ran"
    assert "is a fork" in complaint


async def test_a_frozen_server_is_noticed_and_a_quiet_one_is_not_an_error(processes):
    server = await processes.fake()
    async with Clientset(processes.target) as clientset, InformerFactory(clientset, stall_timeout=1.5) as informers:
        informer = informers.device_v1alpha1.gpus
        await until(lambda: informer.connected)
        since = time.monotonic()
        await until(lambda: time.monotonic() - informer.staleness > since + 1.6)
        assert informer.statistics().lists == 1

        server.send_signal(signal.SIGSTOP)
        await until(lambda: not informer.connected)
        assert informer.staleness > 1.4
        server.send_signal(signal.SIGCONT)
        await until(lambda: informer.connected)


async def test_interceptors_wrap_calls_and_streams_in_order(device_server):
    story = []

    class Tracer(Interceptor):
        def __init__(self, name):
            self.name = name

        async def unary(self, call, proceed):
            story.append((self.name, call.verb, call.name))
            try:
                return await proceed(call)
            except errors.NotFound:
                story.append((self.name, "not found"))
                raise

        async def stream(self, call, proceed):
            try:
                async for message in proceed(call):
                    yield message
            finally:
                story.append((self.name, call.verb, "closed"))

    async with device_server.clientset(interceptors=[Tracer("outer"), Tracer("inner")]) as clientset:
        with pytest.raises(errors.NotFound):
            await clientset.device_v1alpha1.gpus.get("x")
        assert story == [("outer", "get", "x"), ("inner", "get", "x"), ("inner", "not found"), ("outer", "not found")]
        async with clientset.device_v1alpha1.gpus.watch() as events:
            await take(events, 8)
    assert sorted(story[4:]) == [("inner", "watch", "closed"), ("outer", "watch", "closed")]
    await until(lambda: statistic(device_server, "watchers", "main") == 0)


async def test_metrics_cover_calls_informers_and_queues(device_server, device_clientset, gpus):
    instrument(device_clientset, registry := CollectorRegistry())

    async def reconcile(_):
        pass

    async with (
        InformerFactory(device_clientset) as informers,
        Controller(reconcile, informers.device_v1alpha1.gpus, name="c"),
    ):
        await device_server.settle()
        await gpus.create(plain_gpu("a"))
        with pytest.raises(errors.AlreadyExists):
            await gpus.create(plain_gpu("a"))
        await device_server.settle()

        def sample(name, **labels):
            return registry.get_sample_value(f"device_api_client_{name}", labels)

        assert sample("calls_total", kind="Gpu", verb="create", code="ALREADY_EXISTS") == 1
        assert sample("call_seconds_count", kind="Gpu", verb="create") == 2
        assert sample("informer_objects", kind="Gpu", selection="") == 9
        assert sample("informer_connected", kind="Gpu", selection="") == 1
        assert sample("reconciles_total", controller="c", outcome="success") == 9
        assert sample("queue_depth", controller="c") == 0
