import asyncio
import threading
from datetime import timedelta

import pytest

from deviceapi import errors
from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms
from deviceapi.wire.device_v1alpha1 import GPU_KIND, GpuClearFaultRequest
from tests.support.helpers import condition, inside, ready, statuses, unhealthy, until

pytestmark = [pytest.mark.device_server(gpus=4), pytest.mark.usefixtures("loop_errors")]


@pytest.fixture
def name(device_server, device_kubelet):
    return device_server.gpus[1]


@pytest.mark.device_server("--readiness-gates=BurnInReady,Inspected", gpus=1)
async def test_a_gate_is_closed_from_the_first_list_and_again_after_a_reboot_or_reset(
    device_server, device_kubelet, gpus
):
    (name,) = device_server.gpus

    async def reset():
        async with gpus.released(name) as release:
            release.report_reset()

    async def replug():
        await device_server.unplug_gpu(name)
        await device_server.plug_gpu(name)

    async def is_in_service_after(step):
        await step()
        await device_server.settle()
        return device_kubelet.allocatable() == 1

    async def pass_gates():
        assert ready(await gpus.set_condition(name, condition("BurnInReady", True))).reason == "AwaitingGate"
        await gpus.set_condition(name, condition("Inspected", True))

    assert device_kubelet.device_lists["nvidia.com/gpu"] == [{name: "Unhealthy"}]
    assert await is_in_service_after(pass_gates)
    assert await is_in_service_after(device_server.restart)
    for closes_the_gates in (device_server.reboot, reset, replug):
        assert not await is_in_service_after(closes_the_gates)
        assert await is_in_service_after(pass_gates)


async def test_a_release_closes_the_driver_and_the_others_stay_schedulable(device_server, device_kubelet, gpus, name):
    async with gpus.released(name) as release:
        assert not device_server.driver_is_open
        await device_server.settle()
        assert ready(release.gpu).reason == "Released"
        assert unhealthy(device_kubelet) == [name]
        other = await gpus.get((await device_kubelet.admit("pod")).device_ids["nvidia.com/gpu"][0])
        assert ready(other).status == "Unknown"
        assert ready(other).reason == "DriverReleased"
        with pytest.raises(errors.FailedPrecondition, match="released"):
            await gpus.clear_fault(other.key)
    assert device_server.driver_is_open
    assert {ready(gpu).status for gpu in (await gpus.list()).items} == {"True"}


@pytest.mark.parametrize(("reported", "cured", "faults"), [(True, True, 0), (True, False, 2), (False, True, 1)])
async def test_a_fault_ends_only_if_the_reset_was_reported_and_the_probe_is_good(
    device_server, gpus, name, reported, cured, faults
):
    await device_server.inject_xid(name, 48)
    async with gpus.released(name) as release:
        if not cured:
            await device_server.lose_gpu(name)
        if reported:
            release.report_reset()
    assert len(release.gpu.status.faults) == faults


async def test_a_release_is_refused_while_pods_hold_the_gpu_or_nobody_knows(device_server, device_kubelet, gpus, name):
    await device_kubelet.admit("trainer", namespace="ml", device_ids=[name])
    with pytest.raises(errors.FailedPrecondition, match="held by ml/trainer"):
        await gpus.released(name).__aenter__()
    await device_kubelet.end("trainer", namespace="ml")
    await device_kubelet.stop()
    with pytest.raises(errors.FailedPrecondition, match="has not said who holds"):
        await gpus.released(name).__aenter__()
    assert device_server.driver_is_open is True
    assert ready(await gpus.get(name)).status == "True"
    async with gpus.released(name, force=True):
        assert not device_server.driver_is_open


async def test_the_release_of_a_dead_client_runs_out_and_clears_nothing(device_server, gpus, name):
    await device_server.inject_xid(name, 48)
    await gpus.begin_release(name, ReleaseTerms(id="orphan", timeout=timedelta(minutes=5)))
    device_server.clock.advance(301)
    gpu = await gpus.wait_for(name, lambda gpu: not gpu.status.releases)
    assert device_server.driver_is_open is True
    assert ready(gpu).reason == "XidError"


async def test_a_client_that_overstays_is_told_that_its_reset_did_not_count(device_server, gpus, name):
    async def overstay():
        async with gpus.released(name, timeout=60) as release:
            device_server.clock.advance(61)
            await device_server.settle()
            release.report_reset()

    with pytest.raises(errors.FailedPrecondition, match="time ran out"):
        await overstay()


async def test_an_error_or_a_cancellation_in_the_block_still_ends_the_release(device_server, gpus, name):
    async def hold():
        async with gpus.released(name):
            inside.set()
            await asyncio.Event().wait()

    inside, holder = asyncio.Event(), asyncio.create_task(hold())
    await inside.wait()
    holder.cancel()
    await asyncio.wait([holder])
    assert holder.cancelled() is True
    assert device_server.driver_is_open is True
    assert (await gpus.get(name)).status.releases == []


async def test_a_release_survives_a_restart_of_the_server(device_server, device_kubelet, gpus, name):
    await device_server.inject_xid(name, 48)
    async with gpus.released(name) as release:
        await device_server.restart()
        await device_server.settle()
        assert device_server.driver_is_open is False
        assert unhealthy(device_kubelet) == [name]
        assert device_kubelet.allocatable() == 3
        release.report_reset()
        device_server.fail_calls("end_release", times=2)
    assert ready(release.gpu).status == "True"


async def test_overlapping_releases_keep_the_driver_closed_until_the_last_ends(device_server, gpus, name):
    await device_server.inject_xid(name, 48)
    async with gpus.released(device_server.gpus[0]):
        async with gpus.released(name) as inner:
            inner.report_reset()
        assert device_server.driver_is_open is False
        assert ready(inner.gpu).status == "False"
    assert device_server.driver_is_open is True
    assert ready(await gpus.get(name)).status == "True"


@pytest.mark.device_server("--mig-strategy=mixed", "--device-list-strategy=cdi-cri", gpus=2)
async def test_a_new_mig_layout_is_picked_up_when_the_release_ends(device_server, device_kubelet, gpus, name):
    async with gpus.released(name):
        await device_server.set_mig_devices(name, ["3g.40gb", "3g.40gb"])
    await device_kubelet.wait_for_allocatable(2, "nvidia.com/mig-3g.40gb")
    await until(lambda: list(device_kubelet.devices()) == device_server.gpus[:1])


async def test_clearing_at_a_version_never_erases_a_newer_fault(device_server, gpus, name):
    await device_server.inject_xid(name, 48)
    version, node = (await gpus.get(name)).metadata.resource_version, inside(device_server).node
    node.hang()
    clearing = asyncio.create_task(gpus.clear_fault(name, resource_version=version))
    await until(lambda: node.is_stuck)
    node.raise_xid(name, 48)  # The same code again, while the probe is under way.
    await gpus.wait_for(name, lambda gpu: gpu.status.xids[0].count == 2)
    node.resume()
    with pytest.raises(errors.Conflict):
        await clearing
    assert ready(await gpus.get(name)).status == "False"


async def test_a_fault_that_is_not_stored_yet_also_makes_a_version_stale(device_server, gpus, name):
    await device_server.inject_xid(name, 48)
    version = (await gpus.get(name)).metadata.resource_version
    server = inside(device_server).running
    async with server.publisher.paused():
        inside(device_server).node.raise_xid(name, 79)
        await until(lambda: len(server.inventory.records[name].faults) == 2)
        with pytest.raises(errors.Conflict, match="has had a fault since"):
            await gpus.clear_fault(name, resource_version=version)


async def test_one_agents_condition_never_lifts_anothers(device_server, gpus, name):
    await gpus.set_condition(name, condition("OneReady", False))
    await gpus.set_condition(name, condition("TwoReady", True))
    await gpus.clear_fault(name)
    async with gpus.released(name) as release:
        release.report_reset()
    assert statuses(release.gpu) == {"Ready": "False", "NVMLReady": "True", "OneReady": "False", "TwoReady": "True"}


async def test_ending_a_release_twice_gives_the_same_answer(device_server, gpus, name):
    await gpus.begin_release(name, ReleaseTerms(id="mine", timeout=timedelta(minutes=5)))
    outcome = ReleaseOutcome(id="mine", reset=True)
    assert await gpus.end_release(name, outcome) == await gpus.end_release(name, outcome)


async def test_a_release_that_fails_leaves_the_gpu_in_service(device_server, device_kubelet, gpus, name):
    with pytest.raises(errors.Invalid, match="timeout"):
        await gpus.released(name, timeout=float("inf")).__aenter__()
    await device_server.hang_driver()
    with pytest.raises(errors.Unavailable):
        await gpus.released(name).__aenter__()
    await device_server.settle()
    assert device_kubelet.allocatable() == 4
    assert (await gpus.get(name)).status.releases == []


async def test_a_clear_that_is_cancelled_during_its_commit_still_reaches_the_kubelet(
    device_server, device_kubelet, gpus, name, monkeypatch
):
    await device_server.inject_xid(name, 48)
    await device_kubelet.wait_for_allocatable(3)
    commit, committing, may_commit = inside(device_server).disk.commit, threading.Event(), threading.Event()
    monkeypatch.setattr(
        inside(device_server).disk, "commit", lambda *rows: (committing.set(), may_commit.wait(), commit(*rows))
    )
    request = GpuClearFaultRequest(name=name).SerializeToString()
    clearing = asyncio.create_task(
        inside(device_server).running.service.call(GPU_KIND.rpcs["clear_fault"].path, request)
    )
    await until(committing.is_set)
    clearing.cancel()
    await asyncio.sleep(0)
    may_commit.set()
    await device_kubelet.wait_for_allocatable(4)
    assert ready(await gpus.get(name)).status == "True"
