"""Releasing a GPU: the server takes it out of service and closes its NVML handles, so that it can be reset."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any

from deviceapi.errors import (
    ApiError,
    Conflict,
    FailedPrecondition,
    Forbidden,
    Invalid,
    NotFound,
    Unavailable,
    Unimplemented,
)
from deviceapi.internal.runtime.arguments import check_type
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.keys import ObjectKey
from deviceapi.v1alpha1 import Gpu, ReleaseOutcome, ReleaseTerms
from deviceapi_client._clients.base import Client
from deviceapi_client._transport import own_writes
from deviceapi_client._transport.grpc_transport import Unreachable

log = logging.getLogger("deviceapi_client")

_END_WITHIN_SECONDS = 30.0
# These errors prove that the release did not begin. After any other, it may have.
_NEVER_BEGUN = (Conflict, Forbidden, Invalid, NotFound, Unimplemented, Unreachable)


class ReleasedGpu:
    """`GpuClient.released` yields this handle to the release that is in progress."""

    def __init__(self, gpu: Gpu, outcome: ReleaseOutcome) -> None:
        self.gpu = gpu
        """The GPU's state at the start of the release. After the block, this is its state at the end."""
        self._outcome = outcome

    def report_reset(self, *, at: float | None = None) -> None:
        """Reports that the GPU was reset. Its earlier faults end with the release, if it passes the server's probe.

        Args:
            at: When it was reset, by `time.monotonic()`, if not just now. A fault that came later stays.
        """
        check_type("at", at, (float, int, type(None)), "a reading of time.monotonic()")
        self._outcome.reset = True
        self._outcome.monotonic_reset_time = time.monotonic() if at is None else at


class Releases(Client[Gpu]):
    """This mixin gives the Gpu client `released`, which pairs `begin_release` with `end_release`."""

    @contextlib.asynccontextmanager
    async def released(
        self, name: str | ObjectKey, *, timeout: float = 300, force: bool = False, resource_version: str = ""
    ) -> AsyncIterator[ReleasedGpu]:
        """Takes the GPU out of service, and keeps the server's NVML handles closed inside the block.

        Raises `FailedPrecondition` while pods hold the GPU or the holders are unknown, unless forced. An error or a
        cancellation ends the release, even on the way in. If this process dies, the server ends it after `timeout`
        seconds.
        """
        check_type("timeout", timeout, (float, int), "a number of seconds")
        if not 0 < timeout < timedelta.max.total_seconds():
            raise Invalid(f"the release's timeout must be a number of seconds above 0, not {timeout}")
        terms = ReleaseTerms(id=str(uuid.uuid4()), timeout=timedelta(seconds=timeout), force=force)
        outcome = ReleaseOutcome(id=terms.id)
        self._connection.transport()  # Raise now if nothing can be sent, since there would be no release to end.
        try:
            gpu = await self._write_by_name("begin_release", name, resource_version, None, input=terms)
        except FailedPrecondition as refusal:
            raise FailedPrecondition(f"{refusal}; see to that first, or force the release") from None
        except _NEVER_BEGUN:
            raise
        except BaseException:
            with _failure_logged(name), contextlib.suppress(FailedPrecondition, NotFound):  # It had not begun.
                await self._end_despite_cancellation(name, outcome)
            raise
        release = ReleasedGpu(gpu, outcome)
        try:
            yield release
        except BaseException:
            with _failure_logged(name):
                release.gpu = await self._end_despite_cancellation(name, outcome)
            raise
        release.gpu = await self._end_despite_cancellation(name, outcome)

    async def _write_by_name(
        self, verb: str, name: str | ObjectKey, resource_version: str, timeout: float | None, **fields: Any
    ) -> Gpu:
        gpu = await super()._write_by_name(verb, name, resource_version, timeout, **fields)
        # Clearing a missing GPU deletes it but returns its last state. A reconciler's listers must not show that state.
        if verb == "clear_fault" and gpu.status.faults and own_writes.are_recorded():
            try:
                await self._collection.get(name, timeout)
            except NotFound:
                own_writes.record(self._connection, gpu, deleted=True)
            except ApiError as error:
                log.debug("Cannot tell whether clearing %s removed it: %s", name, error)
        return gpu

    async def _end_despite_cancellation(self, name: str | ObjectKey, outcome: ReleaseOutcome) -> Gpu:
        """Repeats a cancelled call once, since it may never have arrived. A second cancellation stops it."""
        try:
            return await self._end_release(name, outcome)
        except asyncio.CancelledError:
            with _failure_logged(name):
                await self._end_release(name, outcome)
            raise

    async def _end_release(self, name: str | ObjectKey, outcome: ReleaseOutcome) -> Gpu:
        """Retries while the server restarts, because a release survives a restart."""
        backoff = Backoff(0.05, 0.2)
        deadline = time.monotonic() + _END_WITHIN_SECONDS
        while True:
            try:
                return await self._write_by_name("end_release", name, "", None, input=outcome)
            except Unavailable:
                if time.monotonic() > deadline or not self._connection.is_open:
                    raise
                await backoff.sleep()


@contextlib.contextmanager
def _failure_logged(name: str | ObjectKey) -> Iterator[None]:
    try:
        yield
    except (ApiError, RuntimeError) as error:  # RuntimeError means that the clientset was closed meanwhile.
        log.warning("The release of %s was not ended, and will run out by itself: %s", name, error)
