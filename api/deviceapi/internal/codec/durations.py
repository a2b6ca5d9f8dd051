"""Spans of time, as people type them."""

import re

from deviceapi.internal.runtime.text import quote

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d|\Z)"


def seconds(text: str | float) -> float:
    """A duration as kubectl takes it, such as 90s or 1h30m, or in days, or a plain number of seconds."""
    # Whoever types 1h30 means the next smaller unit, not 30 seconds.
    whole = re.sub(r"([hd])[0-9.]+\Z", lambda end: end[0] + {"h": "m", "d": "h"}[end[1]], str(text))
    if not re.fullmatch(f"(?:{_PART})+", whole):
        raise ValueError(f"{quote(str(text))} is not a duration such as 30s, 5m or 1h30m")
    return float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, whole)))
