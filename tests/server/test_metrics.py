"""The info metric, counters that start at zero, and dcgm-exporter's names, on the fake server."""

import contextlib
from typing import NamedTuple

import grpc
import pytest

from deviceapi.errors import ApiError
from deviceapi_fake import FakeKubelet, FakeServer
from tests.support.helpers import allocate, inside
from tests.support.metrics import ON_ANY_PORT, last_port, scrape

DCGM = "--dcgm-metrics", "--metrics-holder-names"


class Node(NamedTuple):
    server: FakeServer
    kubelet: FakeKubelet
    port: int

    def scrape(self):
        return scrape(self.port)


@pytest.fixture
async def start(caplog):
    caplog.set_level("INFO")

    async def start(*flags, gpus=2, **options):
        server = await stack.enter_async_context(FakeServer(ON_ANY_PORT, *flags, gpus=gpus, **options))
        return Node(server, await stack.enter_async_context(server.kubelet()), last_port(caplog.text))

    async with contextlib.AsyncExitStack() as stack:
        yield start


def holders(page, **labels):
    samples = page.select("DCGM_FI_DEV_GPU_TEMP", **labels)
    return [(each.labels["namespace"], each.labels["pod"], each.labels["container"]) for each in samples]


async def test_the_info_metric_names_each_gpu_and_dcgms_metrics_are_off_by_default(start):
    node = await start()
    page = await node.scrape()
    (info,) = page.select("device_api_gpu_info", index="1")
    assert info.labels == {
        "node": "fake-node",
        "uuid": node.server.gpus[1],
        "index": "1",
        "product": "NVIDIA H100 80GB HBM3",
        "serial": "1650000000001",
        "driver": "570.86.15",
    }
    assert "DCGM" not in page.text


async def test_a_first_xid_sxid_allocation_and_port_error_each_raise_a_series_that_was_zero(start):
    node = await start()
    server, uuid = node.server, node.server.gpus[0]
    before = await node.scrape()
    await node.kubelet.admit("pod")
    for code in (119, 31, 999):
        await server.inject_xid(uuid, code)
    with pytest.raises((ApiError, grpc.RpcError), match="out of service"):
        await allocate(node.kubelet, uuid)
    await server.write_kernel_log("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, Link 32 egress error")
    await server.set_nic("mlx5_0", symbol_error=1, out_of_buffer=1)
    await server.run_for(61)
    after = await node.scrape()
    for name, labels, rise in (
        ("gpu_xids", {"uuid": uuid, "xid": "119"}, 1),
        ("gpu_xids", {"uuid": uuid, "xid": "31"}, 1),
        ("gpu_any_xid", {"uuid": uuid}, 3),
        ("gpu_any_xid", {"uuid": server.gpus[1]}, 0),
        ("nvswitch_any_sxid", {"node": "fake-node", "fatal": "false"}, 1),
        ("nvswitch_any_sxid", {"node": "fake-node", "fatal": "true"}, 0),
        ("allocations", {"resource": "nvidia.com/gpu", "code": "OK"}, 1),
        ("allocations", {"resource": "nvidia.com/gpu", "code": "FAILED_PRECONDITION"}, 1),
        ("nic_counter", {"device": "mlx5_0", "counter": "symbol_error"}, 1),
        ("nic_counter", {"device": "mlx5_0", "counter": "out_of_buffer"}, 1),
    ):
        assert before.value(f"device_api_{name}_total", **labels) == 0, (name, labels)
        assert after.value(f"device_api_{name}_total", **labels) == rise, (name, labels)


async def test_dras_allocations_start_at_zero(start):
    page = await (await start("--dra")).scrape()
    assert page.value("device_api_allocations_total", resource="gpu.nvidia.com", code="FAILED_PRECONDITION") == 0


async def test_a_held_gpu_has_dcgm_exporters_labels_and_units(start):
    node = await start(*DCGM)
    uuid = node.server.gpus[1]
    await node.kubelet.admit("trainer", namespace="ml", device_ids=[uuid])
    await node.server.set_vitals(uuid, utilization_percent=80, memory_used_bytes=3 * 2**30)
    page = await node.scrape()
    (sample,) = page.select("DCGM_FI_DEV_GPU_UTIL", gpu="1")
    assert sample.labels == {
        "gpu": "1",
        "UUID": uuid,
        "pci_bus_id": "00000000:1B:00.0",
        "device": "nvidia1",
        "modelName": "NVIDIA H100 80GB HBM3",
        "Hostname": "fake-node",
        "hostname": "fake-node",
        "DCGM_FI_DRIVER_VERSION": "570.86.15",
        "namespace": "ml",
        "pod": "trainer",
        "container": "main",
    }
    values = page.dcgm(gpu="1")
    assert len(values) == 24  # Only a vGPU has a license.
    assert values["DEV_GPU_UTIL"] == 80
    assert values["PROF_GR_ENGINE_ACTIVE"] == 0.8
    assert values["DEV_FB_USED"] == 3072
    assert values["DEV_FB_USED"] + values["DEV_FB_FREE"] + values["DEV_FB_RESERVED"] == 81_559
    assert holders(page, gpu="0") == [("", "", "")]
    assert page.text.count("# TYPE DCGM_FI_DEV_PCIE_REPLAY_COUNTER counter\n") == 1


async def test_dcgms_metrics_name_no_holder_unless_that_is_asked_for_too(start):
    node = await start("--dcgm-metrics", gpus=1)
    await node.kubelet.admit("secret-pod", namespace="secret-team", container="secret-container")
    page = await node.scrape()
    assert holders(page) == [("", "", "")]
    assert page.value("DCGM_FI_DEV_GPU_TEMP") == 32
    assert "secret" not in page.text


async def test_a_shared_gpu_has_one_series_which_names_its_first_holder(start, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("{version: v1, sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}}")
    node = await start(*DCGM, f"--config-file={config}", gpus=1)
    await node.kubelet.admit("b")
    await node.kubelet.admit("a")
    assert holders(await node.scrape()) == [("default", "a", "main")]


async def test_each_mig_instance_has_its_own_series_memory_and_holder(start):
    node = await start(*DCGM, "--mig-strategy=mixed", gpus=1)
    await node.server.set_mig_devices(0, ["1c.3g.40gb", "2g.20gb"])
    await node.server.settle()
    await node.kubelet.admit("small", {"nvidia.com/mig-2g.20gb": 1})
    page = await node.scrape()
    samples = page.select("DCGM_FI_DEV_FB_FREE", UUID=node.server.gpus[0])
    assert [(each.labels["GPU_I_ID"], each.labels["GPU_I_PROFILE"], each.value) for each in samples] == [
        ("1", "3g.40gb", 40_960),
        ("2", "2g.20gb", 20_480),
    ]
    assert holders(page) == [("", "", ""), ("default", "small", "main")]
    assert "PROF_GR_ENGINE_ACTIVE" in page.dcgm(GPU_I_ID="1")
    assert page.select("DCGM_FI_DEV_GPU_UTIL") == []


async def test_what_a_gpu_cannot_report_has_no_series(start):
    node = await start(*DCGM, profile="cube-mesh")
    await node.server.set_vitals(0, power_watts=None)
    await node.server.inject_xid(1, 79)
    await node.server.lose_gpu(1)
    page = await node.scrape()
    volta = page.dcgm(gpu="0")
    assert "DEV_GPU_TEMP" in volta
    assert [name for name in volta if "PROF" in name or "REMAP" in name or "POWER" in name] == []
    assert page.dcgm(gpu="1") == {"DEV_XID_ERRORS": 79}


async def test_the_last_xid_shows_until_the_gpu_is_reset(start):
    node = await start(*DCGM, gpus=1)
    assert (await node.scrape()).value("DCGM_FI_DEV_XID_ERRORS", err_code="0", err_msg="No Error") == 0
    for code in (48, 94, 48):
        await node.server.inject_xid(0, code)
        await node.server.run_for(1)
    page = await node.scrape()
    assert page.value("DCGM_FI_DEV_XID_ERRORS", err_code="48", err_msg="Xid 48: double-bit ECC error") == 48
    async with (
        node.server.clientset() as clientset,
        clientset.device_v1alpha1.gpus.released(node.server.gpus[0]) as release,
    ):
        release.report_reset()
    assert (await node.scrape()).value("DCGM_FI_DEV_XID_ERRORS") == 0


async def test_a_label_with_quotes_and_control_characters_is_escaped(start):
    node = await start(*DCGM, gpus=1)
    inside(node.server).node.gpus[node.server.gpus[0]].product_name = 'a"b\\c\nd\x1b'
    inside(node.server).running.monitor.rediscover()
    await node.server.settle()
    (sample,) = (await node.scrape()).select("DCGM_FI_DEV_GPU_TEMP")
    assert sample.labels["modelName"] == 'a"b\\c\nd\\x1b'
