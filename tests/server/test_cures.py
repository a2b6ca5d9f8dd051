"""A reset or a new driver cures only the faults that are known to have come before it."""

import contextlib
import time
from datetime import timedelta

import pytest

from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms

pytestmark = [pytest.mark.device_server(gpus=2), pytest.mark.usefixtures("loop_errors", "device_kubelet")]


@pytest.fixture
def name(device_server):
    return device_server.gpus[0]


async def xids_of_faults(gpus, name):
    return [fault.xid for fault in (await gpus.get(name)).status.faults]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("is_told_by_the_driver_too", [False, True])
@pytest.mark.parametrize("later", [62, 119], ids=["another Xid", "the same again"])
async def test_an_xid_after_the_reported_reset_stays(
    device_server, gpus, name, later, is_told_by_the_driver_too, restarts
):
    await device_server.inject_xid(0, 119)
    if is_told_by_the_driver_too:
        await device_server.require_reset(0)
    async with gpus.released(name) as release:
        await device_server.inject_xid(0, 120)
        await device_server.reset_gpu(0)
        release.report_reset()
        await device_server.inject_xid(0, later)
        if restarts:
            await device_server.restart()
    assert await xids_of_faults(gpus, name) == [later]


async def test_an_xid_stays_that_comes_while_an_ended_release_waits_for_another(device_server, gpus, name):
    await device_server.inject_xid(0, 119)
    await gpus.begin_release(name, ReleaseTerms(id="mine", timeout=timedelta(minutes=5)))
    async with gpus.released(device_server.gpus[1]):
        await gpus.end_release(name, ReleaseOutcome(id="mine", reset=True))
        await device_server.inject_xid(0, 62)
        await device_server.restart()
        await gpus.end_release(name, ReleaseOutcome(id="mine", reset=True))
    assert await xids_of_faults(gpus, name) == [62]


async def test_a_client_may_say_when_it_reset_the_gpu(device_server, gpus, name):
    await device_server.inject_xid(0, 119)
    async with gpus.released(name) as release:
        moment = time.monotonic()
        await device_server.inject_xid(0, 62)
        release.report_reset(at=moment)
    assert await xids_of_faults(gpus, name) == [62]


@contextlib.asynccontextmanager
async def driver_closed(server, gpus, how):
    if how == "stopped":
        await server.stop()
        yield
        await server.start()
    else:
        async with gpus.released(server.gpus[1]):
            yield
            if how == "released over a restart":
                await server.restart()
    await server.settle()


CLOSINGS = ["stopped", "released", "released over a restart"]


@pytest.mark.parametrize("how", CLOSINGS)
async def test_a_reset_that_nobody_reports_cures_no_xid_that_may_have_followed_it(device_server, gpus, name, how):
    await device_server.inject_xid(0, 119)
    await device_server.require_reset(0)
    async with driver_closed(device_server, gpus, how):
        await device_server.reset_gpu(0)
        await device_server.inject_xid(0, 62)
    assert await xids_of_faults(gpus, name) == [62]


@pytest.mark.parametrize("how", CLOSINGS)
@pytest.mark.parametrize("later", [119, 120], ids=["the same again", "another Xid"])
async def test_a_new_driver_cures_no_xid_that_came_after_it_was_loaded(device_server, gpus, name, how, later):
    await device_server.inject_xid(0, 119)
    async with driver_closed(device_server, gpus, how):
        await device_server.reload_driver()
        await device_server.inject_xid(0, later)
    assert await xids_of_faults(gpus, name) == [later]


@pytest.mark.parametrize("how", CLOSINGS)
async def test_a_new_driver_cures_the_xids_that_the_old_one_logged_unheard(device_server, gpus, name, how):
    await device_server.inject_xid(0, 119)
    async with driver_closed(device_server, gpus, how):
        await device_server.inject_xid(0, 119)
        await device_server.reload_driver()
    assert await xids_of_faults(gpus, name) == []
