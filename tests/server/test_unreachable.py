"""A GPU that gives no answer for two minutes takes no new pods."""

import pytest

from deviceapi.health import findings
from deviceapi_fake import FakeClock, FakeServer
from deviceapi_server.node.model.gpu_record import HealthNote
from tests.support.commands import call_ctl
from tests.support.helpers import inside, ready, unhealthy

pytestmark = pytest.mark.usefixtures("loop_errors")


@pytest.fixture
async def device_server():
    async with FakeServer(gpus=2, clock=FakeClock(frozen=True)) as server:
        yield server


async def test_a_hung_driver_keeps_new_pods_away_after_two_minutes_and_stops_no_job(
    device_server, device_kubelet, gpus
):
    await device_server.hang_driver()
    await device_server.run_for(119)
    assert unhealthy(device_kubelet) == []

    await device_server.run_for(1)
    gpu = await gpus.get(device_server.gpus[0])
    assert unhealthy(device_kubelet) == device_server.gpus
    assert ready(gpu).status == "False"
    assert ready(gpu).reason == "Unreachable"
    assert gpu.status.recommended_action == ""
    assert not any(finding.affects_running_pods for finding in findings(gpu))
    assert (await gpus.events(gpu.key))[-1].reason == "Unreachable"

    await device_server.resume_driver()
    assert unhealthy(device_kubelet) == []
    assert findings(await gpus.get(gpu.key)) == []


async def test_neither_a_restart_nor_a_neighbours_release_restarts_the_two_minutes(device_server, device_kubelet, gpus):
    failing, neighbour = device_server.gpus
    await device_server.fail_probes(failing)
    await device_server.run_for(60)
    await device_server.restart()
    async with gpus.released(neighbour, force=True):
        await device_server.run_for(60)
        assert failing in unhealthy(device_kubelet)
    await device_server.restart()
    await device_server.settle()
    assert unhealthy(device_kubelet) == [failing]
    assert "Healthy" not in [each[failing] for each in device_kubelet.device_lists["nvidia.com/gpu"][-2:]]


async def test_one_answer_restarts_the_two_minutes(device_server, device_kubelet):
    for _ in range(2):
        await device_server.fail_probes(0)
        await device_server.run_for(100)
        await device_server.reset_gpu(0)
    assert all(set(each.values()) == {"Healthy"} for each in device_kubelet.device_lists["nvidia.com/gpu"])


async def test_a_long_release_leaves_the_other_gpus_in_service(device_server, device_kubelet, gpus):
    async with gpus.released(device_server.gpus[0], force=True):
        await device_server.run_for(200)
        assert unhealthy(device_kubelet) == device_server.gpus[:1]


async def test_a_slow_close_does_not_make_the_others_unreachable_in_a_release(device_server, device_kubelet, gpus):
    async with gpus.released(device_server.gpus[0], force=True):
        slow = HealthNote("DriverSlow", "the driver is slow to open or close")
        server = inside(device_server).running
        server.inventory.mark_health_unknown(slow, server.monitor.xids.policy)
        await device_server.run_for(130)
        assert unhealthy(device_kubelet) == device_server.gpus[:1]


async def test_doctor_fails_for_an_unreachable_gpu_and_describe_says_what_to_do(device_server, device_kubelet):
    await device_server.fail_probes(0)
    await device_server.run_for(120)
    assert (await call_ctl("--target", device_server.target, "doctor")).returncode == 1
    assert "returns by itself" in (await call_ctl("--target", device_server.target, "describe", "gpu", "0")).stdout
