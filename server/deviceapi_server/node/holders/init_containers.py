"""Finds the devices that init containers hold, which the kubelet's pod-resources list leaves out.

The kubelet's checkpoint file has them, by pod UID. But an ended pod stays in that file until the kubelet next writes
it, and the list has no UIDs to compare with. So we force a fresh checkpoint: a List call makes the kubelet forget ended
pods, and a plugin's device list makes it write the file.
"""

import asyncio
from collections.abc import Callable, Collection
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.node.holders.kubelet import CheckpointEntry, Kubelet
from deviceapi_server.node.holders.pod_uids import Pairing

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

    def __init__(
        self, kubelet: Kubelet, resend_devices: Callable[[], bool], clock: Clock, *, is_checkpoint_abandoned: bool
    ) -> None:
        """`resend_devices` sends the kubelet our device list again, and returns whether the kubelet was watching.

        The checkpoint is abandoned in DRA mode, where it keeps what a device plugin gave out before the move.
        """
        self._is_checkpoint_abandoned = is_checkpoint_abandoned
        self._kubelet = kubelet
        self._resend_devices = resend_devices
        self._clock = clock
        self._confirmation: _Confirmation | None = None

    async def holders(
        self, entries: Collection[CheckpointEntry], pods: PodList, listed: Collection[Allocation], pairing: Pairing
    ) -> Unlisted:
        """Returns the holders that `listed` lacks. `entries` must have been read before the pods were listed."""
        listed_ids = {held.device_id for held in listed}
        unlisted = {each for each in entries if each.device_id not in listed_ids and each.pod_uid not in pairing.ended}
        if unlisted and self._is_checkpoint_abandoned and (on_the_node := await self._kubelet.pod_uids()):
            unlisted = {entry for entry in unlisted if entry.pod_uid in on_the_node}
        unproven = {entry for entry in unlisted if entry.pod_uid not in pairing.running}
        confirmed = await self._confirm_still_held(unproven, pods)

        holders = []
        for uid, container, device_id, resource in sorted((unlisted - unproven) | (confirmed or set())):
            held = Allocation(pod_uid=uid, container=container, device_id=device_id, resource=resource)
            held.namespace, held.pod = pairing.names.get(uid, ("", ""))
            holders.append(held)
        return Unlisted(holders, {entry.device_id for entry in unproven} if confirmed is None else set())

    async def _confirm_still_held(self, entries: set[CheckpointEntry], pods: PodList) -> set[CheckpointEntry] | None:
        """Returns the entries that survive a rewrite of the checkpoint.

        Returns None if no rewrite can be forced, as while another plugin offers the GPUs, or if none comes.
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
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                checkpoint = await self._kubelet.read_checkpoint()
                while checkpoint.version == before.version:
                    await asyncio.sleep(_WRITE_POLL_SECONDS)
                    checkpoint = await self._kubelet.read_checkpoint()
        except TimeoutError:
            return None
        entries = entries & checkpoint.entries
        self._confirmation = _Confirmation(entries, names, now)
        return entries
