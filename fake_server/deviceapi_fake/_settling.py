"""Waits until a fake server, and everything attached to it, has nothing left to do.

This only expires the server's own timers early. The real detection code still runs, so a fault that the fake misses
would be missed in production too.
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
    """Runs each of the server's polls now, in dependency order, and waits for them to finish."""
    while any(listener.unfinished_tasks for listener in node.listeners):  # noqa: ASYNC110 (a thread's progress)
        await asyncio.sleep(POLL_SECONDS)
    if server.log_reader:
        await _next_round(server.log_reader.trigger)
    if server.descriptors:
        await _next_round(server.descriptors.trigger)
    # A round that is already running may have read the machine before it changed, so wait for the next one.
    await _until_monitor_idle(server, node)
    server.monitor.trigger.timer.expire()
    await _until_monitor_idle(server, node)
    await _until_idle(server.vitals.trigger)
    server.vitals.slow_timer.expire()
    await _until_idle(server.vitals.trigger)
    await _until_idle(server.nic_monitor.trigger)
    server.nic_monitor.counter_timer.expire()
    await _next_round(server.nic_monitor.trigger)
    for part in (server.reloader, server.provisioner, server.config, server.holders, server.report, server.publisher):
        await _next_round(part.trigger)
    if server.tenants:
        await _next_round(server.tenants.trigger)
    await _next_round(server.burn_ins.trigger)
    await _until_idle(server.catalog.trigger)
    for expiry in list(server.catalog.expiries.values()):
        await _until_idle(expiry.trigger)
    await _next_round(server.catalog.collector.trigger)
    await _until_idle(server.event_pruner.trigger)


async def catch_up_dra(server: Server, cluster: "ClusterApi | None", kubelets: Iterable[AttachedKubelet]) -> None:
    """Waits until the DRA driver has written its ResourceSlices, or is backing off."""
    assert server.dra
    for trigger in (server.dra.pause.trigger, server.dra.trigger, server.dra.endpoint.trigger):
        await _next_round(trigger)
    for kubelet in kubelets:
        await kubelet.register_drivers()
    while cluster and not _are_slices_synced(server, cluster):
        cluster.wake_watches()
        await asyncio.sleep(POLL_SECONDS)
    await _next_round(server.dra.time_slices.trigger)
    for trigger in (server.report.trigger, server.publisher.trigger):
        await _next_round(trigger)


def _are_slices_synced(server: Server, cluster: "ClusterApi") -> bool:
    slices = server.dra.slices if server.dra else None
    if slices is None:
        return False
    are_current = all(
        reflector.problem or (reflector.connected and revision_of(reflector.version) >= cluster.store.version)
        for reflector in (slices.reflector, slices.node.reflector)
    )
    return slices.trigger.idle.is_set() and are_current


async def _next_round(trigger: Trigger) -> None:
    await _until_idle(trigger)
    trigger.timer.expire()
    await _until_idle(trigger)


async def _until_idle(trigger: Trigger) -> None:
    while not trigger.idle.is_set():
        await trigger.idle.wait()


async def _until_monitor_idle(server: Server, node: SimulatedNode) -> None:
    """Waits until the NVML monitor is idle, or has declared a stuck driver hung."""
    monitor = server.monitor
    while not monitor.trigger.idle.is_set():
        if node.is_stuck:
            monitor.watchdog.expire()
            if monitor.is_hung:  # While the driver is being opened, the watchdog must expire a second time.
                return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await monitor.trigger.idle.wait()


def is_busy(controller: ControllerStatistics) -> bool:
    """Returns whether a controller has work to do. One that cannot start until a failed source retries does not."""
    has_failing_source = any(source.problem for source in controller.sources)
    return not (controller.is_idle or (has_failing_source and not controller.has_synced))


def unfinished(
    server: Server | None, clientsets: Iterable[Clientset], kubelets: Iterable[AttachedKubelet]
) -> Iterator[str]:
    """Yields a description of each informer, controller and kubelet that has not caught up with the server."""
    tables = {}
    if server:  # A kind that is no longer served keeps its table.
        tables = {(kind.api_version, kind.name): server.store.tables[kind] for kind in server.catalog.kinds.values()}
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
    plugin = server.plugin if server else None
    if plugin:
        for kubelet in (kubelet for kubelet in kubelets if kubelet.is_running):
            lists = {
                name: {device.id: device.health for device in resource.device_list().devices}
                for name, resource in plugin.resources.items()
            }
            if kubelet.current_lists != lists or plugin.is_changing:
                yield "the kubelet does not have the latest devices"
