"""The history of a node's GPUs."""

import asyncio
import logging
from datetime import datetime, timedelta

import pytest

from deviceapi import errors
from deviceapi_server.history import pruner
from deviceapi_server.history.pruner import Origin
from tests.support.helpers import condition, plain_gpu, take

pytestmark = [pytest.mark.device_server(gpus=2), pytest.mark.usefixtures("loop_errors")]
SERVER = "device-apiserver"


@pytest.fixture
def name(device_server):
    return device_server.gpus[0]


@pytest.fixture
async def ops(device_server):
    async with device_server.clientset(user_agent="ops") as clientset:
        yield clientset.device_v1alpha1.gpus


async def reasons(gpus, name, **options):
    return [event.reason for event in await gpus.events(name, **options)]


async def test_after_a_reboot_it_tells_what_happened_and_who_did_it(device_server, ops, name):
    await device_server.inject_xid(0, 48)
    await ops.set_condition(name, condition("OperatorReady", False, reason="Cordoned", message="fan"))
    await ops.clear_fault(name)
    async with ops.released(name, force=True) as release:
        release.report_reset()
    await ops.remove_condition(name, "OperatorReady")
    await device_server.inject_xid(0, 79)
    await device_server.reboot()
    assert [(each.reason, each.severity, each.writer, each.ready) for each in await ops.events(name)] == [
        ("XidError", "Critical", SERVER, "False"),
        ("Cordoned", "Warning", "ops", "False"),
        ("Cleared", "Info", "ops", "False"),
        ("Released", "Info", "ops", "False"),
        ("ReleaseEnded", "Info", "ops", "False"),
        ("Reset", "Info", SERVER, "False"),
        ("ConditionRemoved", "Info", "ops", "True"),
        ("XidError", "Critical", SERVER, "False"),
        ("Rebooted", "Info", SERVER, "True"),
        ("Recovered", "Info", SERVER, "True"),
    ]


async def test_a_change_and_its_event_are_stored_together_or_not_at_all(device_server, gpus, name):
    with device_server.full_disk(), pytest.raises(errors.Unavailable):
        await gpus.set_condition(name, condition("FanReady", False, reason="Lost"))
    await device_server.settle()
    await gpus.set_condition(name, condition("FanReady", False, reason="Stopped"))
    assert await reasons(gpus, name) == ["Stopped"]


async def test_each_event_is_one_log_line_even_on_a_gpu_that_is_already_out(device_server, gpus, name, caplog):
    await device_server.settle()
    caplog.set_level(logging.INFO, "deviceapi_server")
    for type in ("FanReady", "PumpReady"):
        await gpus.set_condition(name, condition(type, False, message=f"{type} says no"))
    await device_server.settle()
    assert [("Fan" in line, "Pump" in line) for line in caplog.messages] == [(True, False), (False, True)]


async def test_a_storm_is_one_event_with_a_count_and_so_is_flapping_after_a_while(device_server, gpus, name):
    for number in range(30):
        await device_server.inject_xid(0, 13, message=f"pid={number}")
        await gpus.set_condition(name, condition("Warm", number % 2 == 0))
    events = await gpus.events(name)
    assert [each.count for each in events if each.xid] == [30]
    assert sorted(each.count for each in events if each.condition) == [1] * 8 + [11] * 2
    device_server.clock.advance(601)
    await device_server.inject_xid(0, 13)
    assert [each.count for each in await gpus.events(name) if each.xid] == [30, 1]


async def test_a_restart_and_plain_data_make_no_events(device_server, device_clientset, gpus):
    await gpus.create(plain_gpu("mine", conditions=[condition("Ready", False)]))
    await device_server.set_vitals(0, remap_pending=True)
    before = (await device_clientset.device_v1alpha1.events.list()).items
    await device_server.restart()
    await device_server.settle()
    assert (await device_clientset.device_v1alpha1.events.list()).items == before
    assert [each.reason for each in before if each.object_kind == "Gpu"] == ["RemapPending"]


async def test_a_client_adds_notes_which_can_be_watched_and_outlive_the_gpu(device_server, device_clientset, ops, name):
    async with device_clientset.device_v1alpha1.events.watch(field_selector="writer=ops") as watch:
        await ops.record_event(name, reason="BurnInPassed", message="é" * 512)
        (seen,) = await take(watch, 1)
    assert seen.object.object_name == name
    assert seen.object.message == "é" * 512
    await device_server.unplug_gpu(0)
    await ops.clear_fault(name)
    assert await reasons(ops, name) == ["BurnInPassed", "GpuMissing", "Removed"]


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        ({"reason": "two words"}, "must be one word"),
        ({"reason": "Long", "message": "é" * 513}, "the limit is 1024"),
        ({"reason": "Odd", "severity": "Fatal"}, "not one of Info"),
    ],
)
async def test_a_wrong_note_is_refused(gpus, name, note, cause):
    with pytest.raises(errors.Invalid, match=cause):
        await gpus.record_event(name, **note)


async def test_since_is_a_time_or_a_span(device_server, gpus, name):
    await gpus.record_event(name, reason="Old")
    device_server.clock.advance(3600)
    await gpus.record_event(name, reason="New")
    for since in (600, timedelta(minutes=10), device_server.clock.now() - timedelta(minutes=10)):
        assert await reasons(gpus, name, since=since) == ["New"]
    with pytest.raises(errors.Invalid, match="no time zone"):
        await gpus.events(name, since=datetime(2026, 1, 1))  # noqa: DTZ001


async def test_no_clients_events_crowd_out_the_servers(device_server, gpus, name, monkeypatch):
    monkeypatch.setattr(pruner, "KEPT_EVENTS", {Origin.NODE: 3, Origin.WRITE: 5, Origin.NOTE: 7})
    for code in (8, 11, 13, 14):
        await device_server.inject_xid(0, code)
    await asyncio.gather(*(gpus.record_event(name, reason=f"Note{number}") for number in range(20)))
    for number in range(20):
        await gpus.set_condition(name, condition("Busy", True, reason=f"Write{number}"))
    await device_server.settle()
    kept = await gpus.events(name)
    assert [each.xid or each.reason[:4] for each in kept] == [11, 13, 14, "Note", "Note", "Writ", "Writ"]
    assert kept[-1].reason == "Write19"


@pytest.mark.parametrize("restarts", [False, True])
async def test_harmless_xids_go_before_any_other_event(device_server, gpus, name, monkeypatch, restarts):
    await device_server.inject_xid(0, 48)
    await gpus.clear_fault(name)
    if restarts:
        await device_server.restart()
    monkeypatch.setitem(pruner.KEPT_EVENTS, Origin.NODE, 6)
    for code in (8, 11, 13, 14, 25, 31, 32, 37):
        await device_server.inject_xid(0, code)
    kept = await gpus.events(name)
    assert [each.reason for each in kept[:2]] == ["XidError", "Cleared"]
    assert kept[-1].xid == 37
    assert 8 not in [each.xid for each in kept]


async def test_a_flapping_warning_pushes_out_no_fault(device_server, gpus, name, monkeypatch):
    monkeypatch.setitem(pruner.KEPT_EVENTS, Origin.NODE, 3)
    await device_server.inject_xid(0, 48)
    for number in range(6):
        await device_server.set_vitals(0, remap_pending=number % 2 == 0)
    assert await reasons(gpus, name) == ["XidError", "RemapPending", "ConditionRemoved"]


async def test_a_clients_critical_events_outlast_its_own_others_and_harmless_xids(
    device_server, gpus, name, monkeypatch
):
    monkeypatch.setattr(pruner, "KEPT_EVENTS", {Origin.NODE: 4, Origin.WRITE: 6, Origin.NOTE: 7})
    await gpus.set_condition(name, condition("FanReady", False, reason="Stopped"))
    for number in range(3):
        await gpus.record_event(name, reason=f"Smoke{number}", severity="Critical")
    for code in (8, 11, 13, 14):
        await device_server.inject_xid(0, code)
        await gpus.set_condition(name, condition("Busy", True, reason=f"Write{code}"))
        await gpus.record_event(name, reason=f"Note{code}")
    await device_server.settle()
    assert (await reasons(gpus, name))[:4] == ["Stopped", "Smoke0", "Smoke1", "Smoke2"]


async def test_events_go_after_90_days_but_not_when_the_time_is_set(device_server, gpus, name):
    await gpus.record_event(name, reason="First")
    device_server.clock.advance(timedelta(days=89))
    now = device_server.clock.now()
    device_server.clock.set(now + timedelta(days=3650))
    await gpus.record_event(name, reason="Second")
    await device_server.settle()
    assert await reasons(gpus, name) == ["First", "Second"]
    device_server.clock.set(now)
    device_server.clock.advance(timedelta(days=2))
    await device_server.settle()
    assert await reasons(gpus, name) == ["Second"]
