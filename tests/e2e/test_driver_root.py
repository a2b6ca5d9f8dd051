"""The real server and repair under a real kubelet, on driver roots of the shapes that real nodes have."""

import json

import pytest

from tests.e2e.driver_root import DRIVER_CONTAINER_ROOT, GPUS, STUB_VARIABLES, write_program
from tests.e2e.lab import CHART, GPU, IMAGE, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image", "no_repair_leftovers")]

REPAIR = {"enabled": True, "maxAttempts": 1}
CAP_SYSLOG = 34
UUID = GPUS[0]["uuid"]


def running_containers(lab):
    statuses = [each for pod in lab.daemon_pods() for each in pod["status"].get("containerStatuses", [])]
    return {each["name"] for each in statuses if "running" in each["state"]}


def sees_gdrcopy_node(lab):
    device = json.loads(lab.run("device-ctl", "get", "aux", "gdrcopy", "-o", "json"))
    return device["status"].get("deviceNodes") == ["/dev/gdrdrv"]


@pytest.fixture
def install(lab, helm):
    """Installs the server and repair for a driver container, with the chart or with `device-deploy render`."""
    rendered = []

    def with_the_chart():
        values = {"nvidiaDriverRoot": DRIVER_CONTAINER_ROOT, "extraEnv": STUB_VARIABLES, "repair": REPAIR}
        helm("install", CHART, "--create-namespace", **values)

    def with_device_deploy():
        report = f"NVIDIA_DRIVER_ROOT={DRIVER_CONTAINER_ROOT}\nDRIVER_ROOT_CTR_PATH=/driver-root\n"
        validate = "mkdir -p $0 && cat >$0/driver-ready && touch $0/toolkit-ready"
        lab.run("sh", "-c", validate, "/run/nvidia/validations", input=report)
        spec = {"devicePlugin": {"enabled": False, "env": STUB_VARIABLES}, "cdi": {"enabled": False}}
        flags = ["--namespace=gpus", f"--image={IMAGE}", "--runtime=crio", "--repair", "--agent-flag=--max-attempts=1"]
        policy = json.dumps({"kind": "ClusterPolicy", "spec": spec})
        rendered.append(lab.run("device-deploy", "render", *flags, "--cluster-policy=-", input=policy))
        lab.ensure_namespace("gpus")
        lab.run("kubectl", "apply", "--server-side", "--force-conflicts", "-f-", input=rendered[0])

    yield lambda installer: {"chart": with_the_chart, "device-deploy": with_device_deploy}[installer]()
    for manifests in rendered:
        lab.run("kubectl", "delete", "--ignore-not-found", "-f-", input=manifests)


@pytest.fixture(autouse=True)
def gpu_node(lab):
    lab.label_node("nvidia.com/gpu.present=true")
    yield
    lab.label_node("nvidia.com/gpu.present-")


def test_a_privileged_server_has_the_driver_make_the_nodes_that_a_boot_has_left_out(lab, helm, driver_roots):
    root = driver_roots.whole_file_system("driver")
    (root / "usr/bin/mknod").symlink_to("sh")  # It is BusyBox.
    write_program(root / "usr/bin/nvidia-modprobe", '#!/bin/sh\ntest "$*" = "-u -c=0" && mknod /dev/nvidia-uvm c 1 3\n')
    driver_roots.start_driver_container(root)
    # A driver container's /dev is a mount of its own, and so stays writable under our read-only mount.
    dev = f"{DRIVER_CONTAINER_ROOT}/dev"
    lab.run("mount", "--bind", dev, dev)

    helm("install", CHART, "--create-namespace", privileged=True, extraEnv=STUB_VARIABLES)

    pod = lab.ready_pod("app.kubernetes.io/name=node-device-api", "gpus")
    assert lab.run("stat", "-c", "%F", f"{dev}/nvidia-uvm").strip() == "character special file"
    log = lab.run("kubectl", "logs", "-n", "gpus", pod)
    assert "running nvidia-modprobe -u -c=0" in log
    assert "running nvidia-smi" not in log


def test_the_pod_starts_with_no_driver_root_and_finds_the_one_that_comes(lab, helm, driver_roots):
    helm("install", CHART, "--create-namespace", extraEnv=STUB_VARIABLES, repair=REPAIR, failOnInitError=False)
    eventually(lambda: running_containers(lab), {"nvidia-device-plugin", "device-agent"})

    driver_roots.start_driver_container(driver_roots.whole_file_system("late", "nvidia-uvm"))
    eventually(lab.offered, (4, 4))
    lab.start_pod("trainer", {GPU: 1})
    # Neither the host's /dev nor the server's has these.
    assert lab.devices_in("trainer") >= {"/dev/nvidiactl", "/dev/nvidia-uvm"}


def test_the_agent_on_its_own_starts_with_an_empty_driver_root(lab, driver_roots):
    lab.run("mkdir", "-p", DRIVER_CONTAINER_ROOT)
    lab.ensure_namespace("gpus")
    manifests = lab.run("device-deploy", "agent", "--repair", "-n", "gpus", "--image", IMAGE)
    lab.run("kubectl", "apply", "--server-side", "--force-conflicts", "-f-", input=manifests)
    try:
        eventually(lambda: running_containers(lab), {"device-agent"})
    finally:
        lab.run("kubectl", "delete", "--ignore-not-found", "-f-", input=manifests)


def test_a_root_with_no_sys_serves_and_resets(lab, helm, driver_roots):
    root = driver_roots.libraries_and_programs_alone("gke")
    helm("install", CHART, "--create-namespace", extraEnv=STUB_VARIABLES, repair=REPAIR, nvidiaDriverRoot=str(root))
    eventually(lambda: running_containers(lab), {"nvidia-device-plugin", "device-agent"})
    eventually(lab.offered, (4, 4))

    driver_roots.wait_until_xids_are_heard()
    driver_roots.raise_xid(0, 48)
    eventually(lambda: "NeedsPerson" in lab.repair_status())
    assert f"ended with 3: gke was asked to reset {UUID}" in lab.repair_status()


@pytest.mark.parametrize("installer", ["chart", "device-deploy"])
def test_the_server_and_repair_follow_a_driver_container_that_restarts(lab, install, installer, driver_roots):
    driver_roots.start_driver_container(driver_roots.whole_file_system("first"))
    install(installer)
    eventually(lab.offered, (4, 4))
    driver_roots.wait_until_xids_are_heard()

    driver_roots.stop_driver_container()
    driver_roots.raise_xid(0, 48)
    eventually(lambda: "has no nvidia-smi" in lab.repair_status() or "NeedsPerson" in lab.repair_status())
    assert "NeedsPerson" not in lab.repair_status()

    driver_roots.start_driver_container(driver_roots.whole_file_system("second", "gdrdrv"))
    eventually(lambda: sees_gdrcopy_node(lab))
    driver_roots.raise_xid(0, 48)  # This ends repair's pause between two looks.
    eventually(lambda: "NeedsPerson" in lab.repair_status())
    assert f"ended with 3: second was asked to reset {UUID}" in lab.repair_status()


def test_the_charts_default_pod_reads_the_kernels_log_with_one_capability(lab, helm, driver_roots):
    def check():
        (node,) = json.loads(lab.run("device-ctl", "get", "gpunodes", "-o", "json"))["items"]
        conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
        return conditions.get("device.nvidia.com/KernelLogReady"), "kernelLogMark" in node["status"]

    driver_roots.start_driver_container(driver_roots.whole_file_system("driver"))
    variables = [each for each in STUB_VARIABLES if each["name"] != "DEVICE_API_KERNEL_LOG"]
    seccomp = {"seccompProfile": {"type": "RuntimeDefault"}}
    values = {"extraEnv": variables, "nvidiaDriverRoot": DRIVER_CONTAINER_ROOT, "podSecurityContext": seccomp}
    helm("install", CHART, "--create-namespace", **values)

    eventually(check, ("True", True))
    assert f"CapEff:\t{1 << CAP_SYSLOG:016x}" in lab.run_beside_the_server("cat", "/proc/1/status")


def test_an_unprivileged_server_follows_a_driver_container_that_restarts(lab, helm, driver_roots):
    driver_roots.start_driver_container(driver_roots.whole_file_system("first"))
    helm("install", CHART, "--create-namespace", extraEnv=STUB_VARIABLES, nvidiaDriverRoot=DRIVER_CONTAINER_ROOT)
    eventually(lab.offered, (4, 4))
    assert not sees_gdrcopy_node(lab)

    driver_roots.stop_driver_container()
    driver_roots.start_driver_container(driver_roots.whole_file_system("second", "gdrdrv"))
    eventually(lambda: sees_gdrcopy_node(lab))
