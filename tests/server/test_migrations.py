"""Objects that an earlier release stored gain the fields that it lacked."""

import contextlib
import sqlite3
from datetime import timedelta

import pytest

from deviceapi.health import findings
from deviceapi.v1alpha1 import ReleaseTerms
from deviceapi.wire import device_v1alpha1 as wire
from deviceapi_fake import FakeClock, FakeServer
from tests.support.helpers import condition, inside

SXID = "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 28 LTSSM Fault Up"


@pytest.fixture
async def device_server(folder):
    async with FakeServer(f"--datastore-endpoint=sqlite://{folder}/state.db", gpus=3, clock=FakeClock()) as server:
        yield server


@pytest.fixture
def restart_after_editing(device_server, folder):
    """Stops the server, edits each stored object of a kind, and starts it again."""

    async def restart(kind, edit, *, keeps_running=True):
        await device_server.settle()
        await device_server.stop()
        with contextlib.closing(sqlite3.connect(folder / "state.db")) as database, database:
            rows = database.execute("SELECT name, data FROM objects WHERE resource = ?", [kind.resource]).fetchall()
            assert rows
            for name, data in rows:
                obj = kind.message.FromString(data)
                edit(obj.status)
                update = "UPDATE objects SET data = ? WHERE resource = ? AND name = ?"
                database.execute(update, [obj.SerializeToString(), kind.resource, name])
            database.execute("UPDATE store SET revision = revision + 1")  # Every release does this with a write.
        if keeps_running:
            await device_server.start()
            await device_server.settle()

    return restart


async def test_faults_gain_their_source_and_whether_they_spare_pods(device_server, gpus, restart_after_editing):
    def without_new_fields(status):
        for fault in status.faults:
            fault.ClearField("source")
            fault.ClearField("spares_running_pods")

    async def all_findings():
        return [findings(await gpus.get(uuid)) for uuid in device_server.gpus]

    await device_server.inject_xid(0, 48)
    inside(device_server).node.require_recovery(device_server.gpus[1], 4)
    await device_server.inject_xid(1, 154)
    await device_server.set_vitals(2, remap_failed=True)
    before = await all_findings()
    await restart_after_editing(wire.GPU_KIND, without_new_fields)
    assert await all_findings() == before
    assert [(found[0].source, found[0].affects_running_pods) for found in before] == [
        ("driver", True),
        ("driver", False),
        ("check", True),
    ]


async def test_a_clients_action_gains_a_field_of_its_own(device_server, gpus, restart_after_editing):
    def as_first_stored(status):
        status.recommended_action = "RESTART_VM"

    await restart_after_editing(wire.GPU_KIND, as_first_stored)
    gpu = await gpus.get(device_server.gpus[0])
    assert gpu.status.client_action == "RESTART_VM"
    assert gpu.status.recommended_action == "RESTART_VM"


async def test_an_open_release_keeps_its_deadline(device_server, device_kubelet, gpus, restart_after_editing):
    def without_monotonic_deadline(status):
        for release in status.releases:
            release.ClearField("monotonic_deadline")

    uuid = device_server.gpus[0]
    await gpus.begin_release(uuid, ReleaseTerms(id="a", timeout=timedelta(minutes=10)))
    await restart_after_editing(wire.GPU_KIND, without_monotonic_deadline)
    await device_server.run_for(9 * 60)
    assert not device_server.driver_is_open
    await device_server.run_for(2 * 60)
    assert (await gpus.get(uuid)).status.releases == []


def without_node_record(status):
    status.kernel_log.CopyFrom(wire.KernelLogPosition(boot_id=status.boot_id, next_line=7))
    for field in ("faults", "boot_id", "recommended_action", "kernel_log_mark"):
        status.ClearField(field)


async def test_a_fatal_sxid_becomes_a_fault_of_the_node(device_server, device_clientset, restart_after_editing):
    await device_server.write_kernel_log(SXID)
    await device_server.run_for(5)
    (before,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
    await restart_after_editing(wire.GPU_NODE_KIND, without_node_record)
    await device_server.run_for(5)
    (after,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
    assert len(after.status.faults) == 1
    assert after.status.faults == before.status.faults
    assert after.status.sxids == before.status.sxids


async def test_the_sxid_of_a_gpu_that_was_reset_since_takes_no_gpu_out(device_server, gpus, restart_after_editing):
    await device_server.inject_xid(0, 119)
    await device_server.write_kernel_log(SXID)
    async with gpus.released(device_server.gpus[0], force=True) as release:
        release.report_reset()
    await restart_after_editing(wire.GPU_NODE_KIND, without_node_record)
    await device_server.run_for(5)
    assert [gpu.status.faults for gpu in (await gpus.list()).items] == [[], [], []]


async def test_a_line_number_of_dev_kmsg_is_carried_over_to_syslog(device_server, gpus, restart_after_editing):
    node = inside(device_server).node

    def with_only_a_number(status):
        status.ClearField("kernel_log_mark")
        status.kernel_log.CopyFrom(wire.KernelLogPosition(boot_id=status.boot_id, next_line=7))
        node.raise_xid(1, 119)  # This comes between the two versions.

    cleared, later, _ = device_server.gpus
    await device_server.inject_xid(0, 79)
    await device_server.write_kernel_log(f"NVRM: GPU {node.gpus[cleared].pci_address}: GPU has fallen off the bus.")
    await gpus.clear_fault(cleared)
    await restart_after_editing(wire.GPU_KIND, lambda status: status.ClearField("kernel_log_mark"), keeps_running=False)
    await restart_after_editing(wire.GPU_NODE_KIND, with_only_a_number)
    assert (await gpus.get(cleared)).status.faults == []
    assert [fault.xid for fault in (await gpus.get(later)).status.faults] == [119]


async def test_a_conditions_action_is_not_taken_for_a_clients(device_server, gpus, restart_after_editing):
    def with_the_other_winner_of_a_tie(status):
        status.recommended_action = "CONTACT_SUPPORT" if status.recommended_action else ""

    uuid = device_server.gpus[0]
    await gpus.set_condition(uuid, condition("OperatorReady", False, recommended_action="CONTACT_SUPPORT"))
    await gpus.set_condition(uuid, condition("DiagReady", False, recommended_action="RUN_FIELDDIAG"))
    await restart_after_editing(wire.GPU_KIND, with_the_other_winner_of_a_tie)
    assert (await gpus.get(uuid)).status.client_action == ""


async def test_the_nodes_holds_outlive_a_release_that_drops_them(device_server, gpus, restart_after_editing):
    def as_the_earlier_release_writes_it(status):
        status.ClearField("health")
        status.ClearField("conditions")

    async with device_server.clientset() as clientset:
        nodes = clientset.device_v1alpha1.gpu_nodes
        await nodes.set_condition("fake-node", condition("OperatorReady", False, message="new fans"))
        await nodes.set_condition("fake-node", condition("CoolingReady", False, reason="Leak"))
        await restart_after_editing(wire.GPU_NODE_KIND, as_the_earlier_release_writes_it)
        held = {each.condition: each for each in findings(await nodes.get("fake-node")) if each.is_out_of_service}
        assert held["OperatorReady"].message == "new fans"
        assert held["rollback.OperatorReady"].reason == "Leak"
        assert findings(await gpus.get(device_server.gpus[0]))
        for type in held:
            await nodes.remove_condition("fake-node", type)
        await device_server.settle()
        assert findings(await gpus.get(device_server.gpus[0])) == []


async def test_repairs_failed_burn_in_takes_the_one_name_and_wins_over_an_open_gate(
    device_server, gpus, restart_after_editing
):
    def with_both(status):
        status.conditions.add(type="BurnInReady", status="True", writer="mine")
        status.conditions.add(
            type="device.nvidia.com/BurnInReady", status="False", message="bad", writer="device-agent"
        )

    await restart_after_editing(wire.GPU_KIND, with_both)
    gpu = await gpus.get(device_server.gpus[0])
    assert [(each.type, each.status) for each in gpu.status.conditions if "BurnIn" in each.type] == [
        ("BurnInReady", "False")
    ]
    assert [(each.source, each.message) for each in findings(gpu)] == [("burn-in", "bad")]
