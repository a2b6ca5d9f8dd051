"""Parses durations as people type them."""

import re

from deviceapi.internal.runtime.text import quote

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d|\Z)"


def seconds(text: str | float) -> float:
    """Returns the seconds in a duration such as 90s, 1h30m or 7d. A plain number is in seconds. Raises ValueError."""
    text = str(text)
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{quote(text)} is not a duration such as 30s, 5m or 1h30m")
    # A number with no unit is in seconds, but whoever types 1h30 probably means minutes.
    if ambiguous := re.search(r"([hd])[0-9.]+\Z", text):
        likely = text + {"h": "m", "d": "h"}[ambiguous[1]]
        raise ValueError(
            f"{quote(text)} is ambiguous, because its last number has no unit; add one, as in {quote(likely)}"
        )
    return float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text)))
