"""The steps of docs/upgrading.md, from the last release's own image and chart, under running pods."""

import os
import subprocess
import sys

import pytest

from tests.e2e.lab import CHART, GPU, IMAGE, eventually
from tests.support.releases import RELEASES, unpack_release

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(1200),
    pytest.mark.usefixtures("image", "no_repair_leftovers"),
    pytest.mark.skipif(os.geteuid() != 0, reason="the lab needs root"),
]

RELEASE = RELEASES[-1]
REPOSITORY, TODAY = IMAGE.split(":")
VALUES = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri"}


@pytest.fixture
def released_chart(lab):
    """Its image is in the lab, under the commit as its tag."""
    tree, archive = unpack_release(RELEASE, lab.folder), lab.folder / "release.tar"
    subprocess.run([tree / "tests/e2e/build-image", sys.executable, f"{REPOSITORY}:{RELEASE}", archive], check=True)
    lab.run("ctr", "-n", "k8s.io", "images", "import", archive)
    return tree / "deploy/chart"


def await_rollout(lab):
    lab.run("kubectl", "rollout", "status", "daemonset", "gpus-node-device-api", "-n", "gpus")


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
    lab.run_beside_the_server("device-ctl", "cordon", cordoned)
    lab.run_beside_the_server("device-fake-server", "inject", "xid", faulty, "79")
    eventually(lab.offered, (2, 4))

    def nothing_is_lost():
        eventually(lambda: set(out_of_service(lab)), {cordoned, faulty})
        eventually(lab.offered, (2, 4))
        assert lab.gpu_held_by("trainer")["metadata"]["name"] == held
        assert lab.container_of("trainer") == trainer

    upgrade()
    nothing_is_lost()
    upgrade(repair={"enabled": True})
    eventually(lambda: "RebootRequested" in lab.repair_status())
    eventually(lab.wants_a_reboot)

    lab.run("device-ctl", "--cluster", "repair", "pause")
    eventually(lambda: "Slots: -" in lab.repair_status())
    upgrade(repair={"enabled": False}, agent={"enabled": True})
    eventually(lambda: "device.nvidia.com/RepairReady" in out_of_service(lab)[faulty], False)
    assert not lab.wants_a_reboot()
    lab.run("helm", "rollback", "gpus", "1", "-n", "gpus")
    await_rollout(lab)
    (pod,) = lab.daemon_pods()
    assert {each["image"].rpartition(":")[2] for each in pod["spec"]["containers"]} == {RELEASE}
    nothing_is_lost()

    upgrade(repair={"enabled": True})
    nothing_is_lost()
    assert set(actions(lab)) == {faulty}
    eventually(lambda: "Repair: paused" in lab.repair_status())
    assert not lab.wants_a_reboot()
    lab.run("device-ctl", "--cluster", "repair", "resume")
    eventually(lab.wants_a_reboot)
