"""Hears of this rank's problems, and passes the first on to the other pods through the job's store.

That does not wait for the next step. So if this rank crashes or hangs, every pod still knows that the hardware failed.
"""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from deviceapi.errors import ApiError, Unavailable
from deviceapi_client.job._exit import blame_the_hardware
from deviceapi_client.job._pod import Pod, this_pod
from deviceapi_client.job._problems import Problem

log = logging.getLogger("deviceapi_client")

_POLL_SECONDS = 0.5
# A GPU with such a problem stays in service. A retry could get it again, so the failure must count against the Job.
_IN_SERVICE = ("warning", "unknown")
_guards = itertools.count()


class Alarm:
    """Its thread keeps looking for a server that is away, and then polls the store."""

    def __init__(self, kinds: Mapping[str, bool], rank: int | None) -> None:
        """`kinds` are the arguments of `on_unhealthy`. `rank` is None outside a distributed job."""
        self.pod: Pod | None = None
        self.problem: Problem | None = None
        self._own_cause = ""
        self._kinds = kinds
        self._rank = rank
        # The store can outlive an attempt that torchrun restarts.
        self._key = f"device-api/alarm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_guards)}"
        self._store = None if rank is None else _connect_to_the_store()
        self._closed = threading.Event()
        self._watching = contextlib.ExitStack()
        self._expects_a_server = False
        try:
            self._watch()
        except ApiError as error:
            self._expects_a_server = isinstance(error, Unavailable)
            log.warning("The guard cannot see this process's GPUs, so no fault of theirs stops the job: %s", error)
        self._thread = threading.Thread(target=self._run, name="guard", daemon=True)
        self._thread.start()

    @property
    def is_gpu_out(self) -> bool:
        """Whether this rank has had a problem that takes its GPU out of service."""
        return bool(self._own_cause)

    def cause(self) -> str:
        """Returns what the first rank whose GPU went out of service said, or an empty text."""
        with contextlib.suppress(RuntimeError):  # The store goes with the first node.
            if self._store and self._store.check([self._key]):
                return str(self._store.get(self._key).decode())
        return self._own_cause

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_POLL_SECONDS)  # A thread that is inside PyTorch when Python ends aborts the process.
        self._watching.close()

    def _watch(self) -> None:
        self.pod = this_pod()
        self._watching.enter_context(self.pod.on_unhealthy(self._note_problem, **self._kinds))

    def _note_problem(self, problem: Problem) -> None:
        is_first_cause = problem.kind not in _IN_SERVICE and not self._own_cause
        if is_first_cause:
            # Every rank of the pod hears of it, so the first to do so need not be the one that has this GPU.
            self._own_cause = str(problem) if self._rank is None else f"the pod of rank {self._rank}: {problem}"
        self.problem = self.problem or problem
        if is_first_cause:
            blame_the_hardware(self._own_cause)
            with contextlib.suppress(RuntimeError):
                if self._store:
                    self._store.compare_set(self._key, "", self._own_cause)

    def _run(self) -> None:
        # One rank polls for each pod, since a large job's store is busy enough.
        polls = self._store is not None and os.environ.get("LOCAL_RANK", "0") == "0"
        while (polls or (self._expects_a_server and not self.pod)) and not self._closed.wait(_POLL_SECONDS):
            if self._expects_a_server and not self.pod:
                with contextlib.suppress(ApiError):
                    self._watch()
            if polls and (cause := self.cause()):
                blame_the_hardware(cause)
                polls = False


def _connect_to_the_store() -> Any:
    """A rank that waits for a dead peer can block its own connection. Older versions of PyTorch cannot make another."""
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    return store.clone() if hasattr(store, "clone") else store
