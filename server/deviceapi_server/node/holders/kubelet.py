"""A client for the kubelet's pod-resources socket and its device manager's checkpoint file."""

import asyncio
import base64
import json
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire.pod_resources_v1 import HealthyDevices, PodList
from deviceapi_server.system.folders import names_in
from deviceapi_server.system.sockets import Identity, identity

_CALL_SECONDS = 3.0


class Listing(NamedTuple):
    """The kubelet's pod list, and which kubelet process gave it."""

    pods: PodList
    kubelet: Identity
    """The identity of the kubelet's socket, which changes when the kubelet restarts."""


class CheckpointEntry(NamedTuple):
    """One device that the kubelet's checkpoint assigns to a container."""

    pod_uid: str
    container: str
    device_id: str
    resource: str


class CheckpointGrant(NamedTuple):
    """A plugin's answer to Allocate, which the kubelet keeps for each start of that container."""

    pod_uid: str
    container: str
    grant: bytes


class Checkpoint(NamedTuple):
    """The NVIDIA devices in one version of the kubelet's checkpoint file."""

    entries: frozenset[CheckpointEntry] = frozenset()
    version: Identity | None = None
    """The file's identity, which changes with every write."""
    grants: tuple[CheckpointGrant, ...] = ()


class Kubelet:
    """Queries the kubelet. Every method raises ConnectionError if it gets no usable answer."""

    def __init__(self, pod_resources_socket: Path, plugins_folder: Path) -> None:
        self._socket = pod_resources_socket
        self._checkpoint_path = plugins_folder / "kubelet_internal_checkpoint"
        self._checkpoint = Checkpoint()

    async def list_pods(self) -> Listing:
        kubelet = identity(self._socket)
        pods = await self._call("List", PodList)
        if kubelet is None or identity(self._socket) != kubelet:
            raise ConnectionError("the kubelet is restarting")
        return Listing(pods, kubelet)

    async def has_healthy_devices(self, resource: str) -> bool:
        """Returns whether the kubelet counts any of a resource's devices as healthy.

        That becomes false as soon as the kubelet has disconnected from the resource's last plugin.
        """
        healthy = await self._call("GetAllocatableResources", HealthyDevices)
        return any(entry.resource_name == resource and entry.device_ids for entry in healthy.devices)

    async def read_checkpoint(self) -> Checkpoint:
        """Returns every container's NVIDIA devices, as of the kubelet's last write of its checkpoint."""
        version = identity(self._checkpoint_path)
        if version != self._checkpoint.version:
            path = self._checkpoint_path
            self._checkpoint = await asyncio.to_thread(_read, path, version) if version else Checkpoint()
        return self._checkpoint

    async def pod_uids(self) -> set[str]:
        """Returns the UIDs of the pods that have a folder on the node. It is empty if those cannot be seen."""
        return set(await asyncio.to_thread(names_in, self._socket.parent.parent / "pods"))

    async def _call(self, method: str, answer: Any) -> Any:
        socket = self._socket
        if identity(socket) is None:
            raise ConnectionError(f"there is no socket at {socket}; mount it, or set --pod-resources-socket")
        try:
            return answer.FromString(await call_once(socket, f"/v1.PodResourcesLister/{method}", b"", _CALL_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"{socket} answers {error.code().name}") from None
        except DecodeError:
            raise ConnectionError(f"{socket} is not the kubelet's pod-resources socket") from None


def _read(path: Path, version: Identity) -> Checkpoint:
    try:
        stored = json.loads(path.read_bytes())["Data"]["PodDeviceEntries"] or ()
        ours = [entry for entry in stored if entry["ResourceName"].startswith("nvidia.com/")]
        entries = frozenset(
            CheckpointEntry(entry["PodUID"], entry["ContainerName"], id, entry["ResourceName"])
            for entry in ours
            for ids_of_a_numa_node in entry["DeviceIDs"].values()
            for id in ids_of_a_numa_node
        )
        grants = tuple(
            CheckpointGrant(entry["PodUID"], entry["ContainerName"], base64.b64decode(entry.get("AllocResp") or ""))
            for entry in ours
        )
        return Checkpoint(entries, version, grants)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConnectionError(f"cannot read the kubelet's {path}: {error!r}") from None
