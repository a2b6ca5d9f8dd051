"""The store's file: one SQLite database in WAL mode, holding each object's latest state and the latest revision."""

import contextlib
import errno
import logging
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deviceapi_server.store import checksums
from deviceapi_server.store.disk import Contents, ContentsLost, Damaged, DiskError, Row
from deviceapi_server.store.salvage import UNREADABLE, Remains, remains_in, with_first_page_of
from deviceapi_server.store.stamps import Stamps, stamps_of
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import try_lock

log = logging.getLogger(__name__)

APPLICATION_ID = int.from_bytes(b"NDAP")

# Entry N takes a database from format N to N + 1. Released entries never change, and each has a sample in the tests.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE objects (
            resource TEXT NOT NULL, namespace TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (resource, namespace, name))""",
        "CREATE TABLE store (revision INTEGER NOT NULL)",
        "INSERT INTO store VALUES (0)",
    ),
]

# SQLite before 3.35, as on RHEL 9, needs the conflict's columns named.
_UPSERT = (
    "INSERT INTO objects VALUES (?, ?, ?, ?) ON CONFLICT (resource, namespace, name) DO UPDATE SET data = excluded.data"
)
_DELETE = "DELETE FROM objects WHERE resource = ? AND namespace = ? AND name = ?"

_SUFFIXES = ("-wal", "-shm", "")
_DISK_TROUBLE = {errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO}
# A plain error from our fixed queries means that a table is gone.
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


_EMPTY = Contents(0, [])


class SqliteDisk:
    """The database, with the methods of a `Disk`.

    Loading only reads, so a full disk cannot stop the start, nor a newer format be hurt.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))  # SQLite keeps its log beside a link's target.
        self._lock: int | None = None
        self._connection: sqlite3.Connection | None = None
        self._revision = self._locked_inode = 0
        self._as_we_left_it: Stamps | None = None
        self._is_lost = self._is_damaged = False

    def load(self) -> Contents | None:
        try:
            self._acquire()
        except OSError as error:
            if error.errno not in _DISK_TROUBLE or self.path.exists():
                raise self._refusal(f"{error.strerror}; run as a user who may write there") from None
            return None
        try:
            contents = self._read()
        except sqlite3.Error as error:
            raise self._refusal(f"{error}; check the disk") from None
        if contents is None and Path(f"{self.path}.new").exists():
            raise Damaged("the server was killed while it replaced the file")
        self._revision = (contents or _EMPTY).revision
        self._as_we_left_it = stamps_of(self.path)
        return contents

    def salvage(self) -> Remains:
        """The file stays until `restore` has a whole one to put in its place, so a crash before that hides nothing."""
        self._is_lost = self._is_damaged = True
        found = [Remains([], may_be_an_earlier_releases=False)]
        with contextlib.suppress(*UNREADABLE, OSError):
            # SQLite deletes the log of an empty file, and that log may be all that shows that there was a database.
            if self.path.stat().st_size:
                how = "mode=ro&vfs=unix-none" if stamps_of(self.path).wal.size else "immutable=1"
                with contextlib.closing(self._open(how, "EXCLUSIVE")) as stored:
                    found.append(remains_in(stored, len(MIGRATIONS)))
        # Python lacks `serialize` where SQLite is older than 3.36.
        if not found[-1].rows and self._lock is not None and hasattr(sqlite3.Connection, "serialize"):
            with contextlib.suppress(*UNREADABLE, OSError), contextlib.closing(_in_memory()) as empty:
                _prepare(empty)
                damaged = os.pread(self._lock, os.fstat(self._lock).st_size, 0)
                with with_first_page_of(empty, damaged) as copy:
                    found.append(remains_in(copy, len(MIGRATIONS)))
        return found[-1]

    def commit(self, revision: int, rows: Sequence[Row]) -> None:
        self.check()
        self._write(revision, rows)

    def check(self) -> None:
        """Raises ContentsLost if the file was removed or replaced, since SQLite would go on writing to the old one."""
        found = stamps_of(self.path)
        if self._as_we_left_it and not self._is_lost and not (found == self._as_we_left_it and self._holds(found)):
            self._is_lost = not self._is_unharmed(self._as_we_left_it, found)
            self._as_we_left_it = found
        if self._is_lost:
            what = "damaged" if self._is_damaged else "removed, replaced or altered by something else"
            raise ContentsLost(f"{self.path} was {what}")

    def restore(self, revision: int, rows: Sequence[Row]) -> None:
        """Writes a new database from these rows. Nothing is moved aside until the new file is whole."""
        new = Path(f"{self.path}.new")
        try:
            is_there = self.path.exists()
            if is_there and not self._holds(stamps_of(self.path)):
                with self.path.open("rb") as replacement:
                    if not try_lock(replacement.fileno()):
                        raise DiskError(f"{self.path} is now another server's")
            _write_whole(new, revision, rows)
            aside = self._move_aside("corrupt" if self._is_damaged else "replaced")
            new.replace(self.path)
        except OSError as error:
            raise DiskError(f"{self.path}: {error.strerror}") from None
        if is_there:
            log.warning("What was at %s is kept as %s. Stop the server before you restore a copy", self.path, aside)
        self.close()  # Only now, or closing would write our log into the replacement.
        self._is_lost = self._is_damaged = False
        self._write(revision, [])  # This locks it, and makes its name durable.

    def _is_unharmed(self, before: Stamps, found: Stamps) -> bool:
        """Whether the contents are still ours although the file has changed, as after a `touch` or a backup."""
        has_our_log = self._connection is None or found.wal.inode == before.wal.inode
        # Our log may have every page, and so hide from a reader that the file was overwritten.
        is_ours = self._holds(found) and has_our_log and found.database.size >= before.database.size
        try:
            return is_ours and (self._read() or _EMPTY).revision == self._revision
        except (Damaged, sqlite3.Error, OSError, SetupError):
            return False

    def _holds(self, found: Stamps) -> bool:
        return self._lock is not None and self._locked_inode == found.database.inode

    def _move_aside(self, why: str) -> str:
        aside = f"{self.path}.{why}-{time.time_ns()}"
        for suffix in _SUFFIXES:
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{aside}{suffix}")
        return aside

    def _write(self, revision: int, rows: Sequence[Row]) -> None:
        try:
            connection = self._connection or self._connect()
            connection.execute("BEGIN IMMEDIATE")
            for row in rows:
                resource, (name, namespace), data = row
                if data is None:
                    connection.execute(_DELETE, (resource, namespace, name))
                else:
                    connection.execute(_UPSERT, (resource, namespace, name, data))
                checksums.record(connection, row)
            seal = checksums.seal_for(len(MIGRATIONS), revision)
            connection.execute("UPDATE store SET revision = ?, seal = ?", (revision, seal))
            connection.execute("COMMIT")
            self._revision = revision
        except (sqlite3.Error, OSError, SetupError, Damaged) as error:
            if isinstance(error, Damaged) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                self._is_lost = self._is_damaged = True
            # A connection remembers that it was opened read-only. Closing it also rolls back and frees the log's space.
            self._disconnect()
            raise DiskError(f"{self.path}: {error}") from None
        finally:
            self._as_we_left_it = stamps_of(self.path) if self._lock is not None else None

    def close(self) -> None:
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(f"cannot use the database {self.path}: {cause}, or choose another with --datastore-endpoint")

    def _acquire(self) -> None:
        """Locks the database itself: a separate lock file could not be made on a read-only disk."""
        if self._lock is not None:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            if error.errno != errno.EROFS or not self.path.exists():
                raise
            descriptor = os.open(self.path, os.O_RDONLY)
        if not try_lock(descriptor):
            os.close(descriptor)
            raise self._refusal("another server is already using it; stop that one")
        self._lock = descriptor
        self._locked_inode = os.fstat(descriptor).st_ino

    def _read(self) -> Contents | None:
        wal = Path(f"{self.path}-wal")
        if not (wal.exists() and wal.stat().st_size):
            return self._read_as("immutable=1")  # This makes no file.
        if not self.path.stat().st_size:
            raise Damaged("it is empty or gone, and its log shows that there was one")
        try:
            return self._read_as("mode=ro")
        except sqlite3.OperationalError:
            # There may be no room for the log's index. This keeps it in memory, but heeds no other program's lock.
            return self._read_as("mode=ro&vfs=unix-none", "EXCLUSIVE")

    def _read_as(self, how: str, locking: str = "NORMAL") -> Contents | None:
        try:
            with contextlib.closing(self._open(how, locking)) as stored:
                version = self._check_format(stored)
                if version == 0 and not _one(stored, "SELECT count(*) FROM sqlite_master"):
                    return None
                if version <= 0:
                    raise Damaged("its header names no format")
                contents = _contents(stored, version)
                if version == len(MIGRATIONS):
                    return contents
                # The file itself is migrated by the first commit.
                with contextlib.closing(_in_memory()) as copy:
                    stored.backup(copy)
                    _prepare(copy)
                    return _contents(copy, len(MIGRATIONS))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                raise Damaged(error) from None
            raise
        except (UnicodeDecodeError, MemoryError):
            raise Damaged("it holds a value that cannot be read") from None

    def _open(self, how: str, locking: str) -> sqlite3.Connection:
        with contextlib.ExitStack() as unless_opened:
            stored = sqlite3.connect(f"{self.path.as_uri()}?{how}", uri=True)
            unless_opened.callback(stored.close)
            stored.execute(f"PRAGMA locking_mode = {locking}")
            unless_opened.pop_all()
        return stored

    def _check_format(self, stored: sqlite3.Connection) -> int:
        version: int = _one(stored, "PRAGMA user_version")
        is_ours = _one(stored, "PRAGMA application_id") == APPLICATION_ID
        if not (is_ours and version == len(MIGRATIONS)) and _is_sealed_in_this_format(stored):
            raise Damaged("its header does not match its seal")
        if not is_ours and (version or _one(stored, "SELECT count(*) FROM sqlite_master")):
            raise self._refusal("another program wrote it (NVIDIA's server uses the same path); move it away")
        if version > len(MIGRATIONS):
            raise self._refusal(
                f"it has format {version}, and this release reads up to {len(MIGRATIONS)}; run the newer release"
            )
        return version

    def _connect(self) -> sqlite3.Connection:
        self._acquire()
        self.path.chmod(0o600)
        self._connection = connection = sqlite3.connect(self.path, isolation_level=None, timeout=1)
        for pragma in ("journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {8 * 1024 * 1024}"):
            connection.execute(f"PRAGMA {pragma}")
        _prepare(connection)
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _write_whole(path: Path, revision: int, rows: Sequence[Row]) -> None:
    """Makes a database of one file, with no log."""
    for suffix in _SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    with contextlib.closing(SqliteDisk(path)) as disk:
        disk.commit(revision, rows)
    if stamps_of(path).wal.size:
        raise DiskError(f"{path}: there is no room to finish it")


def _one(connection: sqlite3.Connection, query: str) -> Any:
    return connection.execute(query).fetchone()[0]


def _in_memory() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", isolation_level=None)


def _is_sealed_in_this_format(connection: sqlite3.Connection) -> bool:
    try:
        revision, seal = checksums.stored_seal(connection)
    except sqlite3.OperationalError:
        return False
    return bool(seal == checksums.seal_for(len(MIGRATIONS), revision))


def _prepare(connection: sqlite3.Connection) -> None:
    """Brings the database to the latest format, with up-to-date checksums."""
    connection.execute("BEGIN IMMEDIATE")
    if pending := MIGRATIONS[_one(connection, "PRAGMA user_version") :]:
        for statements in pending:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    checksums.catch_up(connection, len(MIGRATIONS))
    connection.execute("COMMIT")


def _contents(connection: sqlite3.Connection, format: int) -> Contents | None:
    verdict = _one(connection, "PRAGMA integrity_check(1)")
    if verdict != "ok":
        raise Damaged(verdict)
    revision = _one(connection, "SELECT max(revision) FROM store")
    rows = list(map(checksums.row_of, connection.execute(checksums.SELECT_ROWS)))
    if not isinstance(revision, int) or (rows and revision <= 0):
        raise Damaged("it has no revision")
    checksums.verify(connection, format, rows)
    return Contents(revision, rows) if revision else None
