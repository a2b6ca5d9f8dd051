"""GKE admits a pod of a critical priority class only in a namespace that has a quota for that class."""

import copy

from deviceapi_deploy._fleet_files import Manifest


def quotas_for(daemon_set: Manifest) -> list[Manifest]:
    """Returns the quota that the DaemonSet needs, if any. GKE's kube-system has one already.

    The quota counts only pods of this priority class, and is too large to limit them.
    """
    metadata = daemon_set["metadata"]
    priority_class = daemon_set["spec"]["template"]["spec"]["priorityClassName"]
    if not priority_class.startswith("system-") or metadata["namespace"] == "kube-system":
        return []
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": [priority_class]}
    return [
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": copy.deepcopy(metadata),
            "spec": {"hard": {"pods": "1M"}, "scopeSelector": {"matchExpressions": [scope]}},
        }
    ]
