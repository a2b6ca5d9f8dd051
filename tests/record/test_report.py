"""`device-ctl report`, over a fleet whose clock the tests move."""

import csv
import io
import re
from datetime import UTC, datetime, timedelta

import pytest

from deviceapi_client._ctl.report.figures import report_on
from deviceapi_client._ctl.report.page import as_html
from deviceapi_client._ctl.report.records import Fleet, GpuStatus, Hardware, Subject
from deviceapi_client._ctl.report.sections import _percent
from tests.support.burn_in import upgrade_driver
from tests.support.commands import call_ctl
from tests.support.helpers import condition

pytestmark = pytest.mark.slow

SXID = "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 22003, Fatal, unknown"


def near(hours):
    return pytest.approx(hours, abs=0.01)


async def test_hours_are_counted_by_cause_with_cordons_and_uncovered_time_apart(fleet):
    first, second = fleet.cluster.nodes.values()
    await fleet.kubelets["node-0"].admit("trainer", device_ids=first.gpus[:1])
    await fleet.fault(2)
    await fleet.fault(4, "node-1", xid=119)
    await fleet.gpus["node-1"].set_condition(second.gpus[1], condition("OperatorReady", False))
    await first.set_vitals(1, remap_failed=True)
    await first.run_for(40)
    await fleet.pass_hours(4)

    report = await fleet.report("20h")
    assert [(each["name"], each["faults"], each["lostHours"]) for each in report["byCause"]] == [
        ("RemapFailed", 1, near(4.005)),
        ("Xid 119", 1, near(4)),
        ("Xid 48", 1, near(2)),
    ]
    assert (report["plannedHours"], report["podsHit"]) == (near(4.01), 1)
    assert (round(report["coveredHours"]), round(report["uncoveredHours"])) == (40, 40)
    assert report["availability"] == pytest.approx(1 - 10 / 36, abs=0.001)
    assert (report["medianHoursToRepair"], report["mendedWithNoPerson"]) == (near(3), 0)
    assert [(each["serial"], each["groundsForReturn"]) for each in report["toReturn"]] == [
        ("1650000000001", "a row remap has failed")
    ]
    assert [each["node"] for each in report["gaps"]] == ["node-0", "node-1"]
    assert sum(report["faultsByDay"].values()) == 3

    later = await fleet.report("2h")
    assert (later["faults"], later["lostHours"], later["gaps"]) == (0, near(2), [])
    assert "Meet NVIDIA's criteria for a return" in await fleet.output()


async def test_a_silent_node_is_named_and_its_time_is_not_healthy(fleet):
    await fleet.pass_hours(1)
    await fleet.cluster.stop_agent("node-1", gracefully=False)
    await fleet.pass_hours(3)
    report = await fleet.report("4h")
    assert report["silentNodes"] == ["node-1"]
    assert [(each["state"], each["uncoveredHours"]) for each in report["gpus"]] == [("in service", near(0))] * 2 + [
        ("unknown", near(3))
    ] * 2
    assert "silent since" in await fleet.output("--since=4h")


def test_only_the_whole_shows_as_100_percent_and_only_nothing_as_0():
    assert [_percent(share) for share in (0, 0.004, 0.999, 1)] == ["0%", "<1%", "99%", "100%"]


def test_nodes_are_in_the_order_of_their_numbers():
    names = ["node-01", "node-1", "node-2", "node-10", "other"]
    gpus = [
        Subject(uuid=f"GPU-{name}-{index}", node=name, status=GpuStatus(hardware=Hardware(index=index)))
        for index in range(2)
        for name in reversed(names)
    ]
    fleet = Fleet(now=datetime(2026, 1, 1, tzinfo=UTC), gpus=gpus, nodes=set(names), silent=dict.fromkeys(names))
    report = report_on(fleet, timedelta(days=1))
    assert re.findall(r'<div title="([^"]+)"><span>', as_html(report)) == names
    assert report.silent_nodes == names
    assert [gap.node for gap in report.gaps] == names


async def test_a_removed_gpu_stays_in_the_report(fleet):
    node = fleet.cluster.nodes["node-0"]
    uuid = node.gpus[0]
    await node.inject_xid(0, 64)
    await node.set_vitals(0, remap_failed=True)
    await node.run_for(2)
    await node.unplug_gpu(0)
    await node.run_for(10)
    await fleet.pass_hours(5)
    await fleet.gpus["node-0"].clear_fault(uuid)
    await node.restart()
    await fleet.pass_hours(1)
    (worst,) = (await fleet.report("1d"))["worstGpus"]
    assert (worst["uuid"], worst["state"], worst["lostHours"]) == (uuid, "removed", near(5))
    assert worst["groundsForReturn"] == "a row remap has failed"

    await node.set_vitals(0, remap_failed=False)
    await node.plug_gpu(0)
    await node.restart()
    await fleet.pass_hours(1)
    (back,) = (row for row in (await fleet.report("8h"))["gpus"] if row["uuid"] == uuid)
    assert (back["state"], back["faults"], back["lostHours"], back["coveredHours"]) == (
        "in service",
        1,
        near(5),
        near(6),
    )


async def test_users_text_stays_text_in_the_page_and_the_spreadsheet(fleet):
    reason = '=cmd|"<script>"$x'
    await fleet.gpus["node-0"].set_condition(
        fleet.cluster.nodes["node-0"].gpus[0], condition("MineReady", False, reason=reason)
    )
    await fleet.pass_hours(1)
    rows = list(csv.DictReader(io.StringIO(await fleet.output("-o", "csv"))))
    assert [row["causes"] for row in rows] == [f"'{reason}", "", "", ""]
    page = await fleet.output("-o", "html")
    assert ("<script" in page, "&lt;script&gt;" in page, "http" in page.replace("http-equiv", "")) == (
        False,
        True,
        False,
    )


async def test_it_works_on_a_node_and_refuses_a_period_that_no_record_has(device_server):
    await device_server.inject_xid(0, 48)
    done = await call_ctl("--target", device_server.target, "report")
    assert "8 GPUs on 1 node" in done.stdout
    assert "Xid 48" in done.stdout
    refused = await call_ctl("--target", device_server.target, "report", "--since=91d")
    assert (refused.returncode, "at most 90d" in refused.stderr) == (2, True)


async def test_the_clusters_events_say_how_far_back_they_go(fleet):
    await fleet.fault(0)
    done = await call_ctl("--kubeconfig", fleet.cluster.kubeconfig, "events")
    assert "about an hour, and the oldest here is of" in done.stderr


async def test_hours_and_faults_go_to_the_driver_that_the_gpu_had_then(fleet):
    await fleet.fault(2)
    await upgrade_driver(fleet.cluster.nodes["node-0"])
    await fleet.pass_hours(3)
    old, new = (await fleet.report("6h"))["byDriver"]
    assert (old["gpus"], old["faults"], old["availability"]) == (4, 1, near(1 - 2 / 14))
    assert (new["name"], new["gpus"], new["availability"]) == ("999.1", 2, 1)


async def test_a_job_that_has_errors_on_many_gpus_is_named_and_no_gpu_is(fleet):
    for name, server in fleet.cluster.nodes.items():
        for index, uuid in enumerate(server.gpus):
            await fleet.kubelets[name].admit(pod := f"buggy-worker-{index}", device_ids=[uuid])
            await server.inject_xid(uuid, 31)
            await fleet.kubelets[name].end(pod)
    await fleet.pass_hours(1)
    report = await fleet.report("1d")
    assert (report["faultyJobs"], report["worstGpus"]) == ([{"job": "default/buggy", "gpus": 4}], [])


async def test_a_fault_of_the_node_is_one_fault_and_makes_no_gpu_one_of_the_worst(fleet):
    await fleet.cluster.nodes["node-0"].write_kernel_log(SXID)
    await fleet.pass_hours(1)
    report = await fleet.report("1d")
    assert (report["faults"], report["lostHours"], report["worstGpus"]) == (1, near(2), [])
