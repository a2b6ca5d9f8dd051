"""Repair of a GPU whose DRA claim other pods can join."""

import pytest

from deviceapi_agent._reporting.shared_claims import DEALLOCATION_SECONDS
from deviceapi_agent._sources.taints import taint_value
from deviceapi_fake._cluster_store import Key

pytestmark = pytest.mark.repair("--dra")

CLAIM = Key("resourceclaims", "default", "first-main")
BLOCKING_BUDGET = {"metadata": {"name": "all"}, "spec": {"selector": {}, "maxUnavailable": 0}}


def taint(cluster):
    return taint_value(cluster.store.get(Key("nodes", "", "node-0")))


@pytest.fixture
async def shared_claim(cluster, kubelet, uuid, monkeypatch):
    """The pod `first` has a claim that it does not own, and that outlives it."""
    create, delete = cluster.store.create, cluster.store.delete

    def create_unowned(key, document):
        if key == CLAIM:
            del document["metadata"]["ownerReferences"]
        return create(key, document)

    monkeypatch.setattr(cluster.store, "create", create_unowned)
    monkeypatch.setattr(cluster.store, "delete", lambda key: key == CLAIM or delete(key))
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


async def test_the_taint_ends_though_the_claim_is_never_freed(cluster, node, uuid, shared_claim):
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30 + DEALLOCATION_SECONDS)
    assert cluster.resets() == [uuid]
    assert taint(cluster) == ""


async def test_the_taint_ends_when_the_drain_times_out(cluster, node, uuid, shared_claim):
    cluster.store.create(Key("poddisruptionbudgets", "default", "all"), BLOCKING_BUDGET)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert taint(cluster) == "DrainingSharedClaim"
    await cluster.let_pass(cluster.policy.drain_timeout, step=300)
    assert (await cluster.step()).reason == "NeedsPerson"
    assert taint(cluster) == ""


async def test_a_pods_own_claim_needs_no_taint(cluster, node, uuid):
    await cluster.admit("first", uuid)
    seen = set()
    cluster.store.on_change.append(lambda _: seen.add(taint(cluster)))
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(30)
    assert cluster.resets() == [uuid]
    assert "DrainingSharedClaim" not in seen
