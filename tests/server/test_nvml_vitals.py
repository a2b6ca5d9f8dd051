"""Vitals and readings through the real nvidia-ml-py, from a stand-in library."""

import dataclasses
import re
import urllib.request

import pytest

from deviceapi.errors import Unavailable
from deviceapi.v1alpha1 import Readings, Vitals
from deviceapi_client import Clientset
from deviceapi_server.driver.fabric_manager import registers_on_demand
from deviceapi_server.driver.files.root import Root
from tests.support.helpers import statuses, until
from tests.support.nvml import StubNode, build_stub, gpu

NOT_FOUND, UNKNOWN = 6, 999
# No two numbers are the same, so that a mix-up shows.
EVERYTHING = {
    "ecc": 1,
    "corrected": 2,
    "uncorrected": 3,
    "rows_correctable": 4,
    "rows_uncorrectable": 5,
    "remap_pending": 1,
    "remap_failed": 0,
    "single_bit_pages": 6,
    "double_bit_pages": 7,
    "retirement_pending": 1,
    "pcie_width": 8,
    "max_pcie_width": 16,
    "pcie_replays": 9,
    "links_down_mask": 0b100,
    "clock_reasons": 0x4C,
    "fabric_state": 3,
    "fabric_status": 0,
    "cluster": 0xAB,
    "clique": 10,
    "addressing": 1,
    "rows_stall": 0,
    "celsius": 61,
    "milliwatts": 250_500,
    "limit_milliwatts": 400_000,
    "sm_mhz": 1410,
    "memory_mhz": 1215,
    "use": 97,
    "memory_use": 43,
}
VITALS = Vitals(
    ecc_enabled=True,
    uncorrectable_ecc_errors=3,
    retired_pages=13,
    retirement_pending=True,
    remapped_rows_correctable=4,
    remapped_rows_uncorrectable=5,
    remap_pending=True,
    remap_failed=False,
    hardware_slowdown=True,
    thermal_slowdown=True,
    power_brake_slowdown=False,
    pcie_width=8,
    max_pcie_width=16,
    best_pcie_width=8,
    nvlinks_up=11,
    best_nvlinks_up=11,
    nvlinks_down=[2],
    fabric_state="Completed",
    fabric_clique="00000000-0000-0000-0000-0000000000ab.10",
)


@pytest.fixture
async def gpus(processes):
    async with Clientset(processes.target) as clientset:
        yield clientset.device_v1alpha1.gpus


def full(index, errors=(), **changes):
    return gpu(index, nvlinks=[-1] * 12, vitals=EVERYTHING | changes, errors=dict(errors))


async def vitals_of(gpus, name):
    return (await gpus.wait_for(name, lambda each: each.status.vitals.max_pcie_width)).status.vitals


async def test_every_vital_reading_and_fact_is_read(node, gpus):
    node.describe([full(0) | {"brand": 14, "architecture": 7, "compute_capability": [8, 0]}, gpu(1, brand=5)])
    node.install()
    server = await node.serve("--metrics-bind-address=127.0.0.1:0", NODE_NAME="here")
    name, geforce = node.uuids
    assert await vitals_of(gpus, name) == VITALS
    assert dataclasses.replace(await gpus.readings(name), time=None) == Readings(
        temperature_celsius=61,
        power_watts=250.5,
        power_limit_watts=400,
        memory_used_bytes=0,
        sm_clock_mhz=1410,
        memory_clock_mhz=1215,
        utilization_percent=97,
        memory_utilization_percent=43,
        correctable_ecc_errors=2,
        uncorrectable_ecc_errors=3,
        pcie_replays=9,
        clock_reasons=["PowerCap", "HardwareSlowdown", "HardwareThermal"],
    )
    facts = (await gpus.get(name)).status.hardware
    assert facts.brand == "Nvidia"
    assert facts.architecture == "Ampere"
    assert facts.compute_capability == "8.0"
    assert facts.cuda_version == "12.8"
    assert facts.addressing_mode == "HMM"

    silent = await gpus.get(geforce)
    assert silent.status.vitals == Vitals()
    assert statuses(silent) == {"Ready": "True", "NVMLReady": "True"}
    assert (await gpus.readings(geforce)).temperature_celsius is None

    (port,) = re.findall(r"on port (\d+)", server.log)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:  # noqa: ASYNC210 (another process's)
        metrics = answer.read().decode()
    assert re.findall(r"^device_api_gpu_(?:sm_clock_hertz|utilization_ratio)(.*)", metrics, re.MULTILINE) == [
        f'{{node="here",uuid="{name}"}} 1.41e+09',
        f'{{node="here",uuid="{name}"}} 0.97',
    ]


async def test_one_querys_error_hides_no_others_answer(node, gpus):
    errors = {"nvmlDeviceGetTotalEccErrors": UNKNOWN, "nvmlDeviceGetGpuFabricInfoV": NOT_FOUND}
    node.describe([full(0, errors, remap_failed=1), full(1, fabric_status=UNKNOWN)])
    node.install()
    await node.serve()
    assert await vitals_of(gpus, node.uuids[0]) == dataclasses.replace(
        VITALS, uncorrectable_ecc_errors=None, remap_failed=True, unreadable=["ECC errors"]
    )
    assert [fault.reason for fault in (await gpus.get(node.uuids[0])).status.faults] == ["RemapFailed"]
    assert (await vitals_of(gpus, node.uuids[1])).fabric_state == "Failed"
    (fault,) = (await gpus.get(node.uuids[1])).status.faults
    assert "fabric failed: Unknown Error" in fault.message


async def test_the_fabrics_health_mask_and_the_grounds_for_a_return_are_read(node, gpus):
    all_false = 0x1AA
    masks = [all_false, all_false ^ 0b11, all_false ^ 0b11_0000, all_false + 0x400]
    node.describe(
        [full(i, fabric_health=mask, sram_exceeded=i % 2, unrepairable=i // 2) for i, mask in enumerate(masks)]
    )
    node.install()
    await node.serve()
    read = [await vitals_of(gpus, uuid) for uuid in node.uuids]
    problems = [[], ["DegradedBandwidth"], ["RouteUnhealthy"], ["IncorrectConfiguration"]]
    assert [vitals.fabric_problems for vitals in read] == problems
    assert [vitals.sram_threshold_exceeded for vitals in read] == [False, True, False, True]
    assert [vitals.unrepairable_memory for vitals in read] == [False, False, True, True]


async def test_fabric_managers_mode_is_read_from_the_drivers_root(node, gpus):
    node.describe([full(0, fabric_state=2)])
    node.install()
    config = node.root / "usr/share/nvidia/nvswitch/fabricmanager.cfg"
    config.parent.mkdir(parents=True)
    config.write_text("FABRIC_MODE=1\n")
    await node.serve()
    assert (await vitals_of(gpus, node.uuids[0])).fabric_on_demand
    assert "fabric" not in [check.name for check in (await gpus.get(node.uuids[0])).status.checks]


@pytest.mark.parametrize(
    ("text", "is_on_demand"),
    [
        (b"LOG_LEVEL=4\nFABRIC_MODE=1\nFABRIC_MODE_RESTART=0\n", True),
        (b"\xef\xbb\xbfFABRIC_MODE = 2\r\n", True),
        (b"# caf\xe9: FABRIC_MODE=1\n#FABRIC_MODE=1\nFABRIC_MODE=0\nFABRIC_MODE_RESTART=1", False),
        (b"", False),
    ],
)
def test_only_a_mode_that_is_set_counts(folder, text, is_on_demand):
    config = folder / "etc/nvidia/fabricmanager.cfg"
    config.parent.mkdir(parents=True)
    config.write_bytes(text)
    assert registers_on_demand(Root(folder, "/")) is is_on_demand


async def test_driver_470_gives_what_it_has(processes, gpus):
    node = StubNode(processes, build_stub(processes.folder, "-DDRIVER_470"))
    node.describe([full(0)])
    node.install()
    await node.serve()
    assert await vitals_of(gpus, node.uuids[0]) == dataclasses.replace(VITALS, fabric_state=None, fabric_clique=None)


async def test_an_xid_has_the_vitals_read_again_and_a_stalled_query_delays_none(node, gpus, kubelet):
    node.describe([full(0), full(1), full(2)])
    node.install()
    await node.serve()
    await vitals_of(gpus, node.uuids[0])
    node.say("set 0 rows_stall 1", "set 0 remap_failed 1", "xid 0 63", "xid 2 48")
    await until(lambda: "stalling" in node.notes)
    await kubelet.wait_for_allocatable(2)
    with pytest.raises(Unavailable, match="a query of vitals hangs"):
        async with gpus.released(node.uuids[2], force=True):
            pass
    node.say("xid 1 48")
    await kubelet.wait_for_allocatable(1)
    node.say("set 0 rows_stall 0")
    await kubelet.wait_for_allocatable(0)
