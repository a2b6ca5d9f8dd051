"""device-controller and users' mirrored kinds."""

import contextlib
import importlib
import shutil
from pathlib import Path

import pytest

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_controller._manager import build_manager
from deviceapi_controller._marker import GRACE_SECONDS
from deviceapi_controller._marks import mark_of_mirror
from deviceapi_deploy import _controller
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Refusal
from tests.support.commands import call
from tests.support.helpers import condition, until
from tests.support.real_cluster import ACCOUNT, NAMESPACE, RealCluster, is_forbidden, works

PARCELS = "/apis/post.example/v1/parcels"
DEPOTS = "/apis/post.example/v1/depots"


@pytest.fixture
def mail(folder, monkeypatch):
    """The generated package, which is in `folder` beside its descriptors."""
    shutil.copy(Path(__file__).with_name("parcel.proto"), folder)
    done = call("device-codegen", "parcel.proto", "--out=mail", f"--agent={NAMESPACE}/{ACCOUNT}", cwd=folder)
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("mail")


async def create_one_of_each(cluster, mail):
    status = mail.ParcelStatus(conditions=[condition("Ready", True), condition("Paid", True)], claims=["a"])
    async with cluster.nodes["node-0"].clientset() as node:
        await node.resource(mail.Parcel, "team-a").create(mail.Parcel(metadata=ObjectMeta(name="one"), status=status))
        await node.resource(mail.Depot).create(mail.Depot(metadata=ObjectMeta(name="north")))


async def test_a_kind_is_marked_once_its_lease_leaves_it_out_and_a_refused_one_holds_up_no_other(
    mail, folder, monkeypatch, caplog, loop_errors
):
    async with FakeCluster(f"--kind-descriptors={folder}/mail", nodes=1, gpus=1) as cluster, build_manager("gpus"):
        store = cluster._api.store  # noqa: SLF001
        patch = store.patch
        refused = set()

        def refusing(key, *arguments, **options):
            if (options.get("manager", "").partition(" ")[0], key.plural.partition(".")[0]) in refused:
                raise Refusal(403, "Forbidden", "it has no right to that")
            return patch(key, *arguments, **options)

        async def unknown_after(seconds):
            await cluster.settle()
            cluster.clock.advance(seconds)
            await cluster.settle()
            summaries = {key.plural: each.get("status", {}).get("summary", {}) for key, each in store.objects.items()}
            return {plural.partition(".")[0] for plural in summaries if summaries[plural].get("ready") == "Unknown"}

        monkeypatch.setattr(store, "patch", refusing)
        await create_one_of_each(cluster, mail)
        assert await unknown_after(GRACE_SECONDS) == set()

        refused.add(("device-agent", "parcels"))
        async with cluster.nodes["node-0"].clientset() as node:
            await node.resource(mail.Parcel, "team-a").set_condition("one", condition("Ready", False))
        assert await unknown_after(GRACE_SECONDS) == {"parcels"}

        refused.add(("device-controller", "gpus"))
        await cluster.stop_agent("node-0")
        assert await unknown_after(GRACE_SECONDS) == {"parcels", "depots", "nics", "gpunodes"}
        assert caplog.text.count("Cannot mark a silent node's Gpu, and will try again: it has no right") == 1

        refused.clear()
        assert await unknown_after(150) == {"parcels", "depots", "nics", "gpunodes", "gpus"}
        await cluster.start_agent("node-0")
        assert await unknown_after(0) == set()


@pytest.mark.e2e
@pytest.mark.timeout(300)
async def test_the_generated_rights_let_it_turn_them_unknown_and_no_more(mail, folder, real_api_server):
    cluster = RealCluster(real_api_server, f"--kind-descriptors={folder}/mail", nodes=1, gpus=1)
    await cluster.kubectl("apply", "--server-side", "-f", folder / "mail/mail.cluster.yaml")
    await cluster.kubectl("wait", "--for=condition=Established", "crd/parcels.post.example", "crd/depots.post.example")
    await cluster.kubectl("delete", "parcels,depots", "--all")
    async with cluster, contextlib.AsyncExitStack() as stack:
        for manifest in _controller.rights(ACCOUNT, NAMESPACE):
            await cluster.apply(manifest)
        kubeconfig = await cluster.kubeconfig_of(f"{ACCOUNT}-controller", "controller")
        api = await stack.enter_async_context(Cluster(kubeconfig, None, "tests", Clock()))
        await create_one_of_each(cluster, mail)

        async def mirror_in(path):
            listed = await works(api.get(path))
            return listed and next((each for each in listed["items"] if "status" in each), None)

        def dry_run(mark, path="summary/ready", value="Unknown"):
            patch = [*mark.patch, {"op": "add", "path": f"/status/{path}", "value": value}]
            type = "application/json-patch+json"
            return api.request("PATCH", mark.path, patch, query={"dryRun": "All"}, content_type=type)

        of_parcel = mark_of_mirror(mail.Parcel, await until(lambda: mirror_in(PARCELS)), "node-0", api.now())
        of_depot = mark_of_mirror(mail.Depot, await until(lambda: mirror_in(DEPOTS)), "node-0", api.now())
        for mark in (of_parcel, of_depot):
            await until(lambda mark=mark: is_forbidden(dry_run(mark, value="True")))
            assert await is_forbidden(dry_run(mark, "summary/leaseNamespace", "elsewhere"))
            await dry_run(mark)
        for path, value in (("conditions/0/status", "True"), ("conditions/1/status", "False"), ("claims", ["b"])):
            assert await is_forbidden(dry_run(of_parcel, path, value)), path
        assert await is_forbidden(dry_run(of_parcel, "conditions", []))
