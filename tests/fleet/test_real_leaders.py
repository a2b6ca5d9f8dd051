"""examples/drainer as replicas on a real API server, under its manifest's rights, and an election against client-go."""

import asyncio
import contextlib
import itertools
import signal
from datetime import datetime

import pytest
import yaml

from deviceapi.internal.runtime.tasks import stop_task
from deviceapi_client import Manager
from tests.support.api_server import programs
from tests.support.helpers import until
from tests.support.processes import ROOT
from tests.support.real_cluster import RealCluster

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(400)]

EXAMPLE = ROOT / "examples/drainer"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpu-drainer/leases"
PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture
async def cluster(real_api_server):
    async with RealCluster(real_api_server, nodes=1, gpus=8) as cluster:
        for manifest in yaml.safe_load_all((EXAMPLE / "manifest.yaml").read_text()):
            await cluster.apply(manifest)
        yield cluster
        await cluster.admin.request("DELETE", LEASES)
        await cluster.admin.request("DELETE", PODS, {"gracePeriodSeconds": 0})


@pytest.fixture
async def start_replica(cluster, processes):
    path = "/api/v1/namespaces/gpu-drainer/serviceaccounts/gpu-drainer/token"
    token = (await cluster.admin.request("POST", path, {"spec": {}}))["status"]["token"]
    kubeconfig = cluster.server.kubeconfig("drainer", token)
    program = processes.folder / "drainer.py"
    program.write_text((EXAMPLE / "drainer.py").read_text().replace('":9430"', '"127.0.0.1:0"'))

    async def start_replica():
        replica = processes.start("python", program, KUBECONFIG=kubeconfig)
        await replica.logs("has started")
        return replica

    yield start_replica
    for log in sorted(processes.folder.glob("*.log")):  # pytest shows this only for a test that failed.
        print(log.read_text())


@contextlib.asynccontextmanager
async def watching(cluster, path, on_event):
    async def watch(version):
        async for type, document in cluster.admin.watch(path, {}, version):
            if type != "BOOKMARK":
                on_event(type, document)

    task = asyncio.create_task(watch((await cluster.admin.get(path))["metadata"]["resourceVersion"]))
    yield
    assert not task.done()
    await stop_task(task)


async def test_however_leaders_end_there_is_one_at_a_time_and_the_budget_holds(cluster, start_replica):
    terminating, evicted, most_at_once, renewals = set(), set(), [], []

    def note_pod(type, pod):
        name = pod["metadata"]["name"]
        if type == "DELETED":
            terminating.discard(name)
        elif "deletionTimestamp" in pod["metadata"]:
            terminating.add(name)
            evicted.add(name)
            most_at_once.append(len(terminating))

    def note_lease(_, lease):
        if lease["metadata"]["name"] == "leader":
            renewals.append((lease["spec"].get("holderIdentity"), datetime.fromisoformat(lease["spec"]["renewTime"])))

    async def end_one_pod():
        await cluster.admin.request("DELETE", f"{PODS}/{(name := min(terminating))}", {"gracePeriodSeconds": 0})
        await kubelet.end(name)

    async def leader_among(replicas):
        (leader,) = await until(lambda: [each for each in replicas if "now leads" in each.log], timeout=60)
        return leader

    node = cluster.nodes["node-0"]
    async with node.kubelet() as kubelet, watching(cluster, PODS, note_pod), watching(cluster, LEASES, note_lease):
        for index, uuid in enumerate(node.gpus):
            spec = {"nodeName": "node-0", "containers": [{"name": "main", "image": "job"}]}
            pod = await cluster.admin.request("POST", PODS, {"metadata": {"name": f"job-{index}"}, "spec": spec})
            await kubelet.admit(f"job-{index}", device_ids=[uuid], uid=pod["metadata"]["uid"])
            await node.inject_xid(uuid, 48)
        replicas = [await start_replica(), await start_replica()]
        await until(lambda: len(evicted) == 2)

        # Each leader ends just as a slot comes free.
        for count, ending in ((3, signal.SIGKILL), (4, signal.SIGSTOP), (5, signal.SIGTERM)):
            leader = await leader_among(replicas)
            await end_one_pod()
            leader.send_signal(ending)
            replicas.remove(leader)
            await leader_among(replicas)
            if ending is signal.SIGSTOP:
                said = leader.log
                leader.send_signal(signal.SIGCONT)
                assert await leader.ends() == 1
                assert "Draining" not in leader.log.removeprefix(said)
            await until(lambda count=count: len(evicted) == count, timeout=60)
            replicas.append(await start_replica())

        while terminating:
            left = len(terminating) - 1
            await end_one_pod()
            await until(lambda left=left: len(terminating) == left)
        leader = await leader_among(replicas)
        await until(lambda: "its limit of 5 an hour is reached" in leader.log, timeout=60)

    assert len(evicted) == 5
    assert max(most_at_once) == 2
    takeovers = [(old, new) for old, new in itertools.pairwise(renewals) if new[0] not in (old[0], None)]
    assert [old[0] is None for old, _ in takeovers] == [False, False, True]  # Only the last had released the Lease.
    assert min((new[1] - old[1]).total_seconds() for old, new in takeovers[:2]) >= 15
    print(
        "Seconds from the last renewal to each takeover:", [(new[1] - old[1]).total_seconds() for old, new in takeovers]
    )


async def test_client_go_and_a_manager_respect_each_others_lease(cluster, processes):
    async def holder():
        return (await cluster.admin.get(f"{LEASES}/shared"))["spec"].get("holderIdentity")

    def new_manager():
        return Manager("ours", cluster=True, leader_election="gpu-drainer/shared", lease_duration=4)

    async def renewals(count):
        """Waits for as many changes of the Lease, which last longer than a candidate would wait for a dead leader."""
        seen = []
        async with watching(cluster, LEASES, lambda _, lease: seen.append(lease["spec"]["holderIdentity"])):
            await until(lambda: len(seen) >= count, timeout=60)
        return set(seen)

    flags = [f"--kubeconfig={cluster.kubeconfig}", "--secure-port=0"]
    election = "resource-namespace=gpu-drainer resource-name=shared lease-duration=4s renew-deadline=3s retry-period=1s"
    flags += [f"--leader-elect-{flag}" for flag in election.split()]
    async with new_manager() as manager:
        await until(lambda: manager.is_leader)
        ours = await holder()
        scheduler = processes.start(programs() / "kube-scheduler", *flags)
        await scheduler.logs("to acquire leader lease")
        assert await renewals(16) == {ours}
    await scheduler.logs("cquired lease")

    async with new_manager() as manager:
        theirs = await holder()
        assert await renewals(8) == {theirs}
        assert not manager.is_leader
        scheduler.kill()
        await until(lambda: manager.is_leader)
    assert (await cluster.admin.get(f"{LEASES}/shared"))["spec"]["leaseTransitions"] == 2
