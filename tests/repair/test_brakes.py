"""When repair stops, and how it goes on after its agent is killed."""

import asyncio

import pytest

from deviceapi.internal.cluster.limits import HourlyCount
from deviceapi.internal.fleet import repairs
from deviceapi.internal.vocabulary import REPAIR_READY
from deviceapi_agent._repair.policy import Mode
from deviceapi_client import Interceptor
from tests.support.commands import call_ctl
from tests.support.helpers import ready, statuses, unhealthy, until
from tests.support.repair_cluster import BURN_IN

IN_SERVICE = {"Ready": "True", "NVMLReady": "True"}


async def test_a_gpu_gets_two_attempts_at_once_and_then_needs_a_person_until_a_retry(cluster, node, kubelet, uuid):
    cluster.incurable.add(uuid)
    await node.require_reset(uuid)
    await cluster.settle()
    assert cluster.resets() == [uuid] * 2
    await cluster.restart_agent()
    await node.restart()
    await cluster.let_pass(48 * 3600, step=24 * 3600)
    assert cluster.resets() == [uuid] * 2
    assert unhealthy(kubelet) == [uuid]
    message = (await cluster.step()).message
    assert message.startswith("it has had 2 attempts in 24 hours")
    assert message.count("afterwards, the driver asks for a GPU reset") == 2

    cluster.incurable.clear()
    await cluster.retry()
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid] * 3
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


@pytest.mark.repair(gpus=8)
async def test_a_bad_driver_trips_the_brake_and_only_a_resume_releases_it(cluster, node, kubelet):
    for _ in range(3):
        for gpu in node.gpus:
            await node.inject_xid(gpu, 119)
        await cluster.let_pass(30, step=30)
    assert "in an hour, on node-0" in repairs.stops_of(cluster.brake())["tripped"]
    assert len(cluster.resets()) == 10
    assert kubelet.allocatable() == 0
    await cluster.restart_agent()
    await cluster.let_pass(7200, step=3600)
    assert len(cluster.resets()) == 10

    cluster.annotate_brake(repairs.TRIPPED, None)
    await cluster.let_pass(30, step=30)
    assert kubelet.allocatable() == 6  # The other two have had their attempts.


@pytest.mark.repair(gpus=4)
async def test_failures_trip_it_sooner(cluster, node):
    cluster.plan = lambda *_: (0, 3)
    for gpu in node.gpus:
        await node.inject_xid(gpu, 48)
        await cluster.settle()
    assert len(cluster.resets()) == 4
    assert repairs.stops_of(cluster.brake())["tripped"].startswith("more than 3 failures")
    assert "its command ended with 3" in (await cluster.step()).message


async def test_retrying_one_hopeless_gpu_does_not_stop_the_fleet_and_each_repair_is_told(cluster, node, uuid):
    cluster.plan = lambda *_: (0, 3)
    await node.inject_xid(uuid, 48)
    for _ in range(2):
        await cluster.let_pass(60, step=60)
        await cluster.retry()
    await cluster.let_pass(600, step=120)
    assert len(cluster.resets()) == 6
    assert repairs.stops_of(cluster.brake()) == {}
    failures = [each["message"] for each in cluster.events("Gpu") if each["reason"] == "RepairFailed"]
    assert [each.partition(",")[0] for each in failures] == [f"repair {number}" for number in range(1, 7)]


@pytest.mark.repair(gpus=4, max_repairs_per_hour=4)
async def test_warnings_leave_half_of_the_rate_to_faults_and_trip_nothing(cluster, node):
    for gpu in node.gpus:
        await node.set_vitals(gpu, remap_pending=True)
    await cluster.let_pass(60, step=60)
    assert len(cluster.resets()) == 2
    assert repairs.stops_of(cluster.brake()) == {}
    await cluster.let_pass(3600, step=3600)
    assert len(cluster.resets()) == 4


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
    assert [run.kind for run in cluster.runs] == [BURN_IN]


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
    failures = HourlyCount(repairs.FAILURES).read(cluster.brake(), cluster.clock.now())
    assert len(failures) == 1
    assert cluster.sentinel().exists() is True


@pytest.mark.repair(max_repairs_per_hour=1)
async def test_a_warning_trips_nothing_although_its_agent_has_not_heard_of_the_fleets_repairs(cluster, node):
    await node.inject_xid(1, 48)
    await cluster.settle()
    with cluster.api_failing():
        await node.set_vitals(0, remap_pending=True)
        await cluster.restart_agent()
    await cluster.let_pass(60, step=20)
    assert cluster.resets() == [node.gpus[1]]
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
        await cluster.let_pass(25 * 3600, step=25 * 3600)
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
    assert len(cluster.resets()) == 1 + has_failed_again
    assert statuses(await cluster.gpu()) == IN_SERVICE


@pytest.mark.parametrize(("xid", "resets"), [(119, 2), (154, 1)], ids=["a new fault", "new advice"])
async def test_a_new_fault_during_the_reset_command_is_not_taken_for_cured(cluster, node, uuid, xid, resets):
    cluster.plan = lambda *_: (10, 0)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    await node.inject_xid(uuid, xid)
    await cluster.let_pass(24)
    assert len(cluster.resets()) == resets
    assert statuses(await cluster.gpu()) == IN_SERVICE


async def test_turning_repair_off_lifts_its_hold_and_leaves_the_fault(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    assert REPAIR_READY in statuses(await cluster.gpu())
    await cluster.restart_agent(mode=Mode.OFF)
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert statuses(await cluster.gpu()) == {"Ready": "False", "NVMLReady": "False"}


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
    assert "Repair: running Nodes: 1 on Last hour: repairs 2, failures 2 Slots: -" in report
    assert "node-0 0 NeedsPerson it has had 2 attempts" in report
    assert f"instead: device-ctl --cluster --node node-0 repair retry {uuid}" in await ctl("describe", "gpu", uuid)
    cluster.incurable.clear()
    cluster.annotate_brake(repairs.TRIPPED, "too many")
    assert "repair: NeedsPerson FAIL repair tripped: too many" in await ctl("doctor", code=1)
    assert "before 'repair resume', since it is tripped" in await ctl("repair", "retry", "--node", "node-0", "0")
    await ctl("repair", "resume")
    assert ready(await cluster.gpu()).status == "True"
