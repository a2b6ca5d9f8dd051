"""Spans of time, as people type them."""

import re

from deviceapi.internal.text import quote

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d|\Z)"


def seconds(text: str | float) -> float:
    """A duration as kubectl takes it, such as 90s or 1h30m, or in days, or a plain number of seconds."""
    lacks_a_unit = re.search(r"[hd][0-9.]+\Z", str(text))  # Whoever types 1h30 does not mean 30 seconds.
    if lacks_a_unit or not re.fullmatch(f"(?:{_PART})+", str(text)):
        raise ValueError(f"{quote(str(text))} is not a duration such as 30s, 5m or 1h30m")
    return float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, str(text))))
