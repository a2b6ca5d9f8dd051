"""examples/drainer, built and deployed as its files say, under the real kubelet and disruption controller."""

import pytest

from tests.e2e.lab import CHART, GPU, GPUS_READY, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

MANIFEST = ROOT / "examples/drainer/manifest.yaml"


@pytest.fixture
def drainer(lab, image_archive):
    lab.run("ctr", "-n", "k8s.io", "images", "import", f"{image_archive}.drainer")
    yield
    lab.run("kubectl", "delete", "poddisruptionbudgets", "--all")
    lab.run("kubectl", "delete", "--ignore-not-found", "-f", MANIFEST)


@pytest.mark.usefixtures("drainer")
def test_it_drains_a_failed_gpu_once_its_disruption_budget_allows_and_across_a_rollout(lab, helm):
    def pods():
        return sorted(pod["metadata"]["name"] for pod in lab.pods())

    def logs():
        return lab.run("kubectl", "logs", "-n", "gpu-drainer", "-l", "app.kubernetes.io/name=gpu-drainer", "--tail=-1")

    def roll_out():
        lab.run("kubectl", "rollout", "status", "-n", "gpu-drainer", "deployment/gpu-drainer", "--timeout=110s")

    values = {"fake": {"enabled": True, "gpus": 3}, "deviceListStrategy": "cdi-cri", "agent": {"enabled": True}}
    helm("install", CHART, "--create-namespace", **values)
    eventually(lambda: lab.node_condition(GPUS_READY), "True")
    eventually(lab.offered, (3, 3))
    lab.run("kubectl", "apply", "-f", MANIFEST)
    for name in ("guarded", "plain", "sound"):
        lab.start_pod(name, {GPU: 1}, app=name)
    lab.run("kubectl", "create", "poddisruptionbudget", "guard", "--selector=app=guarded", "--min-available=1")
    roll_out()

    for name in ("guarded", "plain"):
        lab.run_beside_the_server("device-fake-server", "inject", "xid", lab.gpu_held_by(name)["spec"]["uuid"], "48")
    eventually(pods, ["guarded", "sound"])
    eventually(lambda: "default/guarded: blocked: The disruption budget guard" in logs())
    eventually(lambda: "default/plain: evicted" in lab.run("kubectl", "describe", "gpus"))

    lab.run("kubectl", "rollout", "restart", "-n", "gpu-drainer", "deployment/gpu-drainer")
    roll_out()
    lab.run("kubectl", "delete", "poddisruptionbudget", "guard")
    eventually(pods, ["sound"])
    assert "Traceback" not in logs()
