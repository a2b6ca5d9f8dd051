"""`apply` and `delete`."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import click

from deviceapi.errors import DeadlineExceeded, Invalid, NotFound, Unimplemented
from deviceapi.internal.codec.documents import read_documents
from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.codec.names import check_name
from deviceapi.manifests import from_manifest
from deviceapi_client import retry_on_conflict
from deviceapi_client._ctl.arguments import complete_objects, namespace_option, selector_option
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.tables import reference
from deviceapi_client._ctl.session import Session


class _Entry(NamedTuple):
    """One object that was read from a manifest."""

    obj: Any
    has_spec: bool
    """Whether the manifest had a spec. In the object, an omitted spec looks the same as one with all zero values."""


async def _read_objects(session: Session, files: Sequence[str]) -> list[_Entry]:
    """Reads all the files before anything is written, so that a mistake in the last one changes nothing."""
    entries = []
    for file in files:
        manifests = []
        for document in read_documents(file):
            is_list = isinstance(document, dict) and str(document.get("kind")).endswith("List")
            items = (document.get("items") or []) if is_list else document
            manifests += items if isinstance(items, list) else [items]
        if not manifests:
            hint = "; kubectl exec passes its input on only with -i" if file == "-" else ""
            raise Invalid(f"{file}: it holds no objects{hint}")
        for number, manifest in enumerate(manifests, 1):
            try:
                if not isinstance(manifest, dict) or "kind" not in manifest:
                    raise Invalid("it must be a mapping with a kind, such as 'kind: Gpu'")
                kind = await session.kind(str(manifest["kind"]), str(manifest.get("apiVersion", "")))
                obj = from_manifest(kind, manifest)
                check_name(obj.metadata.name, "metadata.name")
                entries.append(_Entry(obj, manifest.get("spec") is not None))
            except Invalid as error:
                raise Invalid(f"{file}, object {number}: {error}") from None
    return entries


@click.command()
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    required=True,
    type=click.Path(allow_dash=True),
    help="YAML or JSON; - for standard input.",
)
@namespace_option
@command
async def apply(session: Session, files: list[str], namespace: str) -> None:
    """Create objects, or update their spec, labels and annotations.

    Labels, annotations, finalizers and owners that the file does not name are kept.
    A status is used only when an object is created.
    """
    for entry in await _read_objects(session, files):
        outcome = await retry_on_conflict(functools.partial(_apply, session, *entry, namespace))
        click.echo(f"{reference(entry.obj)} {outcome}")


async def _apply(session: Session, obj: Any, has_spec: bool, namespace: str) -> str:
    client = session.clientset.resource(type(obj), obj.metadata.namespace or namespace)
    try:
        current = await client.get(obj.metadata.name)
    except NotFound:
        await client.create(obj)
        return "created"
    if current.metadata.deletion_timestamp:
        click.echo(f"warning: {reference(current)} is being deleted", err=True)
    current.metadata.labels |= obj.metadata.labels
    current.metadata.annotations |= obj.metadata.annotations
    current.metadata.finalizers += [name for name in obj.metadata.finalizers if name not in current.metadata.finalizers]
    owners = current.metadata.owner_references
    owners += [owner for owner in obj.metadata.owner_references if owner not in owners]
    if has_spec:
        current.spec = obj.spec
    updated = await client.update(current)
    return "unchanged" if updated.metadata.resource_version == current.metadata.resource_version else "configured"


@click.command()
@click.argument("words", metavar="[KIND NAME...]", nargs=-1, shell_complete=complete_objects)
@click.option(
    "-f", "--filename", "files", multiple=True, type=click.Path(allow_dash=True), help="Delete what this file names."
)
@selector_option
@click.option("--remove-finalizer", multiple=True, metavar="NAME", help="Remove this finalizer, skipping its clean-up.")
@click.option("--ignore-not-found", is_flag=True, help="Succeed if an object is already gone.")
@click.option("--wait/--no-wait", default=True, show_default=True, help="Wait until their finalizers are removed.")
@click.option("--timeout", type=seconds, help="The total time to wait. By default there is no limit.")
@namespace_option
@command
async def delete(
    session: Session,
    words: list[str],
    files: list[str],
    selector: str,
    ignore_not_found: bool,
    remove_finalizer: list[str],
    wait: bool,
    timeout: float | None,
    namespace: str,
) -> None:
    """Delete objects that clients created. Names must be given in full."""
    objects = [entry.obj for entry in await _read_objects(session, files)]
    if words:
        kind, names = await session.split(words)
        if names and selector:
            raise click.UsageError("give names or a selector, not both")
        objects += [from_manifest(kind, {"metadata": {"name": name}}) for name in names]
        if selector:
            objects += (await session.clientset.resource(kind, namespace).list(label_selector=selector)).items
    if not objects and not (words and selector):
        raise click.UsageError("give a kind and names, a kind and a selector, or a file")
    held = []
    try:
        for obj in objects:
            with contextlib.suppress(*[NotFound] if ignore_not_found else []):
                held += await _delete(session, obj, namespace, remove_finalizer)
    finally:
        for obj in held:
            click.echo(
                f"{reference(obj)} is being deleted, and waits for {', '.join(obj.metadata.finalizers)}", err=True
            )
    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    for obj in held if wait else ():
        await _wait_until_gone(session, obj, deadline)


async def _delete(session: Session, obj: Any, namespace: str, finalizers_to_remove: Sequence[str]) -> list[Any]:
    """Deletes an object. Returns it in a list if finalizers still hold it, and otherwise an empty list."""
    client = session.clientset.resource(type(obj), obj.metadata.namespace or namespace)
    await client.delete(obj.metadata.name)
    with contextlib.suppress(NotFound, Unimplemented):
        for finalizer in finalizers_to_remove:
            await client.remove_finalizer(obj.metadata.name, finalizer)
        left = await client.get(obj.metadata.name)
        if left.metadata.deletion_timestamp:
            return [left]
    click.echo(f"{reference(obj)} deleted")
    return []


async def _wait_until_gone(session: Session, obj: Any, deadline: float | None) -> None:
    finalizers = obj.metadata.finalizers

    def is_replaced(current: Any) -> bool:
        finalizers[:] = current.metadata.finalizers
        return bool(current.metadata.uid != obj.metadata.uid)

    left = None if deadline is None else max(deadline - asyncio.get_running_loop().time(), 0)
    try:
        with contextlib.suppress(NotFound):
            await session.wait_until(obj, is_replaced, "deletion", left)
    except DeadlineExceeded:
        remedy = "if an agent is gone for good, --remove-finalizer skips its clean-up"
        raise DeadlineExceeded(f"{reference(obj)} still waits for {', '.join(finalizers)}; {remedy}") from None
    click.echo(f"{reference(obj)} deleted")
