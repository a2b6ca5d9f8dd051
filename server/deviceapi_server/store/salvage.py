"""Reads whatever rows a damaged SQLite file still gives."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from deviceapi_server.store import checksums
from deviceapi_server.store.disk import Damaged, Row

# SQLite raises the last two for a name that is not text, and for a length that is absurd.
UNREADABLE = (sqlite3.Error, UnicodeDecodeError, MemoryError)
# A bad page costs one failure for each number that its rows might have had.
_MOST_FAILURES = 20_000


class Remains(NamedTuple):
    """The rows of a damaged database."""

    rows: list[Row]
    """None of them is known to be altered."""
    may_be_an_earlier_releases: bool
    """Whether a release that keeps no checksums and no backup may have written last."""
    revision: int = 0
    """The revision as of which the rows are, or 0 if that is unknown."""


def remains_in(connection: sqlite3.Connection, format: int) -> Remains:
    with contextlib.suppress(*UNREADABLE):
        connection.execute("PRAGMA writable_schema = ON")  # SQLite then reads a file that is cut short.
    rows = []
    for values in _stored_rows(connection):
        with contextlib.suppress(Damaged):
            rows.append(checksums.row_of(values))
    known = dict(_until_error(connection, checksums.SELECT_CHECKSUMS))
    unaltered = [row for row in rows if known.get(checksums.id_of(row)) in (None, checksums.checksum_of(row))]
    try:
        revision, seal = checksums.stored_seal(connection)
    except UNREADABLE:
        revision = seal = None
    if seal == checksums.seal_for(format, revision):
        return Remains(
            unaltered, may_be_an_earlier_releases=False, revision=revision if isinstance(revision, int) else 0
        )
    return Remains(rows, may_be_an_earlier_releases=len(unaltered) < len(rows))


def _stored_rows(connection: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    """Goes through the table in order, and steps over each row that cannot be read."""
    query = "SELECT rowid, resource, namespace, name, data FROM objects NOT INDEXED WHERE rowid > ? LIMIT 1"
    try:
        connection.execute(f"EXPLAIN {query}", (0,))
    except UNREADABLE:
        return  # The table itself is gone.
    position = 0
    failures = 0
    while failures < _MOST_FAILURES:
        try:
            found = connection.execute(query, (position,)).fetchone()
        except UNREADABLE:
            position += 1
            failures += 1
            continue
        if found is None:
            return
        yield found[1:]
        position = max(found[0], position + 1)


def _until_error(connection: sqlite3.Connection, query: str) -> Iterator[tuple[Any, ...]]:
    with contextlib.suppress(*UNREADABLE):
        yield from connection.execute(query)


@contextlib.contextmanager
def with_first_page_of(empty: sqlite3.Connection, damaged: bytes) -> Iterator[sqlite3.Connection]:
    """Opens a copy of the file with the header and the schema of an empty database, whose tables begin where its do."""
    (page_size,) = empty.execute("PRAGMA page_size").fetchone()
    first_page = bytearray(empty.serialize()[:page_size])
    first_page[28:32] = bytes(4)  # With no count of pages, SQLite goes by the file's size.
    with contextlib.closing(sqlite3.connect(":memory:")) as copy:
        copy.deserialize(bytes(first_page) + damaged[page_size:])
        yield copy
