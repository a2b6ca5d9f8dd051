"""dcgm-exporter's metrics through the real nvidia-ml-py, from a stand-in library."""

import pytest

from deviceapi_client import Clientset
from tests.support.helpers import until
from tests.support.metrics import ON_ANY_PORT, last_port, scrape
from tests.support.nvml import StubNode, build_stub, gpu

pytestmark = pytest.mark.slow

UNKNOWN = 999
# No two numbers are the same, so that a mix-up shows.
VITALS = {
    "sm_mhz": 1410,
    "memory_mhz": 1215,
    "celsius": 61,
    "memory_celsius": 68,
    "milliwatts": 250_500,
    "millijoules": 2**40,
    "use": 97,
    "memory_use": 43,
    "encoder_use": 11,
    "encoder_stall": 0,
    "decoder_use": 12,
    "pcie_replays": 9,
    "rows_correctable": 4,
    "rows_uncorrectable": 5,
    "remap_failed": 0,
    "rows_stall": 0,
    "link_tx_kib_per_ms": 2,
    "link_rx_kib_per_ms": 3,
    "licensed": 1,
}
GPM = {"1": 90, "5": 35, "10": 20, "20": 6, "21": 7}


def hopper(index, **more):
    return gpu(index, vitals=VITALS, gpm=GPM, used_mib=1000) | more


async def serve(node, *described):
    node.describe(described)
    node.install()
    return last_port((await node.serve(ON_ANY_PORT, "--dcgm-metrics", "--mig-strategy=mixed")).log)


async def page_with(port, name, **labels):
    """Scrapes until that metric is there, since a rate needs two scrapes."""

    async def has_it():
        page = await scrape(port)
        return page if name in page.dcgm(**labels) else None

    return await until(has_it)


def live_samples(notes):
    return notes.count("sample") - notes.count("freed")


async def test_all_25_metrics_are_read_in_dcgm_exporters_units(node):
    port = await serve(node, hopper(0), gpu(1, vitals={"memory_celsius": 0}))
    assert [name for name in (await scrape(port)).dcgm(gpu="0") if "PROF" in name or "NVLINK" in name] == []
    await page_with(port, "DEV_NVLINK_BANDWIDTH_TOTAL", gpu="0")
    page = await page_with(port, "PROF_DRAM_ACTIVE", gpu="0")
    assert page.dcgm(gpu="0", device="nvidia0", pci_bus_id="00000000:F0:00.0") == {
        "DEV_SM_CLOCK": 1410,
        "DEV_MEM_CLOCK": 1215,
        "DEV_GPU_TEMP": 61,
        "DEV_MEMORY_TEMP": 68,
        "DEV_POWER_USAGE": 250.5,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 2**40,
        "DEV_GPU_UTIL": 97,
        "DEV_MEM_COPY_UTIL": 43,
        "DEV_ENC_UTIL": 11,
        "DEV_DEC_UTIL": 12,
        "DEV_FB_FREE": 40_704,
        "DEV_FB_USED": 1000,
        "DEV_FB_RESERVED": 256,
        "DEV_PCIE_REPLAY_COUNTER": 9,
        "DEV_XID_ERRORS": 0,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 4,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 5,
        "DEV_ROW_REMAP_FAILURE": 0,
        # Each of 18 links carries 5,000 KiB a second. The stand-in's clock is read a little before the server's.
        "DEV_NVLINK_BANDWIDTH_TOTAL": pytest.approx(90, rel=0.25),
        "DEV_VGPU_LICENSE_STATUS": 1,
        "PROF_GR_ENGINE_ACTIVE": 0.9,
        "PROF_PIPE_TENSOR_ACTIVE": 0.35,
        "PROF_DRAM_ACTIVE": 0.2,
        "PROF_PCIE_TX_BYTES": 6 * 2**20,
        "PROF_PCIE_RX_BYTES": 7 * 2**20,
    }
    assert page.dcgm(gpu="1").keys() == {"DEV_FB_FREE", "DEV_FB_USED", "DEV_FB_RESERVED", "DEV_XID_ERRORS"}


async def test_a_gpu_that_fails_at_sampling_keeps_its_other_metrics_and_leaks_no_sample(node):
    errors = {"nvmlGpmSampleGet": UNKNOWN, "nvmlDeviceGetTotalEnergyConsumption": UNKNOWN}
    port = await serve(node, hopper(0, errors=errors), hopper(1))
    failing = (await page_with(port, "PROF_DRAM_ACTIVE", gpu="1")).dcgm(gpu="0")
    assert [name for name in failing if "PROF" in name or "ENERGY" in name] == []
    assert failing["DEV_DEC_UTIL"] == 12
    assert live_samples(node.notes) == 1


async def test_each_gpu_instance_is_sampled_and_one_that_is_destroyed_frees_its_sample(node):
    migs = [
        {"uuid": "MIG-a", "profile_id": 9, "gi": 2, "used_mib": 300, "gpm": {"1": 50}},
        {"uuid": "MIG-b", "profile_id": 9, "gi": 2, "ci": 1, "used_mib": 300},
        {"uuid": "MIG-c", "profile_id": 19, "gi": 7, "used_mib": 40, "gpm": {"1": 25, "10": 5}},
    ]
    port = await serve(node, hopper(0, mig_enabled=True, mig=migs))
    await page_with(port, "PROF_GR_ENGINE_ACTIVE", GPU_I_ID="2")
    page = await page_with(port, "PROF_GR_ENGINE_ACTIVE", GPU_I_ID="7")
    large = page.dcgm(GPU_I_ID="2", GPU_I_PROFILE="3g.20gb")
    assert large["PROF_GR_ENGINE_ACTIVE"] == 0.5
    assert large["DEV_FB_USED"] == 300
    assert "PROF_DRAM_ACTIVE" not in large
    small = page.dcgm(GPU_I_ID="7", GPU_I_PROFILE="1g.5gb")
    assert small["PROF_GR_ENGINE_ACTIVE"] == 0.25
    assert small["DEV_FB_USED"] == 40
    assert small["DEV_GPU_TEMP"] == 61
    assert "DEV_GPU_UTIL" not in small
    assert live_samples(node.notes) == 2
    node.say("destroy 0 2")
    await scrape(port)
    assert live_samples(node.notes) == 1


async def test_no_sample_outlives_a_release_of_the_driver(node, kubelet, processes):
    port = await serve(node, hopper(0), hopper(1))
    await page_with(port, "PROF_DRAM_ACTIVE", gpu="1")
    assert live_samples(node.notes) == 2
    async with Clientset(processes.target) as clientset:
        async with clientset.device_v1alpha1.gpus.released(node.uuids[0], force=True):
            assert live_samples(node.notes[: node.notes.index("shutdown")]) == 0
            assert "PROF_DRAM_ACTIVE" not in (await scrape(port)).dcgm(gpu="1")
            assert live_samples(node.notes) == 0
        assert (await page_with(port, "PROF_DRAM_ACTIVE", gpu="1")).dcgm(gpu="1")["PROF_DRAM_ACTIVE"] == 0.2


async def test_a_hung_query_hangs_no_scrape_and_is_not_queued_again(node):
    port = await serve(node, hopper(0))
    node.say("set 0 encoder_stall 1")
    for _ in range(2):
        page = await scrape(port)
        assert page.select("device_api_gpu_condition", type="Ready")
        assert "DEV_ENC_UTIL" not in page.dcgm(gpu="0")
    assert node.notes.count("stalling") == 1
    node.say("set 0 encoder_stall 0")
    assert (await page_with(port, "DEV_ENC_UTIL", gpu="0")).dcgm(gpu="0")["DEV_ENC_UTIL"] == 11


async def test_a_scrape_waits_only_once_behind_hung_vitals(node):
    port = await serve(node, hopper(0))
    node.say("set 0 rows_stall 1", "xid 0 63")
    await until(lambda: "stalling" in node.notes)
    assert (await scrape(port)).dcgm(gpu="0")["DEV_XID_ERRORS"] == 63


async def test_a_driver_without_gpm_or_the_newer_memory_call_gives_the_rest(processes):
    node = StubNode(processes, build_stub(processes.folder, "-DDRIVER_470"))
    port = await serve(node, hopper(0, errors={"nvmlDeviceGetMemoryInfo_v2": 13}))
    values = (await page_with(port, "DEV_NVLINK_BANDWIDTH_TOTAL", gpu="0")).dcgm(gpu="0")
    assert [name for name in values if "PROF" in name or "RESERVED" in name] == []
    assert values["DEV_FB_USED"] == 256
