"""`device-agent --burn-in` as a program, with the built-in test on a stand-in libcuda, and with real commands."""

from pathlib import Path

import pytest

from deviceapi.health import findings
from deviceapi_fake import FakeCluster
from tests.support.burn_in import ctl
from tests.support.helpers import until
from tests.support.nvml import LIBRARIES, compile_library

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def driver_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("driver")
    compile_library(
        Path(__file__).parents[1] / "support/cuda_stub.c", root / LIBRARIES / "libcuda.so.1", "libcuda.so.1"
    )
    return root


class Node:
    def __init__(self, cluster, kubelet, gpus, processes):
        self.cluster, self.kubelet, self.gpus, self.processes = cluster, kubelet, gpus, processes
        self.server = cluster.nodes["node-0"]

    def start_agent(self, *flags, lies=(), **variables):
        common = "--node-name=node-0", "--namespace=gpus", f"--kubeconfig={self.cluster.kubeconfig}", "--burn-in"
        variables["CUDA_STUB_LIES"] = " ".join(
            f"{lie}@{uuid}" for lie, uuid in zip(lies, self.server.gpus, strict=False)
        )
        folder = str(self.processes.folder)
        return self.processes.start(
            "device-agent", *common, f"--target={self.server.target}", *flags, TMPDIR=folder, **variables
        )

    async def results(self):
        """Waits until each GPU has one."""
        for uuid in self.server.gpus:
            await self.gpus.wait_for(uuid, lambda gpu: gpu.status.burn_ins, timeout=60)
        return [(await self.gpus.get(uuid)).status.burn_ins[0] for uuid in self.server.gpus]


@pytest.fixture
async def node(request, processes):
    flags, options = getattr(request, "param", ((), {"gpus": 1}))
    async with FakeCluster("--burn-in-gate", *flags, nodes=1, **options) as cluster:
        await cluster.stop_agent("node-0", gracefully=False)
        server = cluster.nodes["node-0"]
        async with server.kubelet() as kubelet, server.clientset() as clientset:
            yield Node(cluster, kubelet, clientset.device_v1alpha1.gpus, processes)


@pytest.mark.parametrize("node", [((), {"gpus": 8})], indirect=True)
async def test_each_fault_gets_its_verdict(node, driver_root):
    lies = "none", "flip", "alias", "ecc", "crash", "refuse", "busy", "slow"
    node.start_agent(f"--driver-root={driver_root}", lies=lies)
    results = await node.results()
    assert [(each.verdict, each.reason) for each in results] == [
        ("Passed", "Passed"),
        ("Failed", "WrongResult"),
        ("Failed", "WrongResult"),
        ("Failed", "CudaError"),
        ("NotRun", "Crashed"),
        ("NotRun", "CudaUnavailable"),
        ("NotRun", "MemoryInUse"),
        ("Passed", "Passed"),
    ]
    assert results[1].message.endswith("pattern came back with 1 wrong bit")
    rates = {rate.name: round(rate.bytes_per_second / 1e9) for rate in results[7].rates}
    assert rates == {"from-host": 6, "to-host": 6, "within": 700, "to-peer": 250}

    assert (await ctl("--target", node.server.target, "burn-in", "7", "--wait=60s"))[0] == 0
    slow = await node.gpus.wait_for(node.server.gpus[7], findings, timeout=30)
    assert findings(slow)[0].message.startswith("from-host is 6.0 GB/s, against its siblings' 24.0")
    assert [uuid for uuid, health in node.kubelet.devices().items() if health == "Healthy"] == node.server.gpus[::7]
    assert (await node.gpus.get(node.server.gpus[1])).status.recommended_action == "COMPONENT_RESET"


async def test_a_hang_takes_the_gpu_out(node, driver_root):
    node.start_agent(f"--driver-root={driver_root}", "--burn-in-timeout=2s", lies=["hang"])
    gpu = await node.gpus.wait_for(node.server.gpus[0], lambda gpu: gpu.status.recommended_action, timeout=30)
    assert (gpu.status.burn_ins[0].reason, gpu.status.recommended_action) == ("Hung", "COMPONENT_RESET")


async def test_a_missing_library_is_no_verdict(node, processes):
    (processes.folder / "libcuda.so.1").touch()  # This keeps a developer's real one out of the test.
    node.start_agent(LD_LIBRARY_PATH=str(processes.folder))
    (result,) = await node.results()
    assert (result.verdict, result.reason, node.kubelet.allocatable()) == ("NotRun", "NoLibrary", 0)


@pytest.mark.parametrize("node", [(("--mig-strategy=mixed",), {"gpus": 1, "profile": "a100-mig"})], indirect=True)
async def test_each_mig_device_is_tested_in_a_process_of_its_own(node, driver_root, processes):
    node.start_agent(f"--driver-root={driver_root}", CUDA_STUB_CONTEXTS=str(processes.folder / "contexts"))
    (result,) = await node.results()
    migs = (await node.gpus.get(node.server.gpus[0])).status.hardware.mig_devices
    assert (result.verdict, result.rates) == ("Passed", [])
    assert (processes.folder / "contexts").read_text().split() == [mig.uuid for mig in migs]


async def test_a_pod_gets_the_gpu_only_once_the_commands_last_process_has_ended(node, processes):
    folder = processes.folder
    (folder / "diag").write_text(
        f"trap 'sleep 0.3; touch {folder}/left; exit' TERM; touch {folder}/began; sleep 600 & wait"
    )
    await ctl("--target", node.server.target, "burn-in", "0", "--waive")
    node.start_agent(f"--burn-in-command=sh {folder}/diag; true")
    await until((folder / "began").exists)
    await node.kubelet.admit("job")
    assert (folder / "left").exists()
    assert list(folder.glob("device-agent-*")) == []
