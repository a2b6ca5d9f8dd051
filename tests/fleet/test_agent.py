"""What the agent costs the cluster and tells it, on a clock that the tests move."""

import contextlib
import logging

import pytest

from deviceapi import errors
from deviceapi_agent._agent import Agent
from deviceapi_client import Clientset, InformerFactory, Manager
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Key
from tests.support.commands import call
from tests.support.helpers import condition, ready, until
from tests.support.processes import refusal, run

pytestmark = pytest.mark.slow

GPUS_READY = "device.nvidia.com/GpusReady"


@pytest.fixture
async def cluster(request, loop_errors):
    options = getattr(request, "param", {"gpus": 2})
    flags, options = options.get("flags", ()), {name: value for name, value in options.items() if name != "flags"}
    async with FakeCluster("--mig-strategy=mixed", *flags, nodes=1, **options) as cluster:
        yield cluster


def api(cluster):
    return cluster._api  # noqa: SLF001


@contextlib.contextmanager
def counting_writes(cluster):
    writes, before = [], len(api(cluster).calls)
    yield writes
    writes += (path.split("/")[-2:] for method, path in api(cluster).calls[before:] if method != "GET")


async def pass_time(cluster, seconds, step=20):
    """Quicker than `run_for`, which stops at each of the servers' polls."""
    for _ in range(seconds // step):
        cluster.clock.advance(step)
        await cluster.settle()


def node_condition(cluster):
    (found,) = api(cluster).store.get(Key("nodes", "", "node-0"))["status"]["conditions"]
    assert found["type"] == GPUS_READY
    return found["status"], found["reason"]


def events_of(cluster, kind):
    events = (each for key, each in api(cluster).store.objects.items() if key.plural == "events")
    return [
        (each["involvedObject"]["name"], each["reason"]) for each in events if each["involvedObject"]["kind"] == kind
    ]


async def admit(cluster, kubelet, pod, *arguments, **options):
    api(cluster).store.create(Key("pods", "default", pod), {"metadata": {"name": pod}, "spec": {"nodeName": "node-0"}})
    return await kubelet.admit(pod, *arguments, **options)


async def test_a_busy_node_writes_once_a_minute_and_twice_more_for_a_storm(cluster, node, gpus, local, uuid):
    async with node.kubelet() as kubelet:
        await admit(cluster, kubelet, "trainer", 2)
        await local.set_condition(uuid, condition("Alive", True), expires_after=100)
        await cluster.settle()
        with counting_writes(cluster) as writes:
            for _ in range(9):
                for _ in range(5):
                    await node.inject_xid(uuid, 13)
                await local.set_condition(uuid, condition("Alive", True), expires_after=100)
                await pass_time(cluster, 20)
            await local.set_condition(uuid, condition("Alive", True), expires_after=1000)
            await pass_time(cluster, 120)
    assert [last for _, last in writes].count("gpus.node-0") == 5
    assert len(writes) == 5 + 2
    assert (await gpus.get(uuid)).status.xids == (await local.get(uuid)).status.xids


@pytest.mark.parametrize("flapping", ["a port", "a slowdown"])
@pytest.mark.parametrize("cluster", [{"gpus": 4}], indirect=True)
async def test_what_flaps_costs_a_few_writes_a_minute(cluster, node, flapping):
    async def flap_for(seconds):
        for step in range(seconds // 10):
            if flapping == "a port":
                await node.set_nic("mlx5_0", state="Active" if step % 2 else "Down")
            else:
                for gpu in node.gpus:
                    await node.set_vitals(gpu, hardware_slowdown=not step % 2)
            await pass_time(cluster, 10, step=10)

    await flap_for(60)
    with counting_writes(cluster) as writes:
        await flap_for(180)
    assert 3 < len(writes) <= 3 * 3


async def test_a_restart_writes_only_the_lease_and_what_its_stop_took_back(cluster, node, uuid):
    async with node.kubelet() as kubelet:
        await admit(cluster, kubelet, "trainer", 2)
        await node.inject_xid(uuid, 48)
        await cluster.settle()
        for gracefully, expected in ((False, []), (True, [["node-0", "status"]])):
            await cluster.stop_agent("node-0", gracefully=gracefully)
            assert (node_condition(cluster) == ("Unknown", "AgentStopped")) == gracefully
            with counting_writes(cluster) as writes:
                await cluster.start_agent("node-0")
                await cluster.settle()
            assert sorted(writes) == [["leases", "gpus.node-0"], *expected]


async def test_a_dead_server_makes_all_unknown_even_to_kubectl_and_a_quick_restart_nothing(
    cluster, node, gpus, uuid, caplog
):
    await node.inject_xid(uuid, 48)
    await node.stop()
    await pass_time(cluster, 10, step=5)
    assert node_condition(cluster) == ("False", "ResetRequired")
    await pass_time(cluster, 20, step=5)
    mirrors = [each for key, each in api(cluster).store.objects.items() if key.plural.startswith("gpu")]
    assert [each["status"]["summary"]["ready"] for each in mirrors] == ["Unknown"] * 3
    assert node_condition(cluster) == ("Unknown", "ServerDown")
    assert "does not answer; it was last False: NVMLReady: Xid 48" in ready(await gpus.get(uuid)).message

    await cluster.stop_agent("node-0", gracefully=False)
    with pytest.raises(errors.DeadlineExceeded):
        await gpus.set_condition(uuid, condition("Waited", True))
    with counting_writes(cluster) as writes:
        await cluster.start_agent("node-0")
        await pass_time(cluster, 40)
    assert writes == [["leases", "gpus.node-0"]]
    await node.start()
    await cluster.settle()
    assert sorted(ready(gpu).status for gpu in (await gpus.list()).items) == ["False", "True"]
    assert (await gpus.get(uuid)).status.requests
    assert "Traceback" not in caplog.text


async def test_a_killed_agents_gpus_turn_unknown_when_its_lease_ends(cluster, fleet):
    async with InformerFactory(fleet) as informers:
        lister = informers.device_v1alpha1.gpus.lister
        await cluster.stop_agent("node-0", gracefully=False)
        await pass_time(cluster, 140)
        assert [ready(gpu).status for gpu in lister.list()] == ["True", "True"]
        await pass_time(cluster, 20)
        assert [ready(gpu).status for gpu in lister.list()] == ["Unknown", "Unknown"]


@pytest.mark.parametrize("cluster", [{"gpus": 1, "profile": "a100-mig"}], indirect=True)
async def test_only_the_pods_whose_devices_fail_are_told_and_each_once(cluster, node, local, uuid):
    first, second, *_ = (mig.uuid for mig in (await local.get(uuid)).status.hardware.mig_devices)
    async with node.kubelet() as kubelet:
        for pod, device in (("first", first), ("second", second)):
            await admit(cluster, kubelet, pod, {"nvidia.com/mig-1g.5gb": 1}, device_ids=[device])
        await local.set_condition(uuid, condition("OperatorReady", False, reason="Cordoned"))
        await local.remove_condition(uuid, "OperatorReady")
        for _ in range(2):
            await node.inject_xid(uuid, 48, mig=0)
        await cluster.settle()
        assert events_of(cluster, "Pod") == [("first", "GpuFailed")]
        assert node_condition(cluster) == ("False", "ResetRequired")
        await local.set_condition(uuid, condition("ThermalReady", False, reason="Hot"))
        await cluster.settle()
    assert sorted(pod for pod, _ in events_of(cluster, "Pod")) == ["first", "first", "second"]
    reasons = ["Cordoned", "Uncordoned", "XidError", "Hot"]
    assert [[reason for _, reason in events_of(cluster, kind)] for kind in ("Gpu", "Node")] == [reasons, reasons]


async def test_a_pod_that_its_fault_ends_during_an_outage_is_still_told(cluster, node, uuid):
    async with node.kubelet() as kubelet:
        await admit(cluster, kubelet, "trainer", 2)
        await cluster.settle()
        with cluster.api_failing():
            await node.inject_xid(uuid, 48)
            await cluster.settle()
            await kubelet.end("trainer")
            await pass_time(cluster, 20)
        await pass_time(cluster, 80)
    assert events_of(cluster, "Pod") == [("trainer", "GpuFailed")]


@pytest.mark.parametrize("cluster", [{"gpus": 2}, {"gpus": 2, "flags": ["--dra"]}], indirect=True)
async def test_a_late_event_does_not_go_to_a_pod_that_has_taken_the_holders_name(cluster, node, uuid):
    store, key = api(cluster).store, Key("pods", "default", "web-0")
    async with node.kubelet() as kubelet:
        await admit(cluster, kubelet, "web-0", device_ids=[uuid])
        await cluster.settle()
        with cluster.api_failing():
            await node.inject_xid(uuid, 48)
            await pass_time(cluster, 20)
            await kubelet.end("web-0")
            store.delete(key)
            successor = store.create(key, {"metadata": {"name": "web-0"}, "spec": {"nodeName": "node-0"}})
        await pass_time(cluster, 80)
    told = [each["involvedObject"].get("uid") for key, each in store.objects.items() if key.plural == "events"]
    assert "node-0" in told
    assert successor["metadata"]["uid"] not in told


@pytest.mark.parametrize("cluster", [{"gpus": 1, "flags": ["--dra"]}], indirect=True)
async def test_a_pod_that_joins_a_claim_has_no_uid_and_is_told_once(cluster, node, local, uuid):
    async with node.kubelet() as kubelet:
        await kubelet.admit("first")
        pod = {"metadata": {"name": "second"}, "spec": {"nodeName": "node-0"}}
        api(cluster).store.create(Key("pods", "default", "second"), pod)
        claims = kubelet._claims  # noqa: SLF001
        claims["default", "second", "main"] = claims["default", "first", "main"]
        await node.inject_xid(uuid, 48)
        await pass_time(cluster, 140, step=70)
        assert [bool(held.pod_uid) for held in (await local.get(uuid)).status.allocations] == [True, False]
    assert sorted(events_of(cluster, "Pod")) == [("first", "GpuFailed"), ("second", "GpuFailed")]


@pytest.mark.parametrize("cluster", [{"gpus": 1, "flags": ["--readiness-gates=BurnInReady"]}], indirect=True)
async def test_a_late_request_opens_no_gate_after_a_reboot(cluster, node, gpus, local, uuid):
    await cluster.stop_agent("node-0")
    with pytest.raises(errors.DeadlineExceeded):
        await gpus.set_condition(uuid, condition("BurnInReady", True))
    await node.reboot()
    await cluster.start_agent("node-0")
    await cluster.settle()
    gpu = await local.get(uuid)
    assert ready(gpu).status == "False"
    assert gpu.status.requests[0].refusal == "ABORTED"
    assert ready(await gpus.set_condition(uuid, condition("BurnInReady", True))).status == "True"


async def test_a_server_that_has_never_come_up_shows(cluster, node, fleet):
    await node.stop()
    await cluster.stop_agent("node-0")
    api(cluster).store.delete(Key("gpunodes", "", "node-0"))
    await cluster.start_agent("node-0")
    await pass_time(cluster, 40)
    assert ready(await fleet.device_v1alpha1.gpu_nodes.get("node-0")).reason == "ServerDown"


async def test_two_agents_on_a_node_do_not_flood_the_cluster_and_say_so(cluster, node, caplog):
    with counting_writes(cluster) as writes:
        async with Agent("node-0", "other", target=node.target, kubeconfig=cluster.kubeconfig).manager:
            await until(lambda: "is there a second device-agent on this node?" in caplog.text)
            await pass_time(cluster, 40)
    of_nics = [write for write in writes if write[0].endswith("-p1")]
    assert len(writes) - len(of_nics) < 40
    assert len(of_nics) <= 8 * len(node.nics)


async def test_a_manager_for_a_cluster_never_leaves_a_fake_server_for_the_real_one(device_server, monkeypatch, folder):
    monkeypatch.setenv("KUBECONFIG", f"{folder}/none")
    with pytest.raises(RuntimeError, match="test it on a FakeCluster"):
        async with Manager("a", cluster=True):
            pass


async def test_a_flood_of_events_is_bounded(cluster, local, uuid):
    for number in range(60):
        await local.set_condition(uuid, condition("FlappingReady", False, reason=f"Reason{number}"))
        if number % 10 == 9:
            await cluster.settle()
    assert len(events_of(cluster, "Gpu") + events_of(cluster, "Node")) in (64, 65)


@pytest.mark.parametrize("cluster", [{"gpus": 4, "flags": ["--share-api-with-pods"]}], indirect=True)
async def test_jobs_reports_reach_the_cluster_and_leave_room_for_the_news_of_a_fault(cluster, node, uuid):
    async with node.kubelet() as kubelet:
        for number in range(4):
            (folder,) = (await admit(cluster, kubelet, f"job-{number}", 1)).mounts.values()
            async with Clientset(f"unix://{folder}/api.sock") as clientset:
                gpus = clientset.device_v1alpha1.gpus
                (gpu,) = await gpus.list()
                for report in range(10):
                    await gpus.record_event(gpu.key, reason=f"Suspect{report}")
        await cluster.settle()
        assert [reason for _, reason in events_of(cluster, "Gpu")] in (["JobReport"] * 16, ["JobReport"] * 17)
        await node.inject_xid(uuid, 48)
        await cluster.settle()
        assert ("node-0", "XidError") in events_of(cluster, "Node")


@pytest.mark.parametrize("status", [403, 500, 503])
async def test_it_backs_off_says_so_once_and_ends_equal_to_the_node(cluster, node, gpus, local, uuid, status, caplog):
    caplog.set_level(logging.INFO, "device-agent")
    before = len(api(cluster).calls)
    with cluster.api_failing(status):
        await node.inject_xid(uuid, 48)
        for number in range(60):
            await local.set_condition(uuid, condition("Busy", True, message=str(number)))
            await pass_time(cluster, 2, step=2)
    assert len(api(cluster).calls) - before < 6 * 14, "three watches and three writers, with pauses of up to 30 s"
    await pass_time(cluster, 80)
    assert (await gpus.get(uuid)).status.conditions == (await local.get(uuid)).status.conditions
    assert node_condition(cluster) == ("False", "ResetRequired")
    said = [record.message for record in caplog.records if record.name == "device-agent"]
    assert [f"answers {status}" in line for line in said if "ended a watch early" not in line] == [True, False]


async def test_calls_wait_out_a_429(cluster, node, gpus, uuid):
    with cluster.api_failing(429):
        before = len(api(cluster).calls)
        await node.inject_xid(uuid, 48)
        await until(lambda: any(method == "PATCH" for method, _ in api(cluster).calls[before:]))
    assert (await gpus.wait_for(uuid, condition="Ready", status="False", timeout=30)).status.faults


async def test_watches_that_have_expired_are_listed_again(cluster, node, fleet, uuid):
    async with InformerFactory(fleet) as informers:
        informer, store = informers.device_v1alpha1.gpus, api(cluster).store
        await cluster.settle()
        with cluster.api_failing():
            await until(lambda: not informer.connected)
            store.delete(Key("gpus", "", f"node-0.{uuid.lower()}"))
            store.oldest_version = store.version
        await pass_time(cluster, 80)
        assert [ready(gpu).status for gpu in informer.lister.list()] == ["True", "True"]
        assert informer.statistics().lists == 2


async def test_a_clear_is_refused_if_its_xid_has_come_again_unseen_and_then_works(cluster, node, gpus, uuid):
    for _ in range(2):
        await node.inject_xid(uuid, 48)
        await cluster.settle()
    with pytest.raises(errors.Conflict, match="Xid 48 has come more often"):
        await gpus.clear_fault(uuid)
    assert ready(await gpus.clear_fault(uuid)).status == "True"


async def test_the_command_switches_the_config_and_stops_gracefully(cluster, node, processes, folder):
    await cluster.stop_agent("node-0")
    (configs := folder / "configs").mkdir()
    for name in ("default", "other"):
        (configs / name).write_text(name)
    flags = [f"--kubeconfig={cluster.kubeconfig}", f"--target={node.target}", "--send-signal=false"]
    flags += [f"--config-file-srcdir={configs}", f"--config-file-dst={folder}/config", "--default-config=default"]
    agent = processes.start("device-agent", *flags, NODE_NAME="node-0", POD_NAMESPACE="gpus")
    await agent.logs(f"The config is {configs}/default")
    labels = {"metadata": {"labels": {"nvidia.com/device-plugin.config": "other"}}}
    api(cluster).store.patch(Key("nodes", "", "node-0"), labels, of_status=False)
    await until(lambda: (folder / "config").read_text() == "other" and node_condition(cluster)[0] == "True")
    agent.terminate()
    assert await agent.ends() == 0
    assert node_condition(cluster) == ("Unknown", "AgentStopped")


@pytest.mark.parametrize("namespace", ["GPUs", "a/b", "caf\udce9"])
def test_the_command_refuses_what_no_namespace_is_called(folder, namespace):
    flags = f"--namespace={namespace}", f"--kubeconfig={folder}/none", f"--target={folder}/none"
    done = call("device-agent", "--node-name=a", *flags)
    assert done.returncode == 2
    assert ("must be a DNS label" in done.stderr) is True


def test_the_command_says_when_it_cannot_find_the_cluster(folder):
    done = run(
        "device-agent", "--node-name=a", "--namespace=b", f"--kubeconfig={folder}/none", f"--target={folder}/none"
    )
    assert "cannot tell how to reach the cluster" in refusal(done)


def test_it_does_not_load_the_blocking_kubernetes_client(tmp_path):
    done = run("device-agent", "--node-name=node", f"--kubeconfig={tmp_path}/none", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "kubernetes.aio.client" in imported
    assert not imported & {"kubernetes.client", "requests"}
