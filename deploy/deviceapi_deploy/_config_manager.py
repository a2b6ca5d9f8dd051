"""The image's `config-manager`, which keeps the node's config in step with its label. It takes NVIDIA's variables."""

import asyncio
import logging
import signal
import sys
from typing import Any

import click

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, NotFound, Unavailable
from deviceapi.internal.cluster.config_switch import Switch, option, switch_options
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.runtime.text import printable, quote

log = logging.getLogger("config-manager")

_NODES = "/api/v1/nodes"
# How soon an edit of the ConfigMap is noticed, once the kubelet has delivered it.
_POLL_SECONDS = 30


class _ConfigManager:
    """Reads the Node's label, and passes it to the `Switch`."""

    def __init__(self, node_name: str, label: str, switch: Switch) -> None:
        self._node_name = node_name
        self._selector = f"metadata.name={node_name}"
        self._label = label
        self._switch = switch
        self._warnings = LogOnce(log, "Cannot read the Node, and will keep trying: %s")

    async def run(self, kubeconfig: str | None, *, oneshot: bool) -> None:
        async with Cluster(kubeconfig, None, "config-manager", Clock()) as cluster:
            if oneshot:
                await self._switch_once(cluster)
            else:
                await self._keep_switching(cluster)

    async def _switch_once(self, cluster: Cluster) -> None:
        # It lists, so that the rights to list and watch Nodes are all that the program needs.
        nodes = (await cluster.get(_NODES, {"fieldSelector": self._selector}))["items"]
        if not nodes:
            raise self._no_such_node()
        self._switch.follow(self._label_of(nodes[0]))

    async def _keep_switching(self, cluster: Cluster) -> None:
        changed = asyncio.Event()
        nodes = JsonReflector(cluster, _NODES, self._selector, Backoff(1.0, 15.0))
        nodes.on_change = lambda _: changed.set()
        nodes.on_error = self._warn_or_raise
        async with TaskScope() as tasks:
            tasks.spawn(nodes.run(), "watch the Node")
            await nodes.wait_for_sync()
            while True:
                changed.clear()
                node = nodes.objects.get(self._node_name)
                if node is None:
                    self._warn_or_raise(self._no_such_node())
                else:
                    self._switch.follow_or_log(self._label_of(node))
                    if nodes.connected:
                        self._warnings.clear()
                await cluster.clock.wait(changed, _POLL_SECONDS)

    def _warn_or_raise(self, error: ApiError) -> None:
        """Logs an error that may pass. Any other, such as a missing right, ends the program."""
        if not isinstance(error, Unavailable | NotFound):
            raise error
        self._warnings.update([printable(str(error))])

    def _label_of(self, node: Document) -> str:
        return str(node["metadata"].get("labels", {}).get(self._label, ""))

    def _no_such_node(self) -> NotFound:
        return NotFound(f"there is no node {quote(self._node_name)}; check NODE_NAME")


@click.command()
@option("--node-name", required=True)
@switch_options(required=True)
@option("--oneshot", type=bool, default=False, is_flag=False, flag_value=True, help="Choose once, and exit.")
@option("--kubeconfig")
def main(node_name: str, node_label: str, oneshot: bool, kubeconfig: str | None, **settings: Any) -> None:
    """Link the config that this node's label names, and signal the server when it changes."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        asyncio.run(_ConfigManager(node_name, node_label, Switch(**settings)).run(kubeconfig, oneshot=oneshot))
    except ApiError as error:
        sys.exit(f"config-manager: {printable(str(error))}")
