"""Keeps a second copy of the objects that hold verdicts, in a small file beside the database.

It is rewritten, before the write is answered, whenever a verdict changes. So it replaces what a damaged database has
lost. Its revision also shows a loss that SQLite hides: after a bad frame in its log, it drops the rest in silence.
"""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from deviceapi.keys import ObjectKey
from deviceapi_server.store.disk import Contents, Damaged, DiskError, OutcomeUnknown, Row, Salvage
from deviceapi_server.store.sqlite import SqliteDisk
from deviceapi_server.store.stamps import Stamp, stamp_of, stamps_of

VerdictOf = Callable[[Row], object | None]
"""Returns what must never be lost of a row, in a form that can be compared. None means that it needs no backup."""


class _Kept(NamedTuple):
    row: Row
    verdict: object


_KeptRows = dict[tuple[str, ObjectKey], _Kept]


class BackedUpDisk:
    """The `Disk` of a real server: a database, and the backup of its verdicts."""

    def __init__(self, path: Path, verdict_of: VerdictOf) -> None:
        self._database = SqliteDisk(path)
        self._path = Path(f"{self._database.path}.verdicts")
        self._verdict_of = verdict_of
        self._revision = 0
        self._kept: _KeptRows = {}
        self._as_we_left_it: Stamp | None = None
        """It is None while the backup is known to be out of date."""

    def load(self) -> Contents | None:
        contents = self._database.load()
        backup = self._read()
        stamp = stamp_of(self._path)
        if contents is None:
            if stamp.inode:
                raise Damaged("it is empty or gone, and its backup shows that there was one")
            return None
        if backup and contents.revision < backup.revision:
            raise Damaged("it lacks its latest writes")
        if backup is None and stamp.inode and stamps_of(self._database.path).wal.size:
            raise Damaged("its backup cannot be read, so nothing shows that its log is whole")
        self._revision = contents.revision
        self._kept = self._after({}, contents.rows)
        if backup and _verdicts(self._after({}, backup.rows)) == _verdicts(self._kept):
            self._as_we_left_it = stamp
        return contents

    def salvage(self) -> Salvage:
        remains = self._database.salvage()
        backup = self._read()
        rows = {(row.resource, row.key): row for row in remains.rows}
        if backup is None:
            return Salvage(remains.rows, has_every_verdict=False)
        is_current = not remains.may_be_an_earlier_releases
        for row in backup.rows:
            found = rows.get((row.resource, row.key))
            # A newer row with the same verdict is the better one, since it also has the changes that are no verdicts.
            is_better = (
                found and remains.revision >= backup.revision and self._verdict_of(found) == self._verdict_of(row)
            )
            if found is None or (is_current and not is_better):
                rows[row.resource, row.key] = row
        return Salvage(list(rows.values()), has_every_verdict=is_current)

    def commit(self, revision: int, rows: Sequence[Row]) -> None:
        self._database.check()
        with self._backing_up(revision, self._after(self._kept, rows)):
            self._database.commit(revision, rows)

    def check(self) -> None:
        self._database.check()
        if self._revision:
            with self._backing_up(self._revision, self._kept):
                pass

    def restore(self, revision: int, rows: Sequence[Row]) -> None:
        self._database.restore(revision, rows)
        self._as_we_left_it = None
        try:
            with self._backing_up(revision, self._after({}, rows)):
                pass
        except DiskError as error:
            self._kept = self._after({}, rows)
            raise OutcomeUnknown(error) from None

    def close(self) -> None:
        self._database.close()

    def _after(self, kept: _KeptRows, rows: Iterable[Row]) -> _KeptRows:
        kept = dict(kept)
        for row in rows:
            verdict = None if row.data is None else self._verdict_of(row)
            if verdict is None:
                kept.pop((row.resource, row.key), None)
            else:
                kept[row.resource, row.key] = _Kept(row, verdict)
        return kept

    @contextlib.contextmanager
    def _backing_up(self, revision: int, kept: _KeptRows) -> Iterator[None]:
        """Writes the backup before the block, so that a full disk refuses both, and puts it in place after.

        So no crash leaves the backup ahead of the database.
        """
        is_due = _verdicts(kept) != _verdicts(self._kept) or stamp_of(self._path) != self._as_we_left_it
        new = Path(f"{self._path}.new")
        if is_due:
            try:
                _write(new, _encoded(revision, (each.row for each in kept.values())))
            except OSError as error:
                raise DiskError(f"{new}: {error.strerror}") from None
        yield
        self._revision = revision
        self._kept = kept
        if is_due:
            self._as_we_left_it = None
            try:
                new.replace(self._path)
                _sync_folder(self._path.parent)
            except OSError as error:
                raise OutcomeUnknown(f"{self._path}: {error.strerror}") from None
            self._as_we_left_it = stamp_of(self._path)

    def _read(self) -> Contents | None:
        """Returns None if the backup is absent or damaged."""
        try:
            checksum, _, body = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(body):
            return None
        stored = json.loads(body)
        rows = [Row(resource, ObjectKey(*key), base64.b64decode(data)) for resource, key, data in stored["rows"]]
        return Contents(stored["revision"], rows)


def _verdicts(kept: _KeptRows) -> dict[tuple[str, ObjectKey], object]:
    return {name: each.verdict for name, each in kept.items()}


def _encoded(revision: int, rows: Iterable[Row]) -> bytes:
    listed = [(row.resource, row.key, base64.b64encode(row.data or b"").decode()) for row in rows]
    body = json.dumps({"revision": revision, "rows": listed}).encode()
    return _checksum(body) + b"\n" + body


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
