"""What the scheduler is told."""

import asyncio
import sys

import pytest

from deviceapi.internal.runtime.sockets import dial
from deviceapi.wire import dra_v1 as wire
from deviceapi.wire.device_v1alpha1 import Hardware, MigDevice
from deviceapi_fake._cluster_store import Key
from deviceapi_server.node.model.claims import device_name
from tests.dra.conftest import problems, rival_at
from tests.support.helpers import condition, inside, statistic, until
from tests.support.processes import refusal, run

CORDON = condition("OperatorReady", False, reason="Cordoned")


async def test_a_fault_a_cordon_a_gate_and_a_release_each_take_a_gpu_out(start):
    dra = await start("--readiness-gates=BurnInReady")
    name = dra.server.gpus[0]

    async def listed_after(step):
        await step
        await dra.server.settle()
        return list(dra.listed())

    assert dra.listed() == {}
    assert await listed_after(dra.gpus.set_condition(name, condition("BurnInReady", True))) == ["gpu-0"]
    assert await listed_after(dra.gpus.set_condition(name, CORDON)) == []
    assert await listed_after(dra.gpus.remove_condition(name, CORDON.type)) == ["gpu-0"]
    assert await listed_after(dra.server.inject_xid(0, 48)) == []
    assert await listed_after(dra.server.restart()) == []
    assert await listed_after(dra.gpus.clear_fault(name)) == ["gpu-0"]
    async with dra.gpus.released(name):
        await until(lambda: not dra.listed())
    await until(dra.listed)


async def test_a_quiet_node_writes_nothing_even_across_a_restart(dra):
    assert await problems(dra) == {}
    before = dra.slices()
    await dra.kubelet.admit("job")
    await dra.server.run_for(120)
    await dra.server.restart()
    await dra.server.settle()
    assert dra.slices() == before
    assert statistic(dra.server, "dra_slice_writes", "fake-node") == 0
    assert statistic(dra.server, "dra_slice_devices", "fake-node", "fake-node") == 2


async def test_the_slices_come_back_after_the_kubelet_deletes_them_and_a_predecessors_go(dra):
    old = dra.slices()["fake-node"]["spec"]
    stranger = {"metadata": {"name": "old"}, "spec": old | {"pool": old["pool"] | {"generation": 7}}}
    dra.cluster.store.create(key := Key("resourceslices", "", "old"), stranger)
    await until(lambda: key not in dra.cluster.store.objects)
    assert dra.slices()["fake-node"]["spec"]["pool"]["generation"] == 8
    await dra.kubelet.restart()
    assert await problems(dra) == {}
    assert list(dra.listed()) == ["gpu-0", "gpu-1"]


async def test_a_slice_with_no_devices_is_not_written_again_after_a_restart(dra):
    for index in range(2):
        await dra.server.inject_xid(index, 48)
    await dra.server.restart()
    assert await problems(dra) == {}
    assert dra.listed() == {}
    assert statistic(dra.server, "dra_slice_writes", "fake-node") == 0


async def test_a_fault_reaches_a_slice_that_a_restore_has_changed_in_silence(dra):
    await dra.server.settle()
    key, restored = Key("resourceslices", "", "fake-node.gpu.nvidia.com"), dra.slices()["fake-node"]
    dra.cluster.store.objects[key] = restored | {"metadata": restored["metadata"] | {"resourceVersion": "1"}}
    await dra.server.inject_xid(0, 48)
    await until(lambda: list(dra.listed()) == ["gpu-1"])


async def test_with_the_cluster_away_all_else_goes_on_and_the_slices_catch_up(dra):
    await dra.kubelet.admit("job")
    waiting = dra.claim("waiting", "gpu-0")
    dra.cluster.failing_with = 503
    await dra.server.inject_xid(1, 48)
    await dra.kubelet.end("job")
    assert await dra.holders() == []
    assert "503" in (await problems(dra))["SlicesReady"]
    assert "503" in (await dra.prepare(waiting))[0]
    dra.cluster.failing_with = None
    await dra.server.run_for(15)
    assert list(dra.listed()) == ["gpu-0"]
    assert await problems(dra) == {}


@pytest.mark.parametrize("cluster_keeps_them", [False, True])
async def test_taints_are_used_only_where_the_cluster_keeps_them(start, cluster_keeps_them):
    dra = await start("--dra-taints")
    dra.cluster.keeps_device_taints = cluster_keeps_them
    await dra.server.restart()
    await dra.gpus.set_condition(dra.server.gpus[0], CORDON)
    await dra.server.settle()
    taint = {"key": "device.nvidia.com/out-of-service", "value": "Cordoned", "effect": "NoSchedule"}
    taints = {name: each.get("taints") for name, each in dra.listed().items()}
    assert taints == {"gpu-1": None} | ({"gpu-0": [taint]} if cluster_keeps_them else {})
    tolerant = dra.claim("tolerant", "gpu-0", terms={"tolerations": [{"key": taint["key"], "operator": "Exists"}]})
    errors = await dra.prepare(dra.claim("plain", "gpu-0"), tolerant)
    assert ["out of service" in each for each in errors] == [True, not cluster_keeps_them]


async def test_slots_are_listed_only_while_their_device_is_there(start):
    dra = await start("--auxiliary-resources=gdrcopy")
    assert {pool: len(dra.listed(pool)) for pool in dra.slices()} == {"fake-node": 2, "fake-node/gdrcopy": 128}
    await dra.server.remove_device_node("/dev/gdrdrv")
    assert list(dra.slices()) == ["fake-node"]


async def test_it_offers_nothing_beside_a_device_plugin_and_lets_its_pods_end(dra):
    await dra.kubelet.admit("job")
    claim = dra.claim("late", "gpu-1")
    async with rival_at(dra.kubelet.socket.with_name("nvidia-gpu.sock")):
        assert "another device plugin" in str(await problems(dra))
        assert dra.slices() == {}
        assert "another device plugin" in (await dra.prepare(claim))[0]
        await dra.kubelet.end("job")
    assert await problems(dra) == {}
    assert len(dra.listed()) == 2


async def test_it_leaves_the_socket_and_the_slices_to_another_driver(dra):
    before = dra.slices()
    async with rival_at(dra.socket.with_name("any-name.sock")):
        assert "any-name.sock" in str(await problems(dra))
        await until(lambda: not dra.socket.exists())
        await dra.server.inject_xid(0, 48)
        assert dra.slices() == before
    assert await problems(dra) == {}
    assert list(dra.listed()) == ["gpu-1"]


async def test_the_device_plugin_offers_nothing_beside_a_dra_driver(device_server, device_kubelet):
    async with rival_at(inside(device_server).running.settings.registry_folder / "any-name.sock"):
        await until(lambda: not device_kubelet.allocatable())
    await device_kubelet.wait_for_allocatable(len(device_server.gpus))


@pytest.mark.parametrize("version", ["v1", "v1alpha1"])
async def test_the_health_stream_tells_of_a_fault_at_once(dra, version):
    async with dial(dra.socket) as channel:
        call = channel.unary_stream(f"/{version}.DRAResourceHealth/NodeWatchResources")(b"")

        async def healths():
            return [each.health for each in wire.HealthList.FromString(await call.read()).devices]

        async def has_heard():
            return await healths() == [1, 2]

        assert await healths() == [1, 1]
        await dra.server.inject_xid(1, 48)
        await until(has_heard)


def test_compute_instances_of_one_gpu_instance_have_names_of_their_own():
    twins = [MigDevice(profile="1c.3g.20gb", profile_id=9, compute_instance_id=id) for id in range(2)]
    assert [device_name(Hardware(), each) for each in twins] == [f"gpu-0-mig-1c3g20gb-9-0-ci{id}" for id in range(2)]


async def test_a_new_kubelet_that_does_not_register_us_is_noticed(dra, monkeypatch):
    monkeypatch.setattr(dra.kubelet, "register_drivers", lambda: asyncio.sleep(0))
    await dra.kubelet.stop()
    await dra.kubelet.start()
    assert "has not registered" in inside(dra.server).running.problems()["kubelet"]


def test_the_fake_command_never_takes_the_current_cluster():
    assert "name the one to use with --kubeconfig" in refusal(run("device-fake-server", "--dra"))


def test_it_costs_no_import_when_it_is_off():
    code = "import sys, deviceapi_server.app.startup; print(sys.modules.keys() & {'aiohttp', 'kubernetes', 'yaml'})"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
