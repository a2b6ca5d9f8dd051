"""What the chart makes of values for NVIDIA's DRA chart, and of the GPU Operator's GPUCluster."""

import pytest
import yaml

from tests.e2e.configs import MPS_CONFIG
from tests.e2e.test_chart import LARGE, attempt, by_name, pod_of, template, variables

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

THEIRS = {"gpuResourcesEnabledOverride": True}
GPU_CLUSTER = {"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}}
NO_DOMAINS = {"computeDomains": {"enabled": False}}


@pytest.fixture
def lab(shared_lab):
    """Rendering leaves nothing to clear."""
    return shared_lab


def required_of_nodes(pod):
    (term,) = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return term["matchExpressions"]


def test_its_charts_values_are_taken(lab):
    plugin = {
        "nodeSelector": {"pool": "gpus", "nvidia.com/gpu.deploy.client": "true"},
        "kubeletRegistrarDirectoryPath": "/data/kubelet/plugins_registry",
        "containers": {"gpus": {"resources": LARGE, "env": [{"name": "A", "value": "b"}]}},
    }
    values = {"resources": {"gpus": {"enabled": True}, **NO_DOMAINS}, "featureGates": {"TimeSlicingSettings": True}}
    pod = pod_of(template(lab, **THEIRS, **values, kubeletPlugin=plugin, nvidiaCDIHookPath="/opt/hook"))
    (server,) = pod["containers"]
    assert pod["nodeSelector"] == {"pool": "gpus"}
    assert [each["operator"] for each in required_of_nodes(pod)] == ["NotIn", "Exists"]
    assert server["resources"] == LARGE
    assert server["securityContext"]["privileged"]
    assert (
        variables(server).items() >= {"DEVICE_API_DRA": "true", "NVIDIA_CDI_HOOK_PATH": "/opt/hook", "A": "b"}.items()
    )
    assert by_name(pod["volumes"])["plugins-registry"]["hostPath"]["path"] == "/data/kubelet/plugins_registry"


def test_its_switches_never_reach_a_containers_resources(lab):
    pod = pod_of(template(lab, resources=NO_DOMAINS, config={"map": {"a": "{}"}}))
    assert variables(pod["containers"][0])["DEVICE_API_DRA"] == "true"
    assert {key for each in pod["containers"] + pod["initContainers"] for key in each["resources"]} == {"requests"}


def test_a_gpu_cluster_is_taken(lab):
    spec = {
        "draDriver": NO_DOMAINS | {"imagePullSecrets": ["registry"], "gpus": {"kubeletPlugin": {"resources": LARGE}}},
        "hostPaths": {"driverInstallDir": "/opt/driver", "kubeletRootDir": "/data/kubelet"},
        "daemonsets": {"priorityClassName": "high", "rollingUpdate": {"maxUnavailable": "2"}},
    }
    done = attempt(lab, GPU_CLUSTER | {"spec": spec, "status": {"state": "ready"}})
    objects = list(filter(None, yaml.safe_load_all(done.stdout)))
    assert "gpu.nvidia.com" not in [each["metadata"]["name"] for each in objects]
    (daemon_set,) = (each["spec"] for each in objects if each["kind"] == "DaemonSet")
    pod = daemon_set["template"]["spec"]
    assert daemon_set["updateStrategy"]["rollingUpdate"] == {"maxUnavailable": 2}
    assert required_of_nodes(pod)[0]["values"] == ["node-device-api", "node-device-api_paused-for-driver-upgrade"]
    assert pod["imagePullSecrets"] == [{"name": "registry"}]
    assert pod["priorityClassName"] == "high"
    assert pod["containers"][0]["resources"] == LARGE
    assert variables(pod["containers"][0])["NVIDIA_DRIVER_ROOT"] == "/opt/driver"


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (THEIRS | {"resources": {"computeDomains": {"enabled": True}}}, "with resources.gpus.enabled=false"),
        ({"resources": {"gpus": {"enabled": False}}}, "write dra.enabled=true"),
        (THEIRS | {"featureGates": {"MPSSupport": True}}, "use sharing.timeSlicing"),
        (THEIRS | {"consumableShares": 4}, "shared-gpu.nvidia.com"),
        (THEIRS | {"config": {"map": {"mps": MPS_CONFIG}}}, "use sharing.timeSlicing"),
        (THEIRS | {"image": {"repository": "example/dra-driver-nvidia-gpu"}}, "your build"),
        ({"kubeletPlugin": {"nodeSelector": {"a": "b"}}}, "set dra.enabled=true"),
        (GPU_CLUSTER | {"spec": {"draDriver": {}}}, "--set spec.draDriver.computeDomains.enabled=false"),
        (THEIRS | {"kubeletPlugin": {"containers": {"gpus": {"resources": {"gpus": 1}}}}}, "remove gpus"),
        ({"draDriver": {"version": "v0.5.0"}}, "kubectl get gpucluster"),
    ],
)
def test_what_has_no_meaning_here_is_refused_with_what_to_write(lab, values, advice):
    assert advice in attempt(lab, values).stderr


@pytest.mark.parametrize("values", [{"dra": {"enabled": True}}, {"deviceListStrategy": "cdi-cri"}])
def test_with_cdi_the_server_sees_the_hosts_hook_whatever_the_driver_root(lab, values):
    unprivileged = {"securityContext": {"runAsUser": 0}, "nvidiaDriverRoot": "/run/nvidia/driver"}
    assert by_name(pod_of(template(lab, **values, **unprivileged))["volumes"])["host-root"]["hostPath"]["path"] == "/"
