"""Which GPU is tested when, and that no pod is harmed by it."""

import itertools

import pytest

from deviceapi.conditions import find_condition
from deviceapi_agent._repair.policy import Mode
from deviceapi_client import Clientset
from tests.support.burn_in import ctl, upgrade_driver
from tests.support.helpers import condition

pytestmark = pytest.mark.slow

DAY = 86_400


async def test_a_new_nodes_gpus_are_tested_one_by_one_and_again_after_a_reboot_a_reset_or_a_driver(
    cluster, node, kubelet
):
    cluster.seconds = 5
    assert kubelet.allocatable() == 0
    await cluster.begin()
    for passed in range(4):
        assert (kubelet.allocatable(), cluster.running()) == (passed, [node.gpus[passed]])
        await cluster.let_pass(6)
    assert kubelet.allocatable() == 4

    cluster.seconds = 0
    await node.restart()
    await cluster.restart_agent()
    await cluster.let_pass(120, step=30)
    assert cluster.tested() == [0, 1, 2, 3]
    await node.require_reset(2)
    await cluster.settle()
    await node.reset_gpu(2)
    await cluster.let_pass(60, step=30)
    assert cluster.tested()[4:] == [2]
    for change in (node.reboot, lambda: upgrade_driver(node)):
        cluster.runs.clear()
        await change()
        await cluster.let_pass(60, step=30)
        assert (sorted(cluster.tested()), await cluster.causes(3)) == ([0, 1, 2, 3], ["Gate", "Gate"])
    assert kubelet.allocatable() == 4


@pytest.mark.repair(gate=False, gpus=2)
async def test_turning_it_on_takes_no_gpu_from_a_job_or_from_the_scheduler(cluster, node, kubelet):
    await cluster.admit("job", node.gpus[0])
    cluster.codes = dict.fromkeys(node.gpus, 127)
    await cluster.begin()
    await cluster.let_pass(60, step=30)
    assert (set(cluster.tested()), kubelet.allocatable()) == ({1}, 2)
    cluster.codes = {}
    await cluster.end("job")
    await cluster.let_pass(300, step=60)
    assert [(await cluster.gpu(index)).status.burn_ins[-1].verdict for index in (0, 1)] == ["Passed"] * 2


@pytest.mark.repair(gpus=2)
async def test_a_routine_test_gives_way_to_a_pod_and_the_kubelet_never_sees_a_gpu_go(cluster, node, kubelet):
    await cluster.begin()
    lists = len(kubelet.device_lists["nvidia.com/gpu"])
    cluster.seconds = 600
    await cluster.let_pass(DAY - 60, step=DAY - 60)
    assert cluster.running() == []
    await cluster.let_pass(60, step=60)
    assert cluster.running() == [node.gpus[0]]

    assert (await kubelet.admit("first")).device_ids["nvidia.com/gpu"] == [node.gpus[1]]
    assert cluster.running() == [node.gpus[0]]
    await kubelet.admit("second")
    assert cluster.running() == []
    assert (await cluster.gpu(0)).status.burn_ins[-1].verdict == "GaveWay"
    lists_since = kubelet.device_lists["nvidia.com/gpu"][lists:]
    assert "Unhealthy" not in {health for listed in lists_since for health in listed.values()}

    cluster.seconds = 0
    await kubelet.end("second")
    await cluster.let_pass(90, step=30)
    assert (await cluster.gpu(0)).status.burn_ins[-1].verdict == "Passed"


@pytest.mark.repair(nodes=3, gpus=2)
async def test_routine_tests_keep_to_the_fleets_budget_and_a_gate_does_not_wait_for_it(cluster):
    cluster.seconds = 50
    await cluster.begin(max_concurrent_burn_ins=2)
    assert len(cluster.running()) == 3
    await cluster.let_pass(120, step=60)
    cluster.runs.clear()
    await cluster.let_pass(DAY, step=DAY)
    await cluster.let_pass(600, step=120)
    assert [sorted(cluster.tested(node)) for node in cluster.nodes] == [[0, 1]] * 3
    assert max(sum(other.began <= run.began < other.ends for other in cluster.runs) for run in cluster.runs) == 2


@pytest.mark.repair(gpus=1)
@pytest.mark.parametrize("obstacle", ["cordon", "pause", "outage", "process"])
async def test_no_routine_test_begins_while(cluster, node, gpus, obstacle):
    await cluster.begin()
    if obstacle == "cordon":
        await gpus.set_condition(node.gpus[0], condition("OperatorReady", False))
    elif obstacle == "pause":
        assert (await ctl("--kubeconfig", cluster.kubeconfig, "repair", "pause"))[0] == 0
    elif obstacle == "outage":
        cluster.api.failing_with = 503
    else:
        await node.set_processes(0, [4242])
    await cluster.let_pass(DAY + 60, step=DAY + 60)
    cluster.api.failing_with = None
    assert cluster.tested() == [0]


@pytest.mark.repair("--share-api-with-pods", gpus=2)
async def test_a_reported_gpu_is_tested_once_it_is_free_and_at_most_once_an_hour(cluster, node, kubelet):
    async def report_and_end(pod):
        (folder,) = (await kubelet.admit(pod, device_ids=[node.gpus[1]])).mounts.values()
        async with Clientset(f"unix://{folder}/api.sock") as clientset:
            await clientset.device_v1alpha1.gpus.record_event(node.gpus[1], reason="NanLoss")
        before = len(cluster.runs)
        await cluster.let_pass(30, step=30)
        assert len(cluster.runs) == before
        await kubelet.end(pod)
        await cluster.let_pass(30, step=30)

    await cluster.begin()
    await report_and_end("first")
    assert await cluster.causes(1) == ["Gate", "Report"]
    await report_and_end("second")
    assert cluster.tested() == [0, 1, 1]
    await cluster.let_pass(7200, step=3600)
    assert cluster.tested() == [0, 1, 1, 1]


@pytest.mark.repair(gpus=2)
async def test_a_request_is_carried_out_on_the_node_and_across_the_cluster(cluster, node, gpus):
    on_the_node = "--target", node.target
    code, said = await ctl(*on_the_node, "burn-in", "0", "--wait=20s")
    assert (code, "was not tested" in said) == (7, True)
    assert "runs without --burn-in" in (await gpus.events(node.gpus[0]))[-2].message

    await cluster.begin()
    await gpus.set_condition(node.gpus[0], condition("OperatorReady", False))
    code, said = await ctl(*on_the_node, "burn-in", "0", "--wait=20s")
    assert (code, "has passed: its command ended with 0" in said) == (0, True)
    cluster.codes[node.gpus[1]] = 3
    code, said = await ctl("--kubeconfig", cluster.kubeconfig, "burn-in", node.gpus[1], "--wait=20s")
    assert (code, "has failed: its command ended with 3" in said) == (7, True)
    await cluster.settle()
    assert "Burn-in: Failed" in (await ctl(*on_the_node, "describe", "gpu", "1"))[1]
    assert (await ctl("--kubeconfig", cluster.kubeconfig, "burn-in", node.gpus[1], "--waive"))[0] == 0
    await cluster.let_pass(120, step=60)
    assert find_condition(await cluster.gpu(1), "Ready").status == "True"


@pytest.mark.repair(gpus=2)
async def test_a_test_stops_with_its_agent_and_one_that_was_killed_is_run_again(cluster, node, kubelet):
    cluster.seconds = 100
    await cluster.begin()
    await cluster.stop_agent("node-0")
    assert (cluster.running(), (await cluster.gpu(0)).status.running_burn_in) == ([], None)
    await cluster.start_agent("node-0")
    await cluster.settle()
    cluster.seconds = 0
    cluster.commands["node-0"].kill()
    await cluster.restart_agent()
    await cluster.let_pass(60, step=30)
    assert kubelet.allocatable() == 2


@pytest.mark.repair(gpus=2)
async def test_repair_stops_a_neighbours_test_for_its_reset_and_its_own_test_opens_the_gate(cluster, node, kubelet):
    await cluster.begin(mode=Mode.ON)
    cluster.seconds = 600
    await cluster.let_pass(DAY, step=DAY)
    assert cluster.running() == [node.gpus[0]]
    cluster.seconds = 0
    await node.inject_xid(1, 48)
    await cluster.let_pass(60, step=6)
    assert (await cluster.causes(1), kubelet.allocatable()) == (["Gate", "Repair"], 2)
    assert all(earlier.ends <= later.began for earlier, later in itertools.pairwise(cluster.runs))
