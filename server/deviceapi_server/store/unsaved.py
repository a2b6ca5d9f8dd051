"""The rows in which the disk may differ from what readers see, while it fails."""

from collections.abc import Iterator

from deviceapi.keys import ObjectKey
from deviceapi_server.store.disk import Row
from deviceapi_server.store.transaction import Transaction


class UnsavedRows:
    """Committing these brings the disk up to date. There are no more of them than objects in memory and on disk."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, ObjectKey], Row] = {}
        self._not_on_disk: set[tuple[str, ObjectKey]] = set()

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows.values())

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, shown: Transaction) -> None:
        """Takes a transaction that readers see, and that the disk lacks."""
        for table, event in shown.events:
            name = table.kind.resource, event.key
            if event.previous is None and name not in self._rows:
                self._not_on_disk.add(name)
            self._rows[name] = Row(*name, None if event.deleted else event.data)
            if event.deleted and name in self._not_on_disk:
                self._not_on_disk.remove(name)
                del self._rows[name]

    def undo(self, failed: Transaction) -> None:
        """Takes a transaction that readers do not see, and that the disk may have."""
        self._not_on_disk.clear()
        for table, event in failed.events:
            name = table.kind.resource, event.key
            self._rows[name] = Row(*name, table.objects.get(event.key))
