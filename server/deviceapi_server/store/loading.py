"""Reads the disk's objects at the start, and recovers what it can if they are damaged."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.runtime import Kind
from deviceapi_server.store.disk import Contents, Damaged, Disk, Row

log = logging.getLogger(__name__)


class Damage(NamedTuple):
    cause: str
    has_every_verdict: bool


class Upkeep(NamedTuple):
    """The edits that are made to the stored objects before anyone reads them."""

    migrate: Callable[[Any], None]
    """Edits one object. The disk gets the result with that object's next write."""
    hold: Callable[[list[Row], str], list[Row]]
    """Takes salvaged rows that may lack a verdict, and the cause. Returns rows that keep the GPUs out of service."""


def load(disk: Disk, kinds: Sequence[Kind], upkeep: Upkeep) -> tuple[Contents | None, Damage | None]:
    messages = {kind.resource: kind.message for kind in kinds}
    try:
        contents = disk.load()
        if contents is None:
            return None, None
        return contents._replace(rows=[_migrated(row, messages, upkeep) for row in contents.rows]), None
    except Damaged as error:
        cause = " ".join(str(error).split())
    salvage = disk.salvage()
    rows = list(_readable(salvage.rows, messages, upkeep))
    outcome = "every fault and cordon is among them" if salvage.has_every_verdict else "a fault or cordon may be lost"
    log.critical("The database is damaged (%s). %d objects are recovered, and %s", cause, len(rows), outcome)
    if not salvage.has_every_verdict:
        rows = upkeep.hold(rows, cause)
    return _with_new_versions(rows, messages), Damage(cause, salvage.has_every_verdict)


def _migrated(row: Row, messages: Mapping[str, Any], upkeep: Upkeep) -> Row:
    # The objects of a kind that is not served now stay on disk for when it is.
    if row.resource not in messages:
        return row
    try:
        obj = messages[row.resource].FromString(row.data)
    except DecodeError:
        obj = None
    if obj is None or obj.metadata.name != row.key.name:
        raise Damaged(f"{row.resource} {row.key.name!r} cannot be decoded")
    upkeep.migrate(obj)
    return row._replace(data=obj.SerializeToString(deterministic=True))


def _readable(rows: Sequence[Row], messages: Mapping[str, Any], upkeep: Upkeep) -> Iterator[Row]:
    for row in rows:
        try:
            yield _migrated(row, messages, upkeep)
        except Damaged as error:
            log.error("An object is lost: %s", error)


def _with_new_versions(rows: Sequence[Row], messages: Mapping[str, Any]) -> Contents:
    """An object may have gone back to an earlier state, so every client must list again, and see it as changed."""
    served = [(row, messages[row.resource].FromString(row.data)) for row in rows if row.resource in messages]
    renewed = [row for row in rows if row.resource not in messages]
    revision = time.time_ns() // 1000
    for row, obj in sorted(served, key=lambda each: revision_of(each[1].metadata.resource_version)):
        revision += 1
        obj.metadata.resource_version = str(revision)
        renewed.append(row._replace(data=obj.SerializeToString(deterministic=True)))
    return Contents(revision, renewed)
