"""Writes that controllers make through the `kubernetes` package, on the fake and on a real API server."""

import pytest
from kubernetes.aio.client import ApiException, CoreV1Api

from deviceapi_client.cluster import connect
from tests.support.helpers import until


@pytest.fixture
async def core(cluster):
    async with connect(cluster.kubeconfig) as api:
        yield CoreV1Api(api)


async def test_a_patch_of_one_condition_keeps_the_others(core):
    async def types():
        status = (await core.read_node("node-0")).status
        return sorted(condition.type for condition in (status and status.conditions) or ())

    before = await until(types)
    await core.patch_node_status("node-0", {"status": {"conditions": [{"type": "Mine", "status": "True"}]}})
    assert await types() == sorted([*before, "Mine"])
    await core.patch_node_status("node-0", {"status": {"conditions": [{"type": "Mine", "$patch": "delete"}]}})
    assert await types() == before


async def test_a_dry_run_changes_nothing(core):
    await core.patch_node("node-0", {"metadata": {"labels": {"pool": "a"}}}, dry_run="All")
    await core.delete_node("node-0", dry_run="All")
    assert "pool" not in ((await core.read_node("node-0")).metadata.labels or {})


async def test_a_label_with_a_space_is_refused(core):
    with pytest.raises(ApiException) as refusal:
        await core.patch_node("node-0", {"metadata": {"labels": {"product": "NVIDIA H100"}}})
    assert refusal.value.status == 422
