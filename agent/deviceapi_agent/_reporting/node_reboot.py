"""Tells from a GPU's repair whether its node is about to reboot."""

from deviceapi.conditions import find_condition
from deviceapi.internal.fleet.needs import Remedy
from deviceapi.internal.fleet.repairs import DRAINING, PROGRESS, WAITING
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_agent._repair.ledger import Draining, Rebooting, ledger_of


def is_about_to_reboot(gpu: Gpu) -> bool:
    """Whether repair evicts for a reboot, or asks for one that has not happened yet. It does not look at the brake."""
    ledger = ledger_of(gpu)
    match ledger.state:
        case Rebooting():
            return ledger.attempts[-1].boot_id == gpu.status.boot_id
        case Draining(remedy=Remedy.REBOOT, has_evicted=has_evicted):
            # A drain that waits for its turn, or for jobs that it may not end, can take days.
            step = (find_condition(gpu, PROGRESS) or Condition()).reason
            return step == DRAINING or (has_evicted and step == WAITING)
    return False
