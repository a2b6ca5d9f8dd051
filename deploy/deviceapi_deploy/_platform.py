"""Works out what kind of cluster a policy is for: from the user's flags, the cluster, or else the policy's hints."""

from dataclasses import dataclass

from deviceapi.internal.codec.names import check_namespace
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._policy import ClusterPolicy, Version, version_in

# The operator changes this label's value on a node for the length of a driver upgrade or a MIG change.
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
_CLIENT_LABEL_SINCE = Version(26, 7, 0)


@dataclass(frozen=True)
class Known:
    """This is what the user's flags or the cluster say about the platform. A field is None if they do not say."""

    namespace: str | None = None
    runtime: str | None = None
    is_openshift: bool | None = None
    has_client_label: bool | None = None

    def over(self, other: "Known") -> "Known":
        """Returns these facts, with their gaps filled from `other`."""
        return Known(**(vars(other) | {name: value for name, value in vars(self).items() if value is not None}))


@dataclass(frozen=True)
class Platform:
    """This is the platform to render for, once the policy's hints have filled every gap in `Known`."""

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
    # Ignore "docker", which older operators filled in on every cluster.
    named = policy.spec.operator.default_runtime
    if named in ("containerd", "crio"):
        runtime = named
        source = "spec.operator.defaultRuntime"
    elif is_openshift:
        runtime = "crio"
        source = "OpenShift"
    else:
        return "containerd"
    if runtime == "crio":
        warnings.append(f"the runtime is taken to be CRI-O, because of {source}; if it is not, give --runtime")
    return runtime


def _sets_client_label(policy: ClusterPolicy) -> bool:
    """Goes by the operator's version, which its chart puts in a label, and which the validator's image shares."""
    labelled = version_in(str(policy.metadata.labels.get("app.kubernetes.io/version", "")))
    version = labelled or version_in(policy.spec.validator.version)
    return version is not None and version >= _CLIENT_LABEL_SINCE
