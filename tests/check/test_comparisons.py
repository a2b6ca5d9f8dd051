"""How single values are compared with nvidia-smi's, and a spec's paths with the machine's files."""

import json
from types import SimpleNamespace

import pytest

from deviceapi.v1alpha1 import Fault, Gpu, GpuCount, GpuNode, GpuNodeStatus, GpuStatus, Hardware, Link, Readings, Vitals
from deviceapi_check import _gpus, _pairs
from deviceapi_check._cdi import Specs, check_specs
from deviceapi_check._comparison import Comparison
from deviceapi_check._gpus import check_discovery, check_health
from deviceapi_check._pairs import Pair
from deviceapi_check._results import Difference, failed
from deviceapi_check._smi import SmiReport
from deviceapi_server.config.settings import Settings
from tests.support import smi
from tests.support.gpu_machine import a100


def theirs(schema=12, **lies):
    xml = smi.report([a100(0)], schema, {path.replace("__", "/"): value for path, value in lies.items()})
    (gpu,) = SmiReport(f"WARNING: infoROM is corrupted\n{xml}\nWARNING: again").gpus.values()
    return {
        pair.name: pair.theirs for pair in (*_pairs.vital_pairs(Vitals(), gpu), *_pairs.reading_pairs(Readings(), gpu))
    }


@pytest.mark.parametrize("schema", [11, 12, 13])
def test_tags_that_drivers_have_renamed_are_found_in_every_schema(schema):
    values = theirs(schema)
    assert values["power_watts"] == 91.5
    assert values["power_limit_watts"] == 400
    assert values["clock reason Idle"] is True
    assert values["thermal_slowdown"] is False


def test_ecc_errors_are_summed_in_each_generations_layout():
    assert theirs(ecc_errors__volatile__double_bit__total=5)["uncorrectable_ecc_errors"] == 5
    split = {"ecc_errors__volatile__sram_uncorrectable_parity": 1, "ecc_errors__volatile__sram_uncorrectable_secded": 2}
    assert theirs(**split)["uncorrectable_ecc_errors"] == 3


@pytest.mark.parametrize("text", ["N/A", "[GPU requires reset]", "Unknown Error", "Insufficient Permissions", ""])
def test_an_error_in_place_of_a_value_is_no_value(text):
    assert theirs(remapped_rows__remapped_row_pending=text)["remap_pending"] is None


@pytest.mark.parametrize(
    ("state", "status", "ours"),
    [("In Progress", "N/A", "InProgress"), ("Completed", "Unknown Error", "Failed"), ("N/A", "N/A", None)],
)
def test_a_fabric_that_is_not_complete_has_no_clique(state, status, ours):
    values = theirs(fabric__state=state, fabric__status=status)
    assert values["fabric_state"] == ours
    assert values["fabric_clique"] is None


@pytest.mark.parametrize(
    ("ours", "samples", "status"),
    [
        (55, [0, 100], "passed"),
        (45, [40, 40], "passed"),
        (46, [40, 40], "failed"),
        (None, [0], "failed"),
        (3, [None], "not checked"),
    ],
)
def test_a_moving_value_may_lie_between_nvidia_smis_samples_or_within_its_tolerance(ours, samples, status):
    comparison = Comparison("readings")
    comparison.add(Pair("value", ours, sample, tolerance=5) for sample in samples)
    assert comparison.result().status == status


@pytest.mark.parametrize(("pci_class", "compared"), [(0x030200, "PIX"), (0, None)])
def test_a_pcie_path_is_compared_only_where_sysfs_has_the_gpu(pci_class, compared):
    hardware = Hardware(pci_class=pci_class, links=[Link(peer_uuid="peer", pcie="System")])
    gpu = Gpu(status=GpuStatus(hardware=hardware))
    *_, link = _pairs.link_pairs(gpu, {"peer": Hardware(index=1)}, {(0, 1): "PIX"}, {})
    assert link == Pair("link to GPU 1", "SYS", compared)


def test_a_spec_that_names_what_the_host_lacks_fails(tmp_path):
    for name in ("libcuda.so.1", "nvidia0"):
        (tmp_path / name).touch()
    edits = {
        "mounts": [{"hostPath": "/libcuda.so.1"}, {"hostPath": "/etc/passwd"}],
        "deviceNodes": [{"hostPath": "/dev/null"}, {"hostPath": "/nvidia0"}],
        "hooks": [{"path": "/libcuda.so.1"}],
    }
    spec = {"kind": "a/gpu", "containerEdits": {}, "devices": [{"name": "0", "containerEdits": edits}]}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (result,) = check_specs(
        Specs(tmp_path), ["a/gpu=0", "a/gds=all"], Settings(container_driver_root=str(tmp_path)), ""
    )
    assert [(each.subject, each.found) for each in result.differences] == [
        ("a/gds=all", "nothing"),
        ("/etc/passwd", "nothing"),
        ("/nvidia0", "another kind of file"),
        ("/libcuda.so.1", "no program"),
    ]


def test_what_a_driver_says_cannot_forge_a_line():
    result = failed("facts", "a\npassed", [Difference("name", "\x1b[2J", "b")])
    assert result.as_text().splitlines() == [
        "FAILED       facts       a\\npassed",
        "                         name: found \\x1b[2J, expected b",
    ]


def test_a_gpu_that_was_withheld_from_this_container_is_not_checked_and_fails_nothing():
    given = Gpu(status=GpuStatus(hardware=Hardware(product_name="L4", driver_version="570")))
    lost = Fault(message="the driver no longer lists the GPU")
    withheld = Gpu(status=GpuStatus(hardware=Hardware(pci_address="0000:3b:00.0", minor_number=250), faults=[lost]))
    server = SimpleNamespace(gpus=[given, withheld], node=GpuNode())
    seen, hidden = check_discovery(server, None)
    assert seen.status == "passed"
    assert hidden.status == "not checked"
    assert "0000:3b:00.0" in hidden.message
    assert check_health(server).status == "passed"


def test_more_gpus_on_the_bus_fail_a_host_but_not_a_container_that_was_given_some(monkeypatch, tmp_path):
    given = Gpu(status=GpuStatus(hardware=Hardware(product_name="L4", driver_version="570")))
    node = GpuNode(status=GpuNodeStatus(gpu_count=GpuCount(served=1, nvml=1, pci_bus=6)))
    server = SimpleNamespace(gpus=[given], node=node, problem=lambda _: "the PCI bus has 6")
    monkeypatch.setattr(_gpus, "_DRIVERS_PROC_FOLDER", tmp_path)
    assert [result.status for result in check_discovery(server, None)] == ["failed"]
    monkeypatch.setattr(_gpus, "_DRIVERS_PROC_FOLDER", "/proc")
    assert [result.status for result in check_discovery(server, None)] == ["passed", "not checked"]
