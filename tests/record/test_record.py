"""Each GPU's service record, and repeat offenders."""

import contextlib
import json
import random
import sqlite3

import pytest

from deviceapi.health import findings
from deviceapi.manifests import to_manifest
from deviceapi.wire import device_v1alpha1 as wire
from deviceapi_client import Clientset
from deviceapi_fake import FakeClock, FakeServer
from tests.support.helpers import condition
from tests.support.repair_cluster import RepairCluster

HOUR, DAY = 3600, 86_400


class Node:
    def __init__(self, server, kubelet, gpus):
        self.server, self.kubelet, self.gpus, self.uuid = server, kubelet, gpus, server.gpus[0]

    async def wait(self, seconds):
        self.server.clock.advance(seconds)
        await self.server.settle()

    async def fault(self, seconds=HOUR, xid=48):
        await self.server.inject_xid(0, xid)
        await self.wait(seconds)
        async with self.gpus.released(self.uuid, timeout=60) as release:
            release.report_reset()

    async def record(self):
        await self.server.settle()
        return (await self.gpus.get(self.uuid)).status.record

    async def outages(self):
        outages = (await self.record()).outages
        return [
            (each.kind, each.cause, each.end and (each.end - each.start).total_seconds(), each.ended_by)
            for each in outages
        ]

    async def reasons(self, index=0):
        await self.server.settle()
        return [each.reason for each in findings(await self.gpus.get(self.server.gpus[index]))]

    async def job_has_an_xid(self, pod, index=0):
        await self.kubelet.admit(pod, device_ids=[self.server.gpus[index]])
        await self.server.inject_xid(index, 31)
        await self.kubelet.end(pod)


@pytest.fixture
def checks():
    return "{}"


@pytest.fixture
async def node(folder, checks, loop_errors):
    (folder / "config.yaml").write_text(f"health: {{checks: {checks}}}")
    flags = (
        f"--datastore-endpoint=sqlite://{folder}/state.db",
        f"--config-file={folder}/config.yaml",
        "--share-api-with-pods",
    )
    async with (
        FakeServer(*flags, gpus=2, clock=FakeClock(frozen=True)) as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
    ):
        yield Node(server, kubelet, clientset.device_v1alpha1.gpus)


async def test_each_time_out_of_service_has_its_cause_its_pods_and_its_end(node):
    await node.kubelet.admit("trainer", namespace="ml", device_ids=[node.uuid])
    await node.gpus.set_condition(node.uuid, condition("OperatorReady", False, reason="Cordoned"))
    await node.wait(100)
    await node.server.inject_xid(0, 48)
    await node.kubelet.end("trainer", namespace="ml")
    await node.wait(200)
    await node.server.reboot()
    await node.wait(0)
    await node.wait(50)
    await node.gpus.remove_condition(node.uuid, "OperatorReady")
    await node.gpus.set_condition(node.uuid, condition("ThermalReady", False, reason="Hot"))
    await node.wait(10)
    await node.gpus.remove_condition(node.uuid, "ThermalReady")
    assert await node.outages() == [
        ("Planned", "Cordoned", 100, ""),
        ("Fault", "XidError", 200, "Reboot"),
        ("Planned", "Cordoned", 50, ""),
        ("Fault", "Hot", 10, "Monitor"),
    ]
    record = await node.record()
    assert (record.outages[1].pods, record.faults, record.seconds_out) == (["ml/trainer"], 1, 210)


async def test_a_repair_is_one_outage_and_needs_no_person():
    async with RepairCluster(gpus=1) as cluster:
        cluster.plan = lambda *_: (30, 0)
        await cluster.nodes["node-0"].inject_xid(0, 48)
        await cluster.let_pass(60)
        (outage,) = (await cluster.gpu()).status.record.outages
        assert (outage.xid, outage.ended_by, (outage.end - outage.start).total_seconds()) == (48, "Repair", 30)


async def test_time_without_a_server_is_unknown_and_a_new_driver_is_an_event(node):
    await node.fault()
    await node.wait(120)
    await node.server.stop()
    node.server.clock.advance(DAY)
    await node.server.reload_driver("999.1")
    await node.server.start()
    assert await node.outages() == [("Fault", "XidError", HOUR, "Reset"), ("Unknown", "ServerDown", DAY, "")]
    assert (await node.record()).outages[0].driver not in ("", "999.1")
    assert [
        each.message.endswith("and is 999.1")
        for each in await node.gpus.events(node.uuid)
        if each.reason == "DriverChanged"
    ] == [True]


@pytest.mark.parametrize("kinds", [3, 100])
async def test_it_stays_within_2_kib_and_says_from_when_it_is_complete(node, kinds):
    generator = random.Random(kinds)
    await node.kubelet.admit("p" * 60, namespace="n" * 60, device_ids=[node.uuid])
    times = []
    for _ in range(25):
        await node.gpus.set_condition(
            node.uuid, condition("MineReady", False, reason=f"{generator.randrange(kinds)}é" * 30)
        )
        times.append(node.server.clock.now())
        node.server.clock.advance(100)
        status = to_manifest(await node.gpus.remove_condition(node.uuid, "MineReady"))["status"]
        assert len(json.dumps({"record": status["record"]}, separators=(",", ":"))) <= 2048
    record = await node.record()
    kept = sum(each.times or 1 for each in record.outages)
    assert record.seconds_out == 2500
    assert kept >= sum(time >= record.since for time in times)
    assert (kept == 25) == (kinds == 3)


async def test_a_database_without_records_gets_them_from_its_events(node, folder):
    await node.fault(2 * HOUR)
    await node.wait(HOUR)
    await node.gpus.set_condition(node.uuid, condition("OperatorReady", False, reason="Cordoned"))
    await node.wait(60)
    before = await node.outages()
    await node.server.stop()
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database, database:
        for name, data in database.execute(
            "SELECT name, data FROM objects WHERE resource = ?", [wire.GPU_KIND.resource]
        ).fetchall():
            (gpu := wire.Gpu.FromString(data)).status.ClearField("record")
            database.execute("UPDATE objects SET data = ? WHERE name = ?", [gpu.SerializeToString(), name])
        database.execute("UPDATE store SET revision = revision + 1")
    await node.server.start()
    assert (
        await node.outages() == before == [("Fault", "XidError", 2 * HOUR, "Reset"), ("Planned", "Cordoned", None, "")]
    )
    assert (await node.record()).faults == 1
    assert (await node.gpus.get(node.server.gpus[1])).status.record.since == (await node.record()).since


async def test_the_third_fault_in_a_week_stays_until_a_person_clears_it(node):
    for _ in range(3):  # This is one storm.
        await node.fault(10)
    for gap in (8 * DAY, 13 * HOUR):
        await node.wait(gap)
        await node.fault()
    assert await node.reasons() == []
    await node.wait(13 * HOUR)
    await node.fault()
    await node.server.reboot()
    await node.wait(30 * DAY)
    assert (await node.reasons(), node.kubelet.allocatable()) == (["RepeatedFaults"], 1)
    assert (await node.record()).outages[-1].xid == 48

    await node.gpus.clear_fault(node.uuid)
    await node.fault()
    assert (await node.reasons(), (await node.record()).faults) == ([], 5)


@pytest.mark.parametrize("checks", ["{repeatedFaults: {action: warn, clearAfter: 1d}}"])
async def test_the_rule_can_only_warn_and_look_less_far_back(node):
    for _ in range(3):
        await node.fault()
    assert (await node.reasons(), node.kubelet.allocatable()) == (["RepeatedFaults"], 2)
    await node.wait(DAY)
    assert await node.reasons() == []


async def test_repair_leaves_a_repeat_offender_to_a_person():
    async with RepairCluster(gpus=1) as cluster:
        for _ in range(4):
            await cluster.nodes["node-0"].inject_xid(0, 48)
            await cluster.let_pass(13 * HOUR, step=13 * HOUR)
        assert (len(cluster.resets()), (await cluster.step()).message.split(".")[0]) == (
            2,
            "it keeps failing, however often it is repaired",
        )


async def test_only_unrelated_jobs_that_have_no_trouble_elsewhere_bring_a_warning(node):
    for pod in ("train-worker-0", "train-worker-1", "train-7d9f8b6c5-x2x4z", "everywhere"):
        await node.job_has_an_xid(pod)
    await node.job_has_an_xid("everywhere", 1)
    await node.job_has_an_xid("serve")
    assert await node.reasons() == []

    (folder,) = (await node.kubelet.admit("tune", device_ids=[node.uuid])).mounts.values()
    async with Clientset(f"unix://{folder}/api.sock") as clientset:
        await clientset.device_v1alpha1.gpus.record_event(node.uuid, reason="NanLoss")
    assert (await node.reasons(), await node.reasons(1), node.kubelet.allocatable()) == (["SuspectedByJobs"], [], 2)
    assert (await node.record()).job_reports == 1
    await node.gpus.clear_fault(node.uuid)
    assert await node.reasons() == []


async def test_jobs_trouble_cannot_be_made_a_fault(folder):
    (folder / "config.yaml").write_text("health: {checks: {suspectedByJobs: {action: fail}}}")
    with pytest.raises(Exception, match="it can only warn"):
        async with FakeServer(f"--config-file={folder}/config.yaml"):
            pass


async def test_a_gpu_whose_faults_follow_its_siblings_is_no_offender(node):
    for _ in range(3):
        for index in (0, 1):
            await node.server.inject_xid(index, 74)
        await node.server.reboot()
        await node.wait(DAY)
    assert (await node.reasons(0), await node.reasons(1)) == (["RepeatedFaults"], [])


async def test_a_cordoned_gpu_that_is_taken_out_has_no_fault_on_its_record(node):
    await node.gpus.set_condition(node.uuid, condition("OperatorReady", False, reason="Cordoned"))
    await node.server.unplug_gpu(0)
    await node.wait(DAY)
    assert await node.outages() == [("Planned", "Cordoned", None, "")]


async def test_outages_that_lie_far_apart_are_not_merged(node):
    for gap, seconds in ((0, HOUR), (60 * DAY, 60)):
        await node.wait(gap)
        for _ in range(14):
            await node.gpus.set_condition(node.uuid, condition("MineReady", False))
            node.server.clock.advance(seconds)
            await node.gpus.remove_condition(node.uuid, "MineReady")
    outages = (await node.record()).outages
    assert (sum(each.times or 1 for each in outages), max((each.end - each.start).days for each in outages)) == (28, 0)
