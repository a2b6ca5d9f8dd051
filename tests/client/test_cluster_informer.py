import json

import pytest
from aiohttp import web

from deviceapi import errors
from deviceapi_client.cluster import ClusterInformer
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import create_in_cluster, until

pytestmark = pytest.mark.usefixtures("loop_errors")


@pytest.mark.parametrize(("status", "error"), [(401, errors.Forbidden), (403, errors.Forbidden), (404, errors.Invalid)])
async def test_a_refusal_of_the_first_list_fails_the_block(cluster_api, core, status, error):
    cluster_api.failing_with = status

    async def run():
        async with ClusterInformer(core.list_node) as nodes:
            await nodes.wait_for_sync()

    with pytest.raises(error, match=f"the fake cluster answers {status}"):
        await run()


async def test_a_cluster_that_times_out_is_named_as_the_cause(cluster_api, core):
    cluster_api.failing_with = 504
    async with ClusterInformer(core.list_node) as nodes:
        await until(lambda: nodes.statistics().problem)
        with pytest.raises(errors.DeadlineExceeded, match="504"):
            await nodes.wait_for_sync(0)


@pytest.mark.parametrize(
    "answer",
    ["", "Too many requests", '{"message": "Bad Gateway"}', json.dumps({"type": "ERROR", "object": {"code": 500}})],
    ids=["silence, as after a restore", "text", "a gateway's JSON", "an error with no reason"],
)
async def test_whatever_a_watch_answers_the_cache_catches_up(cluster_api, core, monkeypatch, answer):
    async def answer_a_watch(*_):
        return web.Response(text=answer)

    monkeypatch.setattr(cluster_api, "_watch", answer_a_watch)
    async with ClusterInformer(core.list_node) as nodes:
        await nodes.wait_for_sync()
        create_in_cluster(cluster_api, Key("nodes", "", "new"), {"uid": "u1"})
        assert (await until(lambda: nodes.lister.get("new"))).metadata.uid == "u1"


async def test_a_bare_name_is_looked_up_in_the_namespace_that_is_listed(cluster_api, core):
    create_in_cluster(cluster_api, Key("pods", "ml", "trainer"))
    async with ClusterInformer(core.list_namespaced_pod, "ml") as pods:
        await pods.wait_for_sync()
        assert pods.lister.get("trainer").metadata.namespace == "ml"
