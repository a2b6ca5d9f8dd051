"""The steps of docs/upgrading.md, from the last release's own image and chart, under running pods."""

import os
import subprocess
import sys

import pytest

from tests.e2e.lab import CHART, GPU, IMAGE, ROOT, eventually
from tests.test_releases import RELEASES

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(1200),
    pytest.mark.usefixtures("image"),
    pytest.mark.skipif(os.geteuid() != 0, reason="the lab needs root"),
]

RELEASE = RELEASES[-1]
REPOSITORY, TODAY = IMAGE.split(":")
VALUES = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri"}
SENTINEL = "/var/run/reboot-required"


@pytest.fixture
def released_chart(lab):
    """Its image is in the lab, under the commit as its tag."""
    tree, archive = lab.folder / "release", lab.folder / "release.tar"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, tree], check=True)
    subprocess.run(["git", "-C", tree, "checkout", "--quiet", RELEASE], check=True)
    subprocess.run([tree / "tests/e2e/build-image", sys.executable, f"{REPOSITORY}:{RELEASE}", archive], check=True)
    lab.run("ctr", "-n", "k8s.io", "images", "import", archive)
    return tree / "deploy/chart"


def in_the_pod(lab, *command):
    pod = lab.ready_pod("app.kubernetes.io/name=node-device-api", "gpus")
    return lab.run("kubectl", "exec", "-n", "gpus", pod, "-c", "nvidia-device-plugin", "--", *command)


def await_rollout(lab):
    lab.run("kubectl", "rollout", "status", "daemonset", "gpus-node-device-api", "-n", "gpus")


def repair_status(lab):
    return " ".join(lab.attempt("device-ctl", "--cluster", "repair", "status").stdout.split())


def out_of_service(lab):
    """For each such GPU, the conditions besides Ready that are false."""
    false = {
        gpu["metadata"]["name"]: {each["type"] for each in gpu["status"]["conditions"] if each["status"] == "False"}
        for gpu in lab.gpus()
    }
    return {name: types - {"Ready"} for name, types in false.items() if "Ready" in types}


def actions(lab):
    return {gpu["metadata"]["name"]: action for gpu in lab.gpus() if (action := gpu["status"].get("recommendedAction"))}


def test_pods_faults_and_cordons_outlast_an_upgrade_a_rollback_and_a_return(lab, helm, released_chart):
    def upgrade(**more):
        helm("upgrade", CHART, **VALUES, image={"tag": TODAY}, **more)
        await_rollout(lab)

    helm("install", released_chart, "--create-namespace", **VALUES, image={"tag": RELEASE})
    eventually(lab.offered, (4, 4))
    lab.start_pod("trainer", {GPU: 1})
    held, trainer = lab.gpu_held_by("trainer")["metadata"]["name"], lab.container_of("trainer")
    cordoned, faulty, _ = (gpu["metadata"]["name"] for gpu in lab.gpus() if gpu["metadata"]["name"] != held)
    in_the_pod(lab, "device-ctl", "cordon", cordoned)
    in_the_pod(lab, "device-fake-server", "inject", "xid", faulty, "79")
    eventually(lab.offered, (2, 4))

    def nothing_is_lost():
        eventually(lambda: set(out_of_service(lab)), {cordoned, faulty})
        eventually(lab.offered, (2, 4))
        assert lab.gpu_held_by("trainer")["metadata"]["name"] == held
        assert lab.container_of("trainer") == trainer

    upgrade()
    nothing_is_lost()
    upgrade(repair={"enabled": True})
    eventually(lambda: "RebootRequested" in repair_status(lab))
    eventually(lambda: lab.attempt("test", "-e", SENTINEL).returncode, 0)

    lab.run("device-ctl", "--cluster", "repair", "pause")
    eventually(lambda: "Turns: -" in repair_status(lab))
    upgrade(repair={"enabled": False}, agent={"enabled": True})
    eventually(lambda: "device.nvidia.com/RepairReady" in out_of_service(lab)[faulty], False)
    assert lab.attempt("test", "-e", SENTINEL).returncode == 1
    lab.run("helm", "rollback", "gpus", "1", "-n", "gpus")
    await_rollout(lab)
    (pod,) = lab.get("pods", "-n", "gpus")["items"]
    assert {each["image"].rpartition(":")[2] for each in pod["spec"]["containers"]} == {RELEASE}
    nothing_is_lost()

    upgrade(repair={"enabled": True})
    nothing_is_lost()
    assert set(actions(lab)) == {faulty}
    eventually(lambda: "Repair: paused" in repair_status(lab))
    assert lab.attempt("test", "-e", SENTINEL).returncode == 1
    lab.run("device-ctl", "--cluster", "repair", "resume")
    eventually(lambda: lab.attempt("test", "-e", SENTINEL).returncode, 0)
