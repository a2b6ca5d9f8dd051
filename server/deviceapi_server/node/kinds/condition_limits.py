"""Bounds clients' conditions on a Gpu or the GpuNode, so that nothing can crowd out one that takes GPUs out."""

from collections.abc import Container, Sequence

from deviceapi.errors import Invalid
from deviceapi.internal.vocabulary import CORDON, decides_readiness, is_cordon
from deviceapi.wire.device_v1alpha1 import Condition
from deviceapi_server.api.validation import check_condition_count

MAX_NAMED_CORDONS = 32
_CORDON_BYTES = 64 * 1024
_VERDICT_BYTES = 2 * 1024


def is_reserved(condition: Condition, gates: Container[str]) -> bool:
    """Whether the condition is exempt from the size quotas. The limits on their number still bound these."""
    if is_cordon(condition.type):
        return condition.ByteSize() <= (_CORDON_BYTES if condition.type == CORDON else _VERDICT_BYTES)
    takes_it_out = condition.status == "False" and decides_readiness(condition.type, gates)
    return takes_it_out and condition.ByteSize() <= _VERDICT_BYTES


def check_counts(old: Sequence[Condition], new: Sequence[Condition]) -> None:
    """Limits the number of conditions. Cordons are counted apart."""
    check_condition_count(_without_cordons(new), _without_cordons(old))
    if _named_cordons(new) > max(_named_cordons(old), MAX_NAMED_CORDONS):
        raise Invalid(f"the limit of {MAX_NAMED_CORDONS} named cordons of one object is reached; use a plain one")


def _without_cordons(conditions: Sequence[Condition]) -> list[Condition]:
    return [condition for condition in conditions if not is_cordon(condition.type)]


def _named_cordons(conditions: Sequence[Condition]) -> int:
    return sum(is_cordon(condition.type) and condition.type != CORDON for condition in conditions)
