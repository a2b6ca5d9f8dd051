"""Renders our own manifests for a ClusterPolicy, by applying the operator's rules to the pod in manifests.yaml."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import yaml
from kubernetes import client as k8s

from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import VISIBLE_DEVICES
from deviceapi_deploy import _agent, _controller
from deviceapi_deploy._models import to_manifest
from deviceapi_deploy._platform import CLIENT_LABEL, Known, platform_of
from deviceapi_deploy._policy import ClusterPolicy, DaemonSets, Spec, Variable, ignored_settings
from deviceapi_deploy._quota import quotas_for
from deviceapi_deploy._tolerations import set_tolerations
from deviceapi_deploy._toolkit import toolkit_variables
from deviceapi_deploy._transform import (
    CONFIG_MANAGER,
    CONFIG_MANAGER_INIT,
    MANAGEMENT_DEVICE_ANNOTATION,
    PLUGIN,
    join_path,
    transform_pod,
)

NAME = "node-device-api"
DEVICE_PLUGINS_FOLDER = "/var/lib/kubelet/device-plugins"

# The operator names this volume after the ConfigMap, whose name may have dots or be that of another volume.
_CONFIGS_VOLUME = "available-configs"
_DRIVER_CONTAINER_ROOT = "/run/nvidia/driver"
_DEFAULT_REQUESTS = {
    PLUGIN: {"cpu": "50m", "memory": "128Mi"},
    CONFIG_MANAGER: {"cpu": "10m", "memory": "96Mi"},
    CONFIG_MANAGER_INIT: {"cpu": "10m", "memory": "96Mi"},
    "toolkit-validation": {"cpu": "10m", "memory": "16Mi"},
}
_RESERVED_LABELS = ("app", "app.kubernetes.io/part-of", "app.kubernetes.io/name", "device.nvidia.com/component")


@dataclass(frozen=True)
class Choices:
    """These are the settings that a ClusterPolicy has no field for. They come from device-deploy's flags."""

    image: str = ""
    node_selector: Mapping[str, str] = field(default_factory=dict)
    device_plugins_folder: str = DEVICE_PLUGINS_FOLDER
    known: Known = field(default_factory=Known)
    driver_from_runtime: bool = False
    """Whether NVIDIA's runtime gives the server the driver, for nodes on which the server cannot find it."""
    has_agent: bool = False
    agent_options: _agent.Options = field(default_factory=_agent.Options)
    has_controller: bool = True
    """Whether device-controller comes with the agent."""


@dataclass(frozen=True)
class Rendering:
    namespace: str
    manifests: list[dict[str, Any]]
    warnings: list[str]


def render(policy: ClusterPolicy, choices: Choices) -> Rendering:
    spec = policy.spec
    warnings = list(ignored_settings(policy))
    platform = platform_of(policy, choices.known, warnings)
    plain = _plain_manifests(platform.namespace)

    daemon_set = k8s.V1DaemonSet.model_validate(plain["DaemonSet"])
    template = daemon_set.spec.template
    assert template.spec
    pod = template.spec
    config_map = spec.device_plugin.config.name
    pod.node_selector = dict(choices.node_selector) or _nodes_without_another_plugin(spec)
    if platform.has_client_label and not choices.node_selector:
        # The affinity makes the pod leave, but the operator waits only for pods that have the label in this field.
        pod.node_selector[CLIENT_LABEL] = "true"
    pod.automount_service_account_token = bool(config_map)
    _move_host_paths(pod, spec, choices)
    transform_pod(template, _for_our_pod(spec, choices, warnings), platform.runtime)
    if template.metadata and template.metadata.annotations and not choices.driver_from_runtime:
        # It asks NVIDIA's NRI plugin for every GPU, which fails while one of them needs a reset.
        template.metadata.annotations.pop(MANAGEMENT_DEVICE_ANNOTATION, None)
    for volume in pod.volumes or ():
        if volume.config_map:
            volume.config_map.name = config_map
    _follow_users_variables(pod)
    _add_default_requests(pod)
    warnings += _apply_daemonsets(daemon_set.spec, spec.daemonsets)
    has_agent = choices.has_agent or any(choices.agent_options)
    warnings += set_tolerations(pod, spec.daemonsets, has_agent=has_agent)

    kinds = ["ServiceAccount"]
    if config_map:
        kinds += ["ClusterRole", "ClusterRoleBinding"]
    if platform.is_openshift:
        kinds += ["Role", "RoleBinding"]
        warnings.append(
            f"for OpenShift, a Role lets the service account {platform.namespace}/{NAME} use the privileged SCC; "
            "if this is not OpenShift, give --no-openshift"
        )
    manifests = [plain[kind] for kind in kinds]
    workload = to_manifest(daemon_set)
    controller = []
    if has_agent:
        _agent.add_to_pod(workload["spec"]["template"]["spec"])
        _agent.apply_options(workload["spec"]["template"]["spec"], choices.agent_options, _driver_root(spec))
        rights = _agent.rights(NAME, platform.namespace, choices.agent_options)
        manifests += [*_agent.definitions(), *rights]
        if choices.has_controller:
            controller = _controller.manifests_beside(workload)
    return Rendering(platform.namespace, [*manifests, *quotas_for(workload), *controller, workload], warnings)


def _driver_root(spec: Spec) -> str:
    """Returns "/" to let the agent search the usual roots, since the operator prefers a host's own driver."""
    if spec.host_paths.driver_install_dir not in ("", _DRIVER_CONTAINER_ROOT):
        return spec.host_paths.driver_install_dir
    if spec.driver.enabled:
        return "/"
    return spec.host_paths.root_fs or "/"


def _plain_manifests(namespace: str) -> dict[str, dict[str, Any]]:
    text = files(__package__).joinpath("manifests.yaml").read_text()
    by_kind = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}
    for kind, manifest in by_kind.items():
        if not kind.startswith("Cluster"):
            manifest["metadata"]["namespace"] = namespace
        for subject in manifest.get("subjects", ()):
            subject["namespace"] = namespace
    return by_kind


def _nodes_without_another_plugin(spec: Spec) -> dict[str, str]:
    if spec.device_plugin.enabled:
        return {"nvidia.com/gpu.deploy.device-plugin": "false"}  # This also makes the operator withdraw its own.
    return {"nvidia.com/gpu.present": "true"}


def _for_our_pod(spec: Spec, choices: Choices, warnings: list[str]) -> Spec:
    """Returns the spec adapted to our pod: our image, no shell command, and the variables that the toolkit needs."""
    plugin = spec.device_plugin
    validator = spec.validator
    image = choices.image or plugin.image_reference("spec.devicePlugin", "DEVICE_PLUGIN_IMAGE")
    if not choices.image and (not image or "/k8s-device-plugin" in image):
        cause = f"is ignored: {quote(image)} is NVIDIA's plugin" if image else "is not set"
        image = f"{NAME}:{version(NAME)}"
        warnings.append(f"spec.devicePlugin.image {cause}, so {image} is used; name your build of it with --image")
    args = plugin.args
    if args and not args[0].startswith("-"):
        warnings.append("spec.devicePlugin.args is ignored: it is a command for the operator's shell, not flags")
        args = []
    config = plugin.config.model_copy(update={"name": plugin.config.name and _CONFIGS_VOLUME})
    # The validation step needs only a shell.
    validator_image = validator.image_reference("spec.validator", "VALIDATOR_IMAGE") or image
    whole = {"repository": "", "version": ""}
    env = toolkit_variables(spec, warnings)
    if choices.driver_from_runtime:
        env.append(Variable(name=VISIBLE_DEVICES, value="all"))
    for variable in plugin.env:
        # Policies that began as an older operator's defaults set it to all.
        if variable.name == VISIBLE_DEVICES and variable.value != "void" and not choices.driver_from_runtime:
            warnings.append(
                f"{VISIBLE_DEVICES} in spec.devicePlugin.env is ignored: the server takes the driver from the host, "
                "unless you give --driver-from-runtime"
            )
        else:
            env.append(variable)
    ours = {**whole, "image": image, "args": args, "config": config, "env": env}
    return spec.model_copy(
        update={
            "device_plugin": plugin.model_copy(update=ours),
            "validator": validator.model_copy(update={**whole, "image": validator_image}),
        }
    )


def _move_host_paths(pod: k8s.V1PodSpec, spec: Spec, choices: Choices) -> None:
    paths = spec.host_paths
    moved = {
        # The kubelet's --root-dir moves these two. It does not move the device-plugins folder.
        "pod-resources": paths.kubelet_root_dir and join_path(paths.kubelet_root_dir, "pod-resources"),
        "plugins-registry": paths.kubelet_root_dir and join_path(paths.kubelet_root_dir, "plugins_registry"),
        "device-plugins": choices.device_plugins_folder,
    }
    for volume in pod.volumes or ():
        if volume.host_path and (path := moved.get(volume.name)):
            volume.host_path.path = path


def _follow_users_variables(pod: k8s.V1PodSpec) -> None:
    """Keeps the pod valid, and its probes on the server, whatever `devicePlugin.env` has set."""
    plugin = next(each for each in pod.containers if each.name == PLUGIN)
    variables = {each.name: each for each in plugin.env or ()}
    for variable in variables.values():
        if variable.value is not None:
            variable.value_from = None
    port = (variables["DEVICE_API_METRICS_BIND_ADDRESS"].value or "").rpartition(":")[2]
    if port.isdecimal():
        plugin.ports = [k8s.V1ContainerPort(name="metrics", container_port=int(port))]
    else:
        plugin.ports = None
        plugin.startup_probe = None
        plugin.liveness_probe = None
        plugin.readiness_probe = None


def _add_default_requests(pod: k8s.V1PodSpec) -> None:
    """Adds a request only where there is no request or limit. A limit is also the request, and may be below ours."""
    for container in (*(pod.init_containers or ()), *pod.containers):
        resources = container.resources or k8s.V1ResourceRequirements()
        limits = resources.limits or {}
        defaults = {name: amount for name, amount in _DEFAULT_REQUESTS[container.name].items() if name not in limits}
        resources.requests = defaults | (resources.requests or {}) or None
        container.resources = resources


def _apply_daemonsets(daemon_set: k8s.V1DaemonSetSpec, common: DaemonSets) -> Iterator[str]:
    """Applies the policy's `spec.daemonsets`, and yields a warning for each label that it ignores."""
    pod = daemon_set.template.spec
    metadata = daemon_set.template.metadata
    assert pod
    assert metadata
    if common.update_strategy == "OnDelete":
        daemon_set.update_strategy = k8s.V1DaemonSetUpdateStrategy(type="OnDelete")
    elif max_unavailable := common.rolling_update.max_unavailable:
        rolling = k8s.V1RollingUpdateDaemonSet(
            max_unavailable=max_unavailable if max_unavailable.endswith("%") else int(max_unavailable)
        )
        daemon_set.update_strategy = k8s.V1DaemonSetUpdateStrategy(type="RollingUpdate", rolling_update=rolling)
    pod.priority_class_name = common.priority_class_name or pod.priority_class_name
    pod.security_context = common.pod_security_context
    metadata.annotations = (metadata.annotations or {}) | common.annotations
    for key, value in common.labels.items():
        if key in _RESERVED_LABELS:
            yield f"spec.daemonsets.labels.{key} is ignored: selectors depend on it"
        else:
            metadata.labels = (metadata.labels or {}) | {key: value}
