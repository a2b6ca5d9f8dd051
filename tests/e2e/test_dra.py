"""DRA from our chart, under a real scheduler and kubelet, with the rights that the chart gives."""

import json
import re

import pytest
import yaml

from tests.e2e.lab import BUSYBOX, CHART, NODE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image")]

SERVER = "app.kubernetes.io/name=node-device-api"
AUXILIARY_NODES = {"/dev/nvidia-fs0", "/dev/gdrdrv"}


@pytest.fixture
def install(lab, helm):
    def install(devices, fake, **values):
        helm("install", CHART, "--create-namespace", dra={"enabled": True}, fake={"enabled": True} | fake, **values)
        lab.ready_pod(SERVER, "gpus")
        eventually(lambda: len(listed(lab)), devices)

    yield install
    lab.run("kubectl", "delete", "pods", "--all")  # They cannot end without their driver.
    lab.run("kubectl", "delete", "resourceclaims,resourceclaimtemplates", "--all")


def listed(lab):
    specs = [each["spec"] for each in lab.get("resourceslices")["items"]]
    return [device["name"] for spec in specs if spec["pool"]["name"] == NODE for device in spec["devices"] or ()]


def request(name, type="gpu", selector=""):
    selectors = [{"cel": {"expression": selector}}] if selector else []
    return {"name": name, "exactly": {"deviceClassName": f"{type}.nvidia.com", "selectors": selectors}}


def claim(name, *requests, **rest):
    spec = {"devices": {"requests": requests or [request("gpu")], **rest}}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}


def pod(name, source, containers=(("main", {}),)):
    spec = {
        "containers": [
            {"name": each, "image": BUSYBOX, "resources": {"claims": [{"name": "devices"} | part]}}
            for each, part in containers
        ],
        "resourceClaims": [{"name": "devices"} | source],
        "terminationGracePeriodSeconds": 0,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def named(claim):
    return {"resourceClaimName": claim}


def until_running(lab, *names):
    eventually(lambda: {lab.get("pod", name)["status"]["phase"] for name in names}, {"Running"})


def nodes_in(lab, name, pattern=r"/dev/nvidia\d+", container="main"):
    found = lab.run("kubectl", "exec", name, "-c", container, "--", "find", "/dev", "-type", "c").split()
    return frozenset(path for path in found if re.fullmatch(pattern, path))


def test_the_quick_starts_shapes_run_and_only_a_claim_gives_gds_and_gdrcopy(lab, install):
    install(8, {"gpus": 8}, auxiliaryResources=["gds", "gdrcopy"])
    manual = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/dra.md").read_text(), re.M | re.S)[0]
    chosen = lab.gpus()[7]
    template = claim("one") | {"kind": "ResourceClaimTemplate", "spec": {"spec": claim("one")["spec"]}}
    each_its_own = {"resourceClaimTemplateName": "one"}
    selector = f"device.attributes['gpu.nvidia.com'].uuid == '{chosen['metadata']['name']}'"
    lab.apply(claim("chosen", request("gpu", selector=selector)), pod("choosy", named("chosen")))
    until_running(lab, "choosy")
    lab.apply(
        *(template, pod("first", each_its_own), pod("second", each_its_own)),
        pod("two-containers", each_its_own, [("main", {}), ("other", {})]),
        *(claim("shared"), pod("sharer-1", named("shared")), pod("sharer-2", named("shared"))),
        *yaml.safe_load_all(re.sub(r"image: \S+", f"image: {BUSYBOX}", manual)),
    )
    apart = ["choosy", "first", "second", "two-containers", "sharer-1", "trainer"]
    until_running(lab, *apart, "sharer-2")
    seen = {name: nodes_in(lab, name) for name in apart}
    assert {len(each) for each in seen.values()} == {1}
    assert len(set(seen.values())) == len(apart)
    assert seen["choosy"] == {f"/dev/nvidia{chosen['status']['hardware']['minorNumber']}"}
    assert nodes_in(lab, "two-containers", container="other") == seen["two-containers"]
    assert nodes_in(lab, "sharer-2") == seen["sharer-1"]
    assert lab.devices_in("trainer") >= AUXILIARY_NODES
    assert not lab.devices_in("first") & AUXILIARY_NODES
    eventually(lambda: len(lab.gpu_held_by("sharer-1")["status"]["allocations"]), 2)

    as_the_server = "--as=system:serviceaccount:gpus:gpus-node-device-api"
    attempt = lab.attempt("kubectl", as_the_server, "delete", "resourceslice", f"{NODE}.gpu.nvidia.com")
    assert "for the node that its token is bound to" in attempt.stderr


def test_mig_devices_of_one_parent(lab, install):
    install(11, {"profile": "a100-mig", "gpus": 2}, migStrategy="mixed")
    profiles = {"small": "1g.5gb", "large": "3g.20gb"}
    requests = [
        request(name, "mig", f"device.attributes['gpu.nvidia.com'].profile == '{each}'")
        for name, each in profiles.items()
    ]
    lab.apply(
        claim("parts", *requests, constraints=[{"matchAttribute": "gpu.nvidia.com/parentUUID"}]),
        pod("split", named("parts"), [(name, {"request": name}) for name in profiles]),
    )
    until_running(lab, "split")
    assert [nodes_in(lab, "split", container=name) for name in profiles] == [{"/dev/nvidia1"}] * 2
    small, large = (nodes_in(lab, "split", r"/dev/nvidia-caps/.*", name) for name in profiles)
    assert len(small) == 2
    assert len(large) == 2
    assert small & large == set()


def test_a_pod_waits_for_a_faulty_gpu_and_restarts_lose_no_pod_claim_or_fault(lab, install):
    install(2, {"gpus": 2})
    lab.apply(claim("first"), pod("first", named("first")))
    until_running(lab, "first")
    held, container = lab.gpu_held_by("first")["metadata"]["name"], lab.container_of("first")
    (free,) = {gpu["metadata"]["name"] for gpu in lab.gpus()} - {held}
    server = lab.ready_pod(SERVER, "gpus")
    lab.run("kubectl", "exec", "-n", "gpus", server, "--", "device-fake-server", "inject", "xid", free, "48")
    eventually(lambda: len(listed(lab)), 1)
    lab.apply(claim("second"), pod("second", named("second")))
    eventually(lambda: "cannot allocate all claims" in json.dumps(lab.get("pod", "second")["status"]))

    lab.run("kubectl", "delete", "pod", "-n", "gpus", server)
    lab.ready_pod(SERVER, "gpus")
    before = lab.get("resourceslice", f"{NODE}.gpu.nvidia.com")["metadata"]["uid"]
    lab.control("restart-kubelet")
    eventually(lambda: lab.get("resourceslice", f"{NODE}.gpu.nvidia.com")["metadata"]["uid"] != before)
    eventually(lambda: is_all_well(lab))
    assert len(listed(lab)) == 1
    assert lab.get("pod", "second")["status"]["phase"] == "Pending"
    assert lab.container_of("first") == container
    assert lab.gpu_held_by("first")["metadata"]["name"] == held

    lab.run("device-ctl", "clear", free)
    until_running(lab, "second")
    assert lab.gpu_held_by("second")["metadata"]["name"] == free
    for name in (held, free):
        lab.run("device-ctl", "cordon", name)
    eventually(lambda: listed(lab), [])
    lab.run("kubectl", "delete", "pod", "first")
    eventually(lambda: [len(gpu["status"].get("allocations", ())) for gpu in lab.gpus()].count(0), 1)
    assert is_all_well(lab)


def is_all_well(lab):
    (node,) = json.loads(lab.run("device-ctl", "get", "gpunodes", "-o", "json"))["items"]
    return {each["status"] for each in node["status"]["conditions"]} == {"True"}
