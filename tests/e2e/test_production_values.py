"""deploy/chart/values-production.yaml, alone and under the files that the guides put on top of it."""

import json
import re

import pytest
import yaml

from deviceapi_agent._flags import device_agent
from deviceapi_agent._repair.options import take_policy
from deviceapi_agent._repair.policy import Mode, Policy
from tests.e2e.lab import CHART, ROOT, VERSION, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
PRODUCTION = CHART / "values-production.yaml"
INSTALL_GUIDE = (ROOT / "docs/guides/install.md").read_text()
MOVE_GUIDE = (ROOT / "docs/guides/move-from-nvidia.md").read_text()
(WITHOUT_PROMETHEUS,) = re.findall(r"add: --set (\S+)", PRODUCTION.read_text())


def first_yaml_block(page):
    return re.findall(r"^```yaml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[0]


def render(lab, *flags):
    """The objects, once the cluster has accepted them. It lacks the Prometheus Operator's kinds."""
    lab.ensure_namespace("gpus")
    text = lab.run("helm", "template", "gpus", CHART, "-n", "gpus", "-f", PRODUCTION, *flags)
    objects = list(filter(None, yaml.safe_load_all(text)))
    built_in = [each for each in objects if each["apiVersion"] != "monitoring.coreos.com/v1"]
    lab.run("kubectl", "apply", "--server-side", "--dry-run=server", "-f-", input="".join(map(json.dumps, built_in)))
    return objects


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_of(objects):
    (daemon_set,) = of_kind(objects, "DaemonSet")
    return daemon_set["spec"]["template"]["spec"]


def repair_policy(agent):
    return take_policy(
        device_agent.make_context("device-agent", [*agent["args"], "--node-name=a", "--namespace=b"]).params
    )


def test_as_it_stands_it_monitors_and_can_evict_or_reset_nothing(shared_lab):
    objects = render(shared_lab)
    server, agent = pod_of(objects)["containers"]

    assert server["securityContext"]["privileged"] is True
    assert repair_policy(agent) == Policy(mode=Mode.DRY_RUN, no_reboots=True)
    assert agent["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert "--burn-in" not in agent["args"]
    assert "pods/eviction" not in json.dumps(objects)
    assert {"PodMonitor", "PrometheusRule"} <= {each["kind"] for each in objects}


def test_without_the_prometheus_operator_it_fails_and_installs_as_the_guide_says(shared_lab):
    install = ("helm", "install", "gpus", CHART, "-n", "gpus", "--dry-run=server", "-f", PRODUCTION)
    advice = INSTALL_GUIDE.partition("**Without the Prometheus Operator**")[2]
    error = shared_lab.attempt(*install).stderr

    assert "the cluster has no kind PodMonitor or PrometheusRule" in error
    assert f"add --set {WITHOUT_PROMETHEUS}" in error
    shared_lab.run(*install, "--set", WITHOUT_PROMETHEUS)
    shared_lab.run(*install, "-f-", input=first_yaml_block(advice))


def test_a_template_for_a_cluster_that_has_yet_to_get_the_prometheus_operator_keeps_its_kinds(shared_lab):
    objects = render(shared_lab, "--api-versions=v1/Namespace")  # Argo CD passes the cluster's kinds like this.

    assert {"PodMonitor", "PrometheusRule"} <= {each["kind"] for each in objects}


def test_with_the_prometheus_operators_kinds_it_installs(shared_lab):
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANY_OBJECT}}
    names = {f"{kind.lower()}s.monitoring.coreos.com": kind for kind in ("PodMonitor", "PrometheusRule")}
    try:
        for name, kind in names.items():
            plural, _, group = name.partition(".")
            spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            shared_lab.apply(definition | {"metadata": {"name": name}, "spec": spec | {"versions": [version]}})
        install = ("helm", "install", "gpus", CHART, "-n", "gpus", "--dry-run=server", "-f", PRODUCTION)

        eventually(lambda: "kind: PrometheusRule" in shared_lab.attempt(*install).stdout)
    finally:
        shared_lab.run("kubectl", "delete", "customresourcedefinitions", "--ignore-not-found", *names)


def test_everything_that_the_guide_offers_can_be_opted_into(shared_lab):
    offered = re.findall(r"`([\w.]+): ([\w-]+)`", INSTALL_GUIDE.partition("Opt in to more")[2])
    objects = render(shared_lab, *(f"--set={name}={value}" for name, value in offered))
    _, agent = pod_of(objects)["containers"]

    assert repair_policy(agent).mode is Mode.ON
    assert repair_policy(agent).no_reboots is False
    assert "--burn-in" in agent["args"]
    assert "pods/eviction" in json.dumps(objects)
    assert len(of_kind(objects, "NetworkPolicy")) == 1


def test_the_guides_files_go_on_top_of_nvidias_values(shared_lab):
    nvidias = {
        "image": {"repository": "nvcr.io/nvidia/k8s-device-plugin", "tag": "v0.20.0"},
        "fullnameOverride": "nvidias",
        "gfd": {"enabled": True},
        "migStrategy": "mixed",
    }
    files = {
        "nvidia": json.dumps(nvidias),
        "site": first_yaml_block(INSTALL_GUIDE),
        "move": first_yaml_block(MOVE_GUIDE),
    }
    for name, text in files.items():
        (shared_lab.folder / f"{name}.yaml").write_text(text)

    objects = render(shared_lab, *(f"--values={shared_lab.folder}/{name}.yaml" for name in files))

    pod = pod_of(objects)
    assert of_kind(objects, "DaemonSet")[0]["metadata"]["name"] == "gpus-node-device-api"
    assert pod["nodeSelector"]["gpu-plugin"] == "node-device-api"
    assert pod["containers"][0]["image"] == f"REGISTRY/node-device-api:{VERSION}"
    monitoring = of_kind(objects, "PodMonitor") + of_kind(objects, "PrometheusRule")
    assert {each["metadata"]["labels"].get("release") for each in monitoring} == {"prometheus"}
