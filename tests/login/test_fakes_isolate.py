"""While a fake is open, no way leads to a real cluster, for which `echo` stands in, and no node is picked silently."""

import asyncio
import contextlib
import os

import kubernetes
import pytest
from kubernetes.aio.client import CoreV1Api

from deviceapi.errors import Invalid
from deviceapi.internal.cluster import sandbox
from deviceapi_client import Clientset, Manager
from deviceapi_client.cluster import connect
from deviceapi_client.job import this_pod
from deviceapi_fake import FakeClientset, FakeCluster, FakePod, FakeServer, allow_cluster
from tests.support.commands import call_ctl
from tests.support.processes import run

REFUSED = "test it on a FakeCluster"


@pytest.fixture
def real(echo, in_a_pod, monkeypatch):
    """The path of the developer's kubeconfig, which $KUBECONFIG names."""
    monkeypatch.setenv("KUBECONFIG", echo.kubeconfig({"token": "t"}))
    return os.environ["KUBECONFIG"]


async def enter(context):
    async with context:
        pass


async def node_names():
    async with connect() as api:
        return [node.metadata.name for node in (await CoreV1Api(api).list_node()).items]


async def gpu_names(clientset):
    return [gpu.metadata.name for gpu in (await clientset.device_v1alpha1.gpus.list()).items]


@contextlib.asynccontextmanager
async def fake_pod():
    with FakePod(server=FakeServer(gpus=1)):
        yield


@pytest.mark.parametrize("fake", [lambda: FakeServer(gpus=1), lambda: FakeClientset(gpus=1), fake_pod])
async def test_with_a_fake_node_open_every_way_to_a_cluster_is_refused(echo, real, fake):
    variables = dict(os.environ)
    with_a_plugin = echo.kubeconfig(echo.plugin(), file="with-a-plugin")
    async with connect() as earlier:
        async with fake():
            for way in (
                connect(),
                connect(with_a_plugin),
                connect(context="c"),
                Clientset.for_cluster(),
                Clientset.for_cluster(kubeconfig=real),
                Manager("a", cluster=True),
            ):
                with pytest.raises(RuntimeError, match=REFUSED):
                    await enter(way)
            with pytest.raises(RuntimeError, match=REFUSED):
                await CoreV1Api(earlier).list_pod_for_all_namespaces()
            with pytest.raises(RuntimeError, match=REFUSED):
                await earlier.call_api("GET", f"{echo.url}/api")
        assert echo.requests == []
        assert echo.plugin_runs == []
        assert dict(os.environ) == variables
        assert (await CoreV1Api(earlier).list_pod_for_all_namespaces()).items


async def test_a_test_that_restores_the_variables_is_still_refused(echo, real):
    variables = dict(os.environ)
    async with FakeServer(gpus=1):
        os.environ.update(variables)
        with pytest.raises(RuntimeError, match=f"{echo.url} is refused"):
            await enter(connect())
        del os.environ["KUBECONFIG"]
        with pytest.raises(RuntimeError, match=f"{echo.url} is refused"):
            await enter(connect())


async def test_the_kubernetes_package_and_child_processes_are_refused(echo, real):
    async with FakeServer(gpus=1):
        with pytest.raises(kubernetes.config.ConfigException, match="a-fake-is-open"):
            kubernetes.config.load_kube_config()
        with pytest.raises(kubernetes.config.ConfigException, match="host/port is not set"):
            kubernetes.config.load_incluster_config()
        with_a_plugin = echo.kubeconfig(echo.plugin(command=str(echo.folder / "plugin")), file="with-a-plugin")
        with pytest.raises(RuntimeError, match=REFUSED):
            kubernetes.config.new_client_from_config(with_a_plugin)
        with pytest.raises(RuntimeError, match=REFUSED):
            await kubernetes.aio.config.new_client_from_config(with_a_plugin)
        assert echo.plugin_runs == []
        done = await call_ctl("--cluster", "get", "gpus", **os.environ)
        assert done.returncode == 1
        assert "a-fake-is-open-so-real-clusters-are-refused" in done.stderr
    assert echo.requests == []


async def test_the_packages_earlier_clients_are_refused_in_typed_raw_and_websocket_calls(echo):
    kubeconfig = echo.kubeconfig({"client-certificate": "ann.crt", "client-key": "ann.key"})
    with kubernetes.config.new_client_from_config(kubeconfig) as blocking:
        core = kubernetes.client.CoreV1Api(blocking)
        async with await kubernetes.aio.config.new_client_from_config(kubeconfig) as api, FakeServer(gpus=1):
            for call in (
                lambda: CoreV1Api(api).list_node(),
                lambda: api.call_api("DELETE", f"{echo.url}/api/v1/nodes/a"),
                lambda: asyncio.to_thread(core.list_node),
                lambda: asyncio.to_thread(blocking.call_api, "DELETE", f"{echo.url}/api/v1/nodes/a"),
                lambda: asyncio.to_thread(kubernetes.stream.stream, core.connect_get_namespaced_pod_exec, "a", "b"),
            ):
                with pytest.raises(RuntimeError, match=REFUSED):
                    await call()
    assert echo.requests == []


async def test_a_child_process_may_reach_only_loopback_and_the_allowed_servers(echo, real, monkeypatch):
    async with FakeServer(gpus=1):
        with allow_cluster(real):
            assert os.environ[sandbox.SERVERS_VARIABLE] == echo.url
        inherited = os.environ[sandbox.SERVERS_VARIABLE]
    # No fake is open now, as in a child. `check` only compares text, and connects to nothing.
    sandbox.check("https://real.invalid")
    monkeypatch.setenv(sandbox.SERVERS_VARIABLE, inherited)
    with pytest.raises(RuntimeError, match=REFUSED):
        sandbox.check("https://real.invalid")
    for relay in (echo.url, "http://localhost:1", "https://[::1]:1"):
        sandbox.check(relay)
    monkeypatch.setenv(sandbox.SERVERS_VARIABLE, "https://test.invalid:1")
    sandbox.check("https://test.invalid:1/api")
    with pytest.raises(RuntimeError, match=REFUSED):
        sandbox.check("https://test.invalid:12")


async def test_a_clientset_with_no_target_finds_the_one_fake_node_or_is_refused(folder, monkeypatch):
    monkeypatch.setenv("NVIDIA_DEVICE_API_TARGET", f"unix://{folder}/real.sock")
    async with FakeServer(gpus=1) as server:
        async with Clientset() as clientset:
            assert await gpu_names(clientset) == server.gpus
        async with FakeServer(gpus=1):
            with pytest.raises(RuntimeError, match="choose an open fake with as_default"):
                await enter(Clientset())
    async with FakeClientset(gpus=1):
        with pytest.raises(RuntimeError, match="the real node is refused"):
            await enter(Clientset())


async def test_with_a_fake_cluster_open_the_usual_ways_lead_to_it(echo, real):
    async with FakeCluster(nodes=["fake"], gpus=1) as cluster:
        assert await node_names() == ["fake"]
        async with Clientset.for_cluster() as clientset:
            assert len(await gpu_names(clientset)) == 1
        with kubernetes.config.new_client_from_config() as api:
            assert (await asyncio.to_thread(kubernetes.client.CoreV1Api(api).read_node, "fake")).metadata.uid
        assert os.environ["KUBECONFIG"] == cluster.kubeconfig
        with pytest.raises(RuntimeError, match=REFUSED):
            await enter(connect(real))
    assert echo.requests == []


async def test_a_test_may_allow_its_own_cluster(echo, real):
    async with FakeServer(gpus=1):
        with allow_cluster(real):
            assert await node_names() == ["trainer"]
        with pytest.raises(RuntimeError, match=REFUSED):
            await node_names()
    with pytest.raises(ValueError, match="kubeconfig is empty"):
        allow_cluster("")


async def test_fakes_may_close_in_any_order(echo, real):
    first = await FakeServer(gpus=1).__aenter__()
    async with FakeServer(gpus=1):
        await first.__aexit__()
        with pytest.raises(RuntimeError, match=REFUSED):
            await node_names()
    assert os.environ["KUBECONFIG"] == real


async def test_of_two_fake_clusters_and_their_nodes_the_test_must_choose(echo):
    async with FakeCluster(nodes=["a"], gpus=1) as first, FakeCluster(nodes=["b"], gpus=1):
        for manager, sort in ((Manager("m", cluster=True), "cluster"), (Manager("m"), "server")):
            with pytest.raises(RuntimeError, match=f"2 fake {sort}s are open.*as_default"):
                await enter(manager)
        with pytest.raises(RuntimeError, match="choose-one-with-as_default"):
            await node_names()

        node = first.nodes["a"]
        with first.as_default():
            assert await node_names() == ["a"]
            async with Manager("m", cluster=True) as manager:
                assert await gpu_names(manager.clientset) == [f"a.{node.gpus[0].lower()}"]
        with node.as_default():
            async with Manager("m") as manager, Clientset() as clientset:
                assert await gpu_names(manager.clientset) == node.gpus
                assert await gpu_names(clientset) == node.gpus


def test_of_two_fake_pods_the_test_must_choose():
    def my_gpus():
        return [device.uuid for device in this_pod().devices]

    with FakePod(server=FakeServer("--node-name=a", gpus=1)) as first:
        with FakePod(server=FakeServer("--node-name=b", gpus=1)) as second:
            with pytest.raises(Invalid, match="several FakePods are open"):
                this_pod()
            for pod in (first, second):
                with pod.as_default():
                    assert my_gpus() == pod.gpus
        assert my_gpus() == first.gpus
    assert first.gpus != second.gpus


async def test_an_open_server_is_not_opened_again(device_server):
    with pytest.raises(RuntimeError, match="already open"):
        await enter(device_server)
    async with device_server.clientset() as clientset:
        assert len(await gpu_names(clientset)) == 8


def test_fixtures_of_unrelated_nodes_are_refused_together(tmp_path):
    pairs = "device_pod, device_server", "device_pod, device_cluster", "device_cluster, device_clientset"
    tests = [f"async def test_{number}({pair}): pass\n" for number, pair in enumerate(pairs)]
    (tmp_path / "test_pairs.py").write_text("".join(tests))
    output = run("pytest", "--asyncio-mode=auto", "-rN", cwd=tmp_path).stdout
    assert "3 errors" in output
    assert output.count("are unrelated nodes") == 3
