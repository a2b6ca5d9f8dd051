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
    for namespace in ("default", "other", "monitors"):  # Their pods cannot end without their driver.
        lab.run("kubectl", "delete", "deployments,pods", "--all", "--cascade=foreground", "-n", namespace)
    lab.run("kubectl", "delete", "resourceclaims,resourceclaimtemplates", "--all", "--all-namespaces")


def listed(lab, pool=""):
    specs = [each["spec"] for each in lab.get("resourceslices")["items"]]
    return [device["name"] for spec in specs if spec["pool"]["name"] == NODE + pool for device in spec["devices"] or ()]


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
    eventually(lambda: {lab.pod(name)["status"]["phase"] for name in names}, {"Running"})


def nodes_in(lab, name, pattern=r"/dev/nvidia\d+", container="main"):
    found = lab.run("kubectl", "exec", name, "-c", container, "--", "find", "/dev", "-type", "c").split()
    return frozenset(path for path in found if re.fullmatch(pattern, path))


def test_the_quick_starts_shapes_run_and_only_a_claim_gives_gds_and_gdrcopy(lab, install):
    install(8, {"gpus": 8}, auxiliaryResources=["gds", "gdrcopy"])
    manual = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/dra.md").read_text(), re.M | re.S)[0]
    chosen = lab.gpus()[7]
    template = template_of(claim("one"))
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
    eventually(lambda: "cannot allocate all claims" in json.dumps(lab.pod("second")["status"]))

    lab.run("kubectl", "delete", "pod", "-n", "gpus", server)
    lab.ready_pod(SERVER, "gpus")
    before = lab.get("resourceslice", f"{NODE}.gpu.nvidia.com")["metadata"]["uid"]
    lab.control("restart-kubelet")
    eventually(lambda: lab.get("resourceslice", f"{NODE}.gpu.nvidia.com")["metadata"]["uid"] != before)
    eventually(lambda: is_all_well(lab))
    assert len(listed(lab)) == 1
    assert lab.pod("second")["status"]["phase"] == "Pending"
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


def sharing_values(replicas, **more):
    resources = [{"name": "nvidia.com/gpu", "replicas": replicas}]
    config = {"version": "v1", "sharing": {"timeSlicing": {"resources": resources, **more}}}
    return {"config": {"map": {"sliced": config}}, "extraArgs": ["--shared-devices-allocation-policy=packed"]}


def deployment(name, source, replicas):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod(name, source)["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def template_of(claim):
    return claim | {"kind": "ResourceClaimTemplate", "spec": {"spec": claim["spec"]}}


def gpus_of_running_pods(lab):
    """The device node that each running pod of a Deployment sees, by the pod's name."""
    pods = [each for each in lab.get("pods", "-A", "-l", "app")["items"] if each["status"]["phase"] == "Running"]
    return {
        name: lab.run("kubectl", "exec", "-n", namespace, name, "--", "sh", "-c", "ls /dev/nvidia[0-9]*").strip()
        for namespace, name in ((each["metadata"]["namespace"], each["metadata"]["name"]) for each in pods)
    }


def break_and_await_repair(lab, count):
    """Breaks the one GPU that the Deployments' pods have, and checks that they all move to another."""
    eventually(lambda: len(gpus_of_running_pods(lab)), count)
    before = gpus_of_running_pods(lab)
    (device,) = set(before.values())
    eventually(lambda: max(len(gpu["status"].get("allocations", ())) for gpu in lab.gpus()) >= count)
    uuid = lab.gpu_held_by(min(before))["spec"]["uuid"]
    lab.run_beside_the_server("device-fake-server", "inject", "xid", uuid, "48")
    eventually(lambda: len(gpus_of_running_pods(lab).keys() - before.keys()), count, seconds=90)
    eventually(lambda: len(lab.get("events", "--field-selector=reason=Repaired,involvedObject.kind=Gpu")["items"]), 1)
    return device, gpus_of_running_pods(lab)


@pytest.mark.usefixtures("no_repair_leftovers")
def test_three_pods_in_two_namespaces_share_a_gpu_and_move_when_it_is_repaired(lab, install):
    install(0, {"gpus": 2}, repair={"enabled": True}, **sharing_values(3, failRequestsGreaterThanOne=True))
    eventually(lambda: len(listed(lab, "/shares-0")), 6)
    lab.ensure_namespace("other")
    long = config({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}})
    share = template_of(claim("share", request("gpu", "shared-gpu"), config=[long]))
    for namespace, replicas in (("default", 2), ("other", 1)):
        lab.apply(share, deployment("web", {"resourceClaimTemplateName": "share"}, replicas), namespace=namespace)
    lab.apply(claim("whole"), pod("whole", named("whole")))
    faulty, after = break_and_await_repair(lab, 3)
    assert faulty not in after.values()
    eventually(lambda: len(listed(lab, "/shares-0")), 6)
    assert lab.pod("whole")["status"]["phase"] == "Pending"
    in_use = lab.gpu_held_by(min(after))["spec"]["uuid"]
    eventually(lambda: lab.get("gpunode", NODE)["status"].get("timeSliceIntervals"), {in_use: "Long"})
    two = claim("two", {"name": "gpu", "exactly": {"deviceClassName": "shared-gpu.nvidia.com", "count": 2}})
    assert "only one share" in refusal_of(lab, two)


@pytest.mark.usefixtures("no_repair_leftovers")
def test_the_replacements_of_a_shared_claims_pods_do_not_join_it_on_the_faulty_gpu(lab, install):
    """The last pod joins through an init container, which the kubelet tells no driver of."""
    install(2, {"gpus": 2}, repair={"enabled": True})
    lab.apply(claim("shared"), deployment("web", named("shared"), 2))
    eventually(lambda: len(gpus_of_running_pods(lab)), 2)
    late = pod("late", named("shared"))
    late["spec"] |= {"initContainers": late["spec"]["containers"], "containers": [{"name": "idle", "image": BUSYBOX}]}
    lab.apply(late)
    eventually(lambda: "running" in lab.pod("late")["status"].get("initContainerStatuses", [{}])[0].get("state", {}))
    _, after = break_and_await_repair(lab, 2)
    assert len(set(after.values())) == 1
    assert len(lab.get("events", "--field-selector=reason=EvictedForGpuRepair")["items"]) == 3
    assert lab.get("events", "--field-selector=reason=FailedPrepareDynamicResources")["items"] == []
    eventually(lab.taint, None)


def config(sharing=None, kind="GpuConfig", requests=(), driver="gpu.nvidia.com", **more):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **more}
    parameters |= {"sharing": sharing} if sharing else {}
    return {"requests": list(requests), "opaque": {"driver": driver, "parameters": parameters}}


def refusal_of(lab, manifest):
    return lab.attempt("kubectl", "create", "--dry-run=server", "-f", "-", input=json.dumps(manifest)).stderr


def check_the_policy_on_claims(lab):
    sliced = {"strategy": "TimeSlicing"}
    either = {
        "name": "gpu",
        "firstAvailable": [{"name": each, "deviceClassName": f"{each}.nvidia.com"} for each in ("gpu", "mig")],
    }
    vfio = {"name": "gpu", "exactly": {"deviceClassName": "vfio.gpu.nvidia.com"}}
    mps = config({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}})
    eventually(lambda: "and not MPS" in refusal_of(lab, claim("c", config=[mps])))
    assert "and not MPS" in refusal_of(lab, template_of(claim("c", config=[mps])))
    of_a_class = {"kind": "DeviceClass", "spec": {"config": [{"opaque": mps["opaque"]}]}}
    assert "and not MPS" in refusal_of(lab, claim("c") | of_a_class)
    for wanted, given, requested in [
        ("unknown field", config(shareing={}), request("gpu")),
        ("unknown field", config(sliced | {"interval": "Long"}), request("gpu")),
        ("write a config's sharing as", config("TimeSlicing"), request("gpu")),
        ("write a config's sharing as", config(sliced | {"timeSlicingConfig": "Long"}), request("gpu")),
        ("must be a GpuConfig or", config(kind="Other"), request("gpu")),
        ("must be Default, Short", config(sliced | {"timeSlicingConfig": {"interval": "long"}}), request("gpu")),
        ("only a whole GPU", config(sliced | {"timeSlicingConfig": {}}, "MigDeviceConfig"), request("gpu", "mig")),
        ("cannot apply", config(kind="VfioDeviceConfig", requests=["gpu"]), request("gpu")),
        ("cannot apply", config(requests=["gpu"]), either),
        ("", config(requests=["gpu/gpu"]), either),
        ("", config(sliced, "MigDeviceConfig"), request("gpu")),
        ("", config(kind="VfioDeviceConfig", requests=["gpu"], iommu={}), vfio),
        ("", config(kind="ComputeDomainChannelConfig", driver="compute-domain.nvidia.com"), request("gpu")),
    ]:
        refusal = refusal_of(lab, claim("c", requested, config=[given]))
        assert wanted in refusal
        assert bool(refusal) == bool(wanted), refusal


def check_admin_access(lab):
    """A monitor gets the GPUs that are in service, even a held one, and holds none."""
    lab.ensure_namespace("monitors")
    lab.run("kubectl", "label", "--overwrite", "namespace", "monitors", "resource.kubernetes.io/admin-access=true")
    every = {
        "name": "gpu",
        "exactly": {"deviceClassName": "gpu.nvidia.com", "allocationMode": "All", "adminAccess": True},
    }
    lab.apply(claim("all", every), pod("monitor", named("all")), namespace="monitors")
    eventually(lambda: lab.pod("monitor", "monitors")["status"]["phase"], "Running")
    results = lab.get("resourceclaim", "-n", "monitors", "all")["status"]["allocation"]["devices"]["results"]
    assert [each["device"] for each in results] == listed(lab)
    assert {each["pod"] for gpu in lab.gpus() for each in gpu["status"].get("allocations", ())} == {"job"}
    lab.run("kubectl", "delete", "pod", "-n", "monitors", "monitor")


def test_after_a_move_from_the_plugin_claims_are_checked_and_pods_end_in_a_driver_upgrade(lab, helm, install):
    helm("install", CHART, "--create-namespace", fake={"enabled": True, "gpus": 3}, deviceListStrategy="cdi-cri")
    eventually(lab.offered, (3, 3))
    lab.start_pod("earlier", {"nvidia.com/gpu": 3})
    lab.run("kubectl", "delete", "pod", "earlier")
    helm("upgrade", CHART, "--reset-then-reuse-values", dra={"enabled": True})
    eventually(lambda: len(listed(lab)), 3)
    eventually(lambda: [gpu["status"].get("allocationsKnown") for gpu in lab.gpus()], [True] * 3, seconds=20)

    check_the_policy_on_claims(lab)
    lab.apply(claim("job"), pod("job", named("job")))
    until_running(lab, "job")
    lab.run("device-ctl", "cordon", "2")
    eventually(lambda: len(listed(lab)), 2)
    check_admin_access(lab)

    server = lab.ready_pod(SERVER, "gpus")
    lab.label_node("nvidia.com/gpu.deploy.client=paused-for-driver-upgrade")
    try:
        eventually(lambda: listed(lab), [])
        lab.run("kubectl", "delete", "pod", "job")
        assert "paused-for-driver-upgrade" in lab.attempt("device-ctl", "doctor").stdout
    finally:
        lab.label_node("nvidia.com/gpu.deploy.client-")
    eventually(lambda: len(listed(lab)), 2)
    assert lab.ready_pod(SERVER, "gpus") == server
