import asyncio
import contextlib

import pytest

from deviceapi import errors
from deviceapi.internal.fleet.needs import need_of
from deviceapi.wire.pod_resources_v1 import Pod, PodList
from deviceapi_fake import FakeServer
from deviceapi_server.node.holders.tracker import PENDING_SECONDS
from tests.support.helpers import allocate

pytestmark = pytest.mark.usefixtures("loop_errors")


@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig")
async def test_a_gpu_names_the_containers_on_its_mig_devices(device_server, device_kubelet, gpus):
    admission = await device_kubelet.admit("trainer", {"nvidia.com/mig-3g.20gb": 1}, namespace="ml", container="worker")
    status = (await gpus.get(device_server.gpus[1])).status
    (held,) = status.allocations
    assert (held.namespace, held.pod, held.container, [held.device_id]) == (
        "ml",
        "trainer",
        "worker",
        *admission.device_ids.values(),
    )
    device_server.clock.advance(61)
    await device_server.settle()
    assert (await gpus.get(device_server.gpus[1])).status.allocations[0].confirmed_time > held.confirmed_time
    await device_kubelet.end("trainer", namespace="ml")
    status = (await gpus.get(device_server.gpus[1])).status
    assert status.allocations == []
    assert status.allocations_known is True


async def test_a_device_just_allocated_counts_as_held_until_its_pod_is_known_to_have_failed(
    device_server, device_kubelet, gpus
):
    await allocate(device_kubelet, uuid := device_server.gpus[0])
    await device_server.settle()
    assert [(held.device_id, held.pod) for held in (await gpus.get(uuid)).status.allocations] == [(uuid, "")]
    device_server.clock.advance(PENDING_SECONDS)
    await device_server.settle()
    assert (await gpus.get(uuid)).status.allocations == []


async def test_a_silent_kubelet_never_looks_like_an_idle_gpu(device_server, device_kubelet, gpus):
    await device_kubelet.admit("pod", device_ids=[device_server.gpus[0]])
    await device_kubelet.stop()
    await device_server.restart()
    await device_server.settle()
    held, idle = await asyncio.gather(*map(gpus.get, device_server.gpus[:2]))
    assert [each.pod for each in held.status.allocations] == ["pod"]
    assert held.status.allocations_known is False
    assert not idle.status.allocations_known


async def restart_listing(kubelet, monkeypatch, *names):
    async def list_pods(_):
        return PodList(pods=[Pod(name=name) for name in names]).SerializeToString()

    monkeypatch.setattr(kubelet, "_list_pods", list_pods)
    await kubelet.restart()


@pytest.mark.parametrize("static_pods", [(), ("etcd-fake-node", "proxy-fake-node.ec2.internal")])
@pytest.mark.parametrize("server_restarts", [False, True])
async def test_a_restarted_kubelet_that_has_not_heard_of_its_pods_is_not_believed(
    device_server, device_kubelet, gpus, monkeypatch, static_pods, server_restarts
):
    await device_kubelet.admit("trainer", device_ids=[name := device_server.gpus[0]])
    await restart_listing(device_kubelet, monkeypatch, *static_pods)
    if server_restarts:
        await device_server.restart()
    await device_server.settle()
    status = (await gpus.get(name)).status
    assert [held.pod for held in status.allocations] == ["trainer"]
    assert status.allocations_known is False
    with pytest.raises(errors.FailedPrecondition, match="has not said who holds"):
        await gpus.released(name).__aenter__()

    await device_kubelet.end("trainer")
    await restart_listing(device_kubelet, monkeypatch, *static_pods, "another")
    await device_server.settle()
    status = (await gpus.get(name)).status
    assert status.allocations == []
    assert status.allocations_known is True


async def holders(gpus, name):
    return [(each.pod, each.container) for each in (await gpus.get(name)).status.allocations]


@pytest.mark.parametrize("server_restarts", [False, True])
async def test_an_init_container_holds_its_gpu_until_its_pod_ends(device_server, device_kubelet, gpus, server_restarts):
    await device_kubelet.admit("warm-up", container="compile", init=True, device_ids=[name := device_server.gpus[0]])
    if server_restarts:
        await device_server.restart()
    device_server.clock.advance(10 * PENDING_SECONDS)
    await device_server.settle()
    assert await holders(gpus, name) == [("", "compile")]
    with pytest.raises(errors.FailedPrecondition, match="held by the init container compile of the pod with UID"):
        await gpus.released(name).__aenter__()

    await device_kubelet.end("warm-up")
    assert await holders(gpus, name) == []
    async with gpus.released(name):
        assert not device_server.driver_is_open


async def test_an_init_containers_pod_is_named_if_another_of_its_containers_is_listed(
    device_server, device_kubelet, gpus
):
    await device_kubelet.admit("trainer", device_ids=device_server.gpus[:1])
    await device_kubelet.admit("trainer", container="compile", init=True, device_ids=[name := device_server.gpus[1]])
    assert await holders(gpus, name) == [("trainer", "compile")]
    lists = len(device_kubelet.device_lists["nvidia.com/gpu"])
    await device_kubelet.end("trainer")
    assert await holders(gpus, name) == []
    assert len(device_kubelet.device_lists["nvidia.com/gpu"]) == lists, "a pod that was seen to end needs no asking"


@contextlib.contextmanager
def checkpoint_lagging(kubelet, monkeypatch):
    """Stretches the moment in which a kubelet lists a new pod, and has not yet written its checkpoint."""
    with monkeypatch.context() as patch:
        patch.setattr(kubelet, "_write_checkpoint", lambda: None)
        patch.setattr("deviceapi_server.node.holders.init_containers._WRITE_SECONDS", 0.02)
        yield
    kubelet._write_checkpoint()  # noqa: SLF001


@pytest.mark.parametrize("successor", ["trainer", "another"])
@pytest.mark.parametrize("has_init_container", [False, True])
@pytest.mark.parametrize("was_seen", [False, True])
@pytest.mark.device_server(gpus=2)
async def test_a_stale_checkpoint_gives_no_pod_the_other_gpus_of_its_forerunner(
    device_server, device_kubelet, gpus, monkeypatch, successor, has_init_container, was_seen
):
    faulty, good = device_server.gpus
    with monkeypatch.context() as patch:
        if not was_seen:
            patch.setattr(device_kubelet, "_after_pod_change", lambda: asyncio.sleep(0))
        await device_kubelet.admit("trainer", 1 if has_init_container else 2, device_ids=[good])
        if has_init_container:
            await device_kubelet.admit("trainer", container="compile", init=True)
        await device_kubelet.end("trainer")
    with checkpoint_lagging(device_kubelet, monkeypatch):
        await device_kubelet.admit(successor, device_ids=[good], uid="new")
        assert successor not in [held.pod for held in (await gpus.get(faulty)).status.allocations]
    await device_server.settle()
    assert [(held.pod, held.pod_uid) for held in (await gpus.get(good)).status.allocations] == [(successor, "new")]


async def test_a_pod_that_takes_a_holders_name_and_gpu_has_its_own_uid(device_server, device_kubelet, gpus):
    await device_kubelet.admit("web-0", device_ids=[name := device_server.gpus[0]], uid="first")
    await device_server.stop()
    await device_kubelet.end("web-0")
    await device_server.start()
    await device_server.settle()
    await device_kubelet.admit("web-0", device_ids=[name], uid="second")
    assert [held.pod_uid for held in (await gpus.get(name)).status.allocations] == ["second"]


async def test_beside_another_plugin_an_init_container_counts_once_the_checkpoint_cannot_be_lagging(folder):
    async with (
        FakeServer(f"--kubelet-socket={folder}/device-plugins/kubelet.sock", gpus=2) as plugin,
        plugin.kubelet() as kubelet,
        FakeServer("--kubelet-socket=", f"--pod-resources-socket={folder}/pod-resources/kubelet.sock") as beside,
        beside.clientset() as clientset,
    ):
        await kubelet.admit("trainer", device_ids=plugin.gpus[:1])
        await kubelet.admit("trainer", container="compile", init=True, device_ids=plugin.gpus[1:])
        await beside.run_for(2)
        gpus = clientset.device_v1alpha1.gpus
        assert await holders(gpus, plugin.gpus[1]) == [("trainer", "compile")]
        assert (await gpus.get(plugin.gpus[1])).status.allocations_known


async def test_a_pod_that_ended_unseen_is_not_taken_for_an_init_container(device_server, device_kubelet, gpus):
    await device_kubelet.admit("trainer", device_ids=[name := device_server.gpus[0]])
    await device_server.stop()
    await device_kubelet.end("trainer")
    await device_server.start()
    await device_server.settle()
    assert await holders(gpus, name) == []


async def test_an_init_container_that_cannot_be_confirmed_makes_its_gpu_unknown(folder):
    async with (
        FakeServer(f"--kubelet-socket={folder}/device-plugins/kubelet.sock", gpus=2) as plugin,
        plugin.kubelet() as kubelet,
        FakeServer("--kubelet-socket=", f"--pod-resources-socket={folder}/pod-resources/kubelet.sock") as beside,
        beside.clientset() as clientset,
    ):
        await kubelet.admit("warm-up", init=True, device_ids=plugin.gpus[:1])
        await beside.settle()
        gpus = clientset.device_v1alpha1.gpus
        assert [(await gpus.get(name)).status.allocations_known for name in plugin.gpus] == [False, True]


@pytest.mark.device_server(gpus=1)
async def test_a_pods_container_gets_the_gpu_of_its_init_container(device_server, device_kubelet, gpus):
    await device_kubelet.admit("trainer", container="compile", init=True)
    await device_kubelet.admit("trainer")
    assert await holders(gpus, device_server.gpus[0]) == [("trainer", "main")]


async def test_a_checkpoint_that_cannot_be_read_makes_the_holders_unknown(device_server, device_kubelet, gpus):
    device_kubelet.socket.with_name("kubelet_internal_checkpoint").write_text('{"Data": []}')
    await device_server.settle()
    assert not (await gpus.get(device_server.gpus[0])).status.allocations_known


async def test_a_release_is_refused_while_the_driver_lists_a_process(device_server, device_kubelet, gpus):
    await device_server.set_processes(name := device_server.gpus[0], [4242])
    with pytest.raises(errors.FailedPrecondition, match="in use by the host's process 4242"):
        await gpus.released(name).__aenter__()
    assert device_kubelet.allocatable() == 8
    for released, force in ((device_server.gpus[1], False), (name, True)):
        async with gpus.released(released, force=force):
            assert not device_server.driver_is_open

    async with gpus.released(device_server.gpus[1]):
        with pytest.raises(errors.FailedPrecondition, match="process 4242"):
            await gpus.released(name).__aenter__()


@pytest.mark.parametrize(
    ("driver", "device", "cdi_name", "held"),
    [
        ("gpu.nvidia.com", "gpu-1", "k8s.gpu.nvidia.com/claim=abc-gpu-1", [1]),
        ("gpu.nvidia.com", "gpu-1-mig-1g5gb-19-0", "", [1]),
        ("vgpu.example.com", "slice-7", "example.com/gpu={uuid}", [1]),
        ("vgpu.example.com", "slice-7", "", "unknown"),
        ("compute-domain.nvidia.com", "channel-0", "k8s.compute-domain.nvidia.com/claim=abc", []),
        ("dra.net", "gpu0rdma0", "", []),
        ("gpu.intel.com", "card0", "intel.com/gpu=card0", []),
    ],
)
@pytest.mark.device_server(gpus=2)
async def test_a_gpu_that_a_dra_driver_gave_out_does_not_look_idle(
    device_server, device_kubelet, gpus, monkeypatch, driver, device, cdi_name, held
):
    claimed = {"driver": driver, "name": device, "cdi_devices": [{"name": cdi_name.format(uuid=device_server.gpus[1])}]}
    pod = Pod(name="trainer", containers=[{"name": "main", "claims": [{"devices": [claimed, claimed]}]}])

    async def list_pods(_):
        return PodList(pods=[pod]).SerializeToString()

    monkeypatch.setattr(device_kubelet, "_list_pods", list_pods)
    await device_kubelet.restart()
    await device_server.lose_gpu(1)
    await device_server.settle()
    statuses = [(await gpus.get(name)).status for name in device_server.gpus]
    assert [status.allocations_known for status in statuses] == [held != "unknown"] * 2
    if held != "unknown":
        assert [index for index, status in enumerate(statuses) for _ in status.allocations] == held


async def list_claim(kubelet, monkeypatch, device):
    """Lists a pod whose claim NVIDIA's DRA driver has prepared."""
    claim = {"namespace": "ml", "name": "gpu", "devices": [{"driver": "gpu.nvidia.com", "name": device}]}

    async def list_pods(_):
        return PodList(pods=[Pod(name="trainer", containers=[{"name": "main", "claims": [claim]}])]).SerializeToString()

    monkeypatch.setattr(kubelet, "_list_pods", list_pods)
    await kubelet.restart()


@pytest.mark.parametrize("our_driver", [True, False])
async def test_a_claim_on_a_replacement_gpu_does_not_hold_the_gpu_that_had_its_minor_number(
    folder, monkeypatch, our_driver
):
    flags = [f"--datastore-endpoint=sqlite://{folder}/state.db", *["--dra"] * our_driver]
    for name in ("old", "new"):
        (folder / f"{name}.yaml").write_text(f"gpus: [{{uuid: GPU-{name}}}]")
    async with FakeServer(*flags, profile=folder / "old.yaml"):
        pass
    async with (
        FakeServer(*flags, profile=folder / "new.yaml") as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
    ):
        await (kubelet.admit("trainer") if our_driver else list_claim(kubelet, monkeypatch, "gpu-0"))
        await server.settle()
        gpus = clientset.device_v1alpha1.gpus
        assert await holders(gpus, "GPU-new") == [("trainer", "main")]
        assert await holders(gpus, "GPU-old") == []


@pytest.mark.parametrize("form", ["gpu-0-mig-1g5gb-{id}-{start}", "gpu-0-mig-{id}-{start}-{size}", "gpu-0-mig-new"])
@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig", gpus=1)
async def test_a_claim_on_a_mig_device_is_no_victim_of_its_neighbours_fault(
    device_server, device_kubelet, gpus, monkeypatch, form
):
    mig = (await gpus.get(name := device_server.gpus[0])).status.hardware.mig_devices[1]
    device = form.format(id=mig.profile_id, start=mig.placement_start, size=mig.placement_size)
    await list_claim(device_kubelet, monkeypatch, device)
    await device_server.inject_xid(name, 48, mig=0)
    await device_server.settle()
    gpu = await gpus.get(name)
    assert [held.device_uuid for held in gpu.status.allocations] == ["" if form.endswith("new") else mig.uuid]
    assert need_of(gpu).victims(gpu) == []
