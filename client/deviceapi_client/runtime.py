"""The base classes of generated clients. Only generated code should import this module."""

from typing import TYPE_CHECKING

from deviceapi.keys import ObjectKey
from deviceapi_client._clients.base import Client
from deviceapi_client._clients.reads import Gets, Lists, Waits, Watches
from deviceapi_client._clients.writes import Creates, Deletes, Patches, SetsConditions, Updates, UpdatesStatus
from deviceapi_client._informers.informer import Informer
from deviceapi_client._informers.lister import Lister
from deviceapi_client._transport.connection import Connected

if TYPE_CHECKING:
    from deviceapi_client._clientset import Clientset
    from deviceapi_client._factory import InformerFactory

__all__ = [
    "Client",
    "Creates",
    "Deletes",
    "Gets",
    "GroupClient",
    "GroupInformers",
    "Informer",
    "Lister",
    "Lists",
    "ObjectKey",
    "Patches",
    "SetsConditions",
    "Updates",
    "UpdatesStatus",
    "Waits",
    "Watches",
]


class GroupClient(Connected):
    """A generated subclass has a client for each kind of one API group and version."""

    def __init__(self, clientset: "Clientset") -> None:
        super().__init__(clientset)


class GroupInformers:
    """A generated subclass has an informer for each kind of one API group and version."""

    def __init__(self, factory: "InformerFactory") -> None:
        self._factory = factory
