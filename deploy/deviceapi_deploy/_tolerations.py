"""Lets our pod onto a node that the agent has tainted, and checks that the operator's pods can follow."""

from kubernetes import client as k8s

from deviceapi.internal.vocabulary import UNHEALTHY_TAINT
from deviceapi_deploy._policy import DaemonSets


def set_tolerations(pod: k8s.V1PodSpec, common: DaemonSets, *, has_agent: bool) -> list[str]:
    """Gives the pod the policy's tolerations in place of its own, as the operator does, and ours. Returns warnings."""
    pod.tolerations = list(common.tolerations or pod.tolerations or ())
    if any(map(_covers_the_taint, common.tolerations)):
        return []
    pod.tolerations.append(k8s.V1Toleration(key=UNHEALTHY_TAINT, operator="Exists", effect="NoSchedule"))
    warning = (
        f"spec.daemonsets.tolerations lacks {UNHEALTHY_TAINT}, so the operator's pods may not return to a node that "
        f"reboots without a cordon; add {{key: {UNHEALTHY_TAINT}, operator: Exists}} beside that for nvidia.com/gpu"
    )
    return [warning] if has_agent else []


def _covers_the_taint(toleration: k8s.V1Toleration) -> bool:
    return (
        toleration.operator == "Exists"
        and toleration.key in (None, "", UNHEALTHY_TAINT)
        and toleration.effect in (None, "", "NoSchedule")
    )
