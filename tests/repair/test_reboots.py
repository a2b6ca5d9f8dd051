"""When a reboot takes the place of a reset, and what it means for the node's other GPUs."""

import json

import pytest

from deviceapi.internal.fleet import repairs
from deviceapi_agent._repair.ledger import ANNOTATION
from tests.server.test_mps_release import CONTROL
from tests.support.helpers import condition, ready, unhealthy
from tests.support.repair_cluster import MAKE_LAYOUT, RepairCluster

pytestmark = pytest.mark.slow

SLICES = ["3g.40gb"] * 2


async def reboot_as_kured(cluster, node):
    await cluster.stop_agent("node-0", gracefully=False)
    for pod in list(cluster.admitted):
        await cluster.end(pod)
    cluster.sentinel().unlink()
    await node.reboot()
    await cluster.start_agent("node-0")
    await cluster.settle()


async def test_sound_pods_on_the_same_mps_server_get_no_reboot(folder, monkeypatch):
    (control := folder / "nvidia-cuda-mps-control").write_text(CONTROL)
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    (folder / "config.yaml").write_text("sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
    flags = f"--config-file={folder}/config.yaml", "--mps-root=/run/nvidia/mps", "--mig-strategy=none"
    async with RepairCluster(*flags) as cluster:
        node = cluster.nodes["node-0"]
        await cluster.add_monitor()
        await cluster.admit("sound", f"{node.gpus[1]}::0")
        await node.inject_xid(0, 48)
        await cluster.let_pass(480, step=60)
        await cluster.let_pass(2400, step=600)
        await cluster.let_pass(240, step=60)
        assert not cluster.sentinel().exists()
        assert "timed out: it is open in the MPS server of default/sound" in (await cluster.step()).message


async def test_a_missing_nvidia_smi_needs_a_person_and_no_reboot(folder):
    async with RepairCluster(driver_root=folder / "driver", host_root=folder) as cluster:
        await cluster.nodes["node-0"].inject_xid(0, 48)
        await cluster.let_pass(1860, step=1860)
        assert not cluster.sentinel().exists()
        assert (await cluster.step()).detail == repairs.DRAIN_TIMED_OUT


async def test_an_agent_that_was_away_while_the_monitors_stopped_still_resets(cluster, node, uuid):
    await cluster.add_monitor()
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    await cluster.stop_agent("node-0")
    await cluster.let_pass(1860, step=1860)
    await cluster.start_agent("node-0")
    await cluster.let_pass(12)
    assert cluster.resets() == [uuid]


async def test_an_evicted_pod_that_cannot_end_gets_a_reboot(cluster, node, uuid):
    await cluster.admit("job", uuid)
    cluster.hung_pods.add("job")
    await node.inject_xid(uuid, 119)
    await cluster.let_pass(12)
    await cluster.let_pass(1800, step=1800)
    assert "since it cannot be reset: default/job has not ended yet" in (await cluster.step()).message
    assert cluster.sentinel().exists()


async def test_reboots_that_each_take_over_a_day_still_use_the_attempts_up(cluster, node, uuid):
    await node.inject_xid(uuid, 79)
    for _ in range(2):
        await cluster.let_pass(4 * 86_400, step=4 * 86_400)
        await reboot_as_kured(cluster, node)
        await node.inject_xid(uuid, 79)
    await cluster.settle()
    assert not cluster.sentinel().exists()
    assert (await cluster.step()).message.startswith("it has had 2 attempts")


async def test_one_reboot_answers_every_gpus_monitor(cluster, node, gpus):
    await cluster.admit("job", node.gpus[1], labels={"device.nvidia.com/evict": "false"})
    for gpu in node.gpus:
        await gpus.set_condition(gpu, condition("SiteReady", False, recommended_action="RESTART_BM"))
    await cluster.let_pass(12)
    await reboot_as_kured(cluster, node)
    assert not cluster.sentinel().exists()
    assert [(await cluster.step(index)).reason for index in (0, 1)] == ["AwaitingMonitor"] * 2


@pytest.mark.repair(gpus=3)
async def test_the_other_gpus_get_their_mig_layouts_back_whether_faulty_or_not(cluster, node, kubelet):
    for gpu in node.gpus[1:]:
        await node.set_mig_devices(gpu, SLICES)
    await node.inject_xid(0, 79)
    await cluster.settle()
    await node.inject_xid(1, 48)
    await cluster.settle()
    await reboot_as_kured(cluster, node)
    assert kubelet.allocatable() == 1
    await cluster.let_pass(330, step=110)
    assert sorted(run.gpu for run in cluster.runs if run.kind == MAKE_LAYOUT) == sorted(node.gpus[1:])
    assert kubelet.allocatable("nvidia.com/mig-3g.40gb") == 4


async def test_a_reboot_that_an_earlier_release_asked_for_loses_no_layout(cluster, node, gpus, uuid):
    await cluster.stop_agent("node-0")
    await node.set_mig_devices(uuid, SLICES)
    await node.inject_xid(uuid, 79)
    attempt = {
        "remedy": "reboot",
        "time": cluster.clock.now().isoformat(),
        "boot_id": (await cluster.gpu()).status.boot_id,
    }
    stored = json.dumps({"step": "rebooting", "attempts": [attempt]})
    await gpus.patch(uuid, {"metadata": {"annotations": {ANNOTATION: stored}}})
    await cluster.start_agent("node-0")
    await cluster.let_pass(6)
    await reboot_as_kured(cluster, node)
    await cluster.let_pass(330, step=110)
    assert [mig.profile for mig in (await cluster.gpu()).status.hardware.mig_devices] == SLICES


async def test_a_retry_calls_off_a_reboot_whose_cause_is_mended(cluster, node, uuid):
    cluster.plan = lambda *_: (0, 3)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    assert cluster.sentinel().exists()
    cluster.plan = lambda *_: (0, 0)
    await cluster.retry()
    await cluster.let_pass(6)
    assert not cluster.sentinel().exists()
    assert ready(await cluster.gpu()).status == "True"


@pytest.mark.repair(no_reboots=True)
async def test_with_no_reboots_a_person_is_told_at_once_and_other_gpus_are_still_reset(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 79)
    await node.inject_xid(1, 48)
    await cluster.let_pass(12)
    assert (await cluster.step()).message.startswith("it needs a reboot, which --no-reboots forbids")
    assert (cluster.evicted, cluster.sentinel().exists(), cluster.resets()) == ([], False, [node.gpus[1]])


async def test_a_warning_whose_reset_fails_is_no_failure_of_the_fleet(cluster, node):
    cluster.plan = lambda *_: (0, 3)
    await node.set_vitals(0, remap_pending=True)
    await cluster.settle()
    assert "a warning gets no reboot" in (await cluster.step()).message
    assert repairs.FAILURES not in cluster.brake()["metadata"]["annotations"]


async def test_a_warning_that_a_stuck_monitor_blocks_is_held_for_each_pause_and_reaches_a_person(
    cluster, node, kubelet
):
    (await cluster.add_monitor()).is_hung = True
    await node.set_vitals(0, remap_pending=True)
    await cluster.settle()
    assert unhealthy(kubelet) == [node.gpus[0]]
    await cluster.let_pass(390, step=130)
    assert unhealthy(kubelet) == []
    await cluster.let_pass(8 * 86_400, step=4 * 86_400)
    await cluster.let_pass(130, step=130)
    assert (await cluster.step()).detail == repairs.STILL_WAITING
