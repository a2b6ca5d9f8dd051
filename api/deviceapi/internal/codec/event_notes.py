"""The rules for what `record_event` is given, which are the same on a node and through a cluster."""

import re

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import EventNote

INFO, WARNING, CRITICAL = SEVERITIES = ("Info", "Warning", "Critical")
MAX_MESSAGE_BYTES = 1024
MAX_REPORT_BYTES = 512
MAX_REASON_LENGTH = 128
REPEAT_SECONDS = 600.0
"""After so long a pause, a repeat is a new event."""


def check_report(note: EventNote) -> None:
    """A job's message is shorter, since its Event repeats the reason."""
    check_note(note, MAX_REPORT_BYTES)


def check_note(note: EventNote, most_bytes: int = MAX_MESSAGE_BYTES) -> None:
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_.-]{{0,{MAX_REASON_LENGTH - 1}}}", note.reason):
        raise Invalid(f"reason: {quote(note.reason)} must be one word of up to 128 characters, such as BurnInPassed")
    size = len(note.message.encode())
    if size > most_bytes:
        raise Invalid(f"the event's message has {size} bytes; the limit is {most_bytes}")
    if note.severity not in ("", *SEVERITIES):
        raise Invalid(f"severity: {quote(note.severity)} is not one of {', '.join(SEVERITIES)}")
