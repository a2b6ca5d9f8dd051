"""Waiting until a fake server, and everything attached to it, has nothing left to do.

Nothing here makes the server do what it would not do by itself. It only ends the server's own pauses early, so
whatever the real server would miss, the fake misses too.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi_client import Clientset, ControllerStatistics
from deviceapi_fake._kubelet import AttachedKubelet
from deviceapi_fake._node import SimulatedNode
from deviceapi_server.app.server import Server
from deviceapi_server.system.triggers import Trigger

if TYPE_CHECKING:
    from deviceapi_fake._cluster_api import ClusterApi

POLL_SECONDS = 0.001


async def catch_up(server: Server, node: SimulatedNode) -> None:
    """Has each of the server's polls happen now, in the order in which they feed each other."""
    while any(listener.unfinished_tasks for listener in node.listeners):  # noqa: ASYNC110 (a thread's progress)
        await asyncio.sleep(POLL_SECONDS)
    if server.log_reader:
        await _next_round(server.log_reader.trigger)
    if server.descriptors:
        await _next_round(server.descriptors.trigger)
    # A round that is under way may have looked before the machine changed, so it is the next that counts.
    await _monitor_rests(server, node)
    server.monitor.trigger.timer.expire()
    await _monitor_rests(server, node)
    await _rests(server.vitals.trigger)
    server.vitals.slow_timer.expire()
    await _rests(server.vitals.trigger)
    for part in (server, server.provisioner, server.config, server.holders, server.report, server.publisher):
        await _next_round(part.trigger)
    await _rests(server.catalog.trigger)
    for expiry in list(server.catalog.expiries.values()):
        await _rests(expiry.trigger)
    await _next_round(server.catalog.collector.trigger)
    await _rests(server.event_pruner.trigger)


async def catch_up_dra(server: Server, cluster: "ClusterApi | None", kubelets: Iterable[AttachedKubelet]) -> None:
    """Until its slices are written, or it waits to try again."""
    assert server.dra
    for trigger in (server.dra.trigger, server.dra.endpoint.trigger):
        await _next_round(trigger)
    for kubelet in kubelets:
        await kubelet.register_drivers()
    while cluster and not _has_heard_all(server, cluster):
        cluster.wake_watches()
        await asyncio.sleep(POLL_SECONDS)
    for trigger in (server.report.trigger, server.publisher.trigger):
        await _next_round(trigger)


def _has_heard_all(server: Server, cluster: "ClusterApi") -> bool:
    if server.dra is None or (slices := server.dra.slices) is None:
        return False
    reflector = slices.reflector
    is_current = reflector.connected and revision_of(reflector.version) >= cluster.store.version
    return slices.trigger.idle.is_set() and bool(is_current or reflector.problem)


async def _next_round(trigger: Trigger) -> None:
    await _rests(trigger)
    trigger.timer.expire()
    await _rests(trigger)


async def _rests(trigger: Trigger) -> None:
    while not trigger.idle.is_set():
        await trigger.idle.wait()


async def _monitor_rests(server: Server, node: SimulatedNode) -> None:
    """Or gives up on a driver that is stuck."""
    monitor = server.monitor
    while not monitor.trigger.idle.is_set():
        if node.is_stuck:
            monitor.watchdog.expire()
            if monitor.is_hung:  # A driver that is being opened is given a second, longer time.
                return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await monitor.trigger.idle.wait()


def is_busy(controller: ControllerStatistics) -> bool:
    """Not one that waits to start, for a source that has failed and will try again after a pause."""
    is_cut_off = any(each.problem for each in controller.sources)
    return not (controller.is_idle or (is_cut_off and not controller.has_synced))


def unfinished(
    server: Server | None, clientsets: Iterable[Clientset], kubelets: Iterable[AttachedKubelet]
) -> Iterator[str]:
    tables = {(kind.api_version, kind.name): table for kind, table in server.store.tables.items()} if server else {}
    for statistics in (clientset.statistics() for clientset in clientsets):
        for informer in statistics.informers:
            table = tables.get((informer.api_version, informer.kind))
            name = table.kind.plural if table else informer.kind
            if table and not (informer.connected and revision_of(informer.resource_version) >= table.history.latest):
                yield f"the informer of {name} is behind the server"
            if informer.backlog:
                yield f"a handler of {name} is still busy"
        for controller in statistics.controllers:
            if is_busy(controller):
                yield f"the controller {controller.name} is still busy"
    if server and (plugin := server.plugin):
        for kubelet in (kubelet for kubelet in kubelets if kubelet.is_running):
            lists = {
                name: {each.id: each.health for each in resource.device_list().devices}
                for name, resource in plugin.resources.items()
            }
            if kubelet.current_lists != lists or plugin.is_changing:
                yield "the kubelet does not have the latest devices"
