"""device-controller as the chart installs it."""

import json

import pytest
import yaml

from deviceapi.internal.vocabulary import HEALTH_LABEL, UNHEALTHY_TAINT
from tests.e2e.lab import CHART, GPU, GPUS_READY, NODE, VERSION, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

CONTROLLER = "app.kubernetes.io/name=device-controller"


def its_objects(text):
    found = filter(None, yaml.safe_load_all(text))
    return {
        (each["kind"], each["metadata"]["name"]): each for each in found if "-controller" in each["metadata"]["name"]
    }


def charted(lab, **values):
    values = {"fullnameOverride": "device-agent", "agent": {"enabled": True}} | values
    return its_objects(lab.run("helm", "template", "gpus", CHART, "-n", "gpus", "-f-", input=json.dumps(values)))


def test_the_chart_and_device_deploy_make_the_same_and_the_values_change_it(shared_lab):
    key = "Deployment", "device-agent-controller"
    command = "device-deploy", "agent", "-n", "gpus", f"--image=node-device-api:{VERSION}"
    assert its_objects(shared_lab.run(*command, "--no-controller")) == {}
    deployed = its_objects(shared_lab.run(*command))
    deployed[key]["spec"]["template"]["spec"]["containers"][0]["imagePullPolicy"] = "IfNotPresent"
    assert charted(shared_lab) == deployed
    assert charted(shared_lab, controller={"enabled": False}) == {}
    assert charted(shared_lab, agent={"enabled": False}) == {}

    own = {"replicas": 1, "requestsPerSecond": 7, "nodeSelector": {"pool": "system"}, "tolerations": []}
    objects = charted(shared_lab, controller=own, podLabels={"team": "a"}, metrics={"podMonitor": {"enabled": True}})
    spec = objects[key]["spec"]
    pod = spec["template"]["spec"]
    assert spec["replicas"] == 1
    assert spec["template"]["metadata"]["labels"]["team"] == "a"
    assert pod["containers"][0]["args"][-1] == "--requests-per-second=7"
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux", "pool": "system"}
    assert GPU not in [each["key"] for each in pod["tolerations"]]
    assert objects["PodMonitor", key[1]]["spec"]["selector"] == spec["selector"]

    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    shared_lab.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "restricted", "labels": labels}})
    objects[key]["metadata"]["namespace"] = "restricted"
    shared_lab.run(
        "kubectl", "create", "--dry-run=server", "--warnings-as-errors", "-f-", input=json.dumps(objects[key])
    )


@pytest.fixture
def tainted_gpu_node(lab):
    lab.run("kubectl", "taint", "node", NODE, f"{GPU}=present:NoSchedule")
    yield
    lab.run("kubectl", "taint", "node", NODE, f"{GPU}-")
    for verb, key in (("taint", UNHEALTHY_TAINT), ("label", HEALTH_LABEL), ("label", "runs")):
        lab.attempt("kubectl", verb, "node", NODE, f"{key}-")


@pytest.mark.usefixtures("image", "tainted_gpu_node")
def test_on_a_cluster_of_one_tainted_node_kubectl_shows_a_silent_agent_and_its_return(lab, helm):
    def readiness():
        return {each["status"]["summary"]["ready"] for each in lab.get("gpus,gpunodes")["items"] if "status" in each}

    lab.label_node("runs=true")
    values = {"fake": {"enabled": True, "gpus": 2}, "agent": {"enabled": True}, "nodeSelector": {"runs": "true"}}
    helm("install", CHART, "--create-namespace", "--wait", **values)
    eventually(readiness, {"True"})

    lab.label_node("runs-")
    eventually(readiness, {"Unknown"})
    assert "the agent of lab-node is silent" in lab.run("kubectl", "get", "gpus")
    (condition,) = [each for each in lab.node()["status"]["conditions"] if each["type"] == GPUS_READY]
    assert (condition["status"], condition["reason"]) == ("Unknown", "NodeSilent")
    logs = lab.run("kubectl", "logs", "-n", "gpus", "-l", CONTROLLER, "--tail=-1")
    assert logs.count("now leads") == 1
    assert "WARNING" not in logs
    pods = lab.pods("gpus", CONTROLLER)
    scrapes = (lab.run("busybox", "wget", "-qO-", f"http://{pod['status']['podIP']}:9422/metrics") for pod in pods)
    assert 'device_api_controller_marked_total{kind="Gpu"} 2.0' in "".join(scrapes)

    lab.label_node("runs=true")
    eventually(readiness, {"True"})
    eventually(lambda: lab.node_condition(GPUS_READY), "True")
