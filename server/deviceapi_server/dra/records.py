"""The checkpoint of prepared claims, and each claim's CDI spec."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping

from deviceapi.errors import FailedPrecondition, Unavailable
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.wire.device_v1alpha1 import PreparedClaim
from deviceapi_server.dra import specs
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.node.model.claims import Claimed
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)


class Records:
    """Keeps the prepared claims. A change reaches the holder tracker at once, and the disk afterwards.

    One worker thread writes the files, so they change in the same order as the records.
    """

    def __init__(self, wiring: Wiring, cdi_root: str, earlier: Iterable[PreparedClaim], worker: Worker) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._wiring = wiring
        self._cdi_root = cdi_root
        self._worker = worker
        self.by_uid = {claim.uid: claim for claim in earlier}
        self.unrecorded_admins: set[Claimed] = set()
        self._warnings = LogOnce(log)
        self._update_holders()

    async def add(self, claim: PreparedClaim) -> None:
        """Records a claim, and writes its spec and the checkpoint.

        Its devices count as held before the first await, so that a driver release cannot start in between.
        """
        was_prepared = claim.uid in self.by_uid
        self.by_uid[claim.uid] = claim
        self._update_holders()
        try:
            if problem := await self._write_spec(claim):
                raise FailedPrecondition(problem)
            await self._wiring.open_sockets()
            await self._wiring.save_gpu_node()
        except BaseException:
            if not was_prepared:  # The kubelet calls Unprepare even after a failure, which removes the spec.
                self.by_uid.pop(claim.uid, None)
                self._update_holders()
            raise

    async def remove(self, uid: str) -> None:
        """Forgets a claim and deletes its spec, even one that NVIDIA's driver prepared.

        Disk errors are ignored, so that a failing disk cannot keep a pod from ending.
        """
        was_prepared = self.by_uid.pop(uid, None) is not None
        self._update_holders()
        with contextlib.suppress(OSError):
            await self._worker.call(specs.spec_path(self._cdi_root, uid).unlink)
        if was_prepared:
            with contextlib.suppress(Unavailable):
                await self._wiring.save_gpu_node()

    @property
    def problem(self) -> str:
        """Why a prepared claim's spec cannot be renewed, so that its containers may be unable to restart."""
        return self._warnings.text

    def set_pods(self, uid: str, pods: Mapping[str, str]) -> None:
        claim = self.by_uid.get(uid)
        if claim and claim.pods != pods:
            claim.pods.clear()
            claim.pods.update(pods)
            self._update_holders()

    def note_unrecorded_admins(self, admins: set[Claimed]) -> None:
        if admins != self.unrecorded_admins:
            self.unrecorded_admins = admins
            self._update_holders()

    async def renew_specs(self) -> None:
        """Rewrites any spec that is missing or outdated, since a restarting container needs it and gets no Prepare."""
        problems = [await self._write_spec(claim) for claim in list(self.by_uid.values()) if claim.uid in self.by_uid]
        self._warnings.update(list(filter(None, problems)))

    async def _write_spec(self, claim: PreparedClaim) -> str:
        """Writes a claim's spec. Returns what went wrong, or an empty string."""
        allocatable = self._wiring.inventory.view.allocatable
        path = specs.spec_path(self._cdi_root, claim.uid)
        text = specs.spec_of(claim, allocatable) if allocatable is not None else None
        if text is None:
            return f"the CDI spec of {claim.namespace}/{claim.name} cannot be made: one of its devices is not there"
        try:
            await self._worker.call(functools.partial(specs.write_if_changed, path, text))
        except OSError as error:
            return f"cannot write {path}: {error.strerror}"
        return ""

    def _update_holders(self) -> None:
        self._wiring.holders.note_claims(list(self.by_uid.values()), self.unrecorded_admins)
        self.on_change()
