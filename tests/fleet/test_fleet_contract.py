"""The cluster clientset, on the fake cluster and on a real API server."""

import asyncio

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.v1alpha1 import Gpu, Vitals
from deviceapi_client import Controller, InformerFactory, Manager
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._profiles import LoadedProfile
from tests.support.commands import call_ctl
from tests.support.helpers import condition, inside, plain_gpu, ready, statuses, summary, take, until
from tests.support.real_cluster import GPUS, LEASES

CORDON = condition("OperatorReady", False, reason="Cordoned")


async def test_an_object_is_the_nodes_own_under_a_name_for_both(fleet, gpus, local, node, name, uuid):
    await node.inject_xid(uuid, 48)
    await local.patch(uuid, {"metadata": {"labels": {"pool": "a"}}})
    mirrored = await gpus.wait_for(uuid, lambda gpu: gpu.status.faults and "pool" in gpu.metadata.labels, timeout=30)
    own = await local.get(uuid)
    own.status.kernel_log_mark = own.status.vitals_at_fault = None
    # The kernel's line may follow NVML's report, and is no cause for a write to the cluster.
    own.status.xids[0].line = mirrored.status.xids[0].line
    assert mirrored.spec == own.spec
    assert mirrored.status == own.status
    assert mirrored.metadata.name == name
    assert await gpus.get(name) == await gpus.get(uuid) == await gpus.get(mirrored.key) == mirrored
    await local.patch(uuid, {"metadata": {"labels": {"pool": None}}})
    await gpus.wait_for(name, lambda gpu: "pool" not in gpu.metadata.labels, timeout=30)
    nodes = (await fleet.device_v1alpha1.gpu_nodes.list()).items
    assert [(each.metadata.name, each.status.gpu_count.served) for each in nodes] == [("node-0", 2), ("node-1", 2)]


async def test_every_verb_says_when_there_is_no_such_object_or_it_needs_the_node(fleet, gpus, name):
    for missing in ("GPU-x", "node-0.gpu-x", ".."):
        for call in (gpus.get, gpus.clear_fault, lambda each: gpus.set_condition(each, CORDON)):
            with pytest.raises(errors.NotFound):
                await call(missing)
    for call in (
        gpus.create(plain_gpu("a")),
        gpus.update_status(await gpus.get(name)),
        gpus.patch(name, {"metadata": {"labels": {"a": "b"}}}),
        gpus.delete(name),
        gpus.readings(name),
        gpus.released(name).__aenter__(),
        fleet.device_v1alpha1.auxiliary_devices.list(),
    ):
        with pytest.raises(errors.Unimplemented, match="needs the node's own socket"):
            await call


async def test_lists_are_ordered_and_selected(gpus, name, uuid):
    async def names(**selectors):
        return [gpu.metadata.name for gpu in (await gpus.list(**selectors)).items]

    everything = await names()
    assert everything == sorted(everything)
    assert len(everything) == 4
    assert await names(label_selector="device.nvidia.com/node=node-1") == everything[2:]
    assert await names(field_selector="status.hardware.nodeName=node-0,status.hardware.index=0") == [name]
    assert await names(field_selector=f"spec.uuid={uuid}") == [name]
    assert await names(field_selector="status.hardware.productName=NVIDIA H100 80GB HBM3") == everything
    assert await names(field_selector=r"status.hardware.productName=a\,b") == []


async def test_kubectls_selectors_work_for_every_reader_and_see_through_a_silent_node(cluster, fleet, gpus, node, name):
    await node.inject_xid(0, 48)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)
    everything = [gpu.metadata.name for gpu in (await gpus.list()).items]
    (neighbour,) = set(everything[:2]) - {name}
    # What each selects while node-0 reports, and once it is silent.
    cases = {
        "status.summary.ready!=True": ([name], everything[:2]),
        "status.summary.ready=True": ([neighbour, *everything[2:]], everything[2:]),
        "status.summary.ready=False": ([name], []),
        "status.summary.ready=Unknown": ([], everything[:2]),
        "status.summary.repair!=NeedsPerson,spec.nodeName=node-0": (everything[:2], everything[:2]),
        "spec.nodeName!=node-0": (everything[2:], everything[2:]),
    }

    def names(objects):
        return [each.metadata.name for each in objects]

    async with InformerFactory(fleet) as informers, gpus.watch(field_selector="status.summary.ready!=True") as events:
        listers = {selector: informers.informer_for(Gpu, field_selector=selector).lister for selector in cases}
        whole = informers.informer_for(Gpu).lister
        await informers.wait_for_sync()
        assert summary(await take(events, 1)) == [("ADDED", name)]
        for is_silent in (False, True):
            if is_silent:
                await cluster.stop_agent("node-0")
            for selector, expected in cases.items():
                await until(lambda s=selector, wanted=expected[is_silent]: names(listers[s].list()) == wanted)
                await until(
                    lambda s=selector, wanted=expected[is_silent]: names(whole.list(field_selector=s)) == wanted
                )
                assert names((await gpus.list(field_selector=selector)).items) == expected[is_silent]
        assert set(summary(await take(events, 2))) == {("MODIFIED", name), ("ADDED", neighbour)}
    nodes = fleet.device_v1alpha1.gpu_nodes
    assert names((await nodes.list(field_selector="status.summary.ready=Unknown")).items) == ["node-0"]


@pytest.mark.parametrize("cluster", ["fake"], indirect=True)
async def test_a_reconciler_takes_those_selectors_in_a_cluster_and_on_a_node(cluster, node, local, name, uuid):
    manager = Manager("tester", cluster=True)
    seen = []

    @manager.reconciler(Gpu, field_selector="status.summary.ready!=True,spec.nodeName=node-0")
    async def note(gpu):
        seen.append(gpu.metadata.name)

    async with manager:
        for each in cluster.nodes.values():
            await each.inject_xid(0, 48)
        await cluster.settle()
    assert set(seen) == {name}
    found = await local.list(field_selector="status.summary.ready!=True,spec.nodeName=node-0")
    assert [gpu.metadata.name for gpu in found.items] == [uuid]


async def test_a_recorded_event_is_counted_when_repeated_and_needs_no_node(cluster, gpus, name, uuid):
    await cluster.stop_agent("node-0")
    await asyncio.gather(
        *(gpus.record_event(uuid, reason="Drained", message="größe", severity="Warning") for _ in "abc")
    )
    await gpus.record_event(name, reason="Noted")
    found = [(each.reason, each.message, each.severity, each.count, each.writer) for each in await gpus.events(uuid)]
    assert found == [("Drained", "größe", "Warning", 3, "tester"), ("Noted", "", "Info", 1, "tester")]
    shown = await call_ctl("--cluster", "events", "--node=node-0", KUBECONFIG=cluster.kubeconfig)
    assert "Warning   Drained  3      Unknown  tester  größe" in shown.stdout
    with pytest.raises(errors.Invalid, match="must be one word"):
        await gpus.record_event(name, reason="two words")
    with pytest.raises(errors.NotFound):
        await gpus.record_event("node-0.gpu-x", reason="Noted")


async def test_a_write_returns_once_the_node_has_obeyed_and_saying_it_again_is_no_write(gpus, local, name, uuid):
    written = await gpus.set_condition(name, CORDON)
    assert ready(written).status == "False"
    assert ready(await local.get(uuid)).status == "False"
    assert find_condition(written, "OperatorReady").writer == "admin via tester"
    assert await gpus.set_condition(name, CORDON) == await gpus.remove_condition(name, "Absent") == written
    assert await gpus.clear_fault(name) == written
    lifted = await gpus.remove_condition(name, "OperatorReady", resource_version=written.metadata.resource_version)
    assert ready(lifted).status == "True"
    assert lifted.metadata.generation == written.metadata.generation
    with pytest.raises(errors.Conflict):
        await gpus.set_condition(name, CORDON, resource_version=written.metadata.resource_version)


async def test_concurrent_writers_lose_nothing(gpus, name):
    await asyncio.gather(*(gpus.set_condition(name, condition(f"C{number}", True)) for number in range(12)))
    assert {f"C{number}" for number in range(12)} <= statuses(await gpus.get(name)).keys()


async def test_the_nodes_refusals_come_back(gpus, node, name, uuid):
    with pytest.raises(errors.Invalid, match="Ready belongs to the server"):
        await gpus.set_condition(name, condition("Ready", False))
    with pytest.raises(errors.Invalid):
        await gpus.set_condition(name, condition("A", "Perhaps"))

    await node.lose_gpu(uuid)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)
    with pytest.raises(errors.FailedPrecondition, match="still faulty"):
        await gpus.clear_fault(name)


async def test_a_clear_ends_a_fault_and_removes_a_missing_gpu(gpus, node, name, uuid):
    await node.inject_xid(uuid, 48)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)
    assert ready(await gpus.clear_fault(name)).status == "True"
    await node.unplug_gpu(uuid)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)
    await gpus.clear_fault(name)
    assert len((await gpus.list()).items) == 3


async def test_watches_begin_with_what_exists_replay_from_a_list_and_follow_a_selection(gpus, node, name, uuid):
    async with gpus.watch() as events:
        assert {event.type for event in await take(events, 4)} == {"ADDED"}
    listed = await gpus.list()
    await node.inject_xid(uuid, 48)
    await gpus.wait_for(name, condition="Ready", status="False", timeout=30)
    version, selector = listed.metadata.resource_version, "status.recommendedAction=COMPONENT_RESET"
    async with gpus.watch(resource_version=version, field_selector=selector) as events:
        assert summary(await take(events, 1)) == [("ADDED", name)]
        await gpus.clear_fault(name)
        assert [event.type for event in await take(events, 2)] == ["MODIFIED", "DELETED"]


async def test_a_silent_nodes_gpus_are_unknown_to_every_reader_until_it_is_back(cluster, fleet, gpus, admin, name):
    async with InformerFactory(fleet) as informers:
        cached = informers.device_v1alpha1.gpus.lister

        def states():
            return [ready(gpu).status for gpu in cached.list()]

        await informers.wait_for_sync()
        await cluster.stop_agent("node-0")
        await until(lambda: states() == ["Unknown", "Unknown", "True", "True"])
        forged = await admin.get(f"{LEASES}/gpus.node-1")
        forged["metadata"] = {"name": "gpus.node-0", "labels": {"device.nvidia.com/node": "node-0"}}
        await admin.request("POST", LEASES.replace("gpus", "default"), forged)
        silent = await gpus.get(name)
        assert ready(silent).reason == "NodeSilent"
        assert silent.status.allocations_known is False
        assert silent.status.vitals == Vitals()
        assert (await gpus.list()).items == cached.list()
        assert ready(await fleet.device_v1alpha1.gpu_nodes.get("node-0")).status == "Unknown"
        await admin.request("DELETE", f"{LEASES.replace('gpus', 'default')}/gpus.node-0")

        await cluster.start_agent("node-0")
        await until(lambda: states() == ["True"] * 4)
        assert informers.device_v1alpha1.gpus.statistics().lists == 1


async def test_a_watch_from_an_earlier_version_is_told_of_a_node_that_has_fallen_silent(cluster, gpus):
    version = (await gpus.list()).metadata.resource_version
    await cluster.stop_agent("node-0")
    await gpus.list()
    async with gpus.watch(resource_version=version) as events:
        assert [ready(event.object).reason for event in await take(events, 2)] == ["NodeSilent"] * 2


async def test_a_watch_from_an_earlier_version_is_told_what_a_nodes_return_takes_out_of_its_selection(cluster, gpus):
    selector = "status.summary.ready!=True"
    await cluster.stop_agent("node-0")
    listed = await gpus.list(field_selector=selector)
    await cluster.start_agent("node-0")

    async def none_is_selected():
        return not (await gpus.list(field_selector=selector)).items

    await until(none_is_selected)
    async with gpus.watch(resource_version=listed.metadata.resource_version, field_selector=selector) as events:
        assert summary(await take(events, 2)) == [("DELETED", gpu.metadata.name) for gpu in listed.items]


async def test_a_dead_nodes_mirror_vouches_for_no_cordon_and_the_last_request_wins(cluster, gpus, local, node):
    first, second = node.gpus
    await local.set_condition(first, CORDON)
    await gpus.wait_for(first, condition="Ready", status="False", timeout=30)
    await cluster.stop_agent("node-0", gracefully=False)
    await local.remove_condition(first, "OperatorReady")
    for call in (
        gpus.set_condition(first, CORDON, timeout=0.5),
        gpus.set_condition(second, CORDON, timeout=0.5),
        gpus.remove_condition(second, "OperatorReady", timeout=0.5),
    ):
        with pytest.raises(errors.DeadlineExceeded, match="has not obeyed yet"):
            await call
    await cluster.start_agent("node-0")
    answered = [await gpus.wait_for(each, lambda gpu: gpu.status.requests, timeout=30) for each in node.gpus]
    assert [ready(gpu).status for gpu in answered] == ["False", "True"]


async def test_requests_wait_for_an_absent_node_and_lift_only_what_their_author_saw(cluster, gpus, admin, local, node):
    cordoned, faulty = node.gpus
    await gpus.set_condition(cordoned, CORDON)
    await node.inject_xid(faulty, 48)
    await gpus.wait_for(faulty, condition="Ready", status="False", timeout=30)
    await cluster.stop_agent("node-0")
    for call in (
        gpus.remove_condition(cordoned, "OperatorReady"),
        gpus.clear_fault(faulty),
        *(gpus.set_condition(faulty, condition("Note", True, message=str(number % 2))) for number in range(4)),
    ):
        with pytest.raises(errors.DeadlineExceeded, match=r"node-0 has not obeyed yet; the request .* stays pending"):
            await call
    assert len((await admin.get(f"{GPUS}/node-0.{faulty.lower()}"))["spec"]["requests"]) == 2
    await local.set_condition(cordoned, condition("OperatorReady", False, reason="Cordoned", message="smoke"))
    await node.inject_xid(faulty, 79)

    await cluster.start_agent("node-0")
    for each, answers in ((cordoned, 2), (faulty, 2)):
        gpu = await gpus.wait_for(each, lambda gpu, n=answers: len(gpu.status.requests) == n, timeout=30)
        assert ready(await local.get(each)).status == "False"
        assert ["had not seen" in outcome.message for outcome in gpu.status.requests].count(True) == 1
    assert find_condition(gpu, "Note").message == "1"


async def test_a_replayed_request_does_nothing_even_after_restarts(cluster, gpus, admin, local, node, name, uuid):
    async def as_with_kubectl(**request):
        request["writer"] = "admin"
        await admin.patch(f"{GPUS}/{name}", [{"op": "add", "path": "/spec/requests/-", "value": request}])

        async def is_taken_out():
            return not (await admin.get(f"{GPUS}/{name}"))["spec"]["requests"]

        await until(is_taken_out)
        return ready(await local.get(uuid)).status

    assert await as_with_kubectl(id="a", setCondition={"type": "OperatorReady", "status": "False"}) == "False"
    assert await as_with_kubectl(id="b", removeCondition="OperatorReady") == "True"
    await local.set_condition(uuid, CORDON)
    await cluster.stop_agent("node-0", gracefully=False)
    await node.reboot()
    await cluster.start_agent("node-0")
    assert await as_with_kubectl(id="b", removeCondition="OperatorReady") == "False"


@pytest.mark.parametrize("expires_after", [None, 120])
async def test_a_reconciler_for_one_node_runs_unchanged_and_comes_to_rest(fleet, gpus, expires_after):
    runs = []

    async def reconcile(key):
        runs.append(key)
        gpu = informer.lister.get(key)
        await gpus.set_condition(
            key, condition("Checked", True, observed_generation=gpu.metadata.generation), expires_after=expires_after
        )

    async with InformerFactory(fleet) as informers:
        informer = informers.informer_for(Gpu, field_selector="status.discovered=true")
        async with Controller(reconcile, informer, workers=4) as controller:
            await until(lambda: len(runs) >= 8 and controller.statistics().is_idle)
    assert [len(gpu.status.requests) for gpu in (await gpus.list()).items] == [2 if expires_after else 1] * 4


async def test_events_tell_of_faults_cordons_and_recoveries(gpus, node, uuid):
    await node.inject_xid(uuid, 13)
    await node.inject_xid(uuid, 48)
    await gpus.wait_for(uuid, condition="Ready", status="False", timeout=30)
    await gpus.set_condition(uuid, CORDON)
    await gpus.clear_fault(uuid)

    async def three():
        return events if len(events := await gpus.events(uuid)) >= 3 else None

    assert [(each.reason, each.writer) for each in await until(three)] == [
        ("XidError", "device-apiserver"),
        ("Cordoned", "admin via tester"),
        ("Cleared", "admin via tester"),
    ]


async def test_an_edited_or_deleted_mirror_is_restored_and_lifts_no_cordon(gpus, admin, local, name, uuid):
    await gpus.set_condition(name, CORDON)
    path = f"{GPUS}/{name}"
    true = (await admin.patch(path, {"metadata": {"labels": {"mine": "kept"}}}))["status"]

    async def is_restored():
        listed = (await admin.get(GPUS, {"fieldSelector": f"metadata.name={name}"}))["items"]
        return listed and listed[0].get("status") == true and listed[0]

    await admin.patch(f"{path}/status", {"status": {"conditions": [], "summary": {"ready": "True"}}})
    assert (await until(is_restored))["metadata"]["labels"]["mine"] == "kept"
    await admin.request("DELETE", path)
    await until(is_restored)
    assert ready(await local.get(uuid)).status == "False"


async def test_a_gpu_that_moves_has_an_object_for_each_node_and_its_uuid_means_the_new_one(cluster, gpus, node, uuid):
    await node.unplug_gpu(uuid)
    await (other := cluster.nodes["node-1"]).stop()
    hardware = inside(other).node.gpus
    inside(other).node = SimulatedNode(
        LoadedProfile(dict(zip([uuid, other.gpus[1]], hardware.values(), strict=True)), {})
    )
    await other.start()
    await gpus.wait_for(f"node-1.{uuid.lower()}", timeout=30)
    await gpus.wait_for(f"node-0.{uuid.lower()}", condition="Ready", status="False", timeout=30)
    assert (await gpus.get(uuid)).status.hardware.node_name == "node-1"


async def test_the_api_server_refuses_bad_bodies_selectors_and_kinds(admin):
    with pytest.raises(errors.Invalid, match="name or generateName is required"):
        await admin.request("POST", "/api/v1/namespaces/default/configmaps", {"data": {"a": "b"}})
    for query in ({"fieldSelector": "spec.node_name=a"}, {"fieldSelector": "a"}, {"labelSelector": "a in (b"}):
        with pytest.raises(errors.Invalid):
            await admin.get("/api/v1/pods", query)
    for path in ("/api/v1/podz", "/apis/other.example/v1/nodes", "/apis/device.nvidia.com/v1alpha1/gpuz"):
        with pytest.raises(errors.Unavailable, match="the cluster has no"):
            await admin.get(path)
    assert len((await admin.get("/api/v1/nodes", {"fieldSelector": "metadata.name==node-0"}))["items"]) == 1


async def test_only_an_informers_first_list_may_come_from_the_api_servers_cache(fleet, gpus, monkeypatch):
    asked = []
    pages = Cluster.pages

    def noting(self, path, query, *timeout):
        asked.extend([query.get("resourceVersionMatch")] * (path == GPUS and not query.get("fieldSelector")))
        return pages(self, path, query, *timeout)

    monkeypatch.setattr(Cluster, "pages", noting)
    listed = await gpus.list()
    async with InformerFactory(fleet) as informers:
        await informers.device_v1alpha1.gpus.wait_for_sync()
        assert len(informers.device_v1alpha1.gpus.lister.list()) == len(listed)
    assert asked == [None, "NotOlderThan"]
