"""Finds the devices that init containers hold, which the kubelet's pod-resources list leaves out.

The kubelet's checkpoint file has them, by pod UID. But an ended pod stays in that file until the kubelet next writes
it, and the list has no UIDs to compare with. So we force a fresh checkpoint: a List call makes the kubelet forget ended
pods, and a plugin's device list makes it write the file.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.node.holders.kubelet import CheckpointEntry, Kubelet

_WRITE_SECONDS = 1.0
_WRITE_POLL_SECONDS = 0.01
# A confirmation expires, because replacing a pod with one of the same name changes neither the entries nor the names.
_RECONFIRM_SECONDS = 60.0


class Unlisted(NamedTuple):
    """The holders that the checkpoint has and the kubelet's list lacks."""

    holders: list[Allocation]
    doubtful_ids: set[str]
    """Devices that the checkpoint assigns to a pod which may or may not have ended."""


class _Confirmation(NamedTuple):
    """The entries that a fresh checkpoint last confirmed, cached while they and the pods' names stay the same."""

    entries: set[CheckpointEntry]
    pod_names: set[tuple[str, str]]
    time: float


class InitContainers:
    """Compares the kubelet's checkpoint with its pod list, to find the holders that the list omits."""

    def __init__(self, kubelet: Kubelet, resend_devices: Callable[[], bool], clock: Clock) -> None:
        """`resend_devices` sends the kubelet our device list again, and returns whether the kubelet was watching."""
        self._kubelet = kubelet
        self._resend_devices = resend_devices
        self._clock = clock
        # A pod that was listed before and is no longer has ended, so it needs no confirmation.
        self._uids_once_listed: set[str] = set()
        self._confirmation: _Confirmation | None = None

    async def holders(
        self, entries: Collection[CheckpointEntry], pods: PodList, listed: Collection[Allocation]
    ) -> Unlisted:
        """Returns the holders that `listed` lacks. `entries` must have been read before the pods were listed."""
        by_container = {(held.container, held.device_id): held for held in listed}
        listed_by_uid = {
            entry.pod_uid: by_container[entry.container, entry.device_id]
            for entry in entries
            if (entry.container, entry.device_id) in by_container
        }
        self._uids_once_listed |= listed_by_uid.keys()
        self._uids_once_listed &= {entry.pod_uid for entry in entries}
        listed_ids = {held.device_id for held in listed}
        unlisted = {entry for entry in entries if entry.device_id not in listed_ids}
        of_listed_pods = {entry for entry in unlisted if entry.pod_uid in listed_by_uid}
        of_unknown_pods = {entry for entry in unlisted if entry.pod_uid not in self._uids_once_listed}
        confirmed = await self._confirm_still_held(of_unknown_pods, pods)

        holders = []
        for uid, container, device_id, resource in sorted(of_listed_pods | (confirmed or set())):
            held = Allocation(pod_uid=uid, container=container, device_id=device_id, resource=resource)
            holders.append(held)
            if uid in listed_by_uid:
                held.namespace = listed_by_uid[uid].namespace
                held.pod = listed_by_uid[uid].pod
        return Unlisted(holders, {entry.device_id for entry in of_unknown_pods} if confirmed is None else set())

    async def _confirm_still_held(self, entries: set[CheckpointEntry], pods: PodList) -> set[CheckpointEntry] | None:
        """Returns the entries that survive a rewrite of the checkpoint.

        Returns None if no rewrite can be forced, as while another plugin offers the GPUs.
        """
        if not entries:
            return entries
        names = {(pod.namespace, pod.name) for pod in pods.pods}
        now = self._clock.monotonic()
        last = self._confirmation
        if last and (last.entries, last.pod_names) == (entries, names) and now - last.time < _RECONFIRM_SECONDS:
            return entries
        before = await self._kubelet.read_checkpoint()
        if not self._resend_devices():
            return None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WRITE_SECONDS):
                checkpoint = await self._kubelet.read_checkpoint()
                while checkpoint.version == before.version:
                    await asyncio.sleep(_WRITE_POLL_SECONDS)
                    checkpoint = await self._kubelet.read_checkpoint()
            entries = entries & checkpoint.entries
            self._confirmation = _Confirmation(entries, names, now)
        return entries
