"""The one ranking of actions, and the order of findings."""

from collections.abc import Iterable

from deviceapi.health._finding import Action, ActionName, Finding, Severity, Source

# Each also cures whatever those before it would.
_CURES = ("", Action.NONE, Action.CONTACT_SUPPORT, Action.COMPONENT_RESET, Action.RESTART_VM, Action.RESTART_BM)


def action_rank(action: str, source: Source = Source.CLIENT) -> int:
    """Returns a number that is higher for a graver action. An action that no reboot replaces is the gravest.

    From the driver, CONTACT_SUPPORT means only that nothing better is known, and so ranks below a reset. From anyone
    else it means that no reset helps.
    """
    if action not in _CURES or (action == Action.CONTACT_SUPPORT and source is not Source.DRIVER):
        return len(_CURES)
    return _CURES.index(action)


def gravest_action(found: Iterable[Finding]) -> ActionName:
    """Returns the action of the highest rank, and the first of those on a tie. It is empty if there is none."""
    gravest = max(found, key=_rank_of, default=None)
    return gravest.action if gravest else ""


def _rank_of(finding: Finding) -> int:
    """A hardware fault that spares running pods, as the fabric's do, may only follow from one that a reset cures."""
    may_be_a_symptom = finding.is_hardware_fault and not finding.affects_running_pods
    return action_rank(finding.action, Source.DRIVER if may_be_a_symptom else finding.source)


_SEVERITIES = tuple(Severity)


def gravest_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda each: (_SEVERITIES.index(each.severity), -_rank_of(each)))
