"""The parts of a ClusterPolicy that bear on the device plugin, with the defaults that its CRD gives them."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from kubernetes.client import V1PodSecurityContext, V1ResourceRequirements, V1Toleration
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._models import validate

DEFAULT_MPS_ROOT = "/run/nvidia/mps"


class Version(NamedTuple):
    """This is the version in the tag of one of NVIDIA's images."""

    major: int
    minor: int
    patch: int
    is_final: bool = True  # A release candidate sorts before its release.


def version_in(tag: str) -> Version | None:
    """Parses a tag such as v1.17.8-ubuntu20.04, or a whole image reference. A digest alone gives None."""
    found = re.match(r"v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})(-rc)?", tag.strip().partition("@")[0].rpartition(":")[2])
    return Version(int(found[1]), int(found[2]), int(found[3]), not found[4]) if found else None


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{quote(text)} must be {rule}")
        return text

    return AfterValidator(check)


_HostPath = Annotated[str, _matching(r"(/.*)?", "an absolute path")]
_Quantity = Annotated[
    str, _matching(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?", "like 500m or 256Mi")
]
_Count = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    _matching(r"([0-9]{1,9}%?)?", "a number or a percentage"),
]


class _Section(BaseModel):
    """Each subclass models one section of a ClusterPolicy. Unknown fields are kept, for `ignored_settings`."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow", frozen=True)


class Variable(_Section):
    name: Annotated[str, _matching(r"[ -<>-~]+", "printable ASCII without '='")]
    value: str = ""


class Resources(_Section):
    limits: dict[str, _Quantity] | None = None
    requests: dict[str, _Quantity] | None = None

    def over(self, old: V1ResourceRequirements | None) -> V1ResourceRequirements:
        return V1ResourceRequirements(limits=self.limits, requests=self.requests, claims=old.claims if old else None)


class Component(_Section):
    """These are the image and resource fields that every component of the operator has."""

    repository: str = ""
    image: str = ""
    version: str = ""
    image_pull_policy: str = ""
    image_pull_secrets: list[str] = []
    resources: Resources | None = None

    def image_reference(self, path: str, variable: str) -> str:
        """Returns the policy's image, else the one in the operator's environment variable, else an empty string."""
        if not (self.repository or self.version):
            return self.image or os.environ.get(variable, "")
        for name in ("repository", "image", "version"):
            if not getattr(self, name):
                raise Invalid(
                    f"the ClusterPolicy's {path}.{name}: is missing; "
                    "set repository, image and version together, or a whole reference as image alone"
                )
        return f"{self.repository}/{self.image}{'@' if self.version.startswith('sha256:') else ':'}{self.version}"

    @property
    def pull_policy(self) -> str:
        return self.image_pull_policy if self.image_pull_policy in ("Always", "Never") else "IfNotPresent"


class PluginConfig(_Section):
    name: str = ""
    default: str = ""


class Mps(_Section):
    root: _HostPath = DEFAULT_MPS_ROOT


class DevicePlugin(Component):
    enabled: bool = True
    args: list[str] = []
    env: list[Variable] = []
    config: PluginConfig = PluginConfig()
    mps: Mps = Mps()
    host_network: bool = False


class Validation(_Section):
    env: list[Variable] = []


class Validator(Component):
    driver: Validation = Validation()
    toolkit: Validation = Validation()


class FeatureDiscovery(_Section):
    resources: Resources | None = None


class Switch(_Section):
    enabled: bool = False


class Driver(_Section):
    enabled: bool = True


class Cdi(_Section):
    enabled: bool = True
    nri_plugin_enabled: bool = False


class Toolkit(_Section):
    enabled: bool = True
    install_dir: _HostPath = "/usr/local/nvidia"
    image: str = ""
    version: str = ""


class Mig(_Section):
    strategy: Literal["none", "single", "mixed", ""] = ""


class Operator(_Section):
    runtime_class: str = ""
    default_runtime: str = ""
    use_ocp_driver_toolkit: bool = Field(default=False, alias="use_ocp_driver_toolkit")


class RollingUpdate(_Section):
    max_unavailable: _Count = ""


class DaemonSets(_Section):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    tolerations: list[V1Toleration] = []
    priority_class_name: str = ""
    update_strategy: Literal["RollingUpdate", "OnDelete", ""] = ""
    rolling_update: RollingUpdate = RollingUpdate()
    pod_security_context: V1PodSecurityContext | None = None


class HostPaths(_Section):
    root_fs: _HostPath = Field(default="", alias="rootFS")
    driver_install_dir: _HostPath = ""
    kubelet_root_dir: _HostPath = ""


class Spec(_Section):
    cdi: Cdi = Cdi()
    daemonsets: DaemonSets = DaemonSets()
    device_plugin: DevicePlugin = DevicePlugin()
    driver: Driver = Driver()
    gdrcopy: Switch = Switch()
    gds: Switch = Switch()
    gfd: FeatureDiscovery = FeatureDiscovery()
    host_paths: HostPaths = HostPaths()
    mig: Mig = Mig()
    operator: Operator = Operator()
    toolkit: Toolkit = Toolkit()
    validator: Validator = Validator()


class Status(_Section):
    namespace: str = ""


class Metadata(_Section):
    namespace: str = ""
    labels: dict[str, Any] = {}
    annotations: dict[str, Any] = {}


class ClusterPolicy(_Section):
    metadata: Metadata = Metadata()
    spec: Spec
    status: Status = Status()


def parse_policy(document: Mapping[str, Any]) -> ClusterPolicy:
    return validate(ClusterPolicy, document, "ClusterPolicy")


def ignored_settings(policy: ClusterPolicy) -> Iterator[str]:
    """Yields a warning for each field that is meant for the device plugin and has no effect."""
    spec = policy.spec
    # Most sections have many fields for other components, so there only likely misspellings are reported.
    for name, section in (("", spec), *((f".{to_camel(name)}", getattr(spec, name)) for name in Spec.model_fields)):
        is_ours = name in (".devicePlugin", ".daemonsets", ".hostPaths", ".mig")
        yield from _unknown_fields(section, f"spec{name}", is_ours)
    pull_policy = spec.device_plugin.image_pull_policy
    if pull_policy not in ("", spec.device_plugin.pull_policy):
        yield f"spec.devicePlugin.imagePullPolicy is ignored: {quote(pull_policy)} is not Always, Never or IfNotPresent"
    if spec.device_plugin.config.default and not spec.device_plugin.config.name:
        yield "spec.devicePlugin.config.default is ignored: config.name names no ConfigMap"


def _unknown_fields(section: _Section, path: str, is_ours: bool) -> Iterator[str]:
    fields = {str(field.alias): name for name, field in type(section).model_fields.items()}
    spellings = {alias.lower(): alias for alias in fields}
    for key in section.model_extra or ():
        close = difflib.get_close_matches(key.lower(), spellings, 1, 0.85)
        if close or is_ours:
            hint = f"; did you mean {spellings[close[0]]}?" if close else ""
            yield f"{path}.{key} is ignored: there is no such field{hint}"
    for alias, name in fields.items() if is_ours else ():
        value = getattr(section, name)
        for index, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(item, _Section):
                yield from _unknown_fields(item, f"{path}.{alias}{'' if index is None else f'[{index}]'}", is_ours)
