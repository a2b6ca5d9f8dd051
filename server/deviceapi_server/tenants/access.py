"""What one tenant's socket may show, and how its container is given that socket.

The mount is the credential: only that container has the socket's folder. The kubelet's checkpoint and the prepared
claims say who was given which.
"""

import hashlib
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from google.protobuf.message import DecodeError

from deviceapi.internal.runtime.addresses import POD_FOLDER, POD_SOCKET_NAME
from deviceapi.internal.vocabulary import DEVICES_VARIABLE, SHARED_TARGET_VARIABLE, device_of
from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi.wire.device_v1alpha1 import Allocation, PreparedClaim
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import Mount
from deviceapi_server.node.holders.kubelet import CheckpointGrant
from deviceapi_server.node.model.claims import key_of

ID_LENGTH = 16  # A socket's whole path must fit into 107 bytes.


class Access(NamedTuple):
    """One allocation's right to see its devices."""

    id: str
    """The name of its socket's folder."""
    device_uuids: frozenset[str]
    pod_uid: str = ""
    """It is empty for a DRA claim, and until the kubelet has checkpointed an allocation."""
    container: str = ""
    claim: str = ""
    gpu_uuids: frozenset[str] = frozenset()
    """The GPUs of those devices. They stay in view, so that a job can tell that its MIG device is gone."""

    @classmethod
    def new(cls, device_uuids: Iterable[str]) -> Self:
        return cls(secrets.token_hex(ID_LENGTH // 2), frozenset(device_uuids))

    @classmethod
    def of_claim(cls, claim: PreparedClaim) -> Self:
        id = hashlib.sha256(claim.uid.encode()).hexdigest()[:ID_LENGTH]
        return cls(id, frozenset(device.uuid for device in claim.devices if device.uuid), claim=key_of(claim))

    @classmethod
    def of_checkpoint(cls, stored: CheckpointGrant) -> Self | None:
        """Returns None for an allocation that was given no socket."""
        try:
            grant = Grant.FromString(stored.grant)
        except DecodeError:
            return None
        mounted = (Path(mount.container_path) for mount in grant.mounts)
        id = next((path.name for path in mounted if path.parent == POD_FOLDER), None)
        uuids = frozenset(grant.envs.get(DEVICES_VARIABLE, "").split(","))
        return cls(id, uuids, stored.pod_uid, stored.container) if id else None

    def is_of(self, held: Allocation) -> bool:
        """Whether this holder is known to be the tenant."""
        is_same_tenant = held.claim == self.claim if self.claim else held.pod_uid and held.pod_uid == self.pod_uid
        return bool(is_same_tenant) and device_of(held) in self.device_uuids

    def mount(self, settings: Settings) -> Mount:
        """It is of the folder, because a restart of the server makes a new socket. Mount it read-only."""
        on_the_host = Path(settings.socket_host_folder or settings.bind_address.parent, tenants_folder(settings).name)
        return Mount(str(POD_FOLDER / self.id), str(on_the_host / self.id))

    @property
    def variables(self) -> dict[str, str]:
        """NVIDIA_DEVICE_API_TARGET is not among them, since it would divert an agent that has a GPU."""
        return {SHARED_TARGET_VARIABLE: f"unix://{POD_FOLDER / self.id / POD_SOCKET_NAME}"}


def tenants_folder(settings: Settings) -> Path:
    """Returns the folder that holds each tenant's folder."""
    return settings.bind_address.with_name("tenants")
