"""Repair from the chart, under a real kubelet and API server."""

import json
import shutil
import time

import pytest

from deviceapi.internal.fleet.repairs import BRAKE, REPAIRS
from deviceapi_agent._repair.monitors.labels import PAUSED, PAUSED_UNTIL
from tests.e2e.lab import BUSYBOX, CHART, GPU, HEALTH_LABEL, NODE, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image", "no_repair_leftovers")]

VALUES = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri"}


def inject(lab, *fault):
    lab.run_beside_the_server("device-fake-server", "inject", *fault)


def pods(lab):
    return sorted(pod["metadata"]["name"] for pod in lab.pods())


def repaired(lab):
    return [
        event
        for event in lab.get("events")["items"]
        if (event["reason"], event["involvedObject"]["kind"]) == ("Repaired", "Gpu")
    ]


def test_one_value_repairs_a_gpu_and_a_bad_driver_stops_it(lab, helm):
    helm("install", CHART, "--create-namespace", **VALUES)
    eventually(lab.offered, (4, 4))
    lab.start_pod("victim", {GPU: 1}, app="web")
    lab.start_pod("bystander", {GPU: 1})
    uuid, bystander = lab.gpu_held_by("victim")["metadata"]["name"], lab.container_of("bystander")
    helm("upgrade", CHART, "--reset-then-reuse-values", repair={"enabled": True})
    eventually(lambda: "Repair: running Nodes: 1 on" in lab.repair_status())

    lab.run("kubectl", "create", "poddisruptionbudget", "web", "--selector=app=web", "--min-available=1")
    inject(lab, "require-reset", uuid)
    inject(lab, "xid", uuid, "48")
    eventually(lambda: "Draining default/victim cannot be evicted: The disruption budget web" in lab.repair_status())
    lab.run("kubectl", "delete", "poddisruptionbudget", "web")
    eventually(lambda: len(repaired(lab)), 1)
    eventually(lab.offered, (4, 4))
    assert pods(lab) == ["bystander"]
    assert lab.container_of("bystander") == bystander
    (told,) = lab.get("events", "--field-selector=reason=EvictedForGpuRepair,involvedObject.name=victim")["items"]
    assert uuid in told["message"]
    assert "Xid 48" in told["message"]

    # The driver has already had as many other nodes repaired in this hour as the brake allows.
    others = json.dumps({f"other-{number}": time.time() for number in range(10)})
    lab.run("kubectl", "annotate", "--overwrite", "-n", "gpus", "lease", BRAKE, f"{REPAIRS}={others}")
    for gpu in lab.gpus():
        inject(lab, "xid", gpu["metadata"]["name"], "119")
    eventually(lambda: "Repair: tripped: repairs on more than 10 nodes" in lab.repair_status())
    eventually(lambda: "Slots: -" in lab.repair_status())
    eventually(lab.offered, (0, 4))
    assert len(repaired(lab)) == 1
    scrape = f"http://{lab.daemon_pods()[0]['status']['podIP']}:9421/metrics"
    samples = lab.run("busybox", "wget", "-qO-", scrape)
    assert f'device_api_repair_stopped{{by="tripped",node="{NODE}"}} 1' in samples
    assert f'device_api_repair_stopped{{by="paused",node="{NODE}"}} 0' in samples

    lab.run("device-ctl", "--cluster", "repair", "resume")
    eventually(lab.offered, (4, 4))

    inject(lab, "xid", next(gpu["spec"]["uuid"] for gpu in lab.gpus() if gpu["spec"]["uuid"] != uuid), "79")
    eventually(lab.wants_a_reboot)


def test_the_default_reset_is_the_drivers_own_program_and_names_who_is_in_the_way(lab, helm):
    (root := lab.folder / "driver").joinpath("usr/bin").mkdir(parents=True)
    for folder in ("sys", "dev"):
        (root / folder).mkdir()
    shutil.copy(lab.run("sh", "-c", "command -v busybox").strip(), root / "usr/bin/sh")
    (root / "usr/bin/nvidia-smi").write_text("""#!/usr/bin/sh
for link in /sys/class/net/pod*; do test -e "$link" || exit 9; done
test "$1 $2" = "--gpu-reset -i" && echo "stand-in refuses $3" && exit 3
""")
    (root / "usr/bin/nvidia-smi").chmod(0o755)
    helm("install", CHART, "--create-namespace", **VALUES, nvidiaDriverRoot=str(root), repair={"enabled": True})
    eventually(lab.offered, (4, 4))
    gpu = lab.gpus()[0]
    uuid, node = gpu["metadata"]["name"], root / f"dev/nvidia{gpu['status']['hardware'].get('minorNumber', 0)}"
    with lab.background("sh", "-c", f"exec sleep 600 3>{node}"):
        inject(lab, "xid", uuid, "48")
        eventually(lambda: "WaitingForIdle it is open in sleep (process" in lab.repair_status())
    eventually(lambda: "RebootRequested" in lab.repair_status())
    assert f"ended with 3: stand-in refuses {uuid}" in lab.repair_status()


EXPORTER_LABEL = "nvidia.com/gpu.deploy.dcgm-exporter"
# Like the driver, it refuses while any process has the GPU open. It runs in the agent's container.
NVIDIA_SMI = """#!/bin/sh
test "$1" = --gpu-reset || exit 0
if ls -l /host-proc/[0-9]*/fd/ 2>/dev/null | grep -q "/dev/nvidia$GPU_INDEX$"; then echo "in use"; exit 255; fi
exec device-fake-server inject --bind-address=unix:///var/run/nvidia-device-api/device-api.sock reset "$GPU_UUID"
"""


@pytest.fixture
def exporter(lab):
    """Runs a DaemonSet of dcgm-exporter's shape, which has GPU 0 open. Returns a function that names its ready pod."""
    container = {
        "name": "exporter",
        "image": BUSYBOX,
        "command": ["sh", "-c", "exec sleep 3600 3>/dev/nvidia0"],
        "securityContext": {"privileged": True},
    }
    pod = {"nodeSelector": {EXPORTER_LABEL: "true"}, "terminationGracePeriodSeconds": 5, "containers": [container]}
    labels = {"app": "nvidia-dcgm-exporter"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    lab.ensure_namespace("gpu-operator")
    lab.label_node(f"{EXPORTER_LABEL}=true")
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "exporter"}, "spec": spec}
    lab.apply(daemon_set, namespace="gpu-operator")
    yield lambda: lab.ready_pod("app=nvidia-dcgm-exporter", "gpu-operator")
    lab.label_node(f"{EXPORTER_LABEL}-", f"{PAUSED_UNTIL}-")


def test_one_value_repairs_a_gpu_beside_the_exporter_and_an_uninstall_leaves_nothing_behind(lab, helm, exporter):
    def labels():
        return lab.node()["metadata"]["labels"] | {HEALTH_LABEL: "any"}

    (root := lab.folder / "flat-driver").joinpath("bin").mkdir(parents=True)
    (root / "bin/nvidia-smi").write_text(NVIDIA_SMI)
    (root / "bin/nvidia-smi").chmod(0o755)
    values = VALUES | {"fake": {"enabled": True, "gpus": 1}, "nvidiaDriverRoot": str(root)}
    helm("install", CHART, "--create-namespace", **values, repair={"enabled": True})
    eventually(lab.offered, (1, 1))
    lab.start_pod("victim", {GPU: 1})
    first = exporter()
    before = labels()

    inject(lab, "xid", "0", "48")
    eventually(lambda: len(repaired(lab)), 1)
    eventually(lab.offered, (1, 1))
    assert pods(lab) == []
    assert exporter() != first
    assert labels() == before
    assert not lab.get("events", "--field-selector=reason=RepairFailed")["items"]

    inject(lab, "xid", "0", "79")
    eventually(lab.wants_a_reboot)
    eventually(lab.taint, "RebootRequested")
    lab.run("helm", "uninstall", "gpus", "-n", "gpus")
    assert not lab.wants_a_reboot()
    assert lab.taint() is None


def test_an_uninstall_resumes_the_exporter_of_a_node_whose_agent_is_not_running(lab, helm, exporter):
    helm("install", CHART, "--create-namespace", **VALUES, repair={"enabled": True}, nodeSelector={"no": "node"})
    lab.label_node(f"{EXPORTER_LABEL}={PAUSED}", f"{PAUSED_UNTIL}=20990101T000000Z")

    def is_refused_to_the_hook(label, value):
        return lab.is_refused_to_the_hook({"metadata": {"labels": {label: value}}}, "--subresource=status")

    eventually(lambda: is_refused_to_the_hook("nvidia.com/gpu.deploy.driver", "true"))
    eventually(lambda: is_refused_to_the_hook(EXPORTER_LABEL, "false"))
    lab.run("helm", "uninstall", "gpus", "-n", "gpus")
    labels = lab.node()["metadata"]["labels"]
    assert labels[EXPORTER_LABEL] == "true"
    assert PAUSED_UNTIL not in labels
    assert exporter()
