"""Repair under DRA: of a GPU whose claim other pods can join, and around a driver upgrade."""

import pytest

from deviceapi_agent._repair.shared_claims import LINGER_SECONDS
from deviceapi_agent._sources.taints import taint_value
from deviceapi_fake._cluster_store import Key
from deviceapi_server.driver.interface import DriverError
from tests.support.helpers import inside
from tests.support.repair_cluster import BURN_IN

pytestmark = [pytest.mark.slow, pytest.mark.repair("--dra")]

CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
CLAIM = Key("resourceclaims", "default", "first-main")
BLOCKING_BUDGET = {"metadata": {"name": "all"}, "spec": {"selector": {}, "maxUnavailable": 0}}


def taint(cluster):
    return taint_value(cluster.store.get(Key("nodes", "", "node-0")))


@pytest.fixture
def unowned_claims(cluster, monkeypatch):
    """The pod `first` does not own the claims in this list, and they outlive it."""
    keys = [CLAIM]
    create, delete = cluster.store.create, cluster.store.delete

    def create_unowned(key, document):
        if key in keys:
            del document["metadata"]["ownerReferences"]
        return create(key, document)

    monkeypatch.setattr(cluster.store, "create", create_unowned)
    monkeypatch.setattr(cluster.store, "delete", lambda key: key in keys or delete(key))
    return keys


@pytest.fixture
async def shared_claim(cluster, kubelet, uuid, unowned_claims):
    await cluster.admit("first", uuid)
    await cluster.let_pass(6)


async def test_the_node_takes_no_pods_from_before_the_first_eviction_until_the_claim_is_freed(
    cluster, node, uuid, shared_claim
):
    taints_at_evictions = []
    cluster.store.on_change.append(
        lambda change: change.key.plural == "pods" and taints_at_evictions.append(taint(cluster))
    )
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert cluster.evicted == ["first"]
    assert set(taints_at_evictions) == {"DrainingSharedClaim"}
    assert cluster.resets() == [uuid]
    assert taint(cluster) == "DrainingSharedClaim"

    cluster.store.patch(CLAIM, {"status": {"allocation": None, "reservedFor": None}}, of_status=True)
    await cluster.let_pass(6)
    assert taint(cluster) == ""


@pytest.mark.repair("--dra", profile="a100-mig", gpus=1)
async def test_a_pod_that_also_has_its_own_claim_waits_for_the_taint(
    cluster, node, kubelet, gpus, uuid, unowned_claims
):
    shared, own, *_ = (await gpus.get(uuid)).status.hardware.mig_devices
    await cluster.admit("first", shared.uuid, resource=f"nvidia.com/mig-{shared.profile}")
    await kubelet.admit("first", {f"nvidia.com/mig-{own.profile}": 1}, container="second")
    await cluster.let_pass(6)
    taints_at_evictions = []
    cluster.store.on_change.append(
        lambda change: change.key.plural == "pods" and taints_at_evictions.append(taint(cluster))
    )
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert set(taints_at_evictions) == {"DrainingSharedClaim"}
    assert cluster.evicted == ["first"]


@pytest.mark.repair("--dra", profile="a100-mig", gpus=1)
@pytest.mark.parametrize("order", [1, -1])
async def test_the_taint_lasts_until_both_of_a_pods_shared_claims_are_freed(
    cluster, node, kubelet, gpus, uuid, unowned_claims, order
):
    unowned_claims.append(Key("resourceclaims", "default", "first-second"))
    one, other, *_ = (await gpus.get(uuid)).status.hardware.mig_devices
    await cluster.admit("first", one.uuid, resource=f"nvidia.com/mig-{one.profile}")
    await kubelet.admit("first", {f"nvidia.com/mig-{other.profile}": 1}, container="second")
    await cluster.let_pass(6)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    for claim in unowned_claims[::order]:
        assert taint(cluster) == "DrainingSharedClaim"
        cluster.store.patch(claim, {"status": {"allocation": None, "reservedFor": None}}, of_status=True)
        await cluster.let_pass(6)
    assert taint(cluster) == ""


async def test_the_taint_outlasts_the_claims_allocation_while_the_kubelet_has_it_prepared(
    cluster, node, uuid, shared_claim
):
    cluster.hung_pods.add("first")
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(24)
    seen = set()
    cluster.store.on_change.append(lambda _: seen.add(taint(cluster)))
    cluster.store.patch(CLAIM, {"status": {"allocation": None, "reservedFor": None}}, of_status=True)
    await cluster.let_pass(12)
    assert seen == {"DrainingSharedClaim"}


async def test_the_taint_ends_though_the_claim_is_never_freed(cluster, node, uuid, shared_claim):
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30 + LINGER_SECONDS)
    assert cluster.resets() == [uuid]
    assert taint(cluster) == ""


async def test_an_eviction_that_a_budget_refuses_does_not_close_the_node(cluster, node, uuid, shared_claim):
    cluster.store.create(Key("poddisruptionbudgets", "default", "all"), BLOCKING_BUDGET)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert "cannot be evicted" in (await cluster.step()).message
    assert taint(cluster) == ""


async def test_a_killed_agents_successor_keeps_the_taint(cluster, node, uuid, shared_claim):
    cluster.hung_pods.add("first")
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(24)
    seen = set()
    cluster.store.on_change.append(lambda _: seen.add(taint(cluster)))
    await cluster.stop_agent("node-0", gracefully=False)
    await cluster.start_agent("node-0")
    await cluster.let_pass(30)
    assert seen == {"DrainingSharedClaim"}


async def test_a_driver_upgrade_puts_off_a_reset_calls_a_person_in_time_and_causes_no_reboot(
    cluster, node, uuid, monkeypatch
):
    def no_driver():
        raise DriverError("NVML cannot start: Driver Not Loaded")

    cluster.label_node({CLIENT_LABEL: "paused-for-driver-upgrade"})
    await cluster.settle()
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(2 * cluster.policy.drain_timeout, step=600)
    assert "the driver is being upgraded" in (await cluster.step()).message
    assert (await cluster.step()).reason == "NeedsPerson"
    with monkeypatch.context() as patch:
        patch.setattr(inside(node).node, "wait_until_responsive", no_driver)
        cluster.label_node({CLIENT_LABEL: "true"})
        await cluster.let_pass(120, step=30)
        assert cluster.resets() == []
    await cluster.let_pass(120, step=15)
    assert cluster.resets() == [uuid]
    assert not cluster.sentinel().exists()


@pytest.mark.repair("--dra", burn_in_command=BURN_IN)
async def test_a_driver_upgrade_stops_a_running_burn_in(cluster, node, uuid):
    cluster.plan = lambda kind, _: (600 if kind == BURN_IN else 0, 0)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(18)
    assert (await cluster.gpu()).status.running_burn_in
    cluster.label_node({CLIENT_LABEL: "paused-for-driver-upgrade"})
    await cluster.let_pass(18)
    assert cluster.runs[-1].ends <= cluster.clock.monotonic()


async def test_a_pods_own_claim_needs_no_taint(cluster, node, uuid):
    await cluster.admit("first", uuid)
    seen = set()
    cluster.store.on_change.append(lambda _: seen.add(taint(cluster)))
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert cluster.resets() == [uuid]
    assert "DrainingSharedClaim" not in seen
