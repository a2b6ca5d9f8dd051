"""Burn-in under a real kubelet and scheduler, from the chart."""

import json
from pathlib import Path

import pytest

from tests.e2e.driver_root import STUB_VARIABLES
from tests.e2e.lab import BUSYBOX, CHART, GPU, KUBELET_SOCKET, eventually
from tests.support.gpu_machine import a100
from tests.support.nvml import LIBRARIES, compile_library

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image", "no_repair_leftovers")]

STUB = Path(__file__).parents[1] / "support/cuda_stub.c"
AGENTS_TMP = "/var/run/nvidia-device-api-repair"
# It passes at the gate. After that it holds a lock until it is stopped, and takes a second to let go.
LOCKING_TEST = """test -e "/tmp/$GPU_UUID" || exec touch "/tmp/$GPU_UUID"
python -c 'import fcntl, signal, time
signal.signal(signal.SIGTERM, lambda *_: exit(time.sleep(1)))
fcntl.flock(0, fcntl.LOCK_EX)
time.sleep(300)' <"/tmp/$GPU_UUID"
"""


def test_a_new_node_with_one_bad_gpu_comes_up_with_seven(lab, helm, driver_roots):
    gpus = [a100(index, pcie=[50] * 8) for index in range(8)]
    driver_roots.describe(gpus)
    root = driver_roots.whole_file_system("driver", *(f"nvidia{minor}" for minor in range(4, 8)))
    compile_library(STUB, root / LIBRARIES / "libcuda.so.1", "libcuda.so.1", f'-DLIES="flip@{gpus[5]["uuid"]}"')
    driver_roots.start_driver_container(root)

    # The other values only stand in for NVIDIA's runtime and its labels.
    helm(
        "install",
        CHART,
        "--create-namespace",
        burnIn={"enabled": True},
        affinity={},
        privileged=True,
        extraEnv=STUB_VARIABLES,
    )
    eventually(lab.offered, (7, 8), seconds=120)

    eventually(lambda: "COMPONENT_RESET" in lab.run("device-ctl", "--cluster", "describe", "gpu", gpus[5]["uuid"]))
    doctor = lab.attempt("device-ctl", "--cluster", "doctor")
    assert (doctor.returncode, "came back with 1 wrong bit" in doctor.stdout) == (1, True)
    assert "within 700.0 GB/s" in lab.run("device-ctl", "--cluster", "burn-in", gpus[0]["uuid"], "--wait=1m")


@pytest.mark.parametrize("dra", [False, True], ids=["plugin", "dra"])
def test_pods_that_come_and_go_during_routine_tests_are_all_admitted(lab, helm, dra):
    """Each pod fails if the test still has its lock."""
    # Earlier tests' pods stay in the kubelet's checkpoint for five minutes, unless a plugin has it written again.
    with lab.background("device-fake-server", "--kubelet-socket", KUBELET_SOCKET):
        eventually(lambda: [gpu["status"].get("allocationsKnown") for gpu in lab.gpus()][:1], [True])
    values = {"fake": {"enabled": True, "gpus": 1}, "dra": {"enabled": dra}, "deviceListStrategy": "cdi-cri"}
    helm(
        "install",
        CHART,
        "--create-namespace",
        burnIn={"enabled": True, "every": "1s"},
        repair={"burnInCommand": LOCKING_TEST},
        **values,
    )
    lab.ready_pod("app.kubernetes.io/name=node-device-api", "gpus")
    uuid = lab.gpus()[0]["metadata"]["name"]
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "one"}}
    lab.apply(template | {"spec": {"spec": {"devices": {"requests": [request]}}}})
    container = {
        "name": "main",
        "image": BUSYBOX,
        "command": ["sh", "-c", f"! grep -q :$(stat -c %i /locks/{uuid})' ' /host-proc/locks"],
        "resources": {"claims": [{"name": "gpu"}]} if dra else {"limits": {GPU: 1}},
        "volumeMounts": [{"name": "locks", "mountPath": "/locks"}, {"name": "proc", "mountPath": "/host-proc"}],
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}] if dra else [],
        "volumes": [
            {"name": "locks", "hostPath": {"path": AGENTS_TMP}},
            {"name": "proc", "hostPath": {"path": "/proc"}},
        ],
    }
    is_locked = f"inode=$(stat -c %i {AGENTS_TMP}/{uuid}) && grep -q :$inode' ' /proc/locks"
    try:
        with lab.default_status_period():
            for name in ("first", "second", "third"):
                eventually(lambda: lab.attempt("sh", "-c", is_locked).returncode, 0, seconds=90)
                lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
                eventually(lambda name=name: lab.pod(name)["status"]["phase"] in ("Succeeded", "Failed"))
                assert lab.pod(name)["status"]["phase"] == "Succeeded"
                lab.run("kubectl", "delete", "pod", name)
        events = json.loads(lab.run("device-ctl", "get", "events", "-o", "json"))["items"]
        assert sum(each["count"] for each in events if "a pod needs the GPU" in each["message"]) == 3
        assert "UnexpectedAdmissionError" not in lab.run("kubectl", "get", "events")
    finally:
        lab.run("kubectl", "delete", "pods,resourceclaimtemplates", "--all")
        lab.run("rm", "-f", f"{AGENTS_TMP}/{uuid}")
