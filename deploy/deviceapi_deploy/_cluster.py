"""Talking to the cluster's API server."""

import contextlib
import json
import os
import ssl
from collections.abc import Iterator
from typing import Any

import urllib3
import yaml
from kubernetes import client as k8s
from kubernetes import config

from deviceapi.errors import Forbidden, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.http_errors import error_for
from deviceapi.internal.cluster.kubeconfig import current_context, existing
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._platform import CLIENT_LABEL, Known
from deviceapi_deploy._policy import PluginConfig

REQUEST_SECONDS = 30.0
_MOST_NODES_SURVEYED = 50
# By the prefix of a node's version. As for the operator, one node with containerd settles a mixed cluster.
_RUNTIMES = {"containerd": "containerd", "cri-o": "crio", "docker": "docker"}


def connect(kubeconfig: str | None, context: str | None = None) -> k8s.ApiClient:
    """By the named file, else as the pod's service account, else by ~/.kube/config."""
    configuration = k8s.Configuration(retries=0)
    try:
        if not (kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            path = existing(kubeconfig or "~/.kube/config")
            config.load_kube_config(path, context or current_context(path), configuration)  # type: ignore[no-untyped-call]
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError, AttributeError) as error:
        raise Invalid(f"cannot tell how to reach the cluster: {error}; check --kubeconfig or $KUBECONFIG") from None
    api = k8s.ApiClient(configuration)
    if configuration.verify_ssl and configuration.ssl_ca_cert:
        api.rest_client.pool_manager.connection_pool_kw["ssl_context"] = _verifying_as_kubectl()
    return api


def _verifying_as_kubectl() -> ssl.SSLContext:
    """From Python 3.13 a CA must also have key identifiers, which those of older clusters lack."""
    context = urllib3.util.create_urllib3_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@contextlib.contextmanager
def attempting(action: str) -> Iterator[None]:
    """Turns the `kubernetes` package's errors into ours."""
    try:
        yield
    except k8s.ApiException as error:
        cause = error.reason
        with contextlib.suppress(ValueError, TypeError, KeyError):
            cause = json.loads(error.body or "")["message"]
        raise error_for(error.status)(f"cannot {action}: {cause}") from None
    except urllib3.exceptions.HTTPError as error:
        raise Unavailable(f"cannot {action}: the cluster does not answer: {getattr(error, 'reason', error)}") from None


def live_policy(api: k8s.ApiClient) -> dict[str, Any]:
    listed: Any = {"items": []}
    with contextlib.suppress(NotFound), attempting("list ClusterPolicies"):
        listed = k8s.CustomObjectsApi(api).list_cluster_custom_object(
            "nvidia.com", "v1", "clusterpolicies", _request_timeout=REQUEST_SECONDS
        )
    # The operator follows one policy, and marks any other so.
    policies: list[dict[str, Any]] = [
        each for each in listed["items"] if each.get("status", {}).get("state") != "ignored"
    ]
    if len(policies) != 1:
        raise Invalid(f"the cluster has {len(policies)} ClusterPolicies; give one as a file with --cluster-policy")
    return policies[0]


def survey(api: k8s.ApiClient) -> Known:
    """What the cluster shows of itself. With no GPU node to be seen, the rest is left to the policy's hints."""
    with attempting("list the cluster's API groups"):
        groups = k8s.ApisApi(api).get_api_versions(_request_timeout=REQUEST_SECONDS).groups
    nodes: list[k8s.V1Node] = []
    with contextlib.suppress(Forbidden), attempting("list the GPU nodes"):
        nodes = (
            k8s.CoreV1Api(api)
            .list_node(
                label_selector="nvidia.com/gpu.present=true",
                limit=_MOST_NODES_SURVEYED,
                _request_timeout=REQUEST_SECONDS,
            )
            .items
        )
    systems = [node.status.node_info for node in nodes if node.status and node.status.node_info]
    prefixes = {system.container_runtime_version.partition(":")[0] for system in systems}
    labels = {label for node in nodes if node.metadata for label in node.metadata.labels or ()}
    return Known(
        runtime=next((runtime for prefix, runtime in _RUNTIMES.items() if prefix in prefixes), None),
        is_openshift=any(group.name == "security.openshift.io" for group in groups),
        has_client_label=CLIENT_LABEL in labels if nodes else None,
    )


def check_config_map(api: k8s.ApiClient, namespace: str, wanted: PluginConfig) -> list[str]:
    """Without it, or without its default key, no pod would start. Returns warnings about its configs."""
    with attempting(f"read the ConfigMap of spec.devicePlugin.config.name in {namespace}"):
        found = k8s.CoreV1Api(api).read_namespaced_config_map(wanted.name, namespace, _request_timeout=REQUEST_SECONDS)
    keys = sorted([*(found.data or ()), *(found.binary_data or ())])
    if wanted.default and wanted.default not in keys:
        raise Invalid(
            f"the ClusterPolicy's spec.devicePlugin.config.default: {quote(wanted.default)} is not a key of "
            f"the ConfigMap {wanted.name}, which has {', '.join(keys) or 'none'}"
        )
    return [
        f"the config {quote(name)} uses MPS, and device-deploy runs no MPS control daemon, so a node with that config "
        "offers none of its shared GPUs; apply the chart's daemon with mps.daemon=true, as docs/mps.md shows"
        for name, text in sorted((found.data or {}).items())
        if _uses_mps(text)
    ]


def _uses_mps(config: str) -> bool:
    try:
        return bool(yaml.safe_load(config)["sharing"]["mps"])
    except (yaml.YAMLError, ValueError, KeyError, TypeError):  # The server judges a config that is malformed.
        return False


def apply(api: k8s.ApiClient, manifest: dict[str, Any], *, dry_run: bool) -> None:
    kind = manifest["kind"]
    metadata = manifest["metadata"]
    admission = k8s.AdmissionregistrationV1Api(api)
    patches: dict[str, Any] = {
        "ServiceAccount": k8s.CoreV1Api(api).patch_namespaced_service_account,
        "ResourceQuota": k8s.CoreV1Api(api).patch_namespaced_resource_quota,
        "ClusterRole": k8s.RbacAuthorizationV1Api(api).patch_cluster_role,
        "ClusterRoleBinding": k8s.RbacAuthorizationV1Api(api).patch_cluster_role_binding,
        "Role": k8s.RbacAuthorizationV1Api(api).patch_namespaced_role,
        "RoleBinding": k8s.RbacAuthorizationV1Api(api).patch_namespaced_role_binding,
        "CustomResourceDefinition": k8s.ApiextensionsV1Api(api).patch_custom_resource_definition,
        "ValidatingAdmissionPolicy": admission.patch_validating_admission_policy,
        "ValidatingAdmissionPolicyBinding": admission.patch_validating_admission_policy_binding,
        "DaemonSet": k8s.AppsV1Api(api).patch_namespaced_daemon_set,
    }
    with attempting(f"apply the {kind} {metadata['name']}"):
        patches[kind](
            **{key: metadata[key] for key in ("name", "namespace") if key in metadata},
            body=manifest,
            field_manager="device-deploy",
            force=True,  # The policy is the truth, as it is for the operator.
            dry_run="All" if dry_run else None,
            _content_type="application/apply-patch+yaml",
            _request_timeout=REQUEST_SECONDS,
        )
