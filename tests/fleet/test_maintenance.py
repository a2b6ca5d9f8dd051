"""Conditions on the GpuNode, and what the fleet sees of network ports."""

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.health import Health, Scope, findings, health_of
from tests.support.commands import call_ctl
from tests.support.helpers import condition, ready, statistic, unhealthy, until


@pytest.fixture
def ctl(cluster):
    async def ctl(*arguments, code=0):
        done = await call_ctl("--cluster", *arguments, KUBECONFIG=cluster.kubeconfig)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return ctl


async def test_a_cordon_from_afar_holds_the_whole_node_until_it_is_lifted(ctl, node, local, uuid):
    assert "give --node too" in await ctl("cordon", "--all", code=2)
    async with node.kubelet() as kubelet:
        await ctl("cordon", uuid, "--reason=fan")
        assert "gpunode/node-0 cordoned" in await ctl("--node=node-0", "cordon", "--all", "--reason=new cables")
        await node.restart()
        assert unhealthy(kubelet) == node.gpus
        (finding,) = findings(await local.get(node.gpus[1]))
        assert (finding.scope, finding.message, finding.affects_running_pods) == (Scope.NODE, "new cables", False)
        assert statistic(node, "node_cordoned", "node-0") == 1

        assert "keep a cordon of their own: 0" in await ctl("--node=node-0", "uncordon", "--all")
        await node.settle()
        assert unhealthy(kubelet) == [uuid]
        assert statistic(node, "node_cordoned", "node-0") == 0


async def test_a_monitors_condition_on_the_node_is_a_fault_of_each_gpu(ctl, fleet, gpus, local, uuid):
    nodes = fleet.device_v1alpha1.gpu_nodes
    leak = condition("CoolingReady", False, reason="Leak", recommended_action="CONTACT_SUPPORT")
    assert health_of(await nodes.set_condition("node-0", leak)) is Health.UNHEALTHY
    gpu = await local.get(uuid)
    assert (ready(gpu).status, gpu.status.recommended_action) == ("False", "CONTACT_SUPPORT")
    assert [each.affects_running_pods for each in findings(gpu)] == [True]
    assert (await ctl("doctor", code=1)).count("Leak") == 1

    assert "cleared of CoolingReady" in await ctl("--node=node-0", "clear", "--all", "--condition=CoolingReady")
    assert findings(await local.get(uuid)) == []
    for type in ("Ready", "device.nvidia.com/DriverReady"):
        with pytest.raises(errors.Invalid, match="belong to the server"):
            await nodes.set_condition("node-0", condition(type, True))


@pytest.mark.parametrize("cluster", ["fake"], indirect=True)
async def test_a_condition_of_the_node_expires_as_a_gpus_does(cluster, node, local, uuid):
    async with node.clientset() as clientset:
        nodes = clientset.device_v1alpha1.gpu_nodes
        await nodes.set_condition("node-0", condition("PowerReady", True), expires_after=30)
        cluster.clock.advance(31)
        await cluster.settle()
        assert find_condition(await nodes.get("node-0"), "PowerReady").status == "Unknown"
        assert health_of(await local.get(uuid)) is Health.UNKNOWN


async def test_the_fleet_shows_a_bad_port_and_selects_what_it_degrades(ctl, cluster, fleet, node, uuid):
    api = fleet.device_v1alpha1
    await node.set_nic("mlx5_0", state="Down")
    await api.gpus.wait_for(uuid, condition="device.nvidia.com/Degraded", timeout=30)
    await api.gpu_nodes.wait_for("node-0", lambda node: node.status.health == "degraded", timeout=30)
    await until(lambda: ctl("get", "nics", "--degraded", "--no-headers"))
    for client, name in ((api.gpus, f"node-0.{uuid.lower()}"), (api.gpu_nodes, "node-0")):
        (found,) = (await client.list(field_selector="status.summary.health=degraded")).items
        assert found.metadata.name == name
    for kind in ("nics", "gpus", "gpunodes"):
        (row,) = (await ctl("get", kind, "--degraded", "--no-headers")).splitlines()
        assert row.startswith("node-0")
