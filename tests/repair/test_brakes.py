"""When repair stops, and how it goes on after its agent is killed."""

import asyncio

import pytest

from deviceapi.internal.cluster.limits import RecentCount
from deviceapi.internal.fleet import repairs
from deviceapi.internal.vocabulary import REPAIR_READY
from deviceapi_agent._repair.policy import Mode
from deviceapi_client import Interceptor
from tests.support.commands import call_ctl
from tests.support.helpers import condition, ready, statuses, unhealthy, until
from tests.support.repair_cluster import BURN_IN

pytestmark = pytest.mark.slow

IN_SERVICE = {"Ready": "True", "NVMLReady": "True"}


async def test_a_gpu_gets_a_reset_then_a_reboot_and_then_needs_a_person_until_a_retry(cluster, node, kubelet, uuid):
    cluster.incurable.add(uuid)
    await node.require_reset(uuid)
    await cluster.settle()
    assert cluster.resets() == [uuid]
    assert "since its reset has failed: afterwards, the driver asks" in (await cluster.step()).message
    await node.reboot()
    await node.require_reset(uuid)
    await cluster.restart_agent()
    await node.restart()
    await cluster.let_pass(48 * 3600, step=24 * 3600)
    assert cluster.resets() == [uuid]
    assert not cluster.sentinel().exists()
    assert unhealthy(kubelet) == [uuid]
    assert (await cluster.step()).message.startswith("it has had 2 attempts in 24 hours")

    cluster.incurable.clear()
    await cluster.retry()
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid] * 2
    assert statuses(await cluster.gpu()) == IN_SERVICE


async def test_resets_and_reboots_share_the_budget_which_a_day_renews(cluster, node, gpus, uuid):
    await node.inject_xid(uuid, 119)
    await cluster.settle()
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await node.reboot()
    await cluster.let_pass(12)
    assert ready(await cluster.gpu()).status == "True"
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 119)
    await cluster.let_pass(12)
    assert cluster.resets() == [uuid]
    assert cluster.evicted == []
    assert (await cluster.step()).reason == "NeedsPerson"

    await gpus.clear_fault(uuid)
    await cluster.let_pass(24 * 3600, step=24 * 3600)
    await node.inject_xid(uuid, 119)
    await cluster.let_pass(12)
    assert cluster.resets() == [uuid] * 2


@pytest.mark.repair(nodes=3, gpus=1, max_repairs_per_hour="70%")
async def test_a_bad_driver_trips_the_brake_and_only_a_resume_releases_it(cluster):
    for server in cluster.nodes.values():
        await server.inject_xid(0, 119)
        await cluster.settle()
    tripped = repairs.stops_of(cluster.brake())["tripped"]
    assert tripped.startswith("repairs on more than 2 nodes in an hour: node-0, node-1, node-2")
    assert cluster.nodes["node-2"].driver_is_open
    await cluster.restart_agent("node-2")
    await cluster.let_pass(3 * 3600, step=3 * 3600)
    assert len(cluster.resets()) == 2

    cluster.annotate_brake(repairs.TRIPPED, None)
    await cluster.let_pass(30, step=30)
    assert len(cluster.resets()) == 3


@pytest.mark.repair(nodes=3, gpus=1, max_failures_per_hour=1)
async def test_failures_trip_it_sooner_and_withdraw_the_requests_for_reboots(cluster):
    cluster.plan = lambda *_: (0, 3)
    for server in cluster.nodes.values():
        await server.inject_xid(0, 48)
        await cluster.settle()
    assert len(cluster.resets()) == 2
    assert repairs.stops_of(cluster.brake())["tripped"].startswith("failures on more than 1 nodes")
    assert [node for node in cluster.nodes if cluster.sentinel(node).exists()] == []


@pytest.mark.repair(gpus=3, max_repairs_per_hour=1, max_failures_per_hour=1)
async def test_one_bad_node_does_not_stop_the_fleet_and_each_repair_is_told(cluster, node, gpus):
    for _ in range(3):
        for gpu in node.gpus:
            await node.inject_xid(gpu, 119)
        await cluster.settle()
    assert len(cluster.resets()) == 6
    assert repairs.stops_of(cluster.brake()) == {}
    failures = [each.message for gpu in node.gpus for each in await gpus.events(gpu) if each.reason == "RepairFailed"]
    assert sorted(each.partition(",")[0] for each in failures) == ["repair 1"] * 3 + ["repair 2"] * 3


@pytest.mark.repair(nodes=2, gpus=1, max_repairs_per_hour=2)
async def test_warnings_leave_half_of_the_rate_to_faults_and_trip_nothing(cluster):
    for server in cluster.nodes.values():
        await server.set_vitals(0, remap_pending=True)
        await cluster.settle()
    assert len(cluster.resets()) == 1
    assert repairs.stops_of(cluster.brake()) == {}
    await cluster.let_pass(3660, step=3660)
    assert len(cluster.resets()) == 2


@pytest.mark.parametrize("how", ["an opt-out", "a disruption budget", "a process"])
async def test_a_repair_that_does_nothing_counts_nothing(cluster, node, gpus, uuid, how):
    if how == "a process":
        await node.set_processes(uuid, [4242])
    else:
        await cluster.admit("stays", uuid, labels={"device.nvidia.com/evict": str(how != "an opt-out")})
        await cluster.add_disruption_budget("default/all", {}, min_available=1)
    for _ in range(3):
        await gpus.set_condition(uuid, condition("MonitorReady", False, recommended_action="COMPONENT_RESET"))
        await cluster.let_pass(12)
        assert (await cluster.step()).reason in ("Draining", "WaitingForIdle")
        await gpus.remove_condition(uuid, "MonitorReady")
        await cluster.settle()
    assert "annotations" not in cluster.brake()["metadata"]


async def test_a_fault_that_flaps_drains_only_as_often_as_a_gpu_has_attempts(cluster, gpus, uuid):
    for name in "abc":
        await cluster.admit(name, uuid)
        cluster.hung_pods.add(name)
        await gpus.set_condition(uuid, condition("MonitorReady", False, recommended_action="COMPONENT_RESET"))
        await cluster.let_pass(12)
        step = await cluster.step()
        await gpus.remove_condition(uuid, "MonitorReady")
        await cluster.settle()
        await cluster.end(name)
    assert cluster.evicted == ["a", "b"]
    assert step.message.startswith("it has had 2 attempts in 24 hours, 2 of them only a drain")
    assert list(RecentCount(repairs.REPAIRS).read(cluster.brake(), cluster.clock.now())) == ["node-0"]


@pytest.mark.repair(nodes=3, max_concurrent_repairs=2)
async def test_turns_are_few_and_a_node_that_dies_gives_its_own_back(cluster):
    for name, server in cluster.nodes.items():
        await cluster.admit(name, server.gpus[0], name)
        cluster.hung_pods.add(name)
        await server.inject_xid(0, 48)
        await cluster.settle()
    await cluster.let_pass(300, step=60)
    assert sorted(cluster.evicted) == ["node-0", "node-1"]
    await cluster.stop_agent("node-0", gracefully=False)
    await cluster.let_pass(240, step=60)
    assert sorted(cluster.evicted) == ["node-0", "node-1", "node-2"]


async def test_nothing_starts_with_the_api_server_away_and_what_runs_ends(cluster, node, kubelet, uuid):
    cluster.plan = lambda *_: (20, 0)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    with cluster.api_failing():
        await node.inject_xid(1, 48)
        await cluster.restart_agent()
        await cluster.let_pass(120, step=30)
        assert cluster.resets() == [uuid]
        assert unhealthy(kubelet) == [node.gpus[1]]
        assert (await cluster.step(1)).message.startswith("no repair starts without the cluster")
    await cluster.let_pass(90, step=30)
    assert unhealthy(kubelet) == []


async def test_a_pause_stops_a_drain(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    cluster.annotate_brake(repairs.PAUSED, "upgrade")
    await cluster.let_pass(7200, step=3600)
    assert cluster.evicted == []
    assert (await cluster.step()).message == "repair is paused: upgrade"
    cluster.annotate_brake(repairs.PAUSED, None)
    await cluster.let_pass(12)
    assert cluster.evicted == ["job"]
    assert cluster.resets() == [uuid]


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_pause_withdraws_a_request_for_a_reboot_and_holds_back_its_burn_in(cluster, node, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await node.inject_xid(1, 48)
    await cluster.settle()
    assert (await cluster.step(1)).message == "the node may be rebooted at any moment"
    cluster.annotate_brake(repairs.PAUSED, "upgrade")
    await cluster.let_pass(7 * 3600, step=7 * 3600)
    assert not cluster.sentinel().exists()
    cluster.annotate_brake(repairs.PAUSED, None)
    await cluster.let_pass(6)
    assert (await cluster.step()).reason == "RebootRequested"
    assert cluster.sentinel().exists() is True

    cluster.annotate_brake(repairs.PAUSED, "upgrade")
    await node.reboot()
    await cluster.let_pass(60, step=30)
    assert cluster.runs == []
    cluster.annotate_brake(repairs.PAUSED, None)
    await cluster.let_pass(6)
    assert sorted((run.kind, run.gpu) for run in cluster.runs) == sorted((BURN_IN, gpu) for gpu in node.gpus)


@pytest.mark.repair(gpus=4)
async def test_a_late_reboot_that_does_not_help_is_one_failure_and_a_second_is_asked_for(cluster, node):
    for gpu in node.gpus:
        await node.inject_xid(gpu, 79)
    await cluster.let_pass(7200, step=7200)
    await node.reboot()
    await cluster.let_pass(12)
    for gpu in node.gpus:
        await node.inject_xid(gpu, 79)
    await cluster.settle()
    failures = RecentCount(repairs.FAILURES).read(cluster.brake(), cluster.clock.now())
    assert len(failures) == 1
    assert cluster.sentinel().exists() is True


@pytest.mark.repair(nodes=2, max_repairs_per_hour=1)
async def test_a_warning_trips_nothing_although_its_agent_has_not_heard_of_the_fleets_repairs(cluster, node):
    await cluster.nodes["node-1"].inject_xid(1, 48)
    await cluster.settle()
    with cluster.api_failing():
        await node.set_vitals(0, remap_pending=True)
        await cluster.restart_agent()
    await cluster.let_pass(60, step=20)
    assert cluster.resets() == [cluster.nodes["node-1"].gpus[1]]
    assert repairs.stops_of(cluster.brake()) == {}


async def test_records_that_cannot_be_read_stop_repair(cluster, node, gpus, uuid):
    await gpus.patch(uuid, {"metadata": {"annotations": {"device.nvidia.com/repair": '{"step": "resetting"}'}}})
    cluster.annotate_brake(repairs.REPAIRS, "many")
    for gpu in node.gpus:
        await node.inject_xid(gpu, 48)
    await cluster.settle()
    assert cluster.runs == []
    assert all("cannot be read" in step.message for step in [await cluster.step(0), await cluster.step(1)])


class Freezer(Interceptor):
    """Stops an agent for good just before or after one of its writes to the server."""

    def __init__(self):
        self.countdown, self.has_frozen = None, False

    async def unary(self, call, proceed):
        await self._moment(call)
        answer = await proceed(call)
        await self._moment(call)
        return answer

    async def _moment(self, call):
        if self.countdown is not None and call.verb not in ("list", "get"):
            self.countdown -= 1
            if self.countdown < 0:
                self.countdown, self.has_frozen = None, True
                await asyncio.Event().wait()


@pytest.mark.repair(gpus=1, burn_in_command=BURN_IN)
@pytest.mark.simulation
@pytest.mark.timeout(600)  # Some twenty whole repairs, each with a restart of the agent.
async def test_killed_around_any_write_it_goes_on_with_no_second_reset(cluster, node, kubelet, uuid):
    cluster.interceptors.append(freezer := Freezer())
    await cluster.restart_agent()

    async def is_frozen_or_done():
        return freezer.has_frozen or statuses(await cluster.gpu()) == IN_SERVICE

    for moment in range(100):
        cluster.runs.clear()
        freezer.countdown, freezer.has_frozen = moment, False
        await node.inject_xid(uuid, 48)
        await until(is_frozen_or_done)
        was_killed, freezer.countdown = freezer.has_frozen, None
        await cluster.restart_agent()
        gpu = await cluster.gpu()
        assert (cluster.resets(), statuses(gpu), gpu.status.releases) == ([uuid], IN_SERVICE, []), moment
        assert BURN_IN in [run.kind for run in cluster.runs]
        if not was_killed:
            break
        await cluster.let_pass(4 * 86_400, step=4 * 86_400)  # Sooner, it would be a repeat offender.
    assert 15 < moment < 99


async def test_a_reset_that_is_killed_with_its_agent_is_not_repeated(cluster, node, uuid):
    cluster.plan = lambda *_: (60, 0)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    cluster.commands["node-0"].kill()
    await cluster.restart_agent()
    await cluster.let_pass(120, step=60)
    assert cluster.resets() == [uuid]
    assert node.driver_is_open is True
    assert "nobody knows whether it was done" in (await cluster.step()).message


@pytest.mark.parametrize("away", [60, 600], ids=["in its release", "after it"])
@pytest.mark.parametrize("has_failed_again", [False, True])
async def test_a_reset_that_ended_with_no_agent_cures_only_what_came_before(
    cluster, node, uuid, has_failed_again, away
):
    cluster.plan = lambda *_: (10, 0)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    await cluster.stop_agent("node-0", gracefully=False)
    await node.inject_xid(uuid, 48)  # The reset has not ended yet.
    await cluster.let_pass(away, step=away)
    if has_failed_again:
        await node.inject_xid(uuid, 48)
    await cluster.start_agent("node-0")
    await cluster.let_pass(12)
    assert cluster.resets() == [uuid]
    assert (await cluster.step()).reason == ("RebootRequested" if has_failed_again else "")
    assert ready(await cluster.gpu()).status == str(not has_failed_again)


@pytest.mark.parametrize(("xid", "is_cured"), [(119, False), (154, True)], ids=["a new fault", "new advice"])
async def test_a_new_fault_during_the_reset_command_is_not_taken_for_cured(cluster, node, uuid, xid, is_cured):
    cluster.plan = lambda *_: (10, 0)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    await node.inject_xid(uuid, xid)
    await cluster.let_pass(24)
    assert cluster.sentinel().exists() is not is_cured
    assert ready(await cluster.gpu()).status == str(is_cured)


async def test_turning_repair_off_lifts_its_hold_and_leaves_the_fault(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    assert REPAIR_READY in statuses(await cluster.gpu())
    await cluster.restart_agent(mode=Mode.OFF)
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert statuses(await cluster.gpu()) == {"Ready": "False", "NVMLReady": "False"}


@pytest.mark.repair(max_attempts=1)
async def test_device_ctl_shows_pauses_resumes_and_retries(cluster, node, uuid):
    async def ctl(*arguments, code=0):
        done = await call_ctl("--cluster", *arguments, KUBECONFIG=cluster.kubeconfig)
        assert done.returncode == code, done.stderr
        await cluster.settle()
        return " ".join((done.stdout + done.stderr).split())

    await ctl("repair", "pause", "--reason", "upgrade")
    cluster.incurable.add(uuid)
    await node.require_reset(uuid)
    await cluster.settle()
    assert "Repair: paused: upgrade (by device-ctl" in await ctl("repair", "status")
    assert "it is at the step Waiting" in await ctl("repair", "retry", uuid, code=7)
    assert "leave it to repair, which is at the step Waiting" in await ctl("describe", "gpu", uuid)
    assert "warn repair paused: upgrade" in await ctl("doctor", code=1)
    assert "It was paused: upgrade" in await ctl("repair", "resume")
    report = await ctl("repair", "status", code=1)
    assert "Repair: running Nodes: 1 on Last hour: nodes with repairs 1, with failures 1 Slots: -" in report
    assert "node-0 0 NeedsPerson it has had 1 attempt" in report
    assert f"instead: device-ctl --cluster --node node-0 repair retry {uuid}" in await ctl("describe", "gpu", uuid)
    cluster.incurable.clear()
    cluster.annotate_brake(repairs.TRIPPED, "too many")
    assert "repair: NeedsPerson FAIL repair tripped: too many" in await ctl("doctor", code=1)
    assert "before 'repair resume', since it is tripped" in await ctl("repair", "retry", "--node", "node-0", "0")
    await ctl("repair", "resume")
    assert ready(await cluster.gpu()).status == "True"
