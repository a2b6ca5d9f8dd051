"""Each allocation's own socket: what it shows, what it refuses, and how long it lasts."""

import contextlib
import json
import shutil
import urllib.request
from asyncio import to_thread
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.health import findings
from deviceapi.manifests import to_manifest
from deviceapi_client import Clientset
from deviceapi_fake import FakePod, FakeServer
from deviceapi_server.api.socket_quota import TENANT
from tests.support.helpers import checks, condition, ready

pytestmark = pytest.mark.usefixtures("loop_errors")
SLICE = {"nvidia.com/mig-1g.5gb": 1}
either_way = pytest.mark.parametrize("flags", [(), ("--dra",)], ids=["plugin", "dra"])


class Node:
    def __init__(self, server, kubelet, clientset, stack):
        self.server, self.kubelet, self.api, self.stack = server, kubelet, clientset.device_v1alpha1, stack
        self.clientset = clientset
        self.sockets = {}

    async def admit(self, pod, requests=1, **options):
        """Returns the API as that pod has it."""
        admission = await self.kubelet.admit(pod, requests, **options)
        folders = list(admission.mounts.values())
        for spec in Path(self.server.cdi_root).glob("*claim*"):
            if any(spec.stem.partition("_")[2] in name for name in admission.cdi_devices):
                mount = json.loads(spec.read_text())["containerEdits"]["mounts"][-1]
                assert "ro" in mount["options"]
                folders.append(mount["hostPath"])
        (folder,) = folders
        self.sockets[pod] = Path(folder, "api.sock")
        return (await self.stack.enter_async_context(Clientset(f"unix://{folder}/api.sock"))).device_v1alpha1


@pytest.fixture
async def start():
    async def start(*flags, gpus=2, **options):
        server = await stack.enter_async_context(FakeServer("--share-api-with-pods", *flags, gpus=gpus, **options))
        kubelet = await stack.enter_async_context(server.kubelet())
        return Node(server, kubelet, await stack.enter_async_context(server.clientset()), stack)

    async with contextlib.AsyncExitStack() as stack:
        yield start


async def everything(api):
    kinds = (api.gpus, api.gpu_nodes, api.events, api.nics, api.auxiliary_devices)
    return json.dumps([to_manifest(obj) for kind in kinds for obj in (await kind.list()).items])


@either_way
async def test_a_pod_sees_its_own_gpu_and_the_nodes_verdict_and_no_secret(start, flags):
    node = await start(*flags)
    own, other = node.server.gpus
    api = await node.admit("mine", device_ids=[own])
    await node.admit("secret-pod", namespace="secret-team")
    async with node.server.clientset(user_agent="secret-person") as operator:
        gpus, nodes = operator.device_v1alpha1.gpus, operator.device_v1alpha1.gpu_nodes
        await gpus.patch(own, {"metadata": {"labels": {"secret": "x"}, "annotations": {"note": "secret"}}})
        await gpus.set_condition(own, condition("secret.OperatorReady", False, reason="Secret", message="secret"))
        await gpus.set_condition(own, condition("SecretNote", True))
        await gpus.set_condition(own, condition("ThermalReady", False, reason="Hot", message="secret", detail="secret"))
        await gpus.record_event(own, reason="Secret")
        await nodes.set_condition(
            "fake-node", condition("secret.OperatorReady", False, reason="Secret", message="secret")
        )
        await nodes.set_condition("fake-node", condition("CoolingReady", False, reason="Leak", message="secret"))
    await node.server.inject_xid(own, 48, message="pid=7, name=secret")
    await node.server.inject_xid(other, 79)

    shown = await everything(api)
    assert "secret" not in shown.lower()
    assert other not in shown
    (gpu,) = (await api.gpus.list()).items
    assert [held.pod for held in gpu.status.allocations] == ["mine"]
    assert {each.reason for each in findings(gpu)} == {"XidError", "Hot", "Leak", "Cordoned"}
    assert ready(gpu).status == "False"
    (gpu_node,) = (await api.gpu_nodes.list()).items
    assert gpu_node.status.health == "unhealthy"
    assert {each.reason for each in findings(gpu_node)} == {"Leak", "Cordoned"}


async def test_a_pod_can_write_nothing_and_ask_nothing_of_a_neighbours_gpu(start):
    node = await start()
    own, other = node.server.gpus
    api = await node.admit("mine", device_ids=[own])
    assert (await api.gpus.readings(own)).temperature_celsius
    for call in (api.gpus.get(other), api.gpus.readings(other), api.gpus.record_event(other, reason="Bad")):
        with pytest.raises(errors.NotFound):
            await call
    for call in (
        api.gpus.set_condition(own, condition("OperatorReady", False)),
        api.gpus.patch(own, {"metadata": {"labels": {"a": "b"}}}),
        api.gpus.clear_fault(own),
        api.gpu_nodes.set_condition("fake-node", condition("OperatorReady", False)),
    ):
        with pytest.raises(errors.Forbidden):
            await call
    await api.gpus.record_event(own, reason="Bad", severity="Critical")
    event = (await node.api.events.list(field_selector="reason=JobReport")).items[0]
    assert (event.severity, event.writer) == ("Warning", "pod default/mine")


@either_way
async def test_a_mig_device_shows_nothing_of_its_neighbour(start, flags):
    node = await start("--mig-strategy=mixed", *flags, gpus=1, profile="a100-mig")
    own, other, *_ = (await node.api.gpus.get(node.server.gpus[0])).status.hardware.mig_devices
    api = await node.admit("mine", SLICE, device_ids=[own.uuid])
    await node.admit("secret", SLICE, device_ids=[other.uuid])
    await node.server.inject_xid(0, 48, mig=other.index)
    shown = await everything(api)
    assert not [text for text in ("secret", other.uuid, "Xid") if text in shown]
    assert findings(await api.gpus.get(node.server.gpus[0])) == []
    with pytest.raises(errors.Forbidden, match="neighbour's work"):
        await api.gpus.readings(node.server.gpus[0])


async def test_replicas_of_one_gpu_do_not_see_each_other(start, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
    node = await start(f"--config-file={config}", gpus=1)
    api = await node.admit("mine")
    with pytest.raises(errors.Forbidden):
        await api.gpus.readings(node.server.gpus[0])
    await node.admit("secret")
    assert "secret" not in await everything(api)
    await node.kubelet.end("secret")
    assert not node.sockets["secret"].exists()
    assert node.sockets["mine"].exists()


@either_way
async def test_a_socket_outlasts_restarts_and_ends_with_its_pod(start, flags):
    node = await start(*flags, gpus=1)
    api = await node.admit("first")
    folder = node.sockets["first"].parent
    inode = folder.stat().st_ino
    assert folder.parent.stat().st_mode & 0o777 == 0o700
    await node.kubelet.stop()
    await node.server.restart()
    await node.server.run_for(40)
    assert len((await api.gpus.list()).items) == 1
    await node.kubelet.start()
    await node.server.settle()
    assert len((await api.gpus.list()).items) == 1
    assert folder.stat().st_ino == inode

    await node.kubelet.end("first")
    assert not node.sockets["first"].exists()
    await node.admit("second")
    assert list(folder.parent.iterdir()) == [node.sockets["second"].parent]


@either_way
async def test_a_socket_outlasts_a_lost_database(start, flags, tmp_path):
    node = await start(*flags, f"--datastore-endpoint=sqlite://{tmp_path}/state/state.db", gpus=1)
    api = await node.admit("mine")
    await node.server.stop()
    shutil.rmtree(tmp_path / "state")
    await node.server.start()
    await node.server.run_for(40)
    assert [gpu.spec.uuid for gpu in await api.gpus.list()] == node.server.gpus


@either_way
async def test_a_job_still_sees_its_gpu_once_its_mig_device_is_destroyed(start, flags):
    node = await start("--mig-strategy=mixed", *flags, gpus=1, profile="a100-mig")
    api = await node.admit("mine", SLICE)
    await node.server.stop()
    await node.server.set_mig_devices(0, ["7g.40gb"])
    await node.server.start()
    await node.server.run_for(40)
    assert [gpu.status.hardware.mig_devices for gpu in await api.gpus.list()] == [[]]


async def test_files_that_are_not_the_servers_stay_in_the_tenants_folder(start):
    node = await start(gpus=1)
    await node.admit("mine")
    strangers = [node.sockets["mine"].parent.with_name(name) / "data" for name in ("pod-uid", "0123456789abcdef")]
    for path in strangers:
        path.parent.mkdir()
        path.touch()
    await node.kubelet.end("mine")
    await node.server.run_for(40)
    assert [path.exists() for path in strangers] == [True, True]


async def test_a_tenant_sees_each_condition_once_and_that_its_holders_are_known(start):
    node = await start(gpus=1)
    api = await node.admit("mine")
    await node.api.gpus.set_condition(node.server.gpus[0], condition("ThermalReady", False))
    (gpu,) = await api.gpus.list()
    assert [finding.condition for finding in findings(gpu)] == ["ThermalReady"]
    assert gpu.status.allocations_known


async def test_a_socket_returns_after_a_reboot_has_emptied_its_folder(start):
    node = await start(gpus=1)
    api = await node.admit("mine", init=True)
    await node.server.stop()
    shutil.rmtree(node.sockets["mine"].parent.parent)
    await node.server.reboot()
    await node.server.settle()
    assert len((await api.gpus.list()).items) == 1


async def test_a_pod_starts_even_if_its_socket_cannot_be_made_and_a_check_says_so(start):
    node = await start(gpus=1)
    obstacle = Path(node.server.target.removeprefix("unix://")).with_name("tenants")
    await to_thread(obstacle.touch)
    await node.kubelet.admit("mine")
    await node.server.settle()
    assert (await checks(node.clientset))["PodSocketsReady"].status == "False"
    await to_thread(obstacle.unlink)
    await node.server.settle()
    await node.server.settle()
    assert (await checks(node.clientset))["PodSocketsReady"].status == "True"


async def test_a_tenant_that_uses_up_its_socket_keeps_no_other_from_hearing_of_a_fault(start):
    node = await start()
    await node.admit("greedy", device_ids=node.server.gpus[:1])
    api = await node.admit("mine")
    with pytest.raises(errors.Unavailable, match=f"limit of {TENANT.watchers} watchers"):  # noqa: PT012
        for _ in range(TENANT.watchers + 1):
            greedy = await node.stack.enter_async_context(Clientset(f"unix://{node.sockets['greedy']}"))
            await anext(await node.stack.enter_async_context(greedy.device_v1alpha1.gpus.watch()))
    await node.server.inject_xid(1, 79)
    assert await api.gpus.wait_for(node.server.gpus[1], condition="Ready", status="False", timeout=30)


def test_a_fake_pod_has_no_more_rights_than_a_real_one():
    async def cordon(target=None):
        async with Clientset(target, timeout=1) as clientset:
            await clientset.device_v1alpha1.gpus.set_condition(fake.gpus[0], condition("OperatorReady", False))

    with FakePod() as fake:
        with pytest.raises(errors.Unavailable):
            fake.run(cordon())
        with pytest.raises(errors.Forbidden):
            fake.run(cordon(fake.environment["DEVICE_API_SHARED_TARGET"]))


@pytest.mark.parametrize("is_asked", [False, True])
async def test_the_metrics_name_holders_only_on_request(start, caplog, is_asked):
    caplog.set_level("INFO")
    node = await start("--metrics-bind-address=127.0.0.1:0", f"--metrics-holder-names={is_asked}")
    await node.kubelet.admit("secret")
    (port,) = (record.args[0] for record in caplog.records if "metrics and probes" in record.msg)

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/metrics"
        ) as page:
            return page.read().decode()

    text = await to_thread(scrape)
    assert "device_api_gpu_holder{" in text
    assert ("secret" in text) == is_asked
