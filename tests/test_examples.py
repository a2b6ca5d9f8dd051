"""Runs the examples that have no unit tests of their own beside them."""

import contextlib
import json
import shutil
from datetime import timedelta

import pytest

import node_condition
from deviceapi_client.cluster import evict_holders
from deviceapi_fake import FakeKubelet
from tests.support.cluster import Cluster
from tests.support.helpers import until
from tests.support.processes import ROOT, refusal, run, run_async

EXAMPLES = ROOT / "examples"


def test_the_demo_tells_its_story():
    done = run("python", EXAMPLES / "demo.py")
    assert done.returncode == 0
    assert done.stderr == ""
    story = iter(done.stdout.splitlines())
    for words in ("GDRCOPY", "GDS", "Ready=False", "3 of 4", "job:      Xid 48", "Ready=True", "4 of 4", "Reset"):
        assert any(words in line for line in story), words


async def test_the_basic_client(device_server):
    done = await run_async("python", EXAMPLES / "basic_client.py", NVIDIA_DEVICE_API_TARGET=device_server.target)
    assert done.stdout.splitlines()[8:] == ["with ExampleReady=False, ready: False", "without it, ready: True"]
    assert "no Device API server" in refusal(
        await run_async("python", EXAMPLES / "basic_client.py", NVIDIA_DEVICE_API_TARGET="/no/such")
    )


async def test_the_streaming_daemon(device_server, processes):
    daemon = processes.start("python", EXAMPLES / "streaming_daemon.py", NVIDIA_DEVICE_API_TARGET=device_server.target)
    await daemon.logs("watching Gpu")
    await device_server.inject_xid(0, 79)
    await daemon.logs(f"MODIFIED {device_server.gpus[0]} ready: False")
    assert "list Gpu took" in daemon.log


async def test_the_burn_in_agent_as_a_program(processes):
    server = await processes.fake("--gpus=2", "--readiness-gates=BurnInReady")
    agent = processes.start("python", EXAMPLES / "burn_in_agent.py", "--", "sh", "-c", 'test "$GPU_UUID"')
    async with FakeKubelet(processes.kubelet_socket):  # It tests only a GPU that is known to be free.
        await server.logs("is ready", times=2)
    agent.terminate()
    assert await agent.ends() == 0


async def test_the_new_kind(processes):
    folder = shutil.copytree(EXAMPLES / "new_kind", processes.folder / "mine")
    await run_async("device-codegen", "reservation.proto", "--out", "reservations", cwd=folder)
    await processes.fake("--kind=reservations", PYTHONPATH=str(folder))
    done = await run_async("python", "reserve.py", cwd=folder, NVIDIA_DEVICE_API_TARGET=processes.target)
    assert done.stdout == "team-a/tonight 2 4:00:00 Granted\n"
    assert done.stderr == ""


async def test_gpu_health_becomes_a_node_condition_and_events(device_server, gpus, monkeypatch, tmp_path):
    cluster = Cluster()
    cluster.put("nodes", "n1", status={})

    def reported():
        return [each["status"] for each in cluster.objects["nodes"]["n1"]["status"].get("conditions", [])]

    async with contextlib.AsyncExitStack() as stack:
        host = (await stack.enter_async_context(cluster.serving())).api_client.configuration.host
        clusters, contexts = [{"name": "c", "cluster": {"server": host}}], [{"name": "c", "context": {"cluster": "c"}}]
        (tmp_path / "config").write_text(
            json.dumps({"current-context": "c", "clusters": clusters, "contexts": contexts})
        )
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("NODE_NAME", "n1")
        await stack.enter_async_context(node_condition.manager)
        await until(lambda: reported() == ["True"])
        await device_server.inject_xid(2, 79)
        await until(lambda: reported() == ["False"] and cluster.posted)
        await gpus.clear_fault(device_server.gpus[2])
        await until(lambda: reported() == ["True"] and len(cluster.posted) == 2)
        cluster.put("nodes", "n1", status={})
        await until(lambda: reported() == ["True"])
    assert [(event["type"], event["reason"]) for event in cluster.posted] == [
        ("Warning", "GPUOutOfService"),
        ("Normal", "AllGPUsInService"),
    ]


@pytest.mark.parametrize("answer", [201, 429])
async def test_an_eviction_names_the_pods_uid_and_spares_a_namesake(device_server, device_kubelet, gpus, answer):
    cluster, now = Cluster(), device_server.clock.now()
    cluster.eviction_status = answer
    for name, index, age in (("holder", 0, 60), ("namesake", 1, -60)):
        await device_kubelet.admit(name, device_ids=[device_server.gpus[index]])
        cluster.put(
            "pods",
            name,
            uid=f"uid-of-{name}",
            metadata={"creationTimestamp": (now - timedelta(seconds=age)).isoformat()},
        )
    async with cluster.serving() as core:
        for gpu in (await gpus.list()).items:
            await evict_holders(core.api_client, gpu)
    assert [eviction["deleteOptions"] for eviction in cluster.posted] == [{"preconditions": {"uid": "uid-of-holder"}}]
