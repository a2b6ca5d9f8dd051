"""The operator's settings for burn-in."""

from dataclasses import dataclass
from fractions import Fraction

from deviceapi.internal.cluster.shares import Limit


@dataclass(frozen=True, kw_only=True)
class BurnInPolicy:
    """The values of the burn-in flags. Times are in seconds."""

    is_on: bool = False
    """Without it, a command still serves repair, the gate and requests."""
    burn_in_command: str = ""
    burn_in_timeout: float = 1800
    burn_in_every: float = 86_400
    max_concurrent_burn_ins: Limit = Limit(3, Fraction(5, 100))
    max_alike_failures: Limit = Limit(5, Fraction(1, 100))
