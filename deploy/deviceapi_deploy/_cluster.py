"""The requests that `device-deploy apply` makes to the cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote as percent_encode

import yaml

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Forbidden, Invalid, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document, NotDefined
from deviceapi.internal.runtime.text import quote
from deviceapi_deploy._models import GPU_CLUSTER_ADVICE
from deviceapi_deploy._platform import CLIENT_LABEL, Known
from deviceapi_deploy._policy import PluginConfig

_PROGRAM = "device-deploy"
_MOST_NODES_SURVEYED = 50
# The keys are the prefixes of nodes' runtime versions. In a mixed cluster containerd wins, as it does for the operator.
_RUNTIMES = {"containerd": "containerd", "cri-o": "crio", "docker": "docker"}


def connect(kubeconfig: str | None, context: str | None) -> Cluster:
    """Returns a connection, to be entered with `async with`."""
    return Cluster(kubeconfig, context, _PROGRAM, Clock())


@contextlib.contextmanager
def _attempting(action: str) -> Iterator[None]:
    """Adds the action to the message of any error."""
    try:
        yield
    except NotDefined:  # Its own advice, to install our definitions, does not apply to these kinds.
        raise NotFound(f"cannot {action}: the cluster does not serve that kind") from None
    except ApiError as error:
        raise type(error)(f"cannot {action}: {error}") from None


async def live_policy(cluster: Cluster) -> dict[str, Any]:
    """Returns the ClusterPolicy that the GPU Operator follows."""
    listed: Document = {"items": []}
    with contextlib.suppress(NotFound), _attempting("list ClusterPolicies"):
        listed = await cluster.get("/apis/nvidia.com/v1/clusterpolicies")
    # The operator follows one policy, and marks any other as ignored.
    policies: list[Document] = [
        policy for policy in listed["items"] if policy.get("status", {}).get("state") != "ignored"
    ]
    if not policies and await _has_a_gpu_cluster(cluster):
        raise Invalid(f"the cluster has a GPUCluster, and no ClusterPolicy; {GPU_CLUSTER_ADVICE}")
    if len(policies) != 1:
        raise Invalid(f"the cluster has {len(policies)} ClusterPolicies; give one as a file with --cluster-policy")
    return policies[0]


async def _has_a_gpu_cluster(cluster: Cluster) -> bool:
    with contextlib.suppress(ApiError):
        return bool((await cluster.get("/apis/nvidia.com/v1alpha1/gpuclusters"))["items"])
    return False


async def survey(cluster: Cluster) -> Known:
    """Detects OpenShift, and the GPU nodes' runtime and labels. With no GPU node visible, those two stay unknown."""
    with _attempting("list the cluster's API groups"):
        groups = (await cluster.get("/apis"))["groups"]
    nodes: list[Document] = []
    with contextlib.suppress(Forbidden), _attempting("list the GPU nodes"):
        query = {"labelSelector": "nvidia.com/gpu.present=true", "limit": str(_MOST_NODES_SURVEYED)}
        nodes = (await cluster.get("/api/v1/nodes", query))["items"]
    systems = [node.get("status", {}).get("nodeInfo", {}) for node in nodes]
    prefixes = {system.get("containerRuntimeVersion", "").partition(":")[0] for system in systems}
    labels = {label for node in nodes for label in node["metadata"].get("labels", ())}
    return Known(
        runtime=next((runtime for prefix, runtime in _RUNTIMES.items() if prefix in prefixes), None),
        is_openshift=any(group["name"] == "security.openshift.io" for group in groups),
        has_client_label=CLIENT_LABEL in labels if nodes else None,
    )


async def check_config_map(cluster: Cluster, namespace: str, wanted: PluginConfig) -> list[str]:
    """Returns warnings about the configs in the plugin's ConfigMap.

    Raises an error if the ConfigMap or its default key is missing, since no pod would start.
    """
    with _attempting(f"read the ConfigMap of spec.devicePlugin.config.name in {namespace}"):
        config_map = await cluster.get(_path_of("v1", "ConfigMap", namespace, wanted.name))
    configs = config_map.get("data", {})
    keys = sorted([*configs, *config_map.get("binaryData", ())])
    if wanted.default and wanted.default not in keys:
        raise Invalid(
            f"the ClusterPolicy's spec.devicePlugin.config.default: {quote(wanted.default)} is not a key of "
            f"the ConfigMap {wanted.name}, which has {', '.join(keys) or 'none'}"
        )
    return [
        f"the config {quote(name)} uses MPS, and device-deploy runs no MPS control daemon, so a node with that config "
        "offers none of its shared GPUs; apply the chart's daemon with mps.daemon=true, as docs/mps.md shows"
        for name, text in sorted(configs.items())
        if _uses_mps(text)
    ]


def _uses_mps(config: str) -> bool:
    try:
        return bool(yaml.safe_load(config)["sharing"]["mps"])
    except (yaml.YAMLError, ValueError, KeyError, TypeError):  # Reporting a malformed config is the server's job.
        return False


async def apply(cluster: Cluster, manifest: dict[str, Any], *, dry_run: bool) -> None:
    """Creates or updates the object by server-side apply, and takes over any field that someone else has set."""
    kind = manifest["kind"]
    name = manifest["metadata"]["name"]
    path = _path_of(manifest["apiVersion"], kind, manifest["metadata"].get("namespace", ""), name)
    # It is forced because the policy is the source of truth, as it is for the operator.
    query = {"fieldManager": _PROGRAM, "force": "true", "dryRun": "All" if dry_run else ""}
    with _attempting(f"apply the {kind} {name}"):
        await cluster.request("PATCH", path, manifest, query=query, content_type="application/apply-patch+yaml")


def _path_of(api_version: str, kind: str, namespace: str, name: str) -> str:
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    scope = f"/namespaces/{percent_encode(namespace, safe='')}" if namespace else ""
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    return f"{root}{scope}/{plural.lower()}/{percent_encode(name, safe='')}"
