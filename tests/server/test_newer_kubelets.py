"""Reloads, restarts and swaps, under each way in which a kubelet treats a second Register on a connected socket."""

import contextlib

import grpc
import pytest

from deviceapi_fake import FakeKubelet, FakeServer
from deviceapi_server.plugin.service import PluginService
from tests.support.helpers import inside, until
from tests.support.rival_plugin import DEVICES, rival_plugin

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("loop_errors"),
    pytest.mark.parametrize("second_register", ["accept", "refuse", "ignore"]),
]
SOCKET_NAMES = pytest.mark.parametrize("flags", [(), ("--own-plugin-sockets",)], ids=["NVIDIA's names", "our own"])


@pytest.fixture
async def kubelet(folder, second_register):
    async with FakeKubelet(folder / "plugins/kubelet.sock", second_register=second_register) as kubelet:
        yield kubelet


def ours(kubelet, *flags):
    return FakeServer(f"--kubelet-socket={kubelet.socket}", *flags, gpus=2)


def sockets(kubelet):
    return sorted(path.name for path in kubelet.socket.parent.glob("nvidia-*.sock"))


async def is_watched(server, kubelet, healthy=2):
    await until(lambda: not inside(server).running.plugin.is_changing)
    await kubelet.wait_for_allocatable(healthy)


async def has_let_go(kubelet):
    await until(lambda: kubelet.allocatable() == 0)


@SOCKET_NAMES
@pytest.mark.parametrize("blindness", ["", "no pod resources", "no healthy device"])
async def test_reloads_and_restarts_keep_the_sockets_name_and_the_kubelet_lets_go_at_the_end(
    kubelet, flags, blindness, folder
):
    if blindness == "no pod resources":
        flags = (*flags, f"--pod-resources-socket={folder}/absent.sock")
    async with ours(kubelet, *flags) as server:
        await is_watched(server, kubelet)
        name, healthy = sockets(kubelet), 2
        if blindness == "no healthy device":
            for gpu in server.gpus:
                await server.inject_xid(gpu, 79)
            healthy = 0
        # A new process knows nothing of the last, but takes far longer to start than a restart here does.
        steps = [server.reload, server.reload, kubelet.restart] + ([] if blindness else [server.restart] * 2)
        for count, step in enumerate(steps, len(kubelet.registrations) + 1):
            await step()
            await until(lambda count=count: len(kubelet.registrations) >= count)
            await is_watched(server, kubelet, healthy)
        assert sockets(kubelet) == name
    await has_let_go(kubelet)


@pytest.mark.parametrize("moment", ["_options", "_list_and_watch"])
async def test_a_reload_may_come_in_the_middle_of_a_registration(kubelet, monkeypatch, moment):
    async with ours(kubelet) as server:
        await is_watched(server, kubelet)
        answer, count = getattr(PluginService, moment), len(kubelet.registrations)

        def interrupt(service, request):
            monkeypatch.undo()
            inside(server).running.plugin.register_again()
            return answer(service, request)

        monkeypatch.setattr(PluginService, moment, interrupt)
        await server.reload()
        await until(lambda: len(kubelet.registrations) >= count + 2)
        await is_watched(server, kubelet)
        assert sockets(kubelet) == ["nvidia-gpu.sock"]
    await has_let_go(kubelet)


@SOCKET_NAMES
@pytest.mark.parametrize("overlaps", [False, True])
async def test_we_take_over_from_nvidias_plugin(kubelet, flags, overlaps):
    async with contextlib.AsyncExitStack() as nvidias:
        await nvidias.enter_async_context(rival_plugin(kubelet.socket))
        await kubelet.wait_for_allocatable(DEVICES)
        if not overlaps:
            await nvidias.aclose()
        async with ours(kubelet, *flags) as server:
            await nvidias.aclose()
            await kubelet.wait_for_allocatable(2)
            assert (await kubelet.admit("pod")).device_ids["nvidia.com/gpu"][0] in server.gpus
    await has_let_go(kubelet)


@SOCKET_NAMES
async def test_nvidias_plugin_takes_over_once_we_have_gone(kubelet, flags):
    async with ours(kubelet, *flags) as server:
        await is_watched(server, kubelet)
    await has_let_go(kubelet)
    async with rival_plugin(kubelet.socket):
        await kubelet.wait_for_allocatable(DEVICES)


@pytest.mark.parametrize("we_stop", [False, True])
async def test_nvidias_plugin_may_start_beside_our_own_sockets(kubelet, we_stop, caplog):
    async with ours(kubelet, "--own-plugin-sockets") as server:
        await is_watched(server, kubelet)
        async with rival_plugin(kubelet.socket):
            if we_stop:
                await server.stop()
            await until(lambda: "in our place" in caplog.text or "goes on offering" in caplog.text)
            await kubelet.wait_for_allocatable(DEVICES)
            await server.stop()
        await has_let_go(kubelet)  # Which a kubelet that had refused a Register of ours would never do.


async def test_the_node_keeps_its_gpus_if_nvidias_plugin_starts_on_our_socket(kubelet, second_register, caplog):
    async with ours(kubelet) as server:
        await is_watched(server, kubelet)
        if second_register != "refuse":
            async with rival_plugin(kubelet.socket):
                await until(lambda: "in our place" in caplog.text)
                await kubelet.wait_for_allocatable(DEVICES)
            return
        with pytest.raises(grpc.aio.AioRpcError, match="already connected"):
            await rival_plugin(kubelet.socket).__aenter__()
        await until(lambda: sockets(kubelet) == ["nvidia-gpu.1.sock"])
        await server.inject_xid(0, 79)
        await kubelet.wait_for_allocatable(1)
        assert "Restart the kubelet before this plugin is removed" in caplog.text

        assert "restart the kubelet" in inside(server).running.problems()["handover"]

        await kubelet.restart()
        await until(lambda: sockets(kubelet) == ["nvidia-gpu.sock"])
        assert "handover" not in inside(server).running.problems()
