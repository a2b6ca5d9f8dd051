"""A GPU is judged only on fresh vitals, and returns only once it has registered with its fabric."""

import pytest

from deviceapi_fake._cluster_store import Key
from deviceapi_server.driver.session import DriverSession
from tests.support.helpers import inside, unhealthy
from tests.support.repair_cluster import BURN_IN


async def verdicts(gpus, uuid):
    return [each.reason for each in await gpus.events(uuid) if each.reason in ("Repaired", "RepairFailed")]


def holds_a_slot(cluster):
    return "holderIdentity" in cluster.store.get(Key("leases", "gpus", "gpu-repair-0"))["spec"]


async def reset_off_the_fabric(cluster, node, uuid, state="InProgress"):
    cluster.plan = lambda kind, _: (5 if kind == "reset" else 0, 0)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    inside(node).node.set_vitals(uuid, {"fabric_state": state})
    await cluster.let_pass(6)


async def test_a_reset_is_not_judged_by_the_vitals_from_before_it(cluster, node, gpus, uuid, monkeypatch):
    cluster.plan = lambda *_: (5, 0)
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.settle()
    with monkeypatch.context() as unread:
        unread.setattr(DriverSession, "while_open", lambda *_: None)
        await cluster.let_pass(6)
        await node.restart()
        await cluster.let_pass(6)
        assert (await cluster.gpu()).status.vitals_outdated
        assert "has not given its vitals" in (await cluster.step()).message
        assert await verdicts(gpus, uuid) == []
    await cluster.let_pass(6)
    assert await verdicts(gpus, uuid) == ["Repaired"]
    assert cluster.resets() == [uuid]


@pytest.mark.repair(max_attempts=1)
async def test_a_reset_has_failed_if_fresh_vitals_show_the_same_warning(cluster, node, gpus, uuid):
    cluster.incurable.add(uuid)
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(6)
    assert await verdicts(gpus, uuid) == ["RepairFailed"]


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_the_burn_in_and_the_return_wait_for_the_fabric(cluster, node, kubelet, gpus, uuid):
    await reset_off_the_fabric(cluster, node, uuid)
    assert (await cluster.step()).reason == "Recovering"
    assert [run.kind for run in cluster.runs] == ["reset"]
    assert unhealthy(kubelet) == [uuid]
    assert holds_a_slot(cluster)

    await node.set_vitals(uuid, fabric_state="Completed")
    await cluster.settle()
    assert [run.kind for run in cluster.runs] == ["reset", BURN_IN]
    assert await verdicts(gpus, uuid) == ["Repaired"]
    assert unhealthy(kubelet) == []


async def test_the_wait_for_the_fabric_ends_on_time_through_a_restart_and_the_gpu_may_still_return(
    cluster, node, kubelet, gpus, uuid
):
    await reset_off_the_fabric(cluster, node, uuid)
    await cluster.let_pass(200, step=200)
    await cluster.restart_agent()
    await cluster.let_pass(110, step=110)
    assert (await cluster.step()).reason == "NeedsPerson"
    assert "see Fabric Manager" in (await cluster.step()).message
    assert not holds_a_slot(cluster)

    await node.set_vitals(uuid, fabric_state="Completed")
    await cluster.let_pass(70, step=70)
    assert await verdicts(gpus, uuid) == ["Repaired"]
    assert unhealthy(kubelet) == []


async def test_a_reset_after_which_the_fabric_refuses_the_gpu_has_failed(cluster, node, gpus, uuid):
    await reset_off_the_fabric(cluster, node, uuid, "Failed")
    assert await verdicts(gpus, uuid) == ["RepairFailed"]


async def test_a_rebooted_gpu_waits_for_the_fabric_too(cluster, node, gpus, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    assert cluster.sentinel().exists()
    inside(node).node.set_vitals(uuid, {"fabric_state": "NotStarted"})
    await node.reboot()
    await cluster.let_pass(6)
    assert (await cluster.step()).reason == "Recovering"
    assert not holds_a_slot(cluster)

    await node.set_vitals(uuid, fabric_state="Completed")
    await cluster.settle()
    assert await verdicts(gpus, uuid) == ["Repaired"]


@pytest.mark.parametrize(
    "vitals",
    [{"fabric_state": None}, {"fabric_state": "NotStarted", "fabric_on_demand": True}],
    ids=["none", "on demand"],
)
async def test_a_gpu_that_needs_no_registration_does_not_wait(cluster, node, gpus, uuid, vitals):
    await node.set_vitals(uuid, **vitals)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    assert await verdicts(gpus, uuid) == ["Repaired"]
