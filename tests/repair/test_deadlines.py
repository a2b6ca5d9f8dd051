"""No repair sticks: it escalates to a reboot, gives its slot back, and tells a person."""

import msgspec
import pytest

from deviceapi.health import findings
from deviceapi.internal.fleet import repairs
from deviceapi_agent._repair.ledger import ANNOTATION, ledger_of
from deviceapi_client._ctl.output.advice import action_with_advice
from deviceapi_fake._cluster_store import Key
from tests.support.commands import call_ctl
from tests.support.helpers import inside, ready, unhealthy
from tests.support.repair_cluster import BURN_IN

pytestmark = pytest.mark.slow


async def test_a_driver_that_hangs_before_the_reset_holds_no_slot_and_gets_a_reboot(cluster, node, kubelet, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 119)
    await node.hang_driver()
    await cluster.let_pass(18)
    assert cluster.slot_holders() == []
    assert not cluster.sentinel().exists()
    await cluster.let_pass(1800, step=1800)
    assert "since it cannot be reset: the driver" in (await cluster.step()).message
    await node.resume_driver()
    await node.reboot()
    await cluster.let_pass(6)
    assert unhealthy(kubelet) == []


async def test_a_driver_that_hangs_after_the_reset_gets_a_reboot(cluster, node, gpus, uuid):
    cluster.plan = lambda *_: (10, 0)
    await node.inject_xid(uuid, 119)
    await cluster.settle()
    await node.hang_driver()
    cluster.clock.advance(12)
    await gpus.wait_for(uuid, lambda gpu: gpu.status.releases[0].ended, timeout=30)
    await cluster.let_pass(1200, step=300)
    assert cluster.sentinel().exists()
    assert cluster.slot_holders() == []
    await node.resume_driver()


async def test_a_reset_that_cannot_be_killed_gets_a_reboot(cluster, node, uuid):
    cluster.plan = lambda *_: (10**6, 0)
    await node.inject_xid(uuid, 119)
    await cluster.let_pass(600, step=600)
    assert "its command is stuck in the driver" in (await cluster.step()).message
    assert cluster.sentinel().exists()
    assert cluster.slot_holders() == []


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_burn_in_that_cannot_be_killed_needs_a_person_and_no_slot(cluster, node, kubelet, uuid):
    cluster.plan = lambda kind, _: (10**6 if kind == BURN_IN else 0, 0)
    await node.inject_xid(uuid, 119)
    await cluster.let_pass(1820, step=1820)
    assert "it did not end within 1800 s" in (await cluster.step()).message
    assert (await cluster.step()).reason == "NeedsPerson"
    assert cluster.slot_holders() == []
    assert unhealthy(kubelet) == [uuid]


async def test_a_reboot_in_place_of_a_reset_waits_for_sound_pods(cluster, node, uuid):
    await cluster.admit("job", uuid)
    inside(node).node.require_recovery(uuid, 4)
    await node.inject_xid(uuid, 154)
    await cluster.settle()
    gpus = cluster.clients["node-0"]
    ledger = ledger_of(await cluster.gpu())
    escalated = msgspec.structs.replace(ledger, why_no_reset="it cannot be reset").encoded()
    await gpus.patch(uuid, {"metadata": {"annotations": {ANNOTATION: escalated}}})
    await cluster.let_pass(18)
    assert cluster.evicted == []
    assert not any(finding.affects_running_pods for finding in findings(await cluster.gpu()))
    await cluster.end("job")
    await cluster.let_pass(6)
    assert cluster.sentinel().exists()


async def test_an_outage_restarts_no_drains_timeout(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await cluster.add_disruption_budget("default/all", {}, min_available=1)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    await cluster.let_pass(1200, step=1200)
    with cluster.api_failing():
        await cluster.let_pass(60, step=30)
    await cluster.restart_agent()
    await cluster.let_pass(600, step=300)
    assert (await cluster.step()).detail == repairs.DRAIN_TIMED_OUT
    assert cluster.slot_holders() == []


async def test_a_node_whose_server_is_down_gives_its_slot_back(cluster, node, uuid):
    await cluster.admit("job", uuid)
    cluster.hung_pods.add("job")
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    assert cluster.slot_holders() == ["node-0"]
    await node.stop()
    await cluster.let_pass(6)
    assert cluster.slot_holders() == []


@pytest.mark.repair(max_concurrent_repairs=1)
async def test_a_long_wait_for_a_slot_tells_a_person_and_goes_on(cluster, node, gpus, uuid):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 10**6, "renewTime": cluster.clock.now().isoformat()}
    metadata = {"name": "gpu-repair-0", "labels": {repairs.SLOT_LABEL: "true"}}
    cluster.store.create(slot := Key("leases", "gpus", "gpu-repair-0"), {"metadata": metadata, "spec": spec})
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(3600, step=3600)
    await cluster.restart_agent()
    assert (await cluster.step()).reason == "Waiting"
    await cluster.let_pass(3600, step=3600)
    assert "other nodes hold all of the fleet's repair slots" in (await cluster.step()).message
    assert "repair goes on by itself" in action_with_advice(await cluster.gpu())
    assert [each.severity for each in await gpus.events(uuid) if each.reason == "NeedsPerson"] == ["Warning"]
    cluster.store.delete(slot)
    await cluster.let_pass(30, step=30)
    assert ready(await cluster.gpu()).status == "True"


async def test_a_warning_that_finds_no_idle_moment_for_a_week_tells_a_person(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(7 * 86_400, step=7 * 86_400)
    assert (await cluster.step()).detail == repairs.STILL_WAITING
    assert "repair: NeedsPerson" in (await call_ctl("--target", node.target, "doctor")).stdout
    await cluster.end("job")
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid]


async def test_a_pause_withdraws_the_request_for_a_reboot_with_the_server_down(cluster, node, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await node.stop()
    await cluster.stop_agent("node-0", gracefully=False)
    assert cluster.sentinel().exists()
    cluster.annotate_brake(repairs.PAUSED, "upgrade")
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert not cluster.sentinel().exists()


@pytest.mark.parametrize(("xid", "reboots_first"), [(79, True), (48, True), (48, False)])
async def test_a_gpu_that_was_taken_out_gets_no_eviction_and_no_reboot(cluster, node, uuid, xid, reboots_first):
    await cluster.stop_agent("node-0")
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, xid)
    await node.unplug_gpu(uuid)
    if reboots_first:
        await node.reboot()
    await cluster.start_agent("node-0")
    await cluster.let_pass(18)
    await cluster.let_pass(3600, step=1800)
    assert (cluster.evicted, cluster.runs, cluster.sentinel().exists()) == ([], [], False)
    assert ("Warning", "NeedsPerson") in {(each["type"], each["reason"]) for each in cluster.events("Node")}


async def test_a_gpu_that_has_fallen_off_the_bus_in_this_boot_gets_its_reboot(cluster, node, uuid):
    await node.inject_xid(uuid, 79)
    await node.unplug_gpu(uuid)
    await cluster.let_pass(6)
    assert cluster.sentinel().exists()
