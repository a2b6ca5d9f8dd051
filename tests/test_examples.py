"""Runs the examples that have no unit tests of their own beside them."""

import runpy
import shutil

from deviceapi_fake._cluster_store import Key
from tests.support.helpers import create_in_cluster, until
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


async def test_the_new_kind(processes):
    folder = shutil.copytree(EXAMPLES / "new_kind", processes.folder / "mine")
    await run_async("device-codegen", "reservation.proto", "--out", "reservations", cwd=folder)
    await processes.fake("--kind=reservations", PYTHONPATH=str(folder))
    done = await run_async("python", "reserve.py", cwd=folder, NVIDIA_DEVICE_API_TARGET=processes.target)
    assert done.stdout == "team-a/tonight 2 4:00:00 Granted\n"
    assert done.stderr == ""


async def test_gpu_health_becomes_a_node_condition_and_events(device_server, gpus, cluster_api, monkeypatch):
    store = cluster_api.store
    node = Key("nodes", "", "n1")
    create_in_cluster(cluster_api, node, status={})

    def reported():
        return [condition["status"] for condition in store.get(node)["status"].get("conditions", [])]

    def events():
        return [(event["type"], event["reason"]) for key, event in store.objects.items() if key.plural == "events"]

    monkeypatch.setenv("KUBECONFIG", cluster_api.kubeconfig)
    monkeypatch.setenv("NODE_NAME", "n1")
    async with runpy.run_path(EXAMPLES / "node_condition.py")["manager"]:
        await until(lambda: reported() == ["True"])
        await device_server.inject_xid(2, 79)
        await until(lambda: reported() == ["False"] and events())
        await gpus.clear_fault(device_server.gpus[2])
        await until(lambda: reported() == ["True"] and len(events()) == 2)
        store.patch(node, {"status": {"conditions": None}}, of_status=True)
        await until(lambda: reported() == ["True"])
    assert events() == [("Warning", "GPUOutOfService"), ("Normal", "AllGPUsInService")]
