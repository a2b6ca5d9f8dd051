"""The Node's label, taint and condition, on a clock that the tests move."""

import pytest

from deviceapi.health import Health
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL, UNHEALTHY_TAINT
from deviceapi.v1alpha1 import OfferedResource
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._reporting.node_allocatable import AllocatableLag
from deviceapi_agent._reporting.node_condition import verdict_on
from deviceapi_agent._reporting.node_health_label import HealthLabel
from deviceapi_agent._uninstall import uninstall
from deviceapi_fake import FakeClock
from deviceapi_fake._cluster_store import Key, Refusal
from tests.support.helpers import condition
from tests.support.repair_cluster import RepairCluster

pytestmark = pytest.mark.slow

NODE = Key("nodes", "", "node-0")
GPU = "nvidia.com/gpu"
THEIRS = {"key": "dedicated", "value": "ml", "effect": "NoSchedule"}


@pytest.fixture
async def cluster(request, loop_errors):
    async with RepairCluster(mode=getattr(request, "param", Mode.OFF)) as cluster:
        yield cluster


with_repair = pytest.mark.parametrize("cluster", [Mode.ON], indirect=True)


@pytest.fixture
async def set_on_node(cluster, node):
    """Sets a condition of the GpuNode, or removes it if it is given no status."""
    async with node.clientset() as clientset:

        async def set(type, *status, **rest):
            nodes = clientset.device_v1alpha1.gpu_nodes
            if status:
                await nodes.set_condition("node-0", condition(type, *status, **rest))
            else:
                await nodes.remove_condition("node-0", type)
            await cluster.settle()

        yield set


def label(cluster):
    return cluster.node_labels().get(HEALTH_LABEL)


def taint(cluster):
    taints = cluster.store.get(NODE)["spec"].get("taints", ())
    return next((each["value"] for each in taints if each["key"] == UNHEALTHY_TAINT), None)


def reason(cluster):
    conditions = cluster.store.get(NODE)["status"]["conditions"]
    return next((each["reason"] for each in conditions if each["type"] == GPUS_READY), None)


async def change_node(cluster, **patch):
    cluster.store.patch(NODE, patch, of_status="status" in patch)
    await cluster.settle()


async def wait(cluster, seconds):
    cluster.clock.advance(seconds)
    await cluster.settle()


async def test_the_label_worsens_at_once_and_improves_after_a_minute_even_across_a_restart(cluster, local, uuid):
    assert label(cluster) == "healthy"
    await local.set_condition(uuid, condition("OperatorReady", False))
    await cluster.settle()
    assert label(cluster) == "degraded"
    await local.remove_condition(uuid, "OperatorReady")
    await cluster.settle()
    await cluster.stop_agent("node-0")
    assert label(cluster) == "unknown"
    await cluster.start_agent("node-0")
    await cluster.settle()
    await wait(cluster, 55)
    assert label(cluster) == "degraded"
    await wait(cluster, 5)
    assert label(cluster) == "healthy"
    assert not cluster.store.get(NODE)["metadata"].get("annotations")

    await cluster.stop_agent("node-0")
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert label(cluster) == "healthy"


@pytest.mark.parametrize("bad", [Health.DEGRADED, Health.UNHEALTHY, Health.UNKNOWN])
@pytest.mark.parametrize("period", [2, 30, 65])
def test_a_flapping_node_never_looks_better_than_it_is_and_changes_its_label_twice_a_minute_at_most(bad, period):
    clock = FakeClock(frozen=True)
    damped = HealthLabel(clock)
    labels = {HEALTH_LABEL: "healthy"}
    changes = 0
    for second in range(600):
        health = bad if second % period == 1 else Health.HEALTHY
        value = damped.value_for(health, {"metadata": {"labels": labels}})
        assert value in (bad, health)
        changes += value != labels[HEALTH_LABEL]
        labels[HEALTH_LABEL] = value
        clock.advance(1)
    assert 1 <= changes <= 21


async def test_the_reason_says_what_is_needed_most(cluster, node, local, uuid, set_on_node):
    assert reason(cluster) == "AllGpusInService"
    for new, expected in (
        (condition("OperatorReady", False), "Cordoned"),
        (condition("ThermalReady", False), "InspectionRequired"),
        (condition("ThermalReady", False, recommended_action="COMPONENT_RESET"), "ResetRequired"),
        (condition("ThermalReady", False, recommended_action="RESTART_BM"), "RebootRequired"),
        (condition("ThermalReady", False, recommended_action="CONTACT_SUPPORT"), "ReplacementRequired"),
    ):
        await local.set_condition(uuid, new)
        await cluster.settle()
        assert reason(cluster) == expected
        assert taint(cluster) is None
    await set_on_node("OperatorReady", False)
    assert reason(cluster) == "Maintenance"
    assert label(cluster) == "unhealthy"
    assert taint(cluster) is None


async def test_a_gpu_that_a_reboot_has_not_brought_back_asks_for_no_other(cluster, node):
    await node.inject_xid(0, 79)
    await cluster.settle()
    assert reason(cluster) == "RebootRequired"
    assert taint(cluster) is None
    await node.unplug_gpu(0)
    await node.reboot()
    await cluster.settle()
    assert reason(cluster) == "InspectionRequired"


@pytest.mark.parametrize("on", ["the GPU", "the node"])
async def test_a_clients_verdict_that_outlives_a_reboot_asks_for_no_other(cluster, node, local, uuid, set_on_node, on):
    if on == "the GPU":
        await local.set_condition(uuid, condition("ThermalReady", False, recommended_action="RESTART_BM"))
    else:
        await set_on_node("ThermalReady", False, recommended_action="RESTART_BM")
    await cluster.run_for(5)
    assert reason(cluster) == "RebootRequired"
    await node.reboot()
    await cluster.run_for(10)
    assert reason(cluster) == "InspectionRequired"


async def test_a_gpu_that_repair_has_given_up_on_asks_for_no_reboot(cluster, node, local, uuid):
    await node.inject_xid(0, 79)
    gpu = await local.get(uuid)
    assert verdict_on(None, [gpu], None).reason == "RebootRequired"
    gpu.status.conditions.append(condition(PROGRESS, True, reason=NEEDS_PERSON))
    assert verdict_on(None, [gpu], None).reason == "InspectionRequired"


async def test_a_fault_of_the_node_taints_it_except_while_kubernetes_keeps_pods_off(cluster, set_on_node):
    await change_node(cluster, spec={"taints": [THEIRS]})
    await set_on_node("CoolingReady", False, reason="Leak")
    ours = {"key": UNHEALTHY_TAINT, "value": "Leak", "effect": "NoSchedule"}
    assert cluster.store.get(NODE)["spec"]["taints"] == [THEIRS, ours]
    await change_node(cluster, spec={"unschedulable": True})
    assert taint(cluster) is None
    await change_node(cluster, spec={"unschedulable": None})
    assert taint(cluster) == "Leak"
    await change_node(cluster, status={"conditions": [{"type": "Ready", "status": "False"}]})
    assert taint(cluster) is None
    await change_node(cluster, status={"conditions": [{"type": "Ready", "status": "True"}]})
    assert taint(cluster) == "Leak"
    await set_on_node("CoolingReady")
    assert cluster.store.get(NODE)["spec"]["taints"] == [THEIRS]


async def test_a_taint_that_another_adds_at_the_same_moment_stays(cluster, set_on_node, monkeypatch):
    patch = cluster.store.patch

    def lose_the_race(key, body, **options):
        if key == NODE and "spec" in body:
            monkeypatch.undo()
            patch(NODE, {"spec": {"taints": [THEIRS]}}, of_status=False)
        return patch(key, body, **options)

    monkeypatch.setattr(cluster.store, "patch", lose_the_race)
    await set_on_node("CoolingReady", False, reason="Leak")
    assert [each["value"] for each in cluster.store.get(NODE)["spec"]["taints"]] == ["ml", "Leak"]


@with_repair
async def test_a_request_for_a_reboot_taints_until_it_is_withdrawn_or_done(cluster, node, set_on_node):
    await cluster.admit("trainer", node.gpus[0])
    await node.inject_xid(0, 79)
    cluster.hung_pods.add("trainer")
    await cluster.let_pass(12)
    assert cluster.evicted == ["trainer"]
    assert not cluster.sentinel().exists()
    assert taint(cluster) == "RebootRequested"
    cluster.hung_pods.clear()
    await cluster.let_pass(12)
    assert cluster.sentinel().exists()

    for annotation in ("because", None):
        cluster.annotate_brake("device.nvidia.com/paused", annotation)
        await cluster.settle()
        assert taint(cluster) == (None if annotation else "RebootRequested")
    await set_on_node("OperatorReady", False)
    assert taint(cluster) is None
    await set_on_node("OperatorReady")
    await cluster.let_pass(6)
    assert taint(cluster) == "RebootRequested"
    await node.reboot()
    await cluster.settle()
    assert taint(cluster) is None


@with_repair
async def test_the_taint_outlasts_restarts_but_not_a_server_that_stays_away(cluster, node):
    await node.inject_xid(0, 79)
    await cluster.settle()
    version = cluster.store.version
    await cluster.stop_agent("node-0")
    await cluster.start_agent("node-0")
    await node.restart()
    await cluster.settle()
    await node.stop()
    for seconds in (5, 15, 100):
        await wait(cluster, seconds)
    assert label(cluster) == "unknown"
    assert all(change.new["spec"]["taints"] for change in cluster.store.since(version) if change.key == NODE)
    await wait(cluster, 20)
    assert taint(cluster) is None


async def test_the_node_is_tainted_only_until_the_kubelet_has_counted_a_loss_or_the_agent_stops(cluster, node):
    await change_node(cluster, status={"allocatable": {GPU: "2", "cpu": "7500m"}})
    assert taint(cluster) is None
    await node.inject_xid(0, 48)
    await cluster.settle()
    assert taint(cluster) == "AllocatableOutdated"
    await change_node(cluster, status={"allocatable": {GPU: "1"}})
    assert taint(cluster) is None
    await node.inject_xid(1, 48)
    await cluster.settle()
    assert taint(cluster) == "AllocatableOutdated"
    await cluster.stop_agent("node-0")
    assert taint(cluster) is None


class Lag:
    def __init__(self):
        self.clock = FakeClock(frozen=True)
        self._lag = AllocatableLag(self.clock)

    def is_waiting(self, healthy, allocatable):
        resources = [OfferedResource(name=name, healthy=count) for name, count in healthy.items()]
        return self._lag.is_waiting(resources, {"status": {"allocatable": allocatable}})


def test_a_kubelet_that_never_catches_up_is_waited_for_once_for_each_loss():
    lag = Lag()
    for healthy in (7, 6):
        waits = []
        for _ in range(100):
            waits.append(lag.is_waiting({GPU: healthy}, {GPU: "8"}))
            lag.clock.advance(1)
        assert waits == [True] * 30 + [False] * 70


def test_a_flapping_gpu_seldom_taints_its_node_and_hides_no_other_loss():
    lag = Lag()
    waits = []
    for second in range(280):
        waits.append(lag.is_waiting({GPU: 7 + second % 2}, {GPU: str(8 - second // 10 % 2)}))
        lag.clock.advance(1)
    assert sum(waits) <= 40
    assert waits[0]
    assert not any(waits[100:])
    assert lag.is_waiting({GPU: 6}, {GPU: "7"})


def test_replicas_and_renamed_resources_count_but_dra_and_another_plugins_devices_do_not():
    assert not Lag().is_waiting({"gpu.nvidia.com": 7}, {GPU: "8"})
    assert not Lag().is_waiting({GPU: 1000}, {GPU: "1k"})
    assert Lag().is_waiting({GPU: 875}, {GPU: "1k"})
    lag = Lag()
    assert not lag.is_waiting({GPU: 8}, {GPU: "8"})
    assert not lag.is_waiting({}, {GPU: "8"})
    assert lag.is_waiting({f"{GPU}.shared": 32}, {GPU: "8"})


async def test_a_mark_of_silence_stays_while_the_lease_is_not_renewed_and_is_then_put_right(cluster, monkeypatch):
    patch = cluster.store.patch

    def refuse_leases(key, *arguments, **options):
        if key.plural == "leases":
            raise Refusal(403, "Forbidden", "no")
        return patch(key, *arguments, **options)

    monkeypatch.setattr(cluster.store, "patch", refuse_leases)
    await wait(cluster, 150)
    silent = {"type": GPUS_READY, "status": "Unknown", "reason": "NodeSilent"}
    await change_node(cluster, metadata={"labels": {HEALTH_LABEL: "unknown"}}, status={"conditions": [silent]})
    assert label(cluster) == "unknown"
    assert reason(cluster) == "NodeSilent"
    monkeypatch.undo()
    await wait(cluster, 31)
    assert label(cluster) == "healthy"
    assert reason(cluster) == "AllGpusInService"


async def test_an_uninstall_removes_all_three_and_nothing_else(cluster, set_on_node):
    await change_node(cluster, metadata={"labels": {"pool": "a"}}, spec={"taints": [THEIRS]})
    await set_on_node("CoolingReady", False, reason="Leak")
    await cluster.stop_agent("node-0")
    assert taint(cluster) == "Leak"
    async with Cluster(cluster.kubeconfig, None, "tests", cluster.clock) as api:
        await uninstall(api, "gpus", "gpus")
    left = cluster.store.get(NODE)
    assert left["metadata"]["labels"] == {"pool": "a"}
    assert not left["metadata"]["annotations"]
    assert left["spec"] == {"taints": [THEIRS]}
    assert left["status"] == {"conditions": []}
