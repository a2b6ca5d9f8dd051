"""The devices of init containers, which the kubelet's list of pods leaves out.

Its checkpoint has them, by the pod's UID. But a pod that has ended stays in there until the kubelet next has cause to
write, and the list has no UIDs to tell by. Two habits of the kubelet settle it: asked for its list, it forgets the pods
that have ended, and sent a plugin's devices, it writes the checkpoint.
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
# A pod that is replaced by a namesake between two lists changes neither of them.
_RECONFIRM_SECONDS = 60.0


class Unlisted(NamedTuple):
    holders: list[Allocation]
    doubtful_ids: set[str]
    """Devices that the checkpoint gives to a pod which may or may not have ended."""


class _Confirmation(NamedTuple):
    entries: set[CheckpointEntry]
    pod_names: set[tuple[str, str]]
    time: float


class InitContainers:
    def __init__(self, kubelet: Kubelet, resend_devices: Callable[[], bool], clock: Clock) -> None:
        """`resend_devices` returns whether the kubelet is watching, so that there was anyone to send them to."""
        self._kubelet = kubelet
        self._resend_devices = resend_devices
        self._clock = clock
        # A pod that the list once had, and now lacks, has ended: that needs no asking.
        self._uids_once_listed: set[str] = set()
        self._confirmation: _Confirmation | None = None

    async def holders(
        self, entries: Collection[CheckpointEntry], pods: PodList, listed: Collection[Allocation]
    ) -> Unlisted:
        """Those beyond `listed`. The entries must have been read before the pods were listed."""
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
        of_strangers = {entry for entry in unlisted if entry.pod_uid not in self._uids_once_listed}
        confirmed = await self._still_held(of_strangers, pods)

        holders = []
        for uid, container, device_id, resource in sorted(of_listed_pods | (confirmed or set())):
            holders.append(held := Allocation(pod_uid=uid, container=container, device_id=device_id, resource=resource))
            if uid in listed_by_uid:
                held.namespace = listed_by_uid[uid].namespace
                held.pod = listed_by_uid[uid].pod
        return Unlisted(holders, {entry.device_id for entry in of_strangers} if confirmed is None else set())

    async def _still_held(self, entries: set[CheckpointEntry], pods: PodList) -> set[CheckpointEntry] | None:
        """None if the kubelet cannot be brought to say, as while another plugin has the GPUs."""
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
                while (checkpoint := await self._kubelet.read_checkpoint()).version == before.version:  # noqa: ASYNC110
                    await asyncio.sleep(_WRITE_POLL_SECONDS)
            entries = entries & checkpoint.entries
            self._confirmation = _Confirmation(entries, names, now)
        return entries
