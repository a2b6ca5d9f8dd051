"""The one ruling on health, on objects as a real server makes them."""

import pytest

from deviceapi.health import Action, Scope, Severity, Source, action_rank, findings, gravest_action, recommended_action
from deviceapi.v1alpha1 import GpuNode
from deviceapi.wire import device_v1alpha1 as wire
from tests.support.helpers import condition, inside, plain_gpu, ready

pytestmark = pytest.mark.device_server(gpus=2)

SXID = "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 22003, Fatal, Link 00 NVLW fatal error"


@pytest.fixture
def uuid(device_server):
    return device_server.gpus[0]


def rulings(obj, **options):
    return [(each.source, each.severity, each.affects_running_pods) for each in findings(obj, **options)]


async def test_a_healthy_gpu_and_a_healthy_node_have_no_findings(device_kubelet, device_clientset, gpus, uuid):
    (node,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
    assert findings(await gpus.get(uuid)) == []
    assert findings(node) == []


@pytest.mark.parametrize("obj", [plain_gpu("new"), GpuNode()], ids=["a Gpu", "a GpuNode"])
def test_an_object_on_which_nothing_has_reported_is_unknown(obj):
    (finding,) = findings(obj)
    assert finding.severity is Severity.UNKNOWN
    assert finding.reason == "NotReported"


async def test_a_fault_is_one_finding_with_its_xid_action_and_time(device_server, gpus, uuid):
    await device_server.inject_xid(uuid, 48)
    gpu = await gpus.get(uuid)
    (finding,) = findings(gpu)
    assert rulings(gpu) == [(Source.DRIVER, Severity.FAULT, True)]
    assert finding.scope is Scope.GPU
    assert finding.xid == 48
    assert finding.action == Action.COMPONENT_RESET == "COMPONENT_RESET"
    assert finding.since == gpu.status.faults[0].time
    assert str(finding) == "Xid 48: double-bit ECC error"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (condition("DcgmReady", False), [(Source.CLIENT, Severity.FAULT, True)]),
        (condition("DcgmReady", "Unknown"), [(Source.CLIENT, Severity.UNKNOWN, False)]),
        (condition("DcgmReady", True, recommended_action="RESTART_BM"), []),
        (condition("OperatorReady", False), [(Source.CORDON, Severity.HOLD, False)]),
        (
            condition("team.OperatorReady", False, recommended_action="RESTART_BM"),
            [(Source.CORDON, Severity.HOLD, False)],
        ),
        (condition("device.nvidia.com/RepairReady", False), [(Source.REPAIR, Severity.HOLD, False)]),
        (condition("BurnInReady", False), [(Source.BURN_IN, Severity.FAULT, True)]),
        (condition("Hot", True, recommended_action="CONTACT_SUPPORT"), [(Source.CLIENT, Severity.WARNING, False)]),
        (condition("Hot", True), []),
        (condition("Hot", False, recommended_action="CONTACT_SUPPORT"), []),
    ],
    ids=lambda value: f"{value.type}={value.status}" if hasattr(value, "type") else "",
)
async def test_a_clients_condition_counts_by_its_type_and_status_and_ready_agrees(gpus, uuid, written, expected):
    gpu = await gpus.set_condition(uuid, written)
    assert rulings(gpu) == expected
    assert (ready(gpu).status == "False") == any(each.is_out_of_service for each in findings(gpu))
    message = wire.Gpu()
    gpu._to_wire(message)
    assert findings(message) == findings(gpu)


@pytest.mark.device_server("--readiness-gates=BurnIn", gpus=1)
async def test_a_gate_holds_until_it_is_true_and_is_a_fault_once_it_is_false(gpus, uuid):
    assert rulings(await gpus.get(uuid)) == [(Source.GATE, Severity.HOLD, False)]
    assert rulings(await gpus.set_condition(uuid, condition("BurnIn", False))) == [
        (Source.CLIENT, Severity.FAULT, True)
    ]
    assert rulings(await gpus.set_condition(uuid, condition("BurnIn", True))) == []


async def test_a_request_for_a_drain_keeps_new_pods_away_and_spares_running_ones(device_server, gpus, uuid):
    inside(device_server).node.require_recovery(uuid, 4)
    await device_server.inject_xid(uuid, 154)
    assert set(rulings(await gpus.get(uuid))) == {(Source.DRIVER, Severity.FAULT, False)}


async def test_no_ruling_depends_on_a_message(device_server, gpus, uuid):
    await device_server.inject_xid(uuid, 48)
    gpu = await gpus.get(uuid)
    gpu.status.faults[0].message = "the driver asks for a drain, then a GPU reset"
    assert rulings(gpu) == [(Source.DRIVER, Severity.FAULT, True)]


@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig", gpus=1)
async def test_a_mig_devices_fault_does_not_count_against_its_neighbour(device_server, gpus, uuid):
    await device_server.inject_xid(uuid, 95, mig=0)
    gpu = await gpus.get(uuid)
    faulty, neighbour, *_ = (mig.uuid for mig in gpu.status.hardware.mig_devices)
    (finding,) = findings(gpu)
    assert finding.scope is Scope.MIG_DEVICE
    assert finding.mig_uuid == faulty
    assert findings(gpu, device=faulty) == [finding]
    assert findings(gpu, device=uuid) == [finding]
    assert findings(gpu, device=neighbour) == []


async def test_findings_come_gravest_first(device_server, gpus, uuid):
    await device_server.set_vitals(uuid, remap_pending=True)
    assert recommended_action(await gpus.get(uuid)) == Action.COMPONENT_RESET
    await gpus.set_condition(uuid, condition("QuietReady", "Unknown"))
    await gpus.set_condition(uuid, condition("OperatorReady", False))
    await device_server.inject_xid(uuid, 48)
    await device_server.inject_xid(uuid, 151)
    gpu = await gpus.get(uuid)
    assert [each.xid or each.severity for each in findings(gpu)] == [151, 48, "hold", "unknown", "warning"]
    assert gravest_action(findings(gpu)) == gpu.status.recommended_action == Action.RESTART_VM


def test_contact_support_ranks_low_from_the_driver_and_highest_from_anyone_else():
    from_the_driver = sorted(Action, key=lambda action: action_rank(action, Source.DRIVER))
    assert from_the_driver == ["NONE", "CONTACT_SUPPORT", "COMPONENT_RESET", "RESTART_VM", "RESTART_BM"]
    assert max(Action, key=action_rank) is Action.CONTACT_SUPPORT
    assert action_rank("REPLACE_VM") == action_rank(Action.CONTACT_SUPPORT)


async def test_a_fatal_switch_error_is_a_fault_of_the_node_until_a_reboot(device_server, device_clientset):
    async def the_node():
        await device_server.settle()
        (node,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
        return node

    await device_server.write_kernel_log(SXID)
    await device_server.write_kernel_log(SXID)
    node = await the_node()
    (fault,) = node.status.faults
    assert fault.pci_address.startswith("0000:c4:00")
    assert node.status.recommended_action == Action.RESTART_BM
    assert rulings(node)[0] == (Source.DRIVER, Severity.FAULT, True)
    assert findings(node)[0].scope is Scope.NODE

    await device_server.restart()
    assert (await the_node()).status.faults == [fault]

    await device_server.reboot()
    node = await the_node()
    assert node.status.faults == []
    assert node.status.recommended_action == ""


async def test_a_forced_release_affects_the_pods_that_a_fault_would_spare(device_server, gpus, uuid):
    inside(device_server).node.require_recovery(uuid, 4)
    await device_server.inject_xid(uuid, 154)
    async with gpus.released(uuid, force=True):
        assert (Source.RELEASE, Severity.HOLD, True) in rulings(await gpus.get(uuid))


@pytest.mark.parametrize(("advice", "affects_pods"), [(2, True), (4, False)], ids=["a reboot", "a drain"])
async def test_advice_that_cannot_be_read_spares_no_pod_until_it_is(device_server, gpus, uuid, advice, affects_pods):
    async with gpus.released(device_server.gpus[1], force=True):
        inside(device_server).node.require_recovery(uuid, advice)
        await device_server.inject_xid(uuid, 154)
        assert (Source.DRIVER, Severity.FAULT, True) in rulings(await gpus.get(uuid))
    await device_server.settle()
    assert set(rulings(await gpus.get(uuid))) == {(Source.DRIVER, Severity.FAULT, affects_pods)}


def test_a_cordon_is_a_hold_on_a_gpu_that_was_not_discovered_too():
    gpu = plain_gpu("nvidias", conditions=[condition("OperatorReady", False), condition("NVMLReady", False)])
    assert rulings(gpu) == [(Source.CLIENT, Severity.FAULT, True), (Source.CORDON, Severity.HOLD, False)]


async def test_a_fault_of_the_node_counts_against_each_gpu_until_it_is_cleared_from_all(
    device_server, device_clientset, gpus
):
    async def node_faults():
        await device_server.settle()
        await device_server.restart()
        await device_server.settle()
        (node,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
        return node.status.faults

    first, second = device_server.gpus
    await device_server.write_kernel_log(SXID)
    for uuid in (first, second):
        (finding,) = findings(await gpus.get(uuid))
        assert finding.scope is Scope.NODE
        assert finding.action == Action.RESTART_BM

    await gpus.clear_fault(first)
    assert len(await node_faults()) == 1
    assert findings(await gpus.get(first)) == []
    assert len(findings(await gpus.get(second))) == 1

    await gpus.clear_fault(second)
    assert await node_faults() == []
    assert findings(await gpus.get(second)) == []
