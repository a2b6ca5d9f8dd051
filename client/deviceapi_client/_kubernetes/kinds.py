"""Tells from a model of the `kubernetes` package, such as V1Pod, where its objects are. It imports no such model.

The models do not know their group, and the API classes that do take seconds to import.
"""

import re
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from deviceapi.internal.codec.names import check_namespace

_NAMESPACED = {
    "": (
        "ConfigMap Endpoints Event LimitRange PersistentVolumeClaim Pod PodTemplate ReplicationController "
        "ResourceQuota Secret Service ServiceAccount"
    ),
    "apps": "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet",
    "autoscaling": "HorizontalPodAutoscaler",
    "batch": "CronJob Job",
    "certificates.k8s.io": "PodCertificateRequest",
    "coordination.k8s.io": "Lease LeaseCandidate",
    "discovery.k8s.io": "EndpointSlice",
    "networking.k8s.io": "Ingress NetworkPolicy",
    "policy": "PodDisruptionBudget",
    "rbac.authorization.k8s.io": "Role RoleBinding",
    "resource.k8s.io": "ResourceClaim ResourceClaimTemplate",
    "scheduling.k8s.io": "PodGroup Workload",
    "storage.k8s.io": "CSIStorageCapacity",
}
_CLUSTER_SCOPED = {
    "": "Namespace Node PersistentVolume",
    "admissionregistration.k8s.io": (
        "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration "
        "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration"
    ),
    "apiextensions.k8s.io": "CustomResourceDefinition",
    "apiregistration.k8s.io": "APIService",
    "certificates.k8s.io": "CertificateSigningRequest ClusterTrustBundle",
    "flowcontrol.apiserver.k8s.io": "FlowSchema PriorityLevelConfiguration",
    "networking.k8s.io": "IngressClass IPAddress ServiceCIDR",
    "node.k8s.io": "RuntimeClass",
    "rbac.authorization.k8s.io": "ClusterRole ClusterRoleBinding",
    "resource.k8s.io": "DeviceClass DeviceTaintRule ResourceSlice",
    "scheduling.k8s.io": "PriorityClass",
    "storage.k8s.io": "CSIDriver CSINode StorageClass VolumeAttachment VolumeAttributesClass",
}
GROUPS = {kind: group for table in (_NAMESPACED, _CLUSTER_SCOPED) for group in table for kind in table[group].split()}
# A model's name begins with its group only if another group has a model of the same name.
_MODEL_NAME = re.compile(r"(?P<group>Core|Events|Resource)?(?P<version>V\d+(?:alpha\d+|beta\d+)?)(?P<kind>\w+)")


class KubernetesObject(Protocol):
    """An instance of a model of the `kubernetes` package, such as a V1Pod."""

    openapi_types: ClassVar[dict[str, str]]

    @property
    def metadata(self) -> Any: ...


class KubernetesKind(NamedTuple):
    """One of Kubernetes' own kinds, in one version."""

    name: str
    api_version: str
    namespaced: bool

    @classmethod
    def of(cls, model: object, argument: str = "kind") -> Self:
        """Raises TypeError, which names the argument, if the model is not that of a kind which can be watched."""
        is_model = isinstance(model, type) and hasattr(model, "openapi_types")
        match = _MODEL_NAME.fullmatch(getattr(model, "__name__", ""))
        if not (is_model and match and match["kind"] in GROUPS and match[0] != "CoreV1ResourceClaim"):
            raise TypeError(f"{argument} must be a kind, such as Gpu or the kubernetes package's V1Pod, not {model!r}")
        name = match["kind"]
        group = "events.k8s.io" if match["group"] == "Events" else GROUPS[name]
        namespaced = name in _NAMESPACED.get(GROUPS[name], "").split()
        return cls(name, f"{group}/{match['version'].lower()}".removeprefix("/"), namespaced)

    @property
    def plural(self) -> str:
        name = self.name.lower()
        if name.endswith("y"):
            return f"{name[:-1]}ies"
        return f"{name}es" if name.endswith("ss") else f"{name.removesuffix('s')}s"

    def path(self, namespace: str = "", name: str = "") -> str:
        """Returns the path of an object or, with no name, of a list. A cluster-scoped kind ignores the namespace."""
        root = "apis" if "/" in self.api_version else "api"
        scope = ""
        if namespace and self.namespaced:
            check_namespace(namespace, "namespace")
            scope = f"/namespaces/{namespace}"
        return f"/{root}/{self.api_version}{scope}/{self.plural}/{name}".removesuffix("/")
