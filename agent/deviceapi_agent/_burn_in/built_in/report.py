"""What the built-in test prints, as one line of JSON."""

import msgspec

from deviceapi.internal.burn_ins import Verdict


class Report(msgspec.Struct):
    verdict: Verdict
    reason: str
    message: str
    rates: dict[str, float] = {}
