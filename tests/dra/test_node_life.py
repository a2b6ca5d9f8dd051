"""The DRA driver through driver upgrades, a Node that is made again, and moves from other programs."""

import json

import pytest

from deviceapi import errors
from deviceapi_fake._cluster_store import Key
from deviceapi_fake._machine import SimulatedFiles
from deviceapi_server.driver.files.interface import HookProgram
from deviceapi_server.driver.interface import DriverError
from tests.dra.conftest import problems, rival_at
from tests.support.helpers import inside, until

NODE = Key("nodes", "", "fake-node")


def no_driver():
    raise DriverError("NVML cannot start: Driver Not Loaded")


def label(dra, name, value):
    dra.cluster.store.patch(NODE, {"metadata": {"labels": {f"nvidia.com/gpu.deploy.{name}": value}}}, of_status=False)


async def test_with_no_driver_the_server_stays_up_and_pods_can_end(start, monkeypatch):
    dra = await start("--fail-on-init-error=true")
    await dra.kubelet.admit("job")

    with monkeypatch.context() as patch:
        patch.setattr(inside(dra.server).node, "wait_until_responsive", no_driver)
        await dra.server.restart()
        assert "Driver Not Loaded" in (await problems(dra))["DriverReady"]
        assert dra.slices() == {}
        await dra.kubelet.end("job")
    assert await problems(dra) == {}
    assert len(dra.listed()) == 2


@pytest.mark.parametrize("name", ["client", "dcgm-exporter-dra"])
async def test_in_a_driver_upgrade_pods_can_end_and_the_module_can_be_unloaded(dra, name, monkeypatch):
    await dra.kubelet.admit("job")
    late = dra.claim("late", "gpu-1")
    label(dra, name, "paused-for-driver-upgrade")
    await until(lambda: not dra.slices())
    assert f"gpu.deploy.{name}=paused-for-driver-upgrade" in (await problems(dra))["DriverReady"]
    assert "paused-for-driver-upgrade" in (await dra.prepare(late))[0]
    with pytest.raises(errors.Unavailable, match="paused-for-driver-upgrade"):
        async with dra.gpus.released(dra.server.gpus[1], force=True):
            pass
    await dra.kubelet.end("job")
    await dra.server.run_for(600)
    assert [gpu.status.faults for gpu in (await dra.gpus.list()).items] == [[], []]
    await dra.server.reload_driver("999.1.2")

    with monkeypatch.context() as patch:  # The operator lifts its label before it has built the new driver.
        patch.setattr(inside(dra.server).node, "wait_until_responsive", no_driver)
        label(dra, name, "true")
        await dra.server.run_for(6)
        assert dra.slices() == {}
        assert "has not answered since its upgrade" in (await dra.prepare(late))[0]
    await dra.server.run_for(6)
    assert await problems(dra) == {}
    assert {each["attributes"]["driverVersion"]["version"] for each in dra.listed().values()} == {"999.1.2"}


async def test_repairs_own_pause_of_the_monitors_is_no_upgrade(dra):
    label(dra, "dcgm-exporter-dra", "paused-for-gpu-reset")
    assert await problems(dra) == {}


async def test_no_gpu_is_offered_while_the_host_lacks_the_cdi_hook(dra, monkeypatch):
    monkeypatch.setattr(SimulatedFiles, "hook_program", lambda _: HookProgram("/hook", "the host lacks /hook"))
    await dra.server.restart()
    assert (await problems(dra))["CDIReady"] == "the host lacks /hook"
    assert dra.listed() == {}


async def test_a_hook_that_cannot_be_looked_for_fails_a_check(dra, monkeypatch):
    monkeypatch.setattr(SimulatedFiles, "hook_program", lambda _: HookProgram("/hook", is_unverified=True))
    await dra.server.restart()
    assert list(await problems(dra)) == ["CDIHookReady"]
    assert len(dra.listed()) == 2


@pytest.mark.parametrize("is_collected", [False, True])
async def test_a_node_that_is_made_again_gets_its_slices_back(dra, is_collected):
    store = dra.cluster.store
    store.delete(NODE)
    if is_collected and dra.slices():
        store.delete(Key("resourceslices", "", "fake-node.gpu.nvidia.com"))
    assert "has no Node fake-node" in (await problems(dra))["SlicesReady"]
    uid = store.create(NODE, {"metadata": {"name": "fake-node"}})["metadata"]["uid"]
    assert await problems(dra) == {}
    assert [each["uid"] for each in dra.slices()["fake-node"]["metadata"]["ownerReferences"]] == [uid]
    assert len(dra.listed()) == 2


async def test_a_device_plugins_old_checkpoint_is_named_and_counts_only_while_its_pod_is_on_the_node(dra):
    settings = inside(dra.server).running.settings
    entry = {"PodUID": "old-uid", "ContainerName": "main", "ResourceName": "nvidia.com/gpu"}
    entry["DeviceIDs"] = {"0": dra.server.gpus[:1]}
    checkpoint = json.dumps({"Data": {"PodDeviceEntries": [entry]}})
    (settings.plugins_folder / "kubelet_internal_checkpoint").write_text(checkpoint)
    pods = settings.holders_socket.parent.parent / "pods"
    for uid in ("old-uid", "the-servers-own"):
        (pods / uid).mkdir(parents=True)
    await dra.server.settle()
    (check,) = (each for each in inside(dra.server).running.check_list().checks if each.name == "holders")
    assert "that a device plugin gave to the pod with the UID old-uid" in check.problem
    assert not (await dra.gpus.get(dra.server.gpus[0])).status.allocations_known

    (pods / "old-uid").rmdir()
    await dra.server.settle()
    assert (await dra.gpus.get(dra.server.gpus[0])).status.allocations_known
    assert await dra.holders() == []


async def test_nvidias_driver_for_compute_domains_is_no_competitor(dra):
    other = "compute-domain.nvidia.com"
    spec = {"driver": other, "nodeName": "fake-node", "pool": {"name": "fake-node", "generation": 3}, "devices": []}
    dra.cluster.store.create(key := Key("resourceslices", "", "theirs"), {"metadata": {"name": "theirs"}, "spec": spec})
    async with rival_at(dra.socket.with_name(f"{other}-reg.sock"), other):
        assert await problems(dra) == {}
        await dra.kubelet.admit("job")
        assert await dra.holders() == ["default/job-main"]
    assert dra.cluster.store.objects[key]["spec"] == spec
