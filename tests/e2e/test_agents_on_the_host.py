"""The fake server and the example agents as plain processes beside a real kubelet."""

import pytest

from tests.e2e.lab import BUSYBOX, GPU, KUBELET_SOCKET, ROOT, eventually
from tests.support.rival_plugin import DEVICES

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

FAKE_SERVER = (
    *("device-fake-server", "--gpus", "4"),
    *("--kubelet-socket", KUBELET_SOCKET),
    *("--device-list-strategy", "cdi-cri"),
)

# The Node's status lags, and could show a count from before the kubelet hung up.
COUNT_ALLOCATABLE = """python -c '
import grpc
channel = grpc.insecure_channel("unix:///var/lib/kubelet/pod-resources/kubelet.sock")
print(channel.unary_unary("/v1.PodResourcesLister/GetAllocatableResources")(b"").count(b"rival-"))
'"""

FAIL_BURN_IN = """
import asyncio
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset

async def main():
    async with Clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        name = (await gpus.list()).items[0].metadata.name
        await gpus.set_condition(name, Condition(type="BurnInReady", status="False", reason="TooSlow"))

asyncio.run(main())
"""


PRINT_FAULTS = """
import asyncio
from deviceapi_client import Clientset, InformerFactory

def show(_, gpu):
    print([(fault.xid, held.pod) for fault in gpu.status.faults for held in gpu.status.allocations], flush=True)

async def main():
    async with Clientset() as clientset, InformerFactory(clientset) as informers:
        await informers.device_v1alpha1.gpus.add_event_handler(on_update=show).wait_for_sync()
        print("synced", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def test_a_pod_gets_its_devices_and_a_condition_or_a_fault_lowers_allocatable(lab):
    with lab.background(*FAKE_SERVER, "--gds-enabled", "--gdrcopy-enabled"):
        eventually(lab.offered, (4, 4))
        lab.start_pod("trainer", {GPU: 1})
        minor = lab.gpu_held_by("trainer")["status"]["hardware"].get("minorNumber", 0)
        devices = lab.devices_in("trainer")
        assert {"/dev/nvidiactl", "/dev/nvidia-fs0", "/dev/gdrdrv"} <= devices
        assert devices & {f"/dev/nvidia{each}" for each in range(4)} == {f"/dev/nvidia{minor}"}

        with lab.background("python", "-c", PRINT_FAULTS) as informer:
            eventually(lambda: "synced" in informer.read_text())
            lab.run("device-fake-server", "inject", "xid", held := lab.gpu_held_by("trainer")["metadata"]["name"], "48")
            eventually(lambda: "[(48, 'trainer')]" in informer.read_text())
        eventually(lab.offered, (3, 4))
        lab.run("device-ctl", "clear", held)
        eventually(lab.offered, (4, 4))

        lab.run("python", "-c", FAIL_BURN_IN)
        eventually(lab.offered, (3, 4))


def test_a_busy_gpu_is_not_released_while_a_restarted_kubelet_waits_for_the_api_server(lab):
    def holders():
        status = next(gpu["status"] for gpu in lab.gpus() if gpu["metadata"]["name"] == name)
        return [each.get("pod") for each in status.get("allocations", [])], status.get("allocationsKnown", False)

    with lab.background(*FAKE_SERVER) as log:
        eventually(lab.offered, (4, 4))
        lab.start_pod("trainer", {GPU: 1})
        name = lab.gpu_held_by("trainer")["metadata"]["name"]
        with lab.api_server_paused():
            lab.run("sh", "-c", "kill $(cat /run/kubelet.pid)")
            eventually(lambda: "lists none of the cluster's pods" in log.read_text())
            assert holders() == (["trainer"], False)
            assert "has not said who holds" in lab.attempt("device-ctl", "release", name, "--", "true").stderr
        eventually(holders, (["trainer"], True))


def test_a_gpu_that_only_an_init_container_has_is_held_until_its_pod_ends(lab):
    def holders():
        statuses = {gpu["metadata"]["name"]: gpu["status"] for gpu in lab.gpus()}
        assert all(status.get("allocationsKnown") for status in statuses.values())
        return {
            name: [(held.get("podUid"), held.get("container")) for held in status["allocations"]]
            for name, status in statuses.items()
            if "allocations" in status
        }

    spec = {
        "initContainers": [{"name": "warm-up", "image": BUSYBOX, "resources": {"limits": {GPU: 1}}}],
        "containers": [{"name": "main", "image": BUSYBOX}],
        "terminationGracePeriodSeconds": 0,
    }
    with lab.background(*FAKE_SERVER):
        eventually(lab.offered, (4, 4))
        lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "loader"}, "spec": spec})
        eventually(lambda: list(holders().values()), [[(lab.pod("loader")["metadata"]["uid"], "warm-up")]])
        (name,) = holders()
        assert "the init container warm-up" in lab.attempt("device-ctl", "release", name, "--", "true").stderr

        lab.run("kubectl", "delete", "pod", "loader")
        eventually(holders, {})
        lab.run("device-ctl", "release", name, "--", "true")


@pytest.mark.parametrize("sockets", ["--own-plugin-sockets=false", "--own-plugin-sockets"])
def test_the_node_keeps_its_gpus_when_another_plugin_takes_over_and_when_it_leaves(lab, sockets):
    with lab.background(*FAKE_SERVER, sockets) as log:
        eventually(lab.offered, (4, 4))
        with lab.background("python", ROOT / "tests/support/rival_plugin.py", KUBELET_SOCKET):
            eventually(lambda: "Another device plugin serves" in log.read_text())
            eventually(lambda: "is registered in our place" in log.read_text())
            eventually(lambda: lab.run("sh", "-c", COUNT_ALLOCATABLE), f"{DEVICES}\n")
        eventually(lab.offered, (4, 4))


def test_a_faulty_gpu_is_reset_and_returned_by_the_example(lab, tmp_path):
    go_ahead = tmp_path / "go-ahead"
    reset = 'until [ -e "$0" ]; do sleep 0.1; done; device-fake-server inject reset "$GPU_UUID"'
    with (
        lab.background(*FAKE_SERVER),
        lab.background("python", ROOT / "examples/repair_agent.py", "--", "sh", "-c", reset, go_ahead),
    ):
        eventually(lab.offered, (4, 4))
        lab.start_pod("victim", {GPU: 1})
        lab.start_pod("bystander", {GPU: 1})
        faulty, bystander = lab.gpu_held_by("victim")["metadata"]["name"], lab.container_of("bystander")

        lab.run("device-fake-server", "inject", "require-reset", faulty)
        lab.run("device-fake-server", "inject", "xid", faulty, "48")
        eventually(lab.offered, (3, 4))
        lab.run("kubectl", "delete", "pod", "victim")

        go_ahead.touch()
        eventually(lab.offered, (4, 4))
        assert lab.container_of("bystander") == bystander
