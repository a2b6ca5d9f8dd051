"""Saves the files that the programming guides show, as a reader would, and runs them."""

import re
import shutil
import subprocess
import sys

import pytest
import yaml

from deviceapi_client.job import HARDWARE_EXIT_CODE
from tests.support.api_server import programs
from tests.support.processes import BIN, ROOT, run

pytestmark = pytest.mark.slow


def save_files_of(guide, folder):
    text = (ROOT / f"docs/guides/{guide}.md").read_text()
    for name, code in re.findall(r"^```\w+ (\w+\.\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        (folder / name).write_text(code)


def test_both_controllers_pass_their_tests(tmp_path):
    save_files_of("write-a-controller", tmp_path)
    assert "2 passed" in run("pytest", cwd=tmp_path).stdout


@pytest.mark.e2e  # It needs kubectl.
def test_both_controllers_are_deployed_from_config_maps_on_the_projects_image(tmp_path):
    save_files_of("write-a-controller", tmp_path)
    for path in re.findall(r"\$REPO/(\S+)", (ROOT / "docs/guides/write-a-controller.md").read_text()):
        shutil.copy(ROOT / path, tmp_path)
    rendered = subprocess.check_output([programs() / "kubectl", "kustomize", tmp_path])
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered)}
    for workload, file in ((("DaemonSet", "gpu-writer"), "guard.py"), (("Deployment", "gpu-drainer"), "drainer.py")):
        pod = objects[workload]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        (volume,) = [each for each in pod["volumes"] if "configMap" in each]
        folder, _, name = container["command"][1].rpartition("/")
        assert container["image"].startswith("registry.example.com/node-device-api:")
        assert pod["securityContext"]["runAsUser"] == 65532
        assert {"name": volume["name"], "mountPath": folder} in container["volumeMounts"]
        assert objects["ConfigMap", volume["configMap"]["name"]]["data"][name] == (tmp_path / file).read_text()


def test_the_single_process_job_stops_when_its_gpu_fails(device_pod, tmp_path):
    save_files_of("guard-a-training-job", tmp_path)
    with subprocess.Popen([sys.executable, "watch.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline().startswith("training on NVIDIA")
            device_pod.inject_xid(48)
            assert job.wait(timeout=30) == HARDWARE_EXIT_CODE
        finally:
            job.kill()
        assert "Xid 48" in job.stdout.read()


@pytest.mark.torch
@pytest.mark.timeout(180)
def test_the_distributed_job_passes_its_test(tmp_path):
    pytest.importorskip("torch")
    save_files_of("guard-a-training-job", tmp_path)
    assert "1 passed" in run("pytest", cwd=tmp_path, PATH=str(BIN), GLOO_SOCKET_IFNAME="lo").stdout
