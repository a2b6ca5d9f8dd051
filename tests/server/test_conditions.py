"""A condition's writer, action and expiry."""

import contextlib
from datetime import timedelta
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.internal.runtime.sockets import dial
from deviceapi_client import Controller, InformerFactory, Result
from deviceapi_fake import FakeClock
from tests.support.helpers import condition, plain_gpu, ready, unhealthy
from tests.support.nvidia_schema import NvidiaClient

pytestmark = [pytest.mark.device_server(gpus=2), pytest.mark.usefixtures("loop_errors")]


@pytest.fixture
def name(device_server):
    return device_server.gpus[0]


@pytest.fixture
async def monitor(device_server):
    async with device_server.clientset(user_agent="monitor/1") as clientset:
        yield clientset.device_v1alpha1.gpus


async def action_of(gpus, name):
    return (await gpus.get(name)).status.recommended_action


async def test_the_server_names_the_writer_whatever_the_client_puts_there(device_server, monitor, name):
    gpu = await monitor.set_condition(name, condition("Warm", True, writer="another"))
    assert {each.type: each.writer for each in gpu.status.conditions if each.type != "NVMLReady"} == {
        "Ready": "device-apiserver",
        "Warm": "monitor/1",
    }
    async with device_server.clientset(user_agent="device-apiserver") as pretender:
        gpu = await pretender.device_v1alpha1.gpus.set_condition(name, condition("Warm", True))
    assert find_condition(gpu, "Warm").writer == "device-apiserver (a client)"
    assert [each.writer for each in await monitor.events(name)] == ["monitor/1", "device-apiserver (a client)"]


@pytest.mark.parametrize("action", ["CONTACT_SUPPORT", "REPLACE_BOARD"])
@pytest.mark.parametrize("is_on_a_condition", [True, False])
async def test_a_monitors_verdict_outlasts_an_xid_and_its_clear(device_server, gpus, name, action, is_on_a_condition):
    if is_on_a_condition:
        await gpus.set_condition(name, condition("FanReady", False, recommended_action=action))
    else:
        await gpus.patch(name, {"status": {"recommendedAction": action}})
    await device_server.inject_xid(0, 48)
    assert await action_of(gpus, name) == action
    await device_server.restart()
    assert (await gpus.clear_fault(name)).status.recommended_action == action
    await gpus.remove_condition(name, "FanReady")
    assert await action_of(gpus, name) == ("" if is_on_a_condition else action)


async def test_only_a_false_readiness_conditions_action_counts_and_the_gravest_wins(device_server, gpus, name):
    await gpus.set_condition(name, condition("FanReady", True, recommended_action="CONTACT_SUPPORT"))
    await gpus.set_condition(name, condition("Quiet", False, recommended_action="CONTACT_SUPPORT"))
    assert await action_of(gpus, name) == ""
    await gpus.set_condition(name, condition("LinkReady", False, recommended_action="COMPONENT_RESET"))
    await device_server.inject_xid(0, 79)
    assert await action_of(gpus, name) == "RESTART_BM"
    await gpus.update_status(await gpus.get(name))
    assert (await gpus.clear_fault(name)).status.recommended_action == "COMPONENT_RESET"


@pytest.mark.parametrize("is_blind", [False, True])
async def test_a_client_whose_schema_lacks_the_new_fields_does_not_erase_them(device_server, monitor, name, is_blind):
    verdict = condition("FanReady", False, recommended_action="CONTACT_SUPPORT", observed_generation=1)
    before = find_condition(await monitor.set_condition(name, verdict, expires_after=60), "FanReady")
    async with dial(Path(device_server.target.removeprefix("unix://"))) as channel:
        nvidia = NvidiaClient(channel)
        theirs = (await nvidia.call("GetGpu", name=name)).gpu
        theirs.DiscardUnknownFields()
        theirs.status.conditions.add(type="Theirs", status="True")
        theirs.metadata.resource_version = "" if is_blind else theirs.metadata.resource_version
        await nvidia.call("UpdateGpuStatus", gpu=theirs)
    assert find_condition(await monitor.get(name), "FanReady") == before
    assert (await monitor.remove_condition(name, "FanReady")).status.recommended_action == ""


@pytest.mark.device_server("--readiness-gates=BurnInReady", gpus=2, clock=FakeClock(frozen=True))
async def test_an_expired_true_closes_its_gate_and_an_expired_false_stays(device_server, device_kubelet, monitor):
    good, bad = device_server.gpus
    await monitor.create(plain_gpu("mine"))
    for each, status in ((good, True), (bad, False), ("mine", True)):
        await monitor.set_condition(each, condition("BurnInReady", status), expires_after=timedelta(seconds=20))
    await device_server.run_for(10)
    await device_server.restart()
    await device_server.settle()
    device_server.clock.set(device_server.clock.now() + timedelta(days=1))
    await device_server.run_for(9)
    assert unhealthy(device_kubelet) == [bad]
    await device_server.run_for(1)
    assert sorted(unhealthy(device_kubelet)) == sorted([good, bad])
    verdicts = [find_condition(await monitor.get(each), "BurnInReady") for each in (good, bad, "mine")]
    assert [each.status for each in verdicts] == ["Unknown", "False", "Unknown"]
    assert verdicts[0].reason == "Expired"
    assert verdicts[0].message == "monitor/1 did not renew it"


async def test_renewing_from_a_reconcile_neither_loops_nor_makes_events(device_server, device_clientset, gpus, name):
    runs = []

    async def renew(key):
        runs.append(key.name)
        await gpus.set_condition(key, condition("FanReady", True, reason="Turning"), expires_after=40)
        return Result(requeue_after=15)

    async with contextlib.AsyncExitStack() as stack:
        informers = await stack.enter_async_context(InformerFactory(device_clientset))
        await stack.enter_async_context(Controller(renew, informers.device_v1alpha1.gpus))
        await device_server.settle()
        runs.clear()
        await device_server.run_for(65)
    assert runs.count(name) == 4
    assert [each.reason for each in await gpus.events(name)] == ["Turning"]
    await device_server.run_for(40)
    assert ready(await gpus.get(name)).status == "Unknown"


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
async def test_an_expiry_must_be_a_span_of_time(gpus, name, seconds):
    with pytest.raises(errors.Invalid, match="expires_after"):
        await gpus.set_condition(name, condition("FanReady", True), expires_after=seconds)
