"""Kinds marked +genclient:mirrored, from the generator to a cluster's readers."""

import importlib
import json
import math
import re
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.conditions import find_condition
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import DEFINITIONS_PATH
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_agent._reporting import kind_mirrors
from deviceapi_agent._sources import error_log
from deviceapi_client import InformerFactory, Manager, ObjectKey
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Refusal
from tests.support.commands import call, call_ctl
from tests.support.helpers import condition, ready, summary, take, until
from tests.support.real_cluster import ACCOUNT, NAMESPACE, RealCluster, works

pytestmark = pytest.mark.slow

PARCELS = "/apis/post.example/v1/parcels"
only_fake = pytest.mark.parametrize("cluster", ["fake"], indirect=True)
only_real = pytest.mark.parametrize("cluster", [pytest.param("real", marks=pytest.mark.e2e)], indirect=True)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    shutil.copy(Path(__file__).with_name("parcel.proto"), project)
    done = call("device-codegen", "parcel.proto", "--out=post", f"--agent={NAMESPACE}/{ACCOUNT}", cwd=project)
    assert done.returncode == 0, done.stderr
    sys.path.append(str(project))
    yield project / "post"
    sys.path.remove(str(project))


@pytest.fixture
def post(package):
    return importlib.import_module("post")


@pytest.fixture
def descriptors(package, folder):
    return Path(shutil.copy(package / "post.kinds.json", folder))


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.e2e)])
async def cluster(request, package, descriptors, loop_errors):
    flag = f"--kind-descriptors={descriptors.parent}"
    if request.param == "fake":
        async with FakeCluster(flag, gpus=1) as cluster:
            yield cluster
        return
    cluster = RealCluster(request.getfixturevalue("real_api_server"), flag, gpus=1)
    await install(cluster, package / "post.cluster.yaml")
    await cluster.kubectl("delete", "parcels,depots", "--all")
    async with cluster:
        yield cluster


async def install(cluster, file):
    await cluster.kubectl("apply", "--server-side", "-f", file)
    await cluster.kubectl("wait", "--for=condition=Established", "crd/parcels.post.example", "crd/depots.post.example")


@pytest.fixture
async def on_node(node):
    async with node.clientset() as clientset:
        yield clientset


@pytest.fixture
def mine(post, on_node):
    return on_node.resource(post.Parcel, "team-a")


@pytest.fixture
def parcels(post, fleet):
    return fleet.resource(post.Parcel, "team-a")


@pytest.fixture
def send(post, mine, parcels):
    async def send(name, **spec):
        """Creates a Ready parcel on node-0, and returns it once the cluster says the same."""
        status = post.ParcelStatus(conditions=[condition("Ready", True)])
        await mine.create(post.Parcel(metadata=ObjectMeta(name=name), spec=post.ParcelSpec(**spec), status=status))
        return await parcels.wait_for(f"node-0.{name}", condition="Ready", timeout=60)

    return send


def names(objects):
    return [obj.metadata.name for obj in objects]


async def failing_check(fleet, type):
    found = find_condition(await fleet.device_v1alpha1.gpu_nodes.get("node-0"), f"device.nvidia.com/{type}")
    return found.message if found else ""


async def pass_time(cluster, *steps):
    for seconds in steps:
        cluster.clock.advance(seconds)
        await cluster.settle()


def store_of(cluster):
    return cluster._api.store  # noqa: SLF001


async def test_every_value_arrives_and_changes_and_deletions_follow(post, mine, parcels, send):
    await send(
        "one",
        note="größe",
        speeds=[post.Speed.FAST, post.Speed(7)],
        weights=[1.0, 0.1, -math.inf, 1.2345678901234567e20],
        number=2**64 - 1,
        seal=b"\xff",
        boxes={-5: post.Box(inner=post.Box(inner=post.Box(tilt=-1)), tilt=2), 1: post.Box()},
        wait=timedelta(seconds=1.5),
        price=0.1,
    )
    own = await mine.get("one")
    assert (await parcels.get("node-0.one")).spec == own.spec
    own.spec = post.ParcelSpec(boxes={-5: post.Box()})
    own.metadata.labels["pool"] = "a"
    own = await mine.update(own)
    own.status.seen["then"] = datetime(1960, 1, 1, 0, 0, 0, 500, tzinfo=UTC)
    own.status.claims.append("a")
    own = await mine.update_status(own)
    mirrored = await parcels.wait_for("node-0.one", lambda parcel: parcel.status == own.status, timeout=30)
    assert mirrored.spec == own.spec
    assert mirrored.key == ObjectKey("node-0.one", "team-a")
    assert mirrored.metadata.generation == own.metadata.generation == 2
    assert mirrored.metadata.creation_timestamp == own.metadata.creation_timestamp

    async with parcels.watch(label_selector="pool=a") as events:
        assert summary(await take(events, 1)) == [("ADDED", "node-0.one")]
        await mine.delete("one")
        assert [event.type for event in await take(events, 1)] == ["DELETED"]


async def test_names_that_kubernetes_refuses_and_namespaces_that_it_lacks_stay_apart(post, fleet, on_node, parcels):
    keys = [ObjectKey(name, "team-a") for name in ("a-b", "a_b", "A-B", "a.b", "_", "x" * 253)] + [ObjectKey("a-b")]
    for key in keys:
        await on_node.resource(post.Parcel).create(post.Parcel(metadata=ObjectMeta(**key._asdict())))
    async with InformerFactory(fleet) as informers:
        lister = informers.informer_for(post.Parcel, field_selector="spec.nodeName=node-0").lister
        await informers.wait_for_sync()
        await until(lambda: len(lister.list()) == len(keys))
        found = lister.list()
    assert {(each.metadata.annotations["device.nvidia.com/name"], each.metadata.namespace) for each in found} == set(
        keys
    )
    for parcel in found:
        assert (await fleet.resource(post.Parcel).get(parcel.key)).metadata.uid == parcel.metadata.uid
    assert re.fullmatch(r"node-0\.a-b-[0-9a-f]{8}", (await parcels.get("node-0.a_b")).metadata.name)
    assert names((await fleet.resource(post.Parcel, "default").list()).items) == ["node-0.a-b"]
    with pytest.raises(errors.NotFound, match=r"its name is NODE\.a-b"):
        await parcels.get("a-b")


async def test_a_silent_nodes_objects_are_unknown_with_or_without_conditions(post, cluster, fleet, on_node, send):
    await send("one")
    await on_node.resource(post.Depot).create(post.Depot(metadata=ObjectMeta(name="north")))
    async with InformerFactory(fleet) as informers:
        parcels, depots = (
            informers.informer_for(kind, field_selector="status.summary.ready=Unknown").lister
            for kind in (post.Parcel, post.Depot)
        )
        await fleet.resource(post.Depot).wait_for("node-0.north", timeout=30)
        await informers.wait_for_sync()
        await cluster.stop_agent("node-0")
        await until(lambda: parcels.list() and depots.list())
        assert ready(parcels.list()[0]).reason == "NodeSilent"
        assert "node-0 is silent" in depots.list()[0].metadata.annotations["device.nvidia.com/unknown"]
        await cluster.start_agent("node-0")
        await until(lambda: not (parcels.list() or depots.list()))


@only_fake
async def test_a_dead_server_makes_them_unknown_even_to_kubectl(post, cluster, fleet, node, on_node, parcels, send):
    await send("one")
    await on_node.resource(post.Depot).create(post.Depot(metadata=ObjectMeta(name="north")))
    await cluster.settle()
    await node.stop()
    await pass_time(cluster, 5, 20)
    mirrors = [each for key, each in store_of(cluster).objects.items() if key.plural.endswith(".post.example")]
    assert [each["status"]["summary"]["ready"] for each in mirrors] == ["Unknown"] * 2
    assert ready(await parcels.get("node-0.one")).reason == "ServerDown"
    depot = await fleet.resource(post.Depot).get("node-0.north")
    assert "does not answer" in depot.metadata.annotations["device.nvidia.com/unknown"]
    await node.start()
    await cluster.settle()
    assert ready(await parcels.get("node-0.one")).status == "True"


@only_fake
async def test_a_kind_that_the_cluster_refuses_is_unknown_and_the_gpus_are_not(
    cluster, fleet, gpus, mine, name, parcels, send, monkeypatch
):
    patch = store_of(cluster).patch

    def refusing(key, *arguments, **options):
        if key.plural == "parcels.post.example":
            raise Refusal(403, "Forbidden", "no right to parcels")
        return patch(key, *arguments, **options)

    await send("one")
    await cluster.settle()
    with monkeypatch.context() as patched:
        patched.setattr(store_of(cluster), "patch", refusing)
        patched.setattr(kind_mirrors, "BURST", 1)  # The refused write uses up the limit, which must not hide it.
        patched.setattr(kind_mirrors, "WRITES_PER_SECOND", 0)
        await mine.set_condition("one", condition("Ready", False))
        await pass_time(cluster, 0, 31, 31)
        assert ready(await parcels.get("node-0.one")).status == "Unknown"
        assert ready(await gpus.get(name)).status == "True"
        assert "cannot mirror parcels.post.example: no right" in await failing_check(fleet, "AgentReady")
    await pass_time(cluster, 31)
    assert ready(await parcels.get("node-0.one")).status == "False"
    assert await failing_check(fleet, "AgentReady") == ""


@only_fake
async def test_what_is_past_a_limit_fails_a_check_until_it_fits(post, cluster, fleet, mine, parcels, send):
    await send("first")
    cluster.clock.advance(1)
    for number in range(100):
        await mine.create(post.Parcel(metadata=ObjectMeta(name=f"a{number:02}")))
    await mine.patch("first", {"spec": {"note": "x" * 16 * 1024}})
    await cluster.settle()
    listed = names((await parcels.list()).items)
    assert len(listed) == 100
    assert "node-0.a99" not in listed
    assert ready(await parcels.get("node-0.first")).reason == "TooLarge"
    report = (await call_ctl("--cluster", "doctor", KUBECONFIG=cluster.kubeconfig)).stdout
    assert "MirrorsReady: parcels.post.example: the node has more than 100" in report
    assert "past 16 KiB are not mirrored, such as team-a/first" in report

    await mine.delete("first")
    await cluster.settle()
    assert await parcels.get("node-0.a99")
    assert await failing_check(fleet, "MirrorsReady") == ""


@only_fake
async def test_a_busy_object_is_slowed_and_its_last_state_arrives(cluster, fleet, mine, parcels, send, monkeypatch):
    await send("one")
    await cluster.settle()
    monkeypatch.setattr(kind_mirrors, "BURST", 2)
    monkeypatch.setattr(kind_mirrors, "WRITES_PER_SECOND", 0.02)
    for number in range(4):
        await mine.patch("one", {"spec": {"note": str(number)}})
        await cluster.settle()
    assert (await parcels.get("node-0.one")).spec.note == "1"
    assert "their mirrors lag" in await failing_check(fleet, "MirrorsReady")
    await pass_time(cluster, 120)
    assert (await parcels.get("node-0.one")).spec.note == "3"
    assert await failing_check(fleet, "MirrorsReady") == ""


@only_fake
async def test_an_object_may_come_and_go_and_one_at_rest_costs_no_write(cluster, mine, send):
    for _ in range(5):
        await send("one")
        await mine.delete("one")
        await cluster.settle()
    await send("one")
    await cluster.settle()
    version = store_of(cluster).version
    await cluster.stop_agent("node-0", gracefully=False)
    await cluster.start_agent("node-0")
    await pass_time(cluster, 0, 20)
    assert {change.key.plural for change in store_of(cluster).since(version)} <= {"leases"}


@only_fake
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_removed_kinds_mirrors_go_and_come_back_with_it(cluster, descriptors, parcels, send, restarts):
    await send("one")
    await cluster.settle()
    if restarts:
        await cluster.stop_agent("node-0")
    hidden = descriptors.rename(descriptors.with_suffix(".off"))
    await cluster.settle()
    if restarts:
        await cluster.start_agent("node-0")
        await cluster.settle()
    assert (await parcels.list()).items == []
    hidden.rename(descriptors)
    await cluster.settle()
    assert ready(await parcels.get("node-0.one")).status == "True"


@only_fake
async def test_a_broken_descriptor_file_deletes_no_mirror(cluster, descriptors, node, parcels, send):
    uid = (await send("one")).metadata.uid
    content = descriptors.read_text()
    descriptors.write_text("{broken")
    await node.restart()
    await pass_time(cluster, 0, 11)
    (mirror,) = store_of(cluster).all_of("parcels.post.example", "").values()
    assert mirror["status"]["summary"]["ready"] == "Unknown"
    await cluster.stop_agent("node-0")
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert ready(await parcels.get("node-0.one")).status == "Unknown"
    descriptors.write_text(content)
    await pass_time(cluster, 0, 11)
    mended = await parcels.get("node-0.one")
    assert ready(mended).status == "True"
    assert mended.metadata.uid == uid


async def test_the_fake_cluster_lacks_a_kind_that_no_node_serves(post):
    async with FakeCluster(nodes=1, gpus=1) as cluster, cluster.clientset() as clientset:
        with pytest.raises(errors.Unavailable, match=r"the cluster has no parcels\.post\.example"):
            await clientset.resource(post.Parcel).list()


async def test_the_fake_cluster_keeps_kinds_of_one_name_in_two_groups_apart(cluster_api):
    async with Cluster(cluster_api.kubeconfig, None, "tests", Clock()) as api:
        await api.request("POST", DEFINITIONS_PATH, {"metadata": {"name": "nodes.post.example"}})
        await api.request("POST", "/apis/post.example/v1/nodes", {"metadata": {"name": "a"}})
        assert len((await api.get("/apis/post.example/v1/nodes"))["items"]) == 1
        assert (await api.get("/api/v1/nodes"))["items"] == []


async def test_a_fleet_reconciler_gets_the_objects_of_a_package_that_is_served_with_kind(post):
    manager = Manager("tester", cluster=True)
    seen = set()

    @manager.reconciler(post.Parcel, namespace="team-a")
    async def note(parcel):
        seen.add((parcel.metadata.name, parcel.spec.note))

    async with FakeCluster("--kind=post", gpus=1) as cluster, manager:
        for name, node in cluster.nodes.items():
            async with node.clientset() as clientset:
                for namespace in ("team-a", "team-b"):
                    parcel = post.Parcel(metadata=ObjectMeta(name="one"), spec=post.ParcelSpec(note=namespace + name))
                    await clientset.resource(post.Parcel, namespace).create(parcel)
        await cluster.settle()
        assert seen == {("node-0.one", "team-anode-0"), ("node-1.one", "team-anode-1")}
        for refused in (
            manager.clientset.resource(post.Parcel, "team-a").set_condition("node-0.one", condition("Ready", True)),
            manager.clientset.resource(post.Secret).list(),
        ):
            with pytest.raises(errors.Unimplemented, match="needs the node's own socket"):
                await refused
        assert not any(key.plural.startswith("secrets") for key in store_of(cluster).objects)


async def test_device_ctl_reads_them_with_no_generated_code(cluster, mine, send):
    async def ctl(*arguments):
        done = await call_ctl("--cluster", *arguments, KUBECONFIG=cluster.kubeconfig)
        return done.stdout + done.stderr

    name = (await send("Big_One", seal=b"a")).metadata.name
    assert (await ctl("get", "parcels", "--no-headers")).split()[:5] == ["team-a", name, "-", "-", "True"]
    assert json.loads(await ctl("get", "parcel", "Big_One", "-nteam-a", "--node=node-0", "-ojson"))["spec"] == {
        "seal": "YQ=="
    }
    assert "No parcels found" in await ctl("get", "parcels", "--node=node-1")
    assert "condition met" in await ctl("wait", "parcel", name, "-nteam-a", "--for=condition=Ready")
    assert "needs +genclient:mirrored" in await ctl("get", "secrets")
    with pytest.raises(errors.Invalid, match="only in a cluster"):
        await mine.list(field_selector="spec.nodeName=node-0")


@only_fake
async def test_device_ctl_shows_the_marked_columns_on_the_node_and_in_the_cluster(post, cluster, node, send):
    await send("one", note="wet\x1b", speeds=[post.Speed.FAST])
    in_the_cluster = await call_ctl("--cluster", "get", "parcels", KUBECONFIG=cluster.kubeconfig)
    on_the_node = await call_ctl("get", "parcels", NVIDIA_DEVICE_API_TARGET=node.target)
    for done in (in_the_cluster, on_the_node):
        headings, row = (line.split() for line in done.stdout.splitlines())
        assert headings == ["NAMESPACE", "NAME", "NOTE", "SPEEDS", "READY", "AGE"]
        assert row[2:5] == ["wet\\x1b", '["FAST"]', "True"]


@only_real
async def test_kubectl_and_the_view_role_read_them(post, cluster, mine, parcels, send):
    await send("one", note="hello")
    await send("two")
    await mine.set_condition("two", condition("Ready", False, message="it is wet"))
    await parcels.wait_for("node-0.two", condition="Ready", status="False", timeout=30)
    table = await cluster.kubectl("get", "parcels", "-owide", "--field-selector=status.summary.ready!=True")
    assert re.fullmatch(
        r"NAME +NODE +NOTE +SPEEDS +READY +REASON +NAME ON NODE\nteam-a.node-0.two +node-0 +False +it is wet +two\n",
        table,
    )
    assert await cluster.kubectl("get", "parcel", "team-a.node-0.one", "-ojsonpath={.spec.note}") == "hello"

    kubeconfig = await cluster.kubeconfig_with_role("parcels.post.example-view")

    async def lists_both():
        done = await call_ctl("--cluster", "get", "parcels", "--node=node-0", "-oname", KUBECONFIG=kubeconfig)
        return done.stdout.split() == ["parcel/node-0.one", "parcel/node-0.two"]

    await until(lists_both)


@only_real
async def test_an_agent_may_write_only_its_own_nodes_mirrors(cluster, send):
    async def refusals(kubeconfig):
        def new(name, node):
            return {
                "apiVersion": "post.example/v1",
                "kind": "Parcel",
                "metadata": {"name": name},
                "spec": {"nodeName": node},
            }

        one = f"{PARCELS}/team-a.node-0.one"
        writes = [
            ("POST", PARCELS, new("team-a.node-0.new", "node-0")),
            ("PATCH", one, {"spec": {"note": "other"}}),
            ("PATCH", f"{one}/status", {"status": {"summary": {"ready": "False"}}}),
            ("DELETE", one, None),
            ("POST", PARCELS, new("team-a.node-0.new", "node-1")),
            ("PATCH", one, {"spec": {"nodeName": "node-1"}}),
        ]
        async with Cluster(str(kubeconfig), None, "tests", Clock()) as api:
            types = {"PATCH": "application/merge-patch+json"}
            return [
                not await works(
                    api.request(*write, query={"dryRun": "All"}, content_type=types.get(write[0], "application/json"))
                )
                for write in writes
            ]

    async def all_are_refused(kubeconfig):
        return all(await refusals(kubeconfig))

    await send("one")
    await until(lambda: all_are_refused(cluster.server.folder / "node-1.kubeconfig"))  # A new policy takes a moment.
    assert await all_are_refused(await cluster.kubeconfig_of(ACCOUNT, "unbound"))
    assert await refusals(cluster.server.folder / "node-0.kubeconfig") == [False] * 4 + [True] * 2


@only_real
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["delete", "crd", "parcels.post.example"], "has no parcels.post.example; if it is a mirrored kind, apply"),
        (["delete", "clusterrolebinding", "parcels.post.example-agent"], "is forbidden"),
        (
            [
                *("patch", "crd", "parcels.post.example", "--type=json", "-p"),
                '[{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/note"}]',
            ],
            "definition of Parcel is older",
        ),
    ],
)
async def test_a_missing_definition_or_right_fails_a_check_until_it_is_applied(
    package, cluster, fleet, gpus, mine, name, parcels, send, monkeypatch, change, cause
):
    monkeypatch.setattr(error_log, "LASTING_SECONDS", 0)
    await send("one")
    await cluster.kubectl(*change)

    async def is_reported():
        note = str(Clock().monotonic())  # The API server takes a moment to apply the change.
        await mine.patch("one", {"spec": {"note": note}})
        return cause in await failing_check(fleet, "AgentReady")

    await until(is_reported, timeout=60)
    assert ready(await gpus.get(name)).status == "True"
    if change[1] != "crd" or change[0] == "patch":
        await parcels.wait_for("node-0.one", condition="Ready", status="Unknown", timeout=30)
    await cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", package / "post.cluster.yaml")
    own = await mine.get("one")
    await parcels.wait_for("node-0.one", lambda parcel: parcel.spec == own.spec, condition="Ready", timeout=120)

    async def passes():
        return not await failing_check(fleet, "AgentReady")

    await until(passes, timeout=120)


KIND = """syntax = "proto3";
package {package};
import "device/v1alpha1/meta.proto";
// +genclient
// +genclient:mirrored
{marker}
message Thing {{ nvidia.nvsentinel.v1alpha1.ObjectMeta metadata = 1; {part} }}
message Part {{ string node_name = 1; string summary = 2; }}
"""


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"package": "things.v1"}, "does not take the group 'things'"),
        ({"package": "io.k8s.things.v1"}, "does not take the group 'things.k8s.io'"),
        ({"marker": "// +genclient:skipVerbs=watch"}, "needs the verbs get, list and watch"),
        ({"part": "Part spec = 2;"}, "fills in a mirror's spec.nodeName"),
        ({"part": "Part status = 3;"}, "fills in a mirror's status.summary"),
        ({"marker": "// +genclient:onlyVerbs=get,list,watch", "part": "int32 size = 2;"}, "move size into one"),
        ({"marker": "// +genclient:column=Size,status.size"}, "Thing has no field status.size"),
        ({"marker": "// +genclient:column=spec.size"}, "a column needs a heading and a field"),
        ({"marker": "// +genclient:column=Ready,status.size"}, "has the column Ready already"),
        ({"marker": "// +genclient:column=Age,status.size"}, "has the column Age already"),
        ({"marker": "// +genclient:column=Namespace,status.size"}, "has the column Namespace already"),
    ],
)
def test_the_generator_refuses_what_cannot_be_mirrored(folder, given, message):
    (folder / "thing.proto").write_text(
        KIND.format(**{"package": "example.things.v1", "marker": "", "part": ""} | given)
    )
    done = call("device-codegen", "thing.proto", "--out=things", cwd=folder)
    assert re.search(rf"thing\.proto:{6 if 'column' in str(given) else 5}: .*{message}", done.stderr)


def test_a_group_that_only_ends_like_one_of_kubernetes_can_be_mirrored(folder):
    (folder / "thing.proto").write_text(KIND.format(package="io.x_k8s.things.v1", marker="", part=""))
    assert call("device-codegen", "thing.proto", "--out=things", cwd=folder).returncode == 0
    assert "name: things.things.x-k8s.io" in (folder / "things/things.cluster.yaml").read_text()


def test_the_manifests_of_a_kind_that_is_no_longer_mirrored_are_not_left_behind_unnoticed(folder):
    kind = KIND.format(package="example.things.v1", marker="", part="")
    command = "device-codegen", "thing.proto", "--out=things"
    (folder / "thing.proto").write_text(kind)
    assert call(*command, cwd=folder).returncode == 0

    (folder / "thing.proto").write_text(kind.replace("// +genclient:mirrored\n", ""))
    assert "things/things.cluster.yaml is stale" in call(*command, "--check", cwd=folder).stderr
    (folder / "things/things.cluster.yaml").unlink()
    assert call(*command, cwd=folder).returncode == 0


def test_a_new_built_in_kind_gets_its_definition_and_rights_in_the_chart(folder):
    root = Path(__file__).parents[2]
    for path in ("api/deviceapi/proto", "deploy/fleet"):
        shutil.copytree(root / path, folder / path)
    with (folder / "api/deviceapi/proto/device/v1alpha1/gpu_node.proto").open("a") as proto:
        proto.write("\n// +genclient\n// +genclient:nonNamespaced\n// +genclient:mirrored\n")
        proto.write("// +genclient:column=Bus,status.pci_bus\n")
        proto.write("message Port { ObjectMeta metadata = 1; GpuCount status = 3; }\n")
    header = "[[tool.device-codegen.targets]]"
    (folder / "pyproject.toml").write_text(header + (root / "pyproject.toml").read_text().split(header)[1])
    assert call("device-codegen", cwd=folder).returncode == 0
    definitions, rights = (
        {each["kind"] + each["metadata"]["name"]: each for each in yaml.safe_load_all(path.read_text())}
        for path in (folder / f"deploy/chart/fleet/{name}.yaml" for name in ("definitions", "rights"))
    )
    (version,) = definitions["CustomResourceDefinitionports.device.nvidia.com"]["spec"]["versions"]
    assert {"name": "Bus", "type": "string", "jsonPath": ".status.pciBus"} in version["additionalPrinterColumns"]
    policy = rights["ValidatingAdmissionPolicy${NAME}-agent"]["spec"]
    assert {"ports", "ports/status"} < set(policy["matchConstraints"]["resourceRules"][0]["resources"])
    for role in ("agent", "view", "cordon"):
        assert "ports" in rights[f"ClusterRole${{NAME}}-{role}"]["rules"][0]["resources"]
