"""The agent in the chart's pod, as an operator meets it."""

import json
import re

import pytest

from tests.e2e.configs import CONFIG_LABEL, CONFIGS
from tests.e2e.lab import CHART, GPU, GPUS_READY, NODE, ROOT, VERSION, eventually
from tests.support.releases import RELEASES, unpack_release

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

SERVER = "app.kubernetes.io/name=node-device-api"
CORDONING, *_ = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/fleet.md").read_text(), re.M | re.S)


@pytest.fixture
def last_releases_chart(lab):
    return unpack_release(RELEASES[-1], lab.folder) / "deploy/chart"


def test_kubectl_finds_the_gpu_the_cause_and_the_pod_and_cordons_another(lab, helm, last_releases_chart):
    # The lab has only today's image, so the last release's chart runs that too.
    values = {"fake": {"enabled": True, "gpus": 4}, "deviceListStrategy": "cdi-cri", "image": {"tag": VERSION}}

    def cluster_wide():
        return lab.run("kubectl", "get", "-o=name", "-n", "gpus", "crds,validatingadmissionpolicies,jobs")

    before = cluster_wide()
    assert "device.nvidia.com" not in before
    helm("install", last_releases_chart, "--create-namespace", **values, config={"map": CONFIGS, "default": "whole"})
    eventually(lab.offered, (4, 4))
    helm("upgrade", CHART, "--reset-then-reuse-values", agent={"enabled": True})
    eventually(lambda: lab.node_condition(GPUS_READY), "True")
    server = lab.ready_pod(SERVER, "gpus")
    containers = lab.pod(server, "gpus")["spec"]["containers"]
    has_a_token = {each["name"]: "serviceaccount" in json.dumps(each["volumeMounts"]) for each in containers}
    assert has_a_token == {"nvidia-device-plugin": False, "device-agent": True}
    eventually(lab.offered, (4, 4))

    lab.start_pod("trainer", {GPU: 1})
    uuid = lab.gpu_held_by("trainer")["metadata"]["name"]
    lab.run("kubectl", "exec", "-n", "gpus", server, "--", "device-fake-server", "inject", "xid", uuid, "48")
    not_ready = "kubectl", "get", "gpus", "--no-headers", "--field-selector=status.summary.ready!=True"
    row = rf"{NODE}\.{uuid.lower()} +{NODE} +\d +NVIDIA H100.* False +Xid 48: .* COMPONENT_RESET +default/trainer\n"
    eventually(lambda: bool(re.fullmatch(row, lab.run(*not_ready))))
    eventually(lambda: f"({uuid}) of this pod has failed: Xid 48" in lab.run("kubectl", "describe", "pod", "trainer"))
    for what in (("gpu", f"{NODE}.{uuid.lower()}"), ("node", NODE)):
        eventually(lambda what=what: bool(re.search("Warning +XidError", lab.run("kubectl", "describe", *what))))
    assert lab.node_condition(GPUS_READY) == "False"
    eventually(
        lambda: lab.run("kubectl", "get", "gpunodes", "--no-headers").split(), [NODE, "True", "degraded", "4", "3"]
    )
    eventually(lab.offered, (3, 4))

    other = lab.get("gpus", "--field-selector=status.summary.ready=True")["items"][0]["metadata"]["name"]
    *cordon, _ = CORDONING.splitlines()
    lab.run("env", f"GPU={other}", "sh", "-ec", "\n".join(cordon))
    eventually(lab.offered, (2, 4))
    lab.run("env", f"GPU={other}", "sh", "-ec", CORDONING)
    eventually(lab.offered, (3, 4))
    lab.run("device-ctl", "--cluster", "cordon", other)
    eventually(lab.offered, (2, 4))

    lab.label_node(f"{CONFIG_LABEL}=sliced")
    eventually(lambda: lab.offered()[1] > 4)
    lab.run("kubectl", "label", "node", NODE, f"{CONFIG_LABEL}-")

    lab.run("helm", "uninstall", "gpus", "-n", "gpus")
    assert lab.node_condition(GPUS_READY) is None
    eventually(cluster_wide, before)
    eventually(lambda: lab.offered()[0], 0)
    helm("install", CHART, **values)
    eventually(lab.offered, (2, 4))
