"""The generic client, which `Clientset.resource` returns for any kind."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

from deviceapi.objects import Object
from deviceapi.v1alpha1 import ListMeta
from deviceapi_client._clients.reads import Gets, Lists, Waits, Watches
from deviceapi_client._clients.writes import Creates, Deletes, Patches, SetsConditions, Updates, UpdatesStatus

T = TypeVar("T", bound=Object)


class ObjectList(Protocol[T]):
    """Every generated list type, such as `GpuList`, has this shape."""

    metadata: ListMeta
    items: list[T]

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[T]: ...

    def __getitem__(self, index: int, /) -> T: ...


class ResourceClient(
    Gets[T],
    Lists[T, ObjectList[T]],
    Watches[T],
    Waits[T],
    Creates[T],
    Updates[T],
    UpdatesStatus[T],
    SetsConditions[T],
    Patches[T],
    Deletes[T],
):
    """This client has every standard verb, for any kind. A verb that the kind lacks raises `Unimplemented`."""
