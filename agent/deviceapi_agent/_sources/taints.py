"""Reads from a Node what keeps new pods off it."""

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.vocabulary import UNHEALTHY_TAINT


def taint_value(node: Document) -> str:
    """Returns the value of the agent's taint, or an empty string if the Node does not have it."""
    ours = filter(is_our_taint, node.get("spec", {}).get("taints", ()))
    return next((str(taint.get("value") or "Unspecified") for taint in ours), "")


def is_our_taint(taint: Document) -> bool:
    return (taint["key"], taint["effect"]) == (UNHEALTHY_TAINT, "NoSchedule")


def takes_no_pods(node: Document) -> bool:
    """Whether Kubernetes itself keeps new pods away, as it does during a drain and a graceful shutdown.

    The taint would then stop only DaemonSets. The driver's and the toolkit's must return after the reboot, and may
    have to do so before the agent can run.
    """
    conditions = node.get("status", {}).get("conditions", ())
    is_not_ready = any((each["type"], each["status"]) == ("Ready", "False") for each in conditions)
    return is_not_ready or bool(node.get("spec", {}).get("unschedulable"))
