"""The release of a GPU that MPS shares, with a stand-in for NVIDIA's control program."""

import pytest

from deviceapi.errors import FailedPrecondition
from deviceapi_fake import FakeServer
from tests.support.helpers import until

pytestmark = pytest.mark.usefixtures("loop_errors")

CONTROL = """#!/bin/sh
read -r command
cd "${0%/*}"
case "$command" in
    get_server_list) cat servers ;;
    "get_client_list 77") cat clients ;;
    "shutdown_server 77") : >servers ;;
esac
"""


@pytest.fixture
async def server(folder, monkeypatch):
    (folder / "nvidia-cuda-mps-control").write_text(CONTROL)
    (folder / "nvidia-cuda-mps-control").chmod(0o755)
    (folder / "servers").write_text("77\n")
    (folder / "clients").touch()
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    (folder / "config.yaml").write_text("sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
    async with FakeServer(f"--config-file={folder}/config.yaml", "--mps-root=/run/nvidia/mps", gpus=2) as server:
        yield server


async def test_an_idle_mps_server_ends_and_its_gpus_take_no_pods_until_the_release_has(server, folder):
    async with server.kubelet() as kubelet, server.clientset() as clientset:
        await kubelet.wait_for_allocatable(4)
        async with clientset.device_v1alpha1.gpus.released(server.gpus[0], timeout=60):
            assert (folder / "servers").read_text() == ""
            await until(lambda: kubelet.allocatable() == 0)
        await kubelet.wait_for_allocatable(4)


async def test_an_mps_server_that_works_for_another_gpu_is_left_alone(server, folder):
    async def release():
        async with clientset.device_v1alpha1.gpus.released(server.gpus[0], timeout=60):
            pass

    async with server.kubelet() as kubelet, server.clientset() as clientset:
        await kubelet.wait_for_allocatable(4)
        await kubelet.admit("neighbour", device_ids=[f"{server.gpus[1]}::0"])
        with pytest.raises(FailedPrecondition, match="is open in the MPS server of default/neighbour"):
            await release()
        await kubelet.end("neighbour")
        (folder / "clients").write_text("4242\n")
        with pytest.raises(FailedPrecondition, match="still serves process 4242"):
            await release()
        assert (folder / "servers").read_text() == "77\n"
