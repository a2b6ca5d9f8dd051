"""The pause of the monitors that have a GPU open, and every way in which it ends."""

import pytest

from deviceapi.conditions import is_condition_true
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet import repairs
from deviceapi.internal.vocabulary import HEALTH_LABEL
from deviceapi_agent._repair.monitors.labels import FEATURE_DISCOVERY, PAUSED, PAUSED_UNTIL
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._uninstall import uninstall
from deviceapi_fake._cluster_store import Key

pytestmark = pytest.mark.slow

DEPLOY = "nvidia.com/gpu.deploy."


def labels(cluster):
    return {key: value for key, value in cluster.node_labels().items() if key != HEALTH_LABEL}


@pytest.fixture
async def exporter(cluster):
    return await cluster.add_monitor()


@pytest.fixture
async def paused(cluster, node, exporter):
    """An exporter that is told to stop, and has not yet."""
    exporter.is_hung = True
    await node.inject_xid(0, 48)
    await cluster.settle()
    assert labels(cluster)[exporter.label] == PAUSED
    return exporter


def assert_resumed(cluster, monitor):
    assert labels(cluster)[monitor.label] == "true"
    assert PAUSED_UNTIL not in labels(cluster)


async def test_monitors_are_paused_after_the_drain_and_return_after_the_reset(cluster, node, uuid, exporter):
    others = {"dcgm": "false", "nvsm": "paused-for-mig-change", "driver": "true", "gpu-feature-discovery": "true"}
    cluster.label_node({DEPLOY + name: value for name, value in others.items()})
    before = labels(cluster)
    cluster.plan = lambda kind, gpu: (10, 0)
    await cluster.admit("job", uuid)
    cluster.hung_pods.add("job")
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    assert cluster.evicted == ["job"]
    assert labels(cluster) == before

    await cluster.end("job")
    await cluster.let_pass(6)
    assert (await cluster.step()).reason == "Resetting"
    during = dict(labels(cluster))
    assert during.pop(PAUSED_UNTIL)
    assert during == before | {exporter.label: PAUSED}

    await cluster.let_pass(18)
    assert is_condition_true(await cluster.gpu(), "Ready")
    assert labels(cluster) == before
    assert exporter.starts == 2
    (event,) = [each for each in cluster.events("Gpu") if each["reason"] == "MonitorsPaused"]
    assert "gpu-operator/dcgm-exporter-node-0" in event["message"]


@pytest.mark.parametrize("options", [{"name": "gpu-feature-discovery"}, {"name": "mine", "opts_in": True}])
async def test_feature_discovery_and_a_daemon_set_that_opts_in_are_stopped_too(cluster, node, options):
    monitor = await cluster.add_monitor(**options)
    before = labels(cluster)
    await node.inject_xid(0, 48)
    await cluster.let_pass(18)
    assert is_condition_true(await cluster.gpu(), "Ready")
    assert labels(cluster) == before
    assert monitor.starts == 2


@pytest.mark.parametrize("key", [FEATURE_DISCOVERY, PAUSED_UNTIL])
async def test_no_label_is_changed_that_our_own_pod_depends_on(cluster, node, key):
    await cluster.add_monitor(name="gpu-feature-discovery")
    spec = {"nodeName": "node-0", "nodeSelector": {key: "true"}, "containers": [{"name": "device-agent"}]}
    cluster.store.create(Key("pods", "gpus", "ours"), {"metadata": {"name": "ours"}, "spec": spec})
    await node.inject_xid(0, 48)
    await cluster.settle()
    assert labels(cluster) == {FEATURE_DISCOVERY: "true"}
    assert "it is open in gpu-feature-discovery" in (await cluster.step()).message


async def test_nothing_is_paused_while_a_process_that_no_pause_stops_is_in_the_way(cluster, node, exporter):
    other = await cluster.add_monitor(name="profiler")
    await node.inject_xid(0, 48)
    await cluster.settle()
    assert (await cluster.step()).message == "it is open in profiler (process 1001)"
    assert_resumed(cluster, exporter)
    assert_resumed(cluster, other)


@pytest.mark.repair(max_attempts=1)
async def test_they_return_after_a_reset_that_fails(cluster, node, uuid, exporter):
    cluster.plan = lambda kind, gpu: (0, 3)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(18)
    assert cluster.resets() == [uuid]
    assert_resumed(cluster, exporter)


async def test_a_monitor_that_does_not_stop_is_named_and_the_pause_backs_off(cluster, uuid, paused):
    step = await cluster.step()
    assert step.reason == "Draining"
    assert step.message == "its paused monitors have not stopped: gpu-operator/dcgm-exporter-node-0"
    await cluster.let_pass(3 * 121, step=121)
    assert_resumed(cluster, paused)
    assert (await cluster.step()).message == step.message
    paused.is_hung = False
    await cluster.let_pass(500, step=500)
    assert_resumed(cluster, paused)
    await cluster.let_pass(120, step=120)
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid]


async def test_a_killed_agents_successor_keeps_the_pause_and_finishes(cluster, uuid, paused):
    await cluster.restart_agent()
    assert labels(cluster)[paused.label] == PAUSED
    paused.is_hung = False
    await cluster.let_pass(12)
    assert is_condition_true(await cluster.gpu(), "Ready")
    assert_resumed(cluster, paused)


async def test_an_agent_with_repair_off_resumes_them(cluster, paused):
    await cluster.restart_agent(mode=Mode.OFF)
    assert_resumed(cluster, paused)


async def test_they_are_resumed_at_the_deadline_while_the_server_is_down(cluster, node, paused):
    await node.stop()
    await cluster.restart_agent()
    await cluster.let_pass(621, step=621)
    assert_resumed(cluster, paused)


async def test_a_pause_of_repair_resumes_them(cluster, paused):
    cluster.annotate_brake(repairs.PAUSED, "maintenance")
    await cluster.settle()
    assert_resumed(cluster, paused)


async def test_a_reboot_resumes_them(cluster, node, paused):
    await cluster.stop_agent("node-0", gracefully=False)
    await node.reboot()
    await cluster.start_agent("node-0")
    await cluster.let_pass(6)
    assert_resumed(cluster, paused)


async def test_they_are_resumed_once_the_cluster_is_back(cluster, gpus, uuid, paused):
    with cluster.api_failing():
        await gpus.clear_fault(uuid)
        await cluster.settle()
    await cluster.let_pass(62, step=31)
    assert_resumed(cluster, paused)


async def test_an_agent_that_stops_resumes_them(cluster, paused):
    await cluster.stop_agent("node-0")
    assert_resumed(cluster, paused)


async def test_the_uninstall_hook_resumes_those_of_a_dead_agent(cluster, paused):
    await cluster.stop_agent("node-0", gracefully=False)
    async with Cluster(cluster.kubeconfig, None, "tests", cluster.clock) as api:
        await uninstall(api, "gpus", "gpus")
    assert_resumed(cluster, paused)


async def test_the_driver_managers_pause_on_top_of_ours_stays_until_it_ends_it(cluster, gpus, uuid, paused):
    both = f"{PAUSED}_paused-for-driver-upgrade"
    cluster.label_node({paused.label: both})
    await gpus.clear_fault(uuid)
    await cluster.settle()
    assert labels(cluster) == {paused.label: both}
    cluster.label_node({paused.label: PAUSED})
    await cluster.settle()
    assert_resumed(cluster, paused)


@pytest.mark.repair(mode=Mode.DRY_RUN)
async def test_a_dry_run_names_them(cluster, node, exporter):
    await node.inject_xid(0, 48)
    await cluster.settle()
    assert (await cluster.step()).message.startswith("repair would pause dcgm-exporter, and reset it.")
    assert_resumed(cluster, exporter)
