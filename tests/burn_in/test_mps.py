"""Burn-in of GPUs that one MPS server has open together."""

import pytest

from tests.repair.test_reboots import CONTROL
from tests.support.repair_cluster import BURN_IN, RepairCluster

pytestmark = pytest.mark.usefixtures("loop_errors")


async def test_the_group_opens_at_once_and_a_test_gives_way_to_a_pod_on_any_of_its_gpus(folder, monkeypatch):
    (control := folder / "nvidia-cuda-mps-control").write_text(CONTROL)
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    (folder / "config.yaml").write_text("sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
    flags = f"--config-file={folder}/config.yaml", "--mps-root=/run/nvidia/mps", "--mig-strategy=none", "--burn-in-gate"
    async with RepairCluster(*flags, gpus=3) as cluster:
        node, kubelet = cluster.nodes["node-0"], cluster.kubelets["node-0"]
        cluster.plan = lambda *_: (5, 0)
        await cluster.restart_agent(is_on=True, burn_in_command=BURN_IN)
        await cluster.let_pass(18)
        assert {list(listed.values()).count("Healthy") for listed in kubelet.device_lists["nvidia.com/gpu"]} == {0, 6}

        await cluster.let_pass(86_400, step=86_400)
        await kubelet.admit("job", device_ids=[f"{node.gpus[2]}::0"])
        assert (await cluster.gpu(0)).status.burn_ins[-1].verdict == "GaveWay"
