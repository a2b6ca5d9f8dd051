"""What kind of cluster a policy is for. What the user or the cluster says comes first, and then the policy's hints."""

from dataclasses import dataclass

from deviceapi.internal.codec.names import check_namespace
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._policy import ClusterPolicy
from deviceapi_deploy._versions import Version, version_in

# The operator changes this label's value on a node for the length of a driver upgrade or a MIG change.
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
_CLIENT_LABEL_SINCE = Version(26, 7, 0)


@dataclass(frozen=True)
class Known:
    """None where nobody has said."""

    namespace: str | None = None
    runtime: str | None = None
    is_openshift: bool | None = None
    has_client_label: bool | None = None

    def over(self, other: "Known") -> "Known":
        return Known(**(vars(other) | {name: value for name, value in vars(self).items() if value is not None}))


@dataclass(frozen=True)
class Platform:
    namespace: str
    runtime: str
    is_openshift: bool
    has_client_label: bool


def platform_of(policy: ClusterPolicy, known: Known, warnings: list[str]) -> Platform:
    is_openshift = policy.spec.operator.use_ocp_driver_toolkit if known.is_openshift is None else known.is_openshift
    namespace = known.namespace or _namespace(policy, is_openshift, warnings)
    check_namespace(namespace, "the namespace")
    return Platform(
        namespace,
        known.runtime or _runtime(policy, is_openshift, warnings),
        is_openshift,
        _sets_client_label(policy) if known.has_client_label is None else known.has_client_label,
    )


def _namespace(policy: ClusterPolicy, is_openshift: bool, warnings: list[str]) -> str:
    metadata = policy.metadata
    of_release = metadata.annotations.get("meta.helm.sh/release-namespace")
    if named := policy.status.namespace or of_release:
        return str(named)
    usual = "nvidia-gpu-operator" if is_openshift else "gpu-operator"
    cause = "the policy names no namespace"
    if metadata.namespace and metadata.namespace != usual:
        cause = f"metadata.namespace, {quote(str(metadata.namespace))}, means nothing on a cluster-wide object"
    warnings.append(f"{cause}, so {usual} is used; give the operator's with --namespace")
    return usual


def _runtime(policy: ClusterPolicy, is_openshift: bool, warnings: list[str]) -> str:
    # "docker" says nothing: older operators filled it in on every cluster.
    named = policy.spec.operator.default_runtime
    if named in ("containerd", "crio"):
        runtime = named
        source = "spec.operator.defaultRuntime"
    else:
        runtime, source = ("crio", "OpenShift") if is_openshift else ("containerd", "")
    if runtime == "crio":
        warnings.append(f"the runtime is taken to be CRI-O, because of {source}; if it is not, give --runtime")
    return runtime


def _sets_client_label(policy: ClusterPolicy) -> bool:
    """The operator's chart puts its version in a label, and the validator is released with the operator."""
    labelled = version_in(str(policy.metadata.labels.get("app.kubernetes.io/version", "")))
    version = labelled or version_in(policy.spec.validator.version)
    return version is not None and version >= _CLIENT_LABEL_SINCE
