import contextlib
import errno
import itertools
import json
from pathlib import Path

import grpc
import pytest

from deviceapi_fake import AdmissionError, FakeKubelet, FakeServer
from tests.support.helpers import allocate, condition, inside, plain_gpu, ready, summary, take, unhealthy, until
from tests.support.rival_plugin import DEVICES, rival_plugin

pytestmark = pytest.mark.usefixtures("loop_errors")
GPU, CDI = "nvidia.com/gpu", "k8s.device-plugin.nvidia.com"
STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]%s}}"


def configured(folder, text, *flags, **options):
    (folder / "config.yaml").write_text(text)
    return FakeServer(f"--config-file={folder}/config.yaml", *flags, **options)


def specs(server):
    loaded = (json.loads(path.read_text()) for path in Path(inside(server).running.settings.cdi_root).glob("*"))
    return {
        f"{spec['kind']}={device['name']}": device["containerEdits"] for spec in loaded for device in spec["devices"]
    }


async def test_by_default_a_container_gets_one_variable_and_no_rdma(device_server, device_kubelet):
    admission = await device_kubelet.admit("pod", 2)
    assert admission.envs == {"NVIDIA_VISIBLE_DEVICES": ",".join(admission.device_ids[GPU])}
    assert admission.devices == {}
    assert admission.cdi_devices == []
    assert admission.mounts == {}
    assert specs(device_server) == {}


@pytest.mark.device_server(
    "--device-list-strategy=envvar,cdi-cri", "--pass-device-specs", "--gds-enabled", "--mofed-enabled=false"
)
async def test_gds_does_not_bring_mofed_with_it(device_server, device_kubelet):
    admission = await device_kubelet.admit("pod", device_ids=[uuid := device_server.gpus[2]])
    assert admission.envs == {"NVIDIA_GDS": "enabled", "NVIDIA_VISIBLE_DEVICES": uuid}
    assert admission.cdi_devices == [f"{CDI}/gpu={uuid}", f"{CDI}/gds=all"]
    assert list(admission.devices) == [
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
        "/dev/nvidia-uvm-tools",
        "/dev/nvidia-modeset",
        "/dev/nvidia2",
    ]
    assert "infiniband" not in json.dumps(specs(device_server))


@pytest.mark.parametrize("ids", ["uuid", "index"])
@pytest.mark.parametrize("mig", ["none", "mixed"])
async def test_under_every_strategy_each_cdi_name_is_in_a_spec_on_disk(ids, mig):
    features = (
        "--gds-enabled",
        "--gdrcopy-enabled",
        "--imex-channel-ids=0",
        f"--device-id-strategy={ids}",
        f"--mig-strategy={mig}",
    )
    resource = GPU if mig == "none" else "nvidia.com/mig-3g.20gb"
    for chosen in (each for count in (1, 2, 4) for each in itertools.combinations(STRATEGIES, count)):
        async with (
            FakeServer(*features, f"--device-list-strategy={','.join(chosen)}", profile="a100-mig") as server,
            server.kubelet() as kubelet,
        ):
            admission = await kubelet.admit("pod", {resource: 1})
            annotated = [name for names in admission.annotations.values() for name in names.split(",")]
            assert len(admission.cdi_devices) == 4 * ("cdi-cri" in chosen)
            assert len(annotated) == 4 * ("cdi-annotations" in chosen)
            assert {*admission.cdi_devices, *annotated} <= specs(server).keys()
            assert len(admission.mounts) == 2 * ("volume-mounts" in chosen)
            assert ("NVIDIA_VISIBLE_DEVICES" in admission.envs) == bool({"envvar", "volume-mounts"} & {*chosen})


@pytest.mark.device_server("--device-list-strategy=cdi-cri", "--gdrcopy-enabled")
async def test_a_features_node_may_come_and_go_while_we_run(device_server, device_clientset, device_kubelet):
    devices, name = device_clientset.device_v1alpha1.auxiliary_devices, f"{CDI}/gdrcopy=all"
    inside(device_server).node.device_nodes -= {"/dev/gdrdrv"}  # Left for the server's own polling to notice.
    device = await devices.wait_for("gdrcopy", condition="Ready", status="False")
    assert device.spec.enabled is True
    assert ready(device).message == "there is no /dev/gdrdrv; load the gdrdrv kernel module"
    assert name not in [*(await device_kubelet.admit("without")).cdi_devices, *specs(device_server)]

    await device_server.add_device_node("/dev/gdrdrv")
    assert (await devices.get("gdrcopy")).status.device_nodes == ["/dev/gdrdrv"]
    assert name in (await device_kubelet.admit("with")).cdi_devices
    assert name in specs(device_server)


@pytest.mark.device_server("--device-list-strategy=cdi-cri")
@pytest.mark.parametrize(("node", "healthy"), [("/dev/nvidiactl", 0), ("/dev/nvidia-uvm", 0), ("/dev/nvidia0", 7)])
async def test_nothing_is_allocated_from_an_incomplete_spec(device_server, device_kubelet, gpus, node, healthy):
    await device_server.stop()
    await device_server.remove_device_node(node)
    await device_server.start()
    await device_server.settle()
    assert device_kubelet.allocatable() == healthy
    assert len(device_kubelet.devices()) == 8
    assert f"there is no {node}" in ready(await gpus.get(device_server.gpus[0])).message
    await device_server.add_device_node(node)
    await device_kubelet.wait_for_allocatable(8)
    assert len(specs(device_server)) == 8


@pytest.mark.parametrize("strategy", ["envvar", "cdi-cri"])
async def test_an_auxiliary_resource_goes_only_to_the_pod_that_asks(strategy, caplog):
    flags = ("--auxiliary-resources=gds,gdrcopy", "--gds-enabled", f"--device-list-strategy={strategy}")
    async with FakeServer(*flags) as server, server.kubelet() as kubelet:
        assert [kubelet.allocatable(f"nvidia.com/{name}") for name in ("gds", "gdrcopy", "mofed")] == [1000, 1000, 0]
        plain, asking = await kubelet.admit("plain"), await kubelet.admit("asking", {GPU: 1, "nvidia.com/gds": 1})
        assert "gds" not in repr(plain).lower()
        if strategy == "envvar":
            assert list(asking.devices) == ["/dev/nvidia-fs0", "/dev/nvidia-fs1"]
            assert asking.cdi_devices == []
            assert asking.envs["NVIDIA_VISIBLE_DEVICES"] == asking.device_ids[GPU][0]
        else:
            assert asking.devices == {}
            assert asking.cdi_devices[1:] == [f"{CDI}/gds=all"]
        await server.remove_device_node("/dev/gdrdrv")
        await kubelet.wait_for_allocatable(0, "nvidia.com/gdrcopy")
        assert kubelet.allocatable("nvidia.com/gds") == 1000


async def test_allocate_refuses_what_is_unknown_or_out_of_service(device_server, device_kubelet, gpus):
    await gpus.set_condition(uuid := device_server.gpus[0], condition("BurnInReady", False, message="too slow"))
    for id, refusal in ((uuid, "is out of service: BurnInReady: too slow"), ("GPU-x", "unknown device")):
        with pytest.raises(grpc.aio.AioRpcError, match=refusal):
            await allocate(device_kubelet, device_server.gpus[1], id)
    await device_server.settle()
    assert (await gpus.get(device_server.gpus[1])).status.allocations == []


async def test_a_fault_takes_every_replica_out_in_one_update(folder):
    async with configured(folder, SLICED % "", gpus=2) as server, server.kubelet() as kubelet:
        await server.inject_xid(1, 79)
        await server.settle()
        assert unhealthy(kubelet) == [f"{server.gpus[1]}::{replica}" for replica in range(4)]
        assert len(kubelet.device_lists[GPU]) == 2


async def test_shared_gpus_can_be_renamed_and_limited_to_one_per_request(folder):
    text, shared = SLICED % ", renameByDefault: true, failRequestsGreaterThanOne: true", f"{GPU}.shared"
    async with configured(folder, text, gpus=2) as server, server.kubelet() as kubelet:
        assert kubelet.allocatable(shared) == 8
        assert kubelet.allocatable() == 0
        assert (await kubelet.admit("one", {shared: 1})).envs == {"NVIDIA_VISIBLE_DEVICES": server.gpus[0]}
        with pytest.raises(AdmissionError, match="maximum request size"):
            await kubelet.admit("two", {shared: 2})


@pytest.mark.parametrize(("policy", "placed"), [("distributed", [1, 1]), ("packed", [0, 0])])
async def test_the_policy_decides_where_replicas_go(folder, policy, placed):
    text = (SLICED % "").replace("4", "5")
    async with (
        configured(folder, text, f"--shared-devices-allocation-policy={policy}", gpus=2) as server,
        server.kubelet() as kubelet,
    ):
        await kubelet.admit("first", 2, device_ids=[f"{server.gpus[0]}::0", f"{server.gpus[0]}::3"])
        ids = (await kubelet.admit("second", 2)).device_ids[GPU]
        assert [server.gpus.index(id.partition("::")[0]) for id in ids] == placed


async def test_mig_strategies():
    async with FakeServer("--mig-strategy=single", profile="a100-mig", gpus=1) as server, server.kubelet() as kubelet:
        assert [id[:4] for id in kubelet.devices()] == ["MIG-"] * 7
    async with FakeServer("--mig-strategy=mixed", profile="a100-mig") as server, server.kubelet() as kubelet:
        offered = {
            resource.removeprefix("nvidia.com/"): kubelet.allocatable(resource) for resource in kubelet.device_lists
        }
        assert offered == {"mig-1g.5gb": 9, "mig-2g.10gb": 1, "mig-3g.20gb": 1}
    with pytest.raises(ValueError, match="MIG devices of 3 profiles"):
        await FakeServer("--mig-strategy=single", profile="a100-mig").__aenter__()


async def test_a_reload_changes_the_offer_and_an_invalid_one_changes_nothing(folder):
    async with configured(folder, "version: v1", gpus=2) as server, server.kubelet() as kubelet:
        (folder / "config.yaml").write_text(SLICED % "" + "\nhealth: {enabledXids: [13]}")
        await server.reload()
        await server.settle()
        assert kubelet.allocatable() == 8
        (folder / "config.yaml").write_text((SLICED % "").replace("4", "999999"))
        with pytest.raises(ValueError, match="the limit is 50000"):
            await server.reload()
        await server.inject_xid(0, 13)
        await server.settle()
        assert kubelet.allocatable() == 4


async def test_we_register_again_whatever_happens_and_watches_are_untouched(device_server, device_kubelet, gpus):
    async def delete_our_socket():
        device_kubelet.socket.with_name("nvidia-gpu.sock").unlink()

    await device_server.settle()
    async with gpus.watch(label_selector="marker") as events:
        for count, mishap in enumerate(
            [delete_our_socket, device_kubelet.drop_plugins, *[device_kubelet.restart] * 50], 2
        ):
            await mishap()
            await until(lambda count=count: len(device_kubelet.registrations) >= count)
            await device_kubelet.wait_for_allocatable(8)
        await gpus.create(plain_gpu("a", marker="yes"))
        assert summary(await take(events, 1)) == [("ADDED", "a")]
    assert all(list(each.values()) == ["Healthy"] * 8 for each in device_kubelet.device_lists[GPU])


async def test_a_kubelet_that_starts_later_gets_the_true_list_first(device_server):
    await device_server.inject_xid(0, 79)
    async with FakeKubelet(inside(device_server).running.settings.kubelet_socket) as kubelet:
        await kubelet.wait_for_allocatable(7)
        assert len(kubelet.device_lists[GPU]) == 1


async def test_another_live_plugin_keeps_its_socket_and_its_specs_until_it_goes(folder, caplog):
    flags = (
        f"--kubelet-socket={folder}/plugins/kubelet.sock",
        f"--cdi-root={folder}/cdi",
        "--device-list-strategy=cdi-cri",
    )
    async with (
        FakeServer(*flags, gpus=2) as competitor,
        competitor.kubelet() as kubelet,
        FakeServer(*flags, gpus=4) as ours,
    ):
        await until(lambda: "Another device plugin serves" in caplog.text)
        await inside(ours).catch_up()
        assert kubelet.allocatable() == 2
        assert len(specs(ours)) == 2
        await competitor.stop()
        await kubelet.wait_for_allocatable(4)
        assert len(specs(ours)) == 4


@pytest.mark.parametrize("name", ["gpu.shared", "mig-1g.5gb"])
async def test_no_gpu_is_offered_beside_a_plugin_that_offers_it_under_another_name(device_server, device_kubelet, name):
    async with rival_plugin(device_kubelet.socket, name):
        await until(lambda: device_kubelet.allocatable() == 0)
        assert (
            f"serves {device_kubelet.socket.parent}/nvidia-{name}.sock"
            in inside(device_server).running.problems()["kubelet"]
        )
    await device_kubelet.wait_for_allocatable(8)


@pytest.mark.parametrize("stops", [False, True])
async def test_a_plugin_that_takes_our_socket_is_registered_after_our_stream_has_ended(
    device_server, device_kubelet, stops
):
    async with rival_plugin(device_kubelet.socket):
        if stops:
            await device_server.stop()
        await until(lambda: len(device_kubelet.registrations) == 3)
        await device_kubelet.wait_for_allocatable(DEVICES)


async def test_mps_is_offered_once_its_daemon_answers(folder, monkeypatch, caplog):
    control = folder / "nvidia-cuda-mps-control"
    control.write_text(
        f'#!/bin/sh\nread ask; echo "$ask $CUDA_MPS_PIPE_DIRECTORY" >{folder}/asked\ntest -e {folder}/up\n'
    )
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    text = (SLICED % "").replace("timeSlicing", "mps")
    async with (
        configured(folder, text, "--mps-root=/run/nvidia/mps", gpus=1) as server,
        FakeKubelet(inside(server).running.settings.kubelet_socket) as kubelet,
    ):
        await until(lambda: "until its MPS control daemon answers" in caplog.text)
        assert kubelet.registrations == []
        (folder / "up").touch()
        await kubelet.wait_for_allocatable(4)
        admission, pipe = await kubelet.admit("pod"), "/mps/nvidia.com/gpu/pipe"
        assert (folder / "asked").read_text() == f"get_default_active_thread_percentage {pipe}\n"
        assert admission.envs["CUDA_MPS_PIPE_DIRECTORY"] == pipe
        assert admission.mounts == {pipe: "/run/nvidia/mps/nvidia.com/gpu/pipe", "/dev/shm": "/run/nvidia/mps/shm"}
        with pytest.raises(AdmissionError, match="maximum request size"):
            await kubelet.admit("two", 2)


@pytest.mark.device_server("--mig-strategy=single", "--device-list-strategy=cdi-cri", gpus=2)
async def test_a_gpu_that_no_longer_fits_the_mig_strategy_is_not_handed_out(device_server, device_kubelet):
    await device_server.set_mig_devices(0, ["7g.80gb"])
    await device_server.settle()
    assert unhealthy(device_kubelet) == device_server.gpus[:1]


async def test_a_server_that_waits_behind_another_plugin_survives_a_mig_change(folder):
    socket = folder / "plugins/kubelet.sock"
    async with FakeKubelet(socket) as kubelet, contextlib.AsyncExitStack() as competitor:
        await competitor.enter_async_context(rival_plugin(socket))
        async with FakeServer(f"--kubelet-socket={socket}", "--mig-strategy=single", gpus=2) as server:
            for gpu in server.gpus:
                await server.set_mig_devices(gpu, ["3g.40gb"] * 2)
            await competitor.aclose()
            await kubelet.wait_for_allocatable(4)


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.device_server("--device-list-strategy=cdi-cri")
async def test_a_spec_that_cannot_be_rewritten_still_serves_the_gpus_that_it_has(
    device_server, device_kubelet, monkeypatch
):
    await device_server.unplug_gpu(0)
    monkeypatch.setattr("deviceapi_server.driver.files.specs.replace_file", no_space)
    await device_server.lose_gpu(1)
    await device_server.plug_gpu(0)
    await device_server.settle()
    assert unhealthy(device_kubelet) == device_server.gpus[:2]


async def test_a_reload_while_no_socket_can_be_made_is_survived(device_server, device_kubelet, monkeypatch, caplog):
    with monkeypatch.context() as full:
        full.setattr("tempfile.mkdtemp", no_space)
        await device_server.reload()
        await until(lambda: "No space left" in caplog.text)
    await device_server.settle()
    assert device_kubelet.allocatable() == 8


async def test_with_no_plugin_of_ours_there_are_still_cdi_specs_and_holders(folder):
    flags = ("--kubelet-socket=", f"--pod-resources-socket={folder}/pod-resources/kubelet.sock")
    async with (
        FakeServer(f"--kubelet-socket={folder}/device-plugins/kubelet.sock", gpus=2) as other_plugin,
        other_plugin.kubelet() as kubelet,
        FakeServer(*flags, "--device-list-strategy=cdi-cri", gpus=2) as server,
        server.clientset() as clientset,
    ):
        await kubelet.admit("trainer", device_ids=server.gpus[:1])
        await server.settle()
        (holder,) = (await clientset.device_v1alpha1.gpus.get(server.gpus[0])).status.allocations
        assert holder.pod == "trainer"
        assert specs(server) == {}, "their names are the other plugin's while it runs"

        await other_plugin.stop()
        await server.settle()
        assert list(specs(server)) == [f"{CDI}/gpu={uuid}" for uuid in server.gpus]
