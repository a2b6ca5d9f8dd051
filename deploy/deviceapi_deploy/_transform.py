"""The GPU Operator's rules for turning a ClusterPolicy into its device plugin's DaemonSet."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from kubernetes import client as k8s

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._policy import DEFAULT_MPS_ROOT, Component, Resources, Spec, Variable, parse_policy

PLUGIN = "nvidia-device-plugin"
CONFIG_MANAGER = "config-manager"
CONFIG_MANAGER_INIT = "config-manager-init"
MANAGEMENT_DEVICE_ANNOTATION = f"nvidia.cdi.k8s.io/container.{PLUGIN}"
RUNTIMES = ("containerd", "crio", "docker")

_FEATURE_DISCOVERY = "gpu-feature-discovery"
_CONFIG_READERS = (PLUGIN, _FEATURE_DISCOVERY, "mps-control-daemon-ctr")


def transform_device_plugin(
    daemon_set: k8s.V1DaemonSet, policy: Mapping[str, Any], runtime: str = "containerd"
) -> k8s.V1DaemonSet:
    """Returns a copy of `daemon_set`, changed as the GPU Operator's `TransformDevicePlugin` would change it.

    `policy` is a whole ClusterPolicy, as `CustomObjectsApi` returns one. `runtime` is containerd, crio or docker.
    Raises `deviceapi.errors.Invalid`, which names the field that is wrong.
    """
    result = daemon_set.model_copy(deep=True)
    transform_pod(result.spec.template, parse_policy(policy).spec, runtime)
    return result


def transform_pod(template: k8s.V1PodTemplateSpec, spec: Spec, runtime: str) -> None:
    """Edits the pod in the operator's order of steps, which decides the order of the variables and which one wins."""
    if runtime not in RUNTIMES:
        raise Invalid(f"the runtime {quote(runtime)} is not one of {', '.join(RUNTIMES)}")
    pod = template.spec
    settings = spec.device_plugin
    plugin = _find(pod.containers, PLUGIN) if pod else None
    if pod is None or plugin is None:
        raise Invalid(f"the DaemonSet's spec.template.spec.containers: none is named {PLUGIN}")

    _set_up_validation(pod, spec)
    plugin.image = _image(settings, "spec.devicePlugin", "DEVICE_PLUGIN_IMAGE")
    plugin.image_pull_policy = settings.pull_policy
    _add_pull_secrets(pod, settings.image_pull_secrets)
    for container in pod.containers:
        _set_resources(container, settings.resources)
    plugin.args = settings.args or plugin.args
    if spec.gds.enabled:
        _set_variables(plugin, GDS_ENABLED="true", MOFED_ENABLED="true")
    if spec.gdrcopy.enabled:
        _set_variables(plugin, GDRCOPY_ENABLED="true")
    if settings.config.name:
        _add_config(pod, spec, plugin.image)
    else:
        pod.containers = [each for each in pod.containers if each.name != CONFIG_MANAGER]
        pod.init_containers = [each for each in pod.init_containers or () if each.name != CONFIG_MANAGER_INIT] or None
    _reach_the_driver(template, pod, spec, runtime)
    _set_mig(plugin, spec)
    _set_cdi(plugin, spec)
    _move_mps_root(pod, plugin, settings.mps.root)
    _set_users_variables(plugin, settings.env)
    if settings.host_network:
        pod.host_network = True
        pod.dns_policy = "ClusterFirstWithHostNet"


def _set_up_validation(pod: k8s.V1PodSpec, spec: Spec) -> None:
    validator = spec.validator
    for container in (each for each in pod.init_containers or () if "validation" in each.name):
        for prefix, validation in (("driver", validator.driver), ("toolkit", validator.toolkit)):
            if container.name.startswith(prefix):
                _set_users_variables(container, validation.env)
        _set_helper_image(container, _image(validator, "spec.validator", "VALIDATOR_IMAGE"), validator)
        _set_resources(container, validator.resources)
        container.security_context = container.security_context or k8s.V1SecurityContext()
        container.security_context.run_as_user = 0
    _add_pull_secrets(pod, validator.image_pull_secrets)


def _add_config(pod: k8s.V1PodSpec, spec: Spec, image: str) -> None:
    settings = spec.device_plugin
    config_map = settings.config.name
    readers = [each for each in pod.containers if each.name in _CONFIG_READERS]
    first_manager = _find(pod.init_containers, CONFIG_MANAGER_INIT)
    managers = [each for each in (first_manager, _find(pod.containers, CONFIG_MANAGER)) if each]
    for reader in readers:
        _set_variables(reader, CONFIG_FILE="/config/config.yaml")
    for manager in managers:
        _set_helper_image(manager, image, settings)
        _set_variables(manager, DEFAULT_CONFIG=settings.config.default, FALLBACK_STRATEGIES="empty")
    if first_manager:
        _set_resources(first_manager, (spec.gfd if _find(pod.containers, _FEATURE_DISCOVERY) else settings).resources)
    for container in (*readers, *managers):
        container.volume_mounts = [
            *(container.volume_mounts or ()),
            k8s.V1VolumeMount(name="config", mount_path="/config"),
            k8s.V1VolumeMount(name=config_map, mount_path="/available-configs"),
        ]
    pod.volumes = [
        *(pod.volumes or ()),
        k8s.V1Volume(name=config_map, config_map=k8s.V1ConfigMapVolumeSource(name=config_map)),
        k8s.V1Volume(name="config", empty_dir=k8s.V1EmptyDirVolumeSource()),
    ]
    if not pod.host_pid:  # Kubernetes refuses the two together, and either lets the manager signal the plugin.
        pod.share_process_namespace = True


def _reach_the_driver(template: k8s.V1PodTemplateSpec, pod: k8s.V1PodSpec, spec: Spec, runtime: str) -> None:
    if spec.cdi.nri_plugin_enabled:
        template.metadata = template.metadata or k8s.V1ObjectMeta()
        metadata = template.metadata
        request = {MANAGEMENT_DEVICE_ANNOTATION: "management.nvidia.com/gpu=all"}
        metadata.annotations = (metadata.annotations or {}) | request
    elif spec.cdi.enabled or runtime != "crio":  # Without CDI, CRI-O has a hook in place of a runtime class.
        pod.runtime_class_name = spec.operator.runtime_class or "nvidia"


def _set_mig(plugin: k8s.V1Container, spec: Spec) -> None:
    if spec.mig.strategy:
        _set_variables(plugin, MIG_STRATEGY=spec.mig.strategy)
    if spec.mig.strategy != "none":
        _set_variables(plugin, NVIDIA_MIG_MONITOR_DEVICES="all")


def _set_cdi(plugin: k8s.V1Container, spec: Spec) -> None:
    if not spec.cdi.enabled:
        return
    _set_variables(
        plugin, CDI_ENABLED="true", DEVICE_LIST_STRATEGY="cdi-annotations,cdi-cri", CDI_ANNOTATION_PREFIX="cdi.k8s.io/"
    )
    if spec.toolkit.enabled:
        _set_variables(plugin, NVIDIA_CDI_HOOK_PATH=join_path(spec.toolkit.install_dir, "toolkit/nvidia-cdi-hook"))


def _move_mps_root(pod: k8s.V1PodSpec, plugin: k8s.V1Container, root: str) -> None:
    if root in ("", DEFAULT_MPS_ROOT):
        return
    paths = {"mps-root": root, "mps-shm": join_path(root, "shm")}
    for volume in (each for each in pod.volumes or () if each.name in paths):
        if volume.host_path is None:
            raise Invalid(f"the DaemonSet's volume {volume.name} must be a hostPath, for spec.devicePlugin.mps.root")
        volume.host_path.path = paths[volume.name]
    _set_variables(plugin, MPS_ROOT=root)


def join_path(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))


def _find(containers: list[k8s.V1Container] | None, name: str) -> k8s.V1Container | None:
    return next((each for each in containers or () if each.name == name), None)


def _image(component: Component, path: str, variable: str) -> str:
    image = component.image_reference(path, variable)
    if not image:
        raise Invalid(f"the ClusterPolicy's {path}.image: is missing; set it, or the variable {variable}")
    return image


def _set_helper_image(container: k8s.V1Container, image: str, component: Component) -> None:
    container.image = image
    if component.image_pull_policy:
        container.image_pull_policy = component.pull_policy


def _set_resources(container: k8s.V1Container, resources: Resources | None) -> None:
    if resources:
        container.resources = resources.over(container.resources)


def _add_pull_secrets(pod: k8s.V1PodSpec, names: Iterable[str]) -> None:
    for name in names:
        if name not in [each.name for each in pod.image_pull_secrets or ()]:
            pod.image_pull_secrets = [*(pod.image_pull_secrets or ()), k8s.V1LocalObjectReference(name=name)]


def _set_users_variables(container: k8s.V1Container, variables: Iterable[Variable]) -> None:
    _set_variables(container, **{each.name: each.value for each in variables})


def _set_variables(container: k8s.V1Container, /, **values: str) -> None:
    for name, value in values.items():
        if old := next((each for each in container.env or () if each.name == name), None):
            old.value = value
        else:
            container.env = [*(container.env or ()), k8s.V1EnvVar(name=name, value=value)]
