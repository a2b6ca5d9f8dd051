"""Works out which kinds and objects a command's arguments name."""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from deviceapi.conditions import is_condition_true
from deviceapi.errors import (
    Invalid,
    NotFound,
)
from deviceapi.health import Health
from deviceapi.internal.codec.built_in_kinds import BUILT_IN_KINDS
from deviceapi.internal.codec.kind_packages import loading_kinds
from deviceapi.internal.fleet.summaries import some
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import BUILT_IN_PACKAGE
from deviceapi.objects import Object
from deviceapi.v1alpha1 import AuxiliaryDevice, Event, Gpu, GpuNode, Nic
from deviceapi.wire.device_v1alpha1 import CheckList, RunChecksRequest
from deviceapi_client import Call, Clientset
from deviceapi_client._clients.history import find_events
from deviceapi_client._ctl.output.tables import in_display_order
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connected
from deviceapi_client._watches.waiting import wait_until

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster

_ALIASES: dict[type[Object], tuple[str, ...]] = {AuxiliaryDevice: ("aux",), GpuNode: ("node", "nodes")}


@dataclass
class Options:
    """The global options, which come before the command."""

    target: str | None
    timeout: float
    kind_modules: Sequence[str]
    cluster: tuple[str | None, str | None] | None = None
    """The kubeconfig and the context, or None without --cluster."""
    node: str = ""


class Session(Connected):
    """One command's connection to a server, with lookups of kinds and objects by the names that users type."""

    _KINDS_HINT = "the kinds are"

    def __init__(self, clientset: Clientset, options: Options) -> None:
        super().__init__(clientset)
        self.clientset = clientset
        self.options = options
        self.gpus = clientset.device_v1alpha1.gpus
        self.gpu_nodes = clientset.device_v1alpha1.gpu_nodes
        self._served: list[type[Object]] | None = None

    @functools.cached_property
    def kinds(self) -> list[type[Object]]:
        kinds = [cls for cls in BUILT_IN_KINDS if cls is not Event]
        for name in self.options.kind_modules:
            with loading_kinds(name):
                members = vars(importlib.import_module(name)).values()
            kinds += [cls for cls in members if isinstance(cls, type) and issubclass(cls, Object)]
        return [*kinds, Event]  # Event comes last, so that a user's own kind of that name wins.

    async def kind(self, word: str, api_version: str = "") -> type[Object]:
        """Returns the kind that a word names.

        If there is no generated code for it, the server is asked for its kinds.
        """
        found = _matching_kinds(self.kinds, word, api_version)
        if not found:
            if self._served is None:
                self._served = await self._served_kinds()
            found = _matching_kinds(self._served, word, api_version)
        if len(found) > 1 and found[0] not in self.kinds:
            raise Invalid(
                f"{quote(word)} could be {' or '.join(cls._kind.resource for cls in found)}; give one of those"
            )
        found = found or _matching_kinds([*self.kinds, *(self._served or ())], word, "")
        if not found:
            plurals = dict.fromkeys(cls._kind.plural for cls in (*self.kinds, *(self._served or ())))
            raise Invalid(f"there is no kind {quote(word)}; {self._KINDS_HINT} {', '.join(plurals)}")
        return found[0]

    async def _served_kinds(self) -> list[type[Object]]:
        return await self.clientset.discover_kinds()

    async def split(self, words: Sequence[str]) -> tuple[type[Object], list[str]]:
        """Parses `KIND [NAME...]` or `KIND/NAME...` into a kind and names."""
        if "/" not in words[0]:
            return await self.kind(words[0]), list(words[1:])
        pairs = [word.partition("/") for word in words]
        kinds = {await self.kind(kind) for kind, _, _ in pairs}
        if len(kinds) > 1:
            raise Invalid("name objects of one kind at a time")
        return kinds.pop(), [name for _, _, name in pairs]

    def cluster(self) -> "Cluster":
        """Returns the connection to the cluster. It works only with `--cluster`."""
        transport: Any = self._connection.transport()
        return cast("Cluster", transport.cluster)

    def scoped(self, kind: type[Object], field_selector: str = "") -> str:
        """Returns the field selector, which `FleetSession` narrows to `--node`."""
        return field_selector

    async def select(
        self, kind: type[Object], namespace: str = "", labels: str = "", fields: str = "", *, not_ready: bool = False
    ) -> list[Any]:
        client = self.clientset.resource(kind, namespace)
        found = (await client.list(label_selector=labels, field_selector=self.scoped(kind, fields))).items
        return in_display_order([obj for obj in found if not (not_ready and is_ready(obj))])

    async def find(self, kind: type[Object], name: str, namespace: str = "") -> Any:
        """Gets an object by name. A GPU also goes by its index or the start of its UUID, and a NIC by its device."""
        if kind is Nic and (found := await self._nic_of_device(name)):
            return found
        try:
            return await self.clientset.resource(kind, namespace).get(name)
        except NotFound:
            if kind is not Gpu:
                raise
        return await self._find_by_index_or_prefix(name)

    async def _nic_of_device(self, device: str) -> Nic | None:
        found: list[Nic] = [nic for nic in await self.select(Nic) if nic.status.device == device]
        if len(found) > 1:
            raise Invalid(f"{quote(device)} could be {some([nic.metadata.name for nic in found])}; give one's name")
        return next(iter(found), None)

    async def gpu_node(self) -> GpuNode:
        """Returns the GpuNode of this node, or of `--node`."""
        nodes: list[GpuNode] = await self.select(GpuNode)
        if not nodes:
            raise NotFound("the server has yet to report its node; try again")
        return nodes[0]

    async def _find_by_index_or_prefix(self, name: str) -> Any:
        discovered = [gpu for gpu in await self.select(Gpu) if gpu.status.discovered]
        if re.fullmatch(r"[0-9]+", name):
            found = [gpu for gpu in discovered if str(gpu.status.hardware.index) == name]
        else:
            found = [gpu for gpu in discovered if gpu.spec.uuid.lower().startswith(name.lower()) and len(name) > 4]
        if len(found) > 1:
            raise Invalid(
                f"{quote(name)} could be {' or '.join(gpu.metadata.name for gpu in found)}; give the whole UUID"
            )
        if not found:
            raise NotFound(f"there is no GPU {quote(name)}; 'device-ctl get gpus' lists them")
        return found[0]

    async def find_gpu(self, name: str) -> Gpu:
        gpu: Gpu = await self.find(Gpu, re.sub(r"^gpus?/", "", name))
        return gpu

    async def events(self, field_selector: str, since: float | None = None) -> list[Event]:
        return await find_events(self._connection, field_selector, since, None)

    async def wait_until(self, obj: Object, is_met: Callable[[Any], bool], goal: str, timeout: float | None) -> None:
        """Waits until `is_met` holds for an object. Raises NotFound if the object is deleted."""
        await wait_until(Collection(self._connection, type(obj)), obj.key, is_met, goal, timeout, exists=True)

    async def run_checks(self) -> CheckList:
        path = f"/{BUILT_IN_PACKAGE}.DiagnosticsService/RunChecks"
        timeout = self.options.timeout
        call = Call(kind="the server", verb="checks", name="", method=path, request=RunChecksRequest(), timeout=timeout)
        return CheckList.FromString(await self._connection.transport().unary(call))


def is_ready(obj: Any) -> bool:
    if isinstance(obj, Nic) and not obj.status.conditions:  # A port that is not checked has nothing to be ready for.
        return True
    if isinstance(obj, GpuNode) and obj.status.health == Health.UNHEALTHY:  # Its Ready is only the server's.
        return False
    return bool(obj._kind.has_conditions) and is_condition_true(obj, "Ready")


def _matching_kinds(kinds: Sequence[type[Object]], word: str, api_version: str) -> list[type[Object]]:
    def matches(cls: type[Object]) -> bool:
        kind = cls._kind
        is_named = word.lower().replace("-", "") in (kind.name.lower(), kind.plural, *_ALIASES.get(cls, ()))
        return api_version in ("", kind.api_version) and (is_named or word.lower() == kind.resource)

    return list(filter(matches, kinds))
