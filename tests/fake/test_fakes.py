import asyncio
import textwrap
import threading
from datetime import UTC, datetime, timedelta

import pytest

from deviceapi import errors
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset, InformerFactory, Manager, Result
from deviceapi_fake import AdmissionError, FakeClientset, FakeClock, FakeServer
from deviceapi_fake._churn import churn
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._profiles import load_profile
from deviceapi_fake._simulation import Simulation
from deviceapi_server.system.errors import SetupError
from tests.support.helpers import condition, inside, plain_gpu, until
from tests.support.processes import refusal, run, run_async


async def test_run_for_does_not_jump_over_work_that_falls_due_as_it_settles(monkeypatch):
    clock, times, delays = FakeClock(frozen=True), [], [None, 5, 0.01]
    settle = Simulation.settle

    async def settle_as_real_time_passes(simulation, timeout):
        await settle(simulation, timeout)
        if clock.monotonic() == 0:
            clock.advance(0.01)

    async with FakeServer(gpus=1, clock=clock) as server:
        manager = Manager("retrier")

        @manager.reconciler(Gpu, predicates=[lambda old, new: old is None])
        async def work(gpu):
            times.append(clock.monotonic())
            return Result(requeue_after=delays.pop())

        async with manager:
            monkeypatch.setattr(Simulation, "settle", settle_as_real_time_passes)
            await server.run_for(6)
    assert times == pytest.approx([0, 0.01, 5.01], abs=0.005)


async def test_a_fake_clientset_records_actions_and_obeys_reactors():
    async with FakeClientset(objects=[plain_gpu("a")], gpus=0) as clientset:
        gpus = clientset.device_v1alpha1.gpus

        def refuse_b(call):
            if call.request.condition.type == "B":
                raise errors.Conflict("not B")

        async def answer(call):
            return plain_gpu(call.name, "canned")

        clientset.add_reactor("set_condition", refuse_b)
        clientset.add_reactor("get", answer, kind=Gpu)
        await gpus.set_condition("a", condition("A", True))
        with pytest.raises(errors.Conflict):
            await gpus.set_condition("a", condition("B", True))
        assert (await gpus.get("anything")).spec.uuid == "canned"
        assert (await clientset.device_v1alpha1.auxiliary_devices.get("gds")).status.device_nodes
        assert [(call.verb, call.name) for call in clientset.actions] == [("set_condition", "a")] * 2 + [
            ("get", "anything"),
            ("get", "gds"),
        ]


async def test_calls_can_be_failed_and_delayed(device_server, gpus):
    device_server.fail_calls("list", errors.Forbidden("no"), times=2)
    outcomes = await asyncio.gather(*(gpus.list() for _ in range(3)), return_exceptions=True)
    assert sum(isinstance(outcome, errors.Forbidden) for outcome in outcomes) == 2
    with device_server.delaying_calls("create"):
        creating = asyncio.create_task(gpus.create(plain_gpu("a")))
        await device_server.settle()
        assert not creating.done()
    assert (await creating).metadata.name == "a"


async def test_a_frozen_clock_gives_the_servers_timestamps():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    async with FakeClientset(clock=FakeClock(start, frozen=True), gpus=1) as clientset:
        clientset.clock.advance(timedelta(hours=1))
        await clientset.server.inject_xid(0, 13)
        (gpu,) = (await clientset.device_v1alpha1.gpus.list()).items
    assert gpu.metadata.creation_timestamp == start
    assert gpu.status.xids[0].times == [start + timedelta(hours=1)]


async def test_settle_names_what_never_rests(device_server, device_clientset):
    async with InformerFactory(device_clientset) as informers:
        informers.device_v1alpha1.gpus.add_event_handler(on_add=lambda _: asyncio.Event().wait())
        await informers.wait_for_sync()
        with pytest.raises(errors.DeadlineExceeded, match="a handler of gpus is still busy"):
            await device_server.settle(0.05)


async def test_the_kubelet_admits_only_what_is_free(device_server, device_kubelet):
    await device_kubelet.admit("big", 8)
    with pytest.raises(AdmissionError, match="0 healthy ones are free"):
        await device_kubelet.admit("small")
    await device_kubelet.end("big")
    assert (await device_kubelet.admit("small")).device_ids["nvidia.com/gpu"][0] in device_server.gpus


async def test_a_fake_server_leaves_nothing_behind():
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    async with FakeServer() as server, server.kubelet():
        folder = inside(server).running.settings.bind_address.parent
        await server.hang_driver()
    assert not folder.exists()
    await until(lambda: asyncio.all_tasks() <= tasks)
    await until(
        lambda: not {"driver", "xids", "files", "disk"} & {each.name for each in set(threading.enumerate()) - threads}
    )


async def test_wrong_arguments_are_value_errors(device_server):
    with pytest.raises(ValueError, match="unrecognized arguments"):
        FakeServer("--no-such-flag")
    with pytest.raises(ValueError, match="there is no GPU '8'"):
        await device_server.inject_xid(8, 79)


@pytest.mark.parametrize(
    ("profile", "shape"),
    {"h100": (8, 18, 0, 0), "cube-mesh": (8, 0, 6, 0), "a100-mig": (2, 0, 0, 7), "l4": (1, 0, 0, 0)}.items(),
)
def test_built_in_profiles(profile, shape):
    first, *others = load_profile(profile, None, "node").gpus.values()
    assert (
        1 + len(others),
        first.nvswitch_links,
        sum(link.nvlinks for link in first.links),
        len(first.mig_devices),
    ) == shape


def test_a_profile_file(tmp_path):
    (path := tmp_path / "node.yaml").write_text(
        "gpus:\n- {product: L40S, count: 2, memoryMiB: 46068}\n- {uuid: GPU-mine, nvlinks: [0, 0], mig: [1g.10gb]}"
    )
    gpus = load_profile(str(path), None, "node").gpus
    assert [gpu.product_name for gpu in gpus.values()][:2] == ["L40S"] * 2
    assert gpus["GPU-mine"].links[0].nvlinks == 2
    assert gpus["GPU-mine"].mig_devices[0].profile == "1g.10gb"
    for text, cause in (
        ("gpus: [{memory: 1}]", r"unknown field `memory` - at `\$.gpus\[0]`"),
        ("gpus: [{nvlinks: [5]}]", "an NVLink to 5"),
        ("gpus: [{uuid: GPU-a, count: 2}]", "more than one GPU has the uuid"),
        ("", "one document"),
    ):
        path.write_text(text)
        with pytest.raises(SetupError, match=cause):
            load_profile(str(path), None, "node")


async def test_churn_takes_the_same_steps_from_the_same_seed():
    async def story(seed):
        node, steps = SimulatedNode(load_profile("h100", None, "node")), []
        task = asyncio.create_task(churn(node, seed, 0, lambda: steps.append(node.recovery_actions)))
        await until(lambda: len(steps) >= 20)
        task.cancel()
        return steps[:20]

    assert await story(1) == await story(1) != await story(2)


async def test_by_default_it_needs_no_flags_and_prints_where_it_listens(processes):
    variables = {"XDG_RUNTIME_DIR": str(processes.folder), "NVIDIA_DEVICE_API_TARGET": ""}
    assert "none is running" in refusal(await run_async("device-fake-server", "inject", "lose", "0", **variables))
    server = processes.start("device-fake-server", "--churn", "--churn-interval=0.01", **variables)
    await server.logs("export")
    (target,) = [
        line.partition("=")[2]
        for line in server.log.splitlines()
        if line.startswith("export NVIDIA_DEVICE_API_TARGET=")
    ]
    async with Clientset(target) as clientset:
        assert len((await clientset.device_v1alpha1.gpus.list()).items) == 8
    await server.logs("is out of service")
    await server.logs("is ready")
    assert "there is no GPU '9'" in refusal(await run_async("device-fake-server", "inject", "lose", "9", **variables))


@pytest.mark.parametrize("flags", [(), ("--kubelet-socket", ""), ("--kubelet-socket=",)])
def test_with_no_kubelet_its_cdi_specs_stay_clear_of_real_ones(flags, folder):
    variables = {"KUBELET_SOCKET": f"{folder}/plugins/kubelet.sock"} if flags else {}
    settings = run("device-fake-server", "--check-config", *flags, XDG_RUNTIME_DIR=str(folder), **variables).stdout
    (cdi_root,) = [line.split()[1] for line in settings.splitlines() if line.startswith("cdi-root")]
    assert cdi_root.startswith(str(folder))


def test_the_pytest_plugin_is_active_on_install_in_strict_mode_and_under_xdist(tmp_path):
    test = """
        import pytest

        @pytest.mark.asyncio
        @pytest.mark.device_server(gpus=2)
        @pytest.mark.parametrize("index", [0, 1, 0, 1])
        async def test_fault(device_server, device_clientset, device_kubelet, index):
            await device_server.inject_xid(index, 79)
            await device_kubelet.wait_for_allocatable(1)
    """
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(test))
    assert (
        "4 passed"
        in run(
            "pytest",
            "-n2",
            "--strict-markers",
            "-oasyncio_default_fixture_loop_scope=function",
            "-Werror",
            cwd=tmp_path,
        ).stdout
    )


def test_the_pytest_plugin_imports_nothing_until_a_fixture_runs():
    script = (
        "import sys, deviceapi_fake.pytest_plugin\n"
        "print([m for m in sys.modules if m.startswith(('grpc', 'deviceapi'))])"
    )
    assert run("python", "-c", script).stdout == "['deviceapi_fake', 'deviceapi_fake.pytest_plugin']\n"


async def test_vitals_and_lines_are_injected_from_a_shell(processes):
    await processes.fake("--gpus=2")
    await processes.inject("vitals", "0", "remap-failed=True", "temperature_celsius=none", "fabric_state=InProgress")
    async with Clientset(processes.target) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        first, second = sorted((await gpus.list()).items, key=lambda gpu: gpu.status.hardware.index)
        assert first.status.faults[0].reason == "RemapFailed"
        assert first.status.vitals.fabric_state == "InProgress"
        assert (await gpus.readings(first.key)).temperature_celsius is None
        await processes.inject("kernel-log", f"NVRM: Xid (PCI:{second.status.hardware.pci_address}): 119, Timeout")
        await gpus.wait_for(second.key, condition="Ready", status="False")


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"remap_fail": True}, "is no vital or reading"), ({"pcie_width": "wide"}, "cannot be 'wide'")],
)
async def test_a_wrong_vital_is_named(device_server, values, cause):
    with pytest.raises(ValueError, match=cause):
        await device_server.set_vitals(0, **values)
