"""Writes the NodeFeature from which Node Feature Discovery labels the Node. It needs the `kubernetes` extra."""

import logging

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Cluster, Document, NotDefined
from deviceapi.internal.runtime.text import printable
from deviceapi_server.labels.settings import LabelSettings

log = logging.getLogger(__name__)

_API_VERSION = "nfd.k8s-sigs.io/v1alpha1"


async def keep_node_feature(labels: dict[str, str], node: str, settings: LabelSettings) -> None:
    """Creates the node's NodeFeature, or updates it if its labels or metadata differ."""
    collection = f"/apis/{_API_VERSION}/namespaces/{settings.namespace}/nodefeatures"
    name = f"nvidia-features-for-{node}"
    spec = {"features": {"flags": {}, "attributes": {}, "instances": {}}, "labels": labels}
    async with Cluster(settings.kubeconfig or None, None, "device-labels", Clock()) as cluster:
        metadata: Document = {"name": name, "labels": {"nfd.node.kubernetes.io/node-name": node}}
        metadata |= await _owners(cluster, settings)
        try:
            found = await cluster.get(f"{collection}/{name}")
        except NotFound:
            new = {"apiVersion": _API_VERSION, "kind": "NodeFeature", "metadata": metadata, "spec": spec}
            await cluster.request("POST", collection, new)
            log.info("Made the NodeFeature %s", name)
            return
        except NotDefined:
            remedy = "install Node Feature Discovery, or give --use-node-feature-api=false"
            raise Unavailable(f"the cluster has no NodeFeatures; {remedy}") from None
        if found.get("spec", {}).get("labels", {}) != labels or found["metadata"] | metadata != found["metadata"]:
            await cluster.request(
                "PUT", f"{collection}/{name}", found | {"metadata": found["metadata"] | metadata, "spec": spec}
            )
            log.info("Changed the NodeFeature %s", name)


async def _owners(cluster: Cluster, settings: LabelSettings) -> Document:
    """Returns the owner references that make the labels disappear with the DaemonSet.

    If the owners cannot be read, it returns nothing, which leaves the existing references unchanged.
    """
    if not settings.pod_name:
        return {}
    try:
        pod = (await cluster.get(f"/api/v1/namespaces/{settings.namespace}/pods/{settings.pod_name}"))["metadata"]
    except ApiError as error:
        log.warning("Cannot read the NodeFeature's owners: %s", printable(str(error)))
        return {}
    for owner in (ref for ref in pod.get("ownerReferences", ()) if ref["kind"] == "DaemonSet"):
        daemon_set = {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")} | {"controller": True}
        return {
            "ownerReferences": [daemon_set, {"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]}]
        }
    return {}
