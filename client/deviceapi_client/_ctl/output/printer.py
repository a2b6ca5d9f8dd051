"""Prints objects in the format that `-o` selects."""

from collections.abc import Sequence
from typing import Any

import click

from deviceapi.internal.codec.documents import to_yaml
from deviceapi.internal.runtime.text import printable_json
from deviceapi.manifests import to_manifest
from deviceapi_client._ctl.output.tables import Table, reference, row_of


class Printer:
    """Prints objects as a table, names, JSON or YAML. A table's header is printed only once."""

    def __init__(self, output: str, headers: bool) -> None:
        self._output = output
        self._needs_headers = headers
        self._table = Table()

    def many(self, objects: Sequence[Any], event: str = "") -> None:
        if self._output in ("json", "yaml"):
            self._dump({"apiVersion": "v1", "kind": "List", "items": list(map(to_manifest, objects))})
        elif self._output == "name":
            for obj in objects:
                click.echo(reference(obj))
        elif objects:
            rows = [row_of(obj, wide=self._output == "wide") for obj in objects]
            rows = [row | {"READY": event} if event else row for row in rows]
            headers = [list(rows[0])] if self._needs_headers else []
            self._table.show([*headers, *(list(row.values()) for row in rows)])
            self._needs_headers = False

    def one(self, obj: Any, event: str = "") -> None:
        if self._output in ("json", "yaml"):
            self._dump(to_manifest(obj))
        else:
            self.many([obj], event)

    def stream(self, objects: Sequence[Any], event: str = "") -> None:
        """Prints objects during a watch, where JSON and YAML give one document for each object instead of a List."""
        if self._output not in ("json", "yaml"):
            self.many(objects, event)
            return
        for obj in objects:
            if self._output == "yaml":
                click.echo("---")
            self.one(obj)

    def _dump(self, manifest: object) -> None:
        text = printable_json(manifest, indent=2) if self._output == "json" else to_yaml([manifest]).rstrip("\n")
        click.echo(text.encode())  # JSON and YAML are UTF-8 in any locale.
