"""Marks a place in the kernel's log, and finds it again after a restart, through /dev/kmsg or syslog(2) alike."""

import zlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import KernelLogMark
from deviceapi_server.driver.kernel_log import LINE_BREAK, Record, Report, parse_report

_CONTEXT_LINES = 8


class Entry(NamedTuple):
    """An error in the log, and its place there."""

    report: Report
    mark: KernelLogMark


class Marker:
    """Follows the log from its oldest record, and marks the errors in it."""

    def __init__(self) -> None:
        self._checksums: deque[int] = deque(maxlen=_CONTEXT_LINES)
        self._lines = 0
        self._last_record = Record(None, None, "")
        self._last_mark = KernelLogMark()

    def entry_of(self, record: Record) -> Entry | None:
        # Lines are compared rather than records, since syslog(2) does not always show where a record ends.
        first, *others = record.text.split(LINE_BREAK)
        self._count(first)
        entry = None
        if report := parse_report(record.text):
            self._last_mark = KernelLogMark(
                number=record.number, microseconds=record.microseconds, checksums=self._checksums, lines=self._lines
            )
            entry = Entry(report, self._last_mark)
        for line in others:
            self._count(line)
        if record.microseconds is not None:
            self._last_record = record
        return entry

    def end(self) -> KernelLogMark:
        """Returns a mark that covers every error so far."""
        # The time stays only if there was no error. It covers those that `dmesg --clear` hides from syslog(2) alone.
        mark = KernelLogMark(microseconds=self._last_record.microseconds)
        mark.MergeFrom(self._last_mark)
        mark.MergeFrom(KernelLogMark(number=self._last_record.number, lines=self._lines))
        return mark

    def _count(self, line: str) -> None:
        if line:
            self._checksums.append(zlib.crc32(line.encode()))
            self._lines += 1


def covered_by(mark: KernelLogMark, entries: Sequence[Entry], *, is_whole: bool) -> Callable[[Entry], bool]:
    """Returns a test for whether one of these entries is at the mark or before it."""
    if mark.HasField("number") and entries[0].mark.HasField("number"):
        return lambda entry: entry.mark.number <= mark.number
    found = _find(mark, [entry.mark for entry in entries]) if is_whole else None
    return lambda entry: found is not None and entry.mark.lines <= found.lines


def _find(mark: KernelLogMark, places: Sequence[KernelLogMark]) -> KernelLogMark | None:
    """Returns the last place that the mark covers. If its line has left the log, so have all before it."""
    alike = [place for place in places if place.checksums[-1:] == mark.checksums[-1:]]
    if mark.HasField("microseconds") and places[0].HasField("microseconds"):
        # Each CPU has its own clock, so times are only nearly in order. They are compared only if the line is gone.
        same = [place for place in alike if place.microseconds == mark.microseconds]
        earlier = same or [place for place in places if place.microseconds < mark.microseconds]
        return earlier[-1] if earlier else None
    same = [place for place in alike if _has_same_context(place, mark)]
    # Old lines leave the log, so a line moves only towards its start. What is further on is a repeat.
    earlier = [place for place in same if place.lines <= mark.lines] or same[:1]
    return earlier[-1] if earlier else None


def _has_same_context(place: KernelLogMark, mark: KernelLogMark) -> bool:
    return all(a == b for a, b in zip(reversed(place.checksums), reversed(mark.checksums), strict=False))


def is_only_a_number(mark: KernelLogMark) -> bool:
    """Whether it is from version 0.2.0, which read only /dev/kmsg. syslog(2) cannot find such a mark."""
    return mark.HasField("number") and not mark.lines


def mark_from_evidence(entries: Sequence[Entry], counted_lines: Container[str], began_at: float) -> KernelLogMark:
    """Works out how far version 0.2.0 had read, from the lines that it kept, and the second at which it began."""
    mark = KernelLogMark()
    for index, (report, place) in enumerate(entries):
        # It kept no line that only describes the Xid before it.
        describes_the_last = index and not report.is_numbered and entries[index - 1].mark is mark
        if report.line in counted_lines or describes_the_last or 0 < place.microseconds <= began_at * 1e6:
            mark = place
    is_unknown = not mark.lines and not entries[-1].mark.HasField("microseconds")
    return entries[-1].mark if is_unknown else mark  # What was cleared must not come back.
