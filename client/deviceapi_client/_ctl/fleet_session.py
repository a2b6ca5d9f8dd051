"""The session that commands use with `--cluster`."""

from typing import Any

from deviceapi.errors import (
    Forbidden,
    Invalid,
    NotFound,
)
from deviceapi.internal.fleet.mirror_fields import NODE_NAME
from deviceapi.internal.fleet.mirrors import GPU_KINDS, fleet_name, node_of
from deviceapi.internal.runtime.text import quote
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi.v1alpha1 import Event, Gpu, GpuNode, Nic
from deviceapi_client._ctl.output.tables import in_display_order
from deviceapi_client._ctl.session import Session


class FleetSession(Session):
    """A `Session` that reads the cluster's mirrors of all nodes, narrowed to one node by `--node`."""

    _KINDS_HINT = "one of your own needs +genclient:mirrored, its definition and its -view role; the kinds are"

    def scoped(self, kind: type[Object], field_selector: str = "") -> str:
        node_selector = f"{NODE_NAME}={self.options.node}" if kind._kind.mirrored and self.options.node else ""
        return ",".join(filter(None, (field_selector, node_selector)))

    async def select(
        self, kind: type[Object], namespace: str = "", labels: str = "", fields: str = "", *, not_ready: bool = False
    ) -> list[Any]:
        if kind is Event:
            return self._filter_by_node(await super().select(kind, namespace, labels, fields))
        if not (not_ready and kind is Gpu):
            return await super().select(kind, namespace, labels, fields, not_ready=not_ready)
        transport: Any = self._connection.transport()
        found = await transport.reader.not_ready(
            Selector(Gpu._kind, labels, self.scoped(Gpu, fields)), self.options.timeout
        )
        return in_display_order(list(map(Gpu._from_wire, found)))

    async def find(self, kind: type[Object], name: str, namespace: str = "") -> Any:
        """Finds an object by name. With `--node` it takes the name or index that it has there, and no other node's."""
        if kind is Gpu and name.isdecimal() and not self.options.node:
            raise Invalid(f"every node has a GPU {name}; give --node too, or the GPU's UUID")
        if kind is Gpu and "." not in name and (self.options.node or name.isdecimal()):
            return await self._find_by_index_or_prefix(name)
        if kind is Gpu and self.options.node not in ("", node_of(Gpu._kind, name)):
            raise NotFound(f"{quote(name)} is not on the node {self.options.node}")
        if kind is Nic and self.options.node and (nic := await self._nic_of_device(name)):
            return nic
        if self.options.node and kind._kind not in GPU_KINDS:
            name = fleet_name(self.options.node, name.removeprefix(f"{self.options.node}."))
        return await super().find(kind, name, namespace)

    async def events(self, field_selector: str, since: float | None = None) -> list[Event]:
        return self._filter_by_node(await super().events(field_selector, since))

    def _filter_by_node(self, events: list[Event]) -> list[Event]:
        kinds = {Gpu._kind.name: Gpu._kind}
        nodes = (node_of(kinds.get(event.object_kind, GpuNode._kind), event.object_name) for event in events)
        return [event for event, node in zip(events, nodes, strict=True) if self.options.node in ("", node)]

    async def _served_kinds(self) -> list[type[Object]]:
        try:
            return await super()._served_kinds()
        except Forbidden:  # The roles for Gpus do not list definitions, and a misspelt kind needs its usual message.
            return []

    async def check_node(self) -> None:
        """Raises NotFound for an unknown `--node`, which would otherwise look like a node with nothing wrong."""
        try:
            if self.options.node:
                await self.find(GpuNode, self.options.node)
        except NotFound:
            raise NotFound(f"no agent has reported a node {self.options.node}; see 'get gpunodes'") from None
