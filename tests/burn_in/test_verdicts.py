"""What follows from a test's result."""

import pytest

from deviceapi.conditions import find_condition
from deviceapi.health import Severity, Source, findings
from deviceapi_agent._repair.policy import Mode
from tests.support.burn_in import ctl, upgrade_driver
from tests.support.helpers import condition

pytestmark = pytest.mark.slow

DAY = 86_400


async def doctor(node):
    return await ctl("--target", node.target, "doctor")


@pytest.mark.parametrize("bad", [0, 3])
async def test_one_bad_gpu_stays_out_and_asks_for_a_reset_and_then_for_a_person(cluster, node, kubelet, bad):
    cluster.codes[node.gpus[bad]] = 1
    await cluster.begin()
    assert (kubelet.allocatable(), (await cluster.gpu(bad)).status.recommended_action) == (3, "COMPONENT_RESET")
    await cluster.let_pass(DAY, step=DAY)
    assert cluster.tested().count(bad) == 1

    await cluster.begin(mode=Mode.ON)
    await cluster.let_pass(60)
    assert cluster.resets() == [node.gpus[bad]]
    assert (await cluster.step(bad)).message.startswith("it has failed its burn-in")
    assert (kubelet.allocatable(), (await cluster.gpu(bad)).status.recommended_action) == (3, "CONTACT_SUPPORT")

    cluster.codes = {}
    await node.reboot()
    await cluster.let_pass(60, step=30)
    assert kubelet.allocatable() == 3


@pytest.mark.parametrize("cluster_has_gate", [pytest.param(0, marks=pytest.mark.repair(gate=False)), 1])
async def test_without_repair_a_reset_by_hand_brings_a_second_test(cluster, node, kubelet, gpus, cluster_has_gate):
    async def reset(index):
        async with gpus.released(node.gpus[index], timeout=60) as release:
            release.report_reset()
        await cluster.let_pass(60, step=30)

    cluster.codes = {node.gpus[1]: 1, node.gpus[2]: 2}
    await cluster.begin()
    del cluster.codes[node.gpus[1]]
    await reset(1)
    await reset(2)
    actions = [gpu.status.recommended_action for gpu in [await cluster.gpu(index) for index in (1, 2)]]
    assert (kubelet.allocatable(), actions) == (3, ["", "CONTACT_SUPPORT"])


@pytest.mark.repair(gpus=1)
async def test_a_test_that_cannot_run_opens_no_gate_and_doctor_fails_after_a_while(cluster, node, kubelet):
    cluster.codes[node.gpus[0]] = 127
    await cluster.begin()
    assert [(each.source, each.severity) for each in findings(await cluster.gpu())] == [(Source.GATE, Severity.HOLD)]
    code, said = await doctor(node)
    assert (code, "it could not run on GPU 0: its command ended with 127" in said) == (0, True)
    await cluster.let_pass(1860, step=310)
    code, said = await doctor(node)
    assert (code, "nothing has opened the gate BurnInReady of GPU 0" in said) == (1, True)
    assert len(cluster.runs) < 7

    cluster.codes = {}
    await cluster.let_pass(3600, step=1800)
    assert (kubelet.allocatable(), (await doctor(node))[0]) == (1, 0)


@pytest.mark.repair(gpus=1, gate=False)
async def test_after_a_repair_a_test_that_cannot_run_needs_a_person_who_may_waive_it(cluster, node, kubelet):
    cluster.codes[node.gpus[0]] = 127
    await cluster.begin(mode=Mode.ON, is_on=False)
    await node.inject_xid(0, 48)
    await cluster.let_pass(30)
    assert (await cluster.step()).message.startswith("its burn-in could not run: its command ended with 127")
    await cluster.retry()
    await cluster.let_pass(30)
    assert (cluster.tested(), kubelet.allocatable()) == ([0] * 6, 0)
    await ctl("--target", node.target, "burn-in", "0", "--waive")
    await cluster.let_pass(6)
    assert kubelet.allocatable() == 1


async def test_when_all_fail_alike_none_is_repaired_and_tests_stop_until_one_passes(cluster, node, kubelet):
    await cluster.begin(mode=Mode.ON)
    cluster.codes = dict.fromkeys(node.gpus, 1)
    cluster.runs.clear()
    await cluster.let_pass(3 * DAY, step=DAY)
    assert (cluster.tested(), cluster.resets(), kubelet.allocatable()) == ([0, 1, 2], [], 4)
    code, said = await doctor(node)
    assert (code, "3 GPUs have failed it alike" in said) == (1, True)

    cluster.codes = {node.gpus[2]: 1}
    assert (await ctl("--target", node.target, "burn-in", "0", "--wait=20s"))[0] == 0
    await cluster.let_pass(120, step=30)
    assert (cluster.resets(), kubelet.allocatable()) == ([node.gpus[2]], 3)


async def test_a_suspected_test_opens_no_gate_and_a_mended_one_is_tried_at_once(cluster, node, kubelet):
    cluster.codes = dict.fromkeys(node.gpus, 1)
    await cluster.begin()
    assert kubelet.allocatable() == 0
    assert {each.severity for index in range(4) for each in findings(await cluster.gpu(index))} == {Severity.HOLD}
    await cluster.begin(burn_in_command="")
    assert kubelet.allocatable() == 4


@pytest.mark.repair(nodes=3, gpus=1)
async def test_when_many_nodes_fail_alike_the_fleet_stops_until_a_person_resumes(cluster):
    def in_service():
        return sum(kubelet.allocatable() for kubelet in cluster.kubelets.values())

    await cluster.begin(max_alike_failures=1, max_concurrent_burn_ins=1)
    cluster.codes = {server.gpus[0]: 1 for server in cluster.nodes.values()}
    cluster.seconds = 10
    cluster.runs.clear()
    await cluster.let_pass(DAY, step=DAY)
    await cluster.let_pass(480, step=120)
    assert (len(cluster.runs), in_service()) == (2, 2)
    fleet = "--kubeconfig", cluster.kubeconfig
    code, said = await ctl(*fleet, "doctor")
    assert (code, "2 nodes have failed it with Exit1" in said) == (1, True)

    cluster.codes = {}
    assert (await ctl(*fleet, "burn-in", "--resume"))[0] == 0
    await cluster.let_pass(480, step=120)
    assert (len(cluster.runs), in_service()) == (4, 2)
    assert "suspected" not in (await ctl(*fleet, "doctor"))[1].lower()


async def test_a_slow_rate_counts_only_if_it_repeats_and_then_only_warns(cluster, node, kubelet):
    async def warnings():
        return [[each.message for each in findings(await cluster.gpu(index))] for index in range(4)]

    cluster.rates = {node.gpus[0]: 12, node.gpus[1]: 30}
    await cluster.begin(burn_in_command="")
    assert await warnings() == [[]] * 4
    del cluster.rates[node.gpus[1]]
    await cluster.let_pass(300, step=60)
    assert await warnings() == [["from-host is 12.0 GB/s, against its siblings' 50.0"], [], [], []]
    assert (cluster.tested()[4:], kubelet.allocatable()) == ([0, 1], 4)

    cluster.rates = {}
    await cluster.let_pass(DAY, step=DAY)
    assert await warnings() == [[]] * 4


@pytest.mark.repair(gpus=1)
async def test_a_gpu_with_no_sibling_is_held_to_its_own_best_for_as_long_as_it_has_that_driver(cluster, node):
    await cluster.begin(burn_in_command="")
    cluster.rates[node.gpus[0]] = 25
    await cluster.let_pass(4 * DAY, step=DAY)
    assert [each.message for each in findings(await cluster.gpu())] == [
        "from-host is 25.0 GB/s, against its own best of 50.0"
    ]
    await upgrade_driver(node)
    await cluster.let_pass(120, step=60)
    assert findings(await cluster.gpu()) == []


@pytest.mark.repair(gpus=1, gate=False)
async def test_repair_with_no_test_does_not_lift_the_verdict_of_an_agent_of_ones_own(cluster, node, gpus):
    await cluster.begin(mode=Mode.ON, is_on=False, burn_in_command="")
    await gpus.set_condition(node.gpus[0], condition("BurnInReady", False, recommended_action="COMPONENT_RESET"))
    await cluster.let_pass(60)
    assert (cluster.resets(), (await cluster.step()).reason) == (node.gpus, "AwaitingMonitor")
    assert find_condition(await cluster.gpu(), "BurnInReady").status == "False"


async def test_a_broken_test_is_suspected_on_a_busy_node_whose_gpus_come_free_one_by_one(cluster, node, kubelet):
    await cluster.begin()
    for index, uuid in enumerate(node.gpus):
        await cluster.admit(f"job-{index}", uuid)
    cluster.codes = dict.fromkeys(node.gpus, 255)
    await cluster.let_pass(DAY, step=DAY)
    in_service = []
    for index in range(4):
        await cluster.end(f"job-{index}")
        await cluster.let_pass(90, step=90)
        in_service.append(kubelet.allocatable())
    assert in_service == [3, 2, 4, 4]


@pytest.mark.repair(gpus=2)
async def test_a_peer_that_hangs_fails_itself_and_not_the_gpu_beside_it(cluster, node, kubelet):
    await cluster.begin(burn_in_command="")
    start = cluster.commands["node-0"].start

    def hanging_on_the_second(id, command, *rest):
        cluster.seconds = 10**6 if node.gpus[1] in command else 0
        start(id, command, *rest)

    cluster.commands["node-0"].start = hanging_on_the_second
    await cluster.let_pass(DAY, step=DAY)
    await cluster.let_pass(320, step=80)
    assert list(kubelet.devices().values()) == ["Healthy", "Unhealthy"]
    assert (await cluster.gpu(1)).status.recommended_action == "COMPONENT_RESET"
