"""Reads the names of a manager's Leases, as its arguments give them."""

from pathlib import Path

from deviceapi.errors import Invalid
from deviceapi.internal.codec.names import check_namespace
from deviceapi.internal.runtime.arguments import check_text
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def election_lease(text: str) -> ObjectKey:
    """Its namespace is required, since replicas that guessed different ones would all lead."""
    if not isinstance(text, str) or "/" not in text:
        raise ValueError(f'leader_election must name a Lease as "NAMESPACE/NAME", not {text!r}')
    namespace, _, name = text.partition("/")
    _check_dns_labels("leader_election", namespace, *name.split("."))
    return ObjectKey(name, namespace)


def budget_key(text: str, election: ObjectKey | None) -> ObjectKey:
    """A bare name is in the namespace of the election, or else in the pod's own, or else in default."""
    check_text("name", text)
    namespace, has_namespace, name = text.rpartition("/")
    if not has_namespace:
        namespace = election.namespace if election else _own_namespace()
    _check_dns_labels("a budget's name", namespace, name)
    return ObjectKey(name, namespace)


def _own_namespace() -> str:
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else DEFAULT_NAMESPACE


def _check_dns_labels(argument: str, *labels: str) -> None:
    try:
        for label in labels:
            check_namespace(label, argument)
    except Invalid as error:
        raise ValueError(str(error)) from None
