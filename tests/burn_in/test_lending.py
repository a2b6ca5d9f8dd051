"""The server's side: a GPU is its test's until nothing is left on it, and a pod waits for that."""

import asyncio
import re
import shutil
import urllib.request
from datetime import timedelta

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import BurnInOutcome, BurnInRate, BurnInTerms
from deviceapi_client import Clientset
from deviceapi_fake import AdmissionError, FakeClock, FakeKubelet, FakeServer
from deviceapi_fake._machine import SimulatedDriver
from deviceapi_server.driver.interface import DriverError
from tests.support.helpers import condition, until

either_way = pytest.mark.parametrize("flags", [(), ("--dra",)], ids=["plugin", "dra"])


class Node:
    def __init__(self, server, kubelet, gpus):
        self.server, self.kubelet, self.gpus, self.uuid = server, kubelet, gpus, server.gpus[0]

    async def begin(self, id="a", **terms):
        await self.server.settle()
        return await self.gpus.begin_burn_in(self.uuid, BurnInTerms(id=id, timeout=timedelta(minutes=5), **terms))

    async def end(self, verdict="GaveWay", id="a", **outcome):
        return await self.gpus.end_burn_in(self.uuid, BurnInOutcome(id=id, verdict=verdict, **outcome))

    async def waiting_pod(self, index=0):
        async def must_stop():
            return (await self.gpus.get(self.uuid)).status.running_burn_in.must_stop

        admission = asyncio.create_task(self.kubelet.admit("pod", device_ids=[self.server.gpus[index]]))
        await until(must_stop)
        assert not admission.done()
        return admission


@pytest.fixture
def flags():
    return ()


@pytest.fixture
async def node(flags, loop_errors):
    async with (
        FakeServer(*flags, gpus=2, clock=FakeClock(frozen=True)) as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
    ):
        yield Node(server, kubelet, clientset.device_v1alpha1.gpus)


@either_way
@pytest.mark.parametrize("wanted", [0, 1], ids=["subject", "peer"])
async def test_a_pod_waits_for_the_test_to_leave_even_after_a_restart_of_the_server(node, wanted):
    await node.begin(peer_uuid=node.server.gpus[1])
    await node.server.restart()
    await node.server.settle()
    await node.server.set_processes(wanted, [77])
    admission = await node.waiting_pod(wanted)
    await node.end()
    assert not admission.done()
    await node.server.set_processes(wanted, [])
    node.server.clock.advance(1)
    await admission


@either_way
async def test_a_waiting_pod_does_not_get_a_gpu_that_fails_meanwhile(node):
    await node.begin()
    admission = await node.waiting_pod()
    await node.gpus.set_condition(node.uuid, condition("BurnInReady", False))
    await node.end("Failed")
    with pytest.raises(AdmissionError, match="BurnInReady"):
        await admission


@either_way
async def test_a_dead_agent_only_delays_a_pod(node):
    await node.begin()
    admission = await node.waiting_pod()
    node.server.clock.advance(20)
    await admission
    assert [(each.verdict, each.reason) for each in (await node.gpus.get(node.uuid)).status.burn_ins] == [
        ("NotRun", "Abandoned")
    ]


@either_way
async def test_a_gpu_that_its_test_does_not_leave_is_not_offered_until_it_does(node):
    await node.begin()
    await node.server.set_processes(0, [77])
    admission = await node.waiting_pod()
    node.server.clock.advance(20)
    with pytest.raises(AdmissionError, match="should be over"):
        await admission
    await node.server.settle()
    assert find_condition(await node.gpus.get(node.uuid), "device.nvidia.com/Offered").reason == "BurnInStuck"
    await node.server.set_processes(0, [])
    await node.server.run_for(40)
    await node.kubelet.admit("next", device_ids=[node.uuid])


async def test_only_a_free_gpu_is_lent(node):
    await node.kubelet.admit("job", device_ids=[node.server.gpus[1]])
    with pytest.raises(errors.FailedPrecondition, match="held by default/job"):
        await node.begin(peer_uuid=node.server.gpus[1])
    await node.server.set_processes(0, [77])
    with pytest.raises(errors.FailedPrecondition, match="process 77"):
        await node.begin()
    await node.server.set_processes(0, [])
    await node.begin()
    await node.begin()  # Its answer was lost.
    with pytest.raises(errors.FailedPrecondition, match="in use by a burn-in"):
        await node.begin("b")


@pytest.mark.parametrize(
    "outcome",
    [
        {"verdict": "Fine"},
        {"reason": "two words"},
        {"message": "x" * 1025},
        {"rates": [BurnInRate(name="within", bytes_per_second=float("nan"))]},
        {"rates": [BurnInRate()] * 9},
    ],
)
async def test_a_bad_outcome_is_refused_and_ends_nothing(node, outcome):
    await node.begin()
    with pytest.raises(errors.Invalid):
        await node.end(**outcome)
    assert (await node.gpus.get(node.uuid)).status.running_burn_in.id == "a"


async def test_results_are_bounded_are_events_and_outlast_a_reboot(node):
    for number, verdict in enumerate(["Passed"] * 3 + ["NotRun"] * 3):
        await node.begin(f"t{number}", cause="Routine")
        await node.end(verdict, f"t{number}", message="well", rates=[BurnInRate(name="within", bytes_per_second=2e9)])
    await node.server.reboot()
    await node.server.settle()
    assert [each.id for each in (await node.gpus.get(node.uuid)).status.burn_ins] == ["t1", "t2", "t5"]
    passes = [event for event in await node.gpus.events(node.uuid) if event.reason == "BurnInPassed"]
    assert [event.message for event in passes] == ["Routine: well; within 2.0 GB/s"] * 3


async def test_the_gate_spares_a_gpu_that_was_in_service_until_its_next_reboot(node):
    async def gates_with(burn_in_gate):
        await node.server.stop()
        node.server._simulation._flags["burn_in_gate"] = burn_in_gate  # noqa: SLF001
        await node.server.start()
        await node.gpus.set_condition(node.uuid, condition("Note", True))
        await node.server.settle()
        return (await node.gpus.get(node.uuid)).status.readiness_gates

    await node.kubelet.admit("job", device_ids=[node.uuid])
    assert (await gates_with("true"), node.kubelet.allocatable()) == ([], 2)
    await node.server.reboot()
    assert (await gates_with("true"), node.kubelet.allocatable()) == (["BurnInReady"], 0)
    await node.gpus.set_condition(node.uuid, condition("BurnInReady", "Unknown"))
    assert (await gates_with("false"), node.kubelet.allocatable()) == ([], 2)
    assert find_condition(await node.gpus.get(node.uuid), "BurnInReady") is None


async def test_the_metrics_have_the_last_result(processes):
    server = await processes.fake("--gpus=1", "--metrics-bind-address=127.0.0.1:0")
    port = int(server.log.partition("probes on port ")[2].split()[0])
    async with FakeKubelet(processes.kubelet_socket), Clientset(processes.target) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        (gpu,) = await gpus.list()
        await gpus.wait_for(gpu.key, lambda gpu: gpu.status.allocations_known, timeout=30)
        await gpus.begin_burn_in(gpu.key, BurnInTerms(id="a", timeout=timedelta(minutes=1)))
        rates = [BurnInRate(name="within", bytes_per_second=2000)]
        await gpus.end_burn_in(gpu.key, BurnInOutcome(id="a", verdict="Passed", reason="Passed", rates=rates))
    with await asyncio.to_thread(urllib.request.urlopen, f"http://127.0.0.1:{port}/metrics") as answer:
        text = answer.read().decode()
    assert re.search(r'gpu_burn_in_timestamp_seconds\{.*verdict="Passed".*\} 1\.', text)
    assert re.search(r'gpu_burn_in_bytes_per_second\{.*rate="within".*\} 2000', text)


async def test_on_a_first_install_the_gate_spares_the_gpu_that_a_pod_has(tmp_path):
    database = f"--datastore-endpoint=sqlite://{tmp_path}/state/state.db"
    async with FakeServer(database, gpus=2) as server, server.kubelet() as kubelet:
        await kubelet.admit("job", device_ids=server.gpus[:1])
        await server.stop()
        shutil.rmtree(tmp_path / "state")
        server._simulation._flags["burn_in_gate"] = "true"  # noqa: SLF001
        await server.start()
        await server.settle()
        assert list(kubelet.devices().values()) == ["Healthy", "Unhealthy"]


@pytest.mark.parametrize("flags", [("--fail-on-init-error=false",)])
async def test_no_test_begins_while_the_driver_has_not_opened_since_a_restart(node, monkeypatch):
    def refuse(_):
        raise DriverError("the driver is not loaded")

    await node.server.settle()
    monkeypatch.setattr(SimulatedDriver, "open", refuse)
    for _ in range(3):  # In the end the stored Gpu already says all that the new server finds.
        await node.server.restart()
        with pytest.raises(errors.FailedPrecondition):
            await node.gpus.begin_burn_in(node.uuid, BurnInTerms(id="a", timeout=timedelta(minutes=5)))
