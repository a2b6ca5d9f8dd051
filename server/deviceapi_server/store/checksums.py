"""A checksum for each row of the database, since SQLite does not notice a flipped bit inside a value.

They are no new format. A release that predates them opens the file, and leaves them behind as it writes. So the seal
names the format and the revision for which they hold.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping
from typing import Any

from deviceapi.keys import ObjectKey
from deviceapi_server.store.disk import Damaged, Row

SELECT_ROWS = "SELECT resource, namespace, name, data FROM objects"
SELECT_CHECKSUMS = "SELECT id, checksum FROM checksums"


def row_of(values: tuple[Any, ...]) -> Row:
    """Takes one result of `SELECT_ROWS`."""
    if tuple(map(type, values)) != (str, str, str, bytes):
        raise Damaged("a row holds the wrong type")
    resource, namespace, name, data = values
    return Row(resource, ObjectKey(name, namespace), data)


def id_of(row: Row) -> int:
    return _hash("\0".join((row.resource, *row.key)).encode())


def checksum_of(row: Row) -> int:
    return _hash(row.data or b"")


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def seal_for(format: int, revision: int) -> str:
    return f"{format}/{revision}"


def stored_seal(connection: sqlite3.Connection) -> tuple[Any, Any]:
    """Returns the revision, and the seal or None."""
    cursor = connection.execute("SELECT * FROM store")
    stored = dict(zip((column[0] for column in cursor.description), cursor.fetchone() or (), strict=False))
    return stored.get("revision"), stored.get("seal")


def verify(connection: sqlite3.Connection, format: int, rows: Iterable[Row]) -> None:
    """Raises Damaged unless the rows are as they were committed, or an earlier release wrote last."""
    revision, seal = stored_seal(connection)
    if seal is None:
        return
    do_rows_match = _checksums_of(rows) == dict(connection.execute(SELECT_CHECKSUMS))
    if seal == seal_for(format, revision):
        if not do_rows_match:
            raise Damaged("an object does not match its checksum")
    elif do_rows_match:  # An earlier release would have changed a row along with the revision.
        raise Damaged("its revision does not match its seal")


def _checksums_of(rows: Iterable[Row]) -> Mapping[int, int]:
    return {id_of(row): checksum_of(row) for row in rows}


def catch_up(connection: sqlite3.Connection, format: int) -> None:
    """Works out every checksum afresh, if they are absent or behind. It must be called inside a transaction."""
    revision, seal = stored_seal(connection)
    if seal == seal_for(format, revision):
        return
    if not connection.execute("SELECT 1 FROM pragma_table_info('store') WHERE name = 'seal'").fetchall():
        connection.execute("ALTER TABLE store ADD COLUMN seal TEXT")
    connection.execute("DROP TABLE IF EXISTS checksums")
    connection.execute("CREATE TABLE checksums (id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL)")
    checksums = _checksums_of(map(row_of, connection.execute(SELECT_ROWS)))
    connection.executemany("INSERT INTO checksums VALUES (?, ?)", checksums.items())
    connection.execute("UPDATE store SET seal = ?", (seal_for(format, revision),))


def record(connection: sqlite3.Connection, row: Row) -> None:
    if row.data is None:
        connection.execute("DELETE FROM checksums WHERE id = ?", (id_of(row),))
    else:
        connection.execute("REPLACE INTO checksums VALUES (?, ?)", (id_of(row), checksum_of(row)))
