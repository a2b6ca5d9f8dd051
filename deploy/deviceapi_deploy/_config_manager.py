"""The image's `config-manager`: keeps the node's config in step with its label. The variables are NVIDIA's."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from kubernetes import client as k8s
from kubernetes import watch

from deviceapi.errors import ApiError, Expired, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.config_switch import Switch, option, switch_options
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.text import printable, quote
from deviceapi_deploy._cluster import REQUEST_SECONDS, attempting, connect

log = logging.getLogger("config-manager")

# Also how soon an edit of the ConfigMap is noticed, once the kubelet has delivered it.
_WATCH_SECONDS = 30


def _label_values(core: k8s.CoreV1Api, node_name: str, label: str) -> Iterator[str]:
    """The label's value now, and again at each change of the node until the watch ends."""
    selector = f"metadata.name={node_name}"
    with attempting(f"read the node {node_name}"):
        nodes: Any = core.list_node(field_selector=selector, _request_timeout=REQUEST_SECONDS)
        if not nodes.items:
            raise NotFound(f"there is no node {quote(node_name)}; check NODE_NAME")
        yield (nodes.items[0].metadata.labels or {}).get(label, "")
        events: Any = watch.Watch()  # type: ignore[no-untyped-call]
        for event in events.stream(
            core.list_node,
            field_selector=selector,
            resource_version=nodes.metadata.resource_version,
            timeout_seconds=_WATCH_SECONDS,
            _request_timeout=_WATCH_SECONDS + REQUEST_SECONDS,
        ):
            if event and event["type"] in ("ADDED", "MODIFIED"):
                yield (event["object"].metadata.labels or {}).get(label, "")


def _keep_following(values: Callable[[], Iterator[str]], switch: Switch) -> None:
    backoff = Backoff(1.0, 15.0)
    while True:
        try:
            for value in values():
                try:
                    switch.follow(value)
                except Invalid as error:
                    log.error("The running config stays: %s", printable(str(error)))
            backoff.reset()
        except (Unavailable, NotFound, Expired) as error:
            log.warning("Trying again: %s", printable(str(error)))
            time.sleep(backoff.next_pause())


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
        core = k8s.CoreV1Api(connect(kubeconfig))
        switch = Switch(**settings)
        if oneshot:
            switch.follow(next(_label_values(core, node_name, node_label)))
        else:
            _keep_following(lambda: _label_values(core, node_name, node_label), switch)
    except ApiError as error:
        sys.exit(f"config-manager: {printable(str(error))}")
