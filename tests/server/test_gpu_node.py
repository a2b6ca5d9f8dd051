"""The GpuNode, and the last good config file."""

import signal
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.v1alpha1 import GpuCount, GpuNode, ObjectMeta, OfferedResource
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from tests.support.helpers import checks, inside, statuses, until

pytestmark = pytest.mark.usefixtures("loop_errors")
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: %d}]}}"
BAD = {"not YAML": "flags: [", "a bad value": "flags: {migStrategy: some}", "unfit for the node": SLICED % 999_999}


@pytest.fixture
def nodes(device_clientset):
    return device_clientset.device_v1alpha1.gpu_nodes


@pytest.mark.device_server("--device-list-strategy=cdi-cri", "--auxiliary-resources=gds", gpus=2)
async def test_it_has_the_checks_the_counts_and_the_resources(device_server, device_kubelet, nodes):
    await device_server.inject_xid(0, 79)
    node = await nodes.get("fake-node")
    names = ("Store", "Driver", "GpuCount", "CDI", "Kubelet", "Offers", "Configuration", "KernelLog", "Nics")
    assert statuses(node) == dict.fromkeys(["Ready", *(f"device.nvidia.com/{name}Ready" for name in names)], "True")
    assert node.status.gpu_count == GpuCount(served=2, offered=1, nvml=2, pci_bus=2)
    assert node.status.resources == [
        OfferedResource(name="nvidia.com/gds", devices=1000, healthy=1000, registered=True),
        OfferedResource(name="nvidia.com/gpu", devices=2, healthy=1, registered=True),
    ]


async def test_it_is_written_only_when_it_changes(device_server, device_kubelet, nodes):
    before = await nodes.get("fake-node")
    await device_kubelet.admit("pod")
    await device_server.inject_xid(0, 13)
    device_server.clock.advance(600)
    await device_server.settle()
    assert await nodes.get("fake-node") == before


async def test_it_follows_a_check_by_itself(device_kubelet, nodes):
    await device_kubelet.stop()
    node = await nodes.wait_for("fake-node", condition="Ready", status="False", timeout=30)
    assert statuses(node)["device.nvidia.com/KubeletReady"] == "False"
    assert node.status.gpu_count.offered == 0


async def test_clients_can_only_read_it(device_clientset):
    with pytest.raises(errors.Unimplemented):
        await device_clientset.resource(GpuNode).create(GpuNode(metadata=ObjectMeta(name="other")))


async def test_a_renamed_node_has_one(folder):
    for name in ("before", "after"):
        flags = (f"--datastore-endpoint=sqlite://{folder}/state.db", f"--node-name={name}")
        async with FakeServer(*flags) as server, server.clientset() as clientset:
            await server.settle()
            assert [each.metadata.name for each in (await clientset.device_v1alpha1.gpu_nodes.list()).items] == [name]


@pytest.mark.parametrize(
    ("given", "name"),
    [("GPU_7.example.com", "GPU_7.example.com"), ("rack 4/nœud", "rack-4-n-ud"), ("n" * 300, "n" * 253)],
    ids=["valid", "odd characters", "too long"],
)
async def test_it_can_be_got_whatever_the_node_is_called(given, name):
    async with FakeServer(f"--node-name={given}") as server, server.clientset() as clientset:
        await server.settle()
        nodes = clientset.device_v1alpha1.gpu_nodes
        assert (await nodes.list()).items == [await nodes.get(name)]
        assert (await clientset.device_v1alpha1.gpus.get(server.gpus[0])).status.hardware.node_name == given


@pytest.mark.device_server("--expected-gpus=3", gpus=2)
async def test_fewer_gpus_than_are_expected_make_it_unready(device_kubelet, device_clientset):
    assert "2 GPUs are served, but --expected-gpus is 3" in (await checks(device_clientset))["Ready"].message


@pytest.mark.parametrize("text", BAD.values(), ids=BAD)
async def test_a_rejected_config_file_is_reported_and_a_restart_keeps_the_last_good_one(folder, text):
    (config := folder / "config.yaml").write_text(SLICED % 2)
    async with (
        FakeServer(f"--config-file={config}", gpus=2) as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
    ):

        async def state():
            await server.settle()
            conditions = await checks(clientset)
            return kubelet.allocatable(), conditions["Ready"].status, conditions["ConfigurationReady"].status

        config.write_text(SLICED % 3)
        await server.reload()
        config.write_text(text)
        with pytest.raises(ValueError, match=r"config\.yaml|limit"):
            await server.reload()
        assert await state() == (6, "True", "False")
        for _ in range(2):
            await server.restart()
            assert await state() == (6, "True", "False")
        assert "started on the last good one" in (await checks(clientset))["ConfigurationReady"].message

        config.write_text(SLICED % 4)
        await server.reload()
        assert await state() == (8, "True", "True")
        config.unlink()
        await server.restart()
        assert await state() == (8, "True", "False")


async def test_a_file_that_a_start_rejected_is_taken_once_it_fits(folder):
    (config := folder / "config.yaml").write_text("flags: {migStrategy: none}")
    async with FakeServer(f"--config-file={config}", profile="a100-mig") as server, server.kubelet() as kubelet:
        config.write_text("flags: {migStrategy: single}")
        await server.restart()
        await server.settle()
        assert inside(server).running.problems()["configuration"]
        for gpu in server.gpus:
            await server.set_mig_devices(gpu, ["1g.5gb"] * 7)
        await kubelet.wait_for_allocatable(14)
        assert not inside(server).running.problems()["configuration"]


async def test_a_file_whose_cdi_specs_are_incomplete_does_not_become_the_last_good_one(folder):
    (config := folder / "config.yaml").write_text(SLICED % 2)
    async with FakeServer(f"--config-file={config}", gpus=2) as server, server.kubelet() as kubelet:
        await server.remove_device_node("/dev/nvidia-uvm")
        config.write_text("flags: {plugin: {deviceListStrategy: cdi-cri}}")
        await server.reload()
        await server.settle()
        assert kubelet.allocatable() == 0
        config.unlink()
        await server.restart()
        await kubelet.wait_for_allocatable(4)


@pytest.mark.parametrize("text", BAD.values(), ids=BAD)
async def test_a_first_start_with_a_bad_config_file_fails(folder, text):
    (folder / "config.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"config\.yaml|limit"):
        await FakeServer(f"--config-file={folder}/config.yaml").__aenter__()


async def test_a_process_keeps_the_copy_beside_its_database_and_forgets_it_with_the_flag(processes):
    copy, config = Path(f"{processes.database}.last-good-config"), processes.folder / "config.yaml"
    config.write_text(SLICED % 2)
    server = await processes.fake(f"--config-file={config}")
    await until(copy.exists)
    config.write_text(BAD["a bad value"])
    server.send_signal(signal.SIGHUP)
    await server.logs("was not reloaded")
    server.kill()
    await server.ends()
    assert (
        await processes.start(
            "device-fake-server", *processes.flags, f"--config-file={config}", "--check-config"
        ).ends()
        == 1
    )

    server = await processes.fake(f"--config-file={config}")
    assert "ERROR   The config file was rejected, and the server started on the last good one" in server.log
    async with Clientset(processes.target) as clientset:
        assert "'some'" in (await checks(clientset))["ConfigurationReady"].message
    server.terminate()
    await server.ends()

    await processes.fake()
    await until(lambda: not copy.exists())


async def test_a_gpu_that_is_lost_from_the_first_start_is_served_as_faulty():
    server = FakeServer(gpus=2)
    await server.lose_gpu(1)
    async with server, server.kubelet() as kubelet:
        assert kubelet.devices() == dict(zip(server.gpus, ("Healthy", "Unhealthy"), strict=True))
        assert inside(server).running.problems()["count"] == ""
