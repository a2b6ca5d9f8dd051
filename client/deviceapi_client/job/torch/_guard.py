"""The guard, through which the ranks of a job agree to stop."""

import atexit
import contextlib
import logging
import os
import signal
import sys
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist

from deviceapi_client.job._exit import HARDWARE_EXIT_CODE, blame_the_hardware
from deviceapi_client.job.torch._alarm import Alarm
from deviceapi_client.job.torch._sigterm import SigtermCatcher
from deviceapi_client.job.torch._stragglers import WINDOW_STEPS, Stopwatch, StragglerDetector

log = logging.getLogger("deviceapi_client")

_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
_LAST_VOTE_SECONDS = 5.0
_SAVING_SECONDS = 600.0
# The job's own collectives decide when a rank is too late. It may have raised their timeout for a long evaluation.
_VOTE_TIMEOUT = timedelta(days=7)


class _Vote(NamedTuple):
    """An all-reduce that is under way. Its sums count the ranks with a bad GPU, with any problem, and with a SIGTERM.

    At the end of a window, each rank's compute time follows.
    """

    sums: torch.Tensor
    work: Any


class Guard:
    """Gives every rank the same answer, at the same step, to whether the job should save and stop.

    Make one on every rank, after `init_process_group` and before the DataLoader starts its workers.

    Args:
        unknown: With the next three, which further kinds of problem stop the job, as for `on_unhealthy`.
        sigterm: Whether SIGTERM stops it too. The guard takes that signal over at the first `should_stop`.
    """

    def __init__(
        self,
        *,
        unknown: bool = False,
        cordons: bool = False,
        gates: bool = False,
        warnings: bool = False,
        sigterm: bool = True,
    ) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        if not is_distributed and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError("make the Guard after init_process_group, or its ranks could not agree")
        self.reason = ""
        """Why the job should stop, in a sentence. It is empty until `should_stop` has returned True."""
        self.is_hardware_at_fault = False
        """Whether a GPU is out of service, so that a retry gets another. It is the same on every rank."""
        # A group of its own, on the CPU, works when a GPU is dead, and stays out of the order of the job's collectives.
        self._group = dist.new_group(backend="gloo", timeout=_VOTE_TIMEOUT) if is_distributed else None
        self._rank = dist.get_rank() if is_distributed else 0
        kinds = {"unknown": unknown, "cordons": cordons, "gates": gates, "warnings": warnings}
        self._alarm = Alarm(kinds, self._rank if is_distributed else None)
        self._sigterm = SigtermCatcher() if sigterm else None
        self._stopwatch = Stopwatch()
        self._stragglers = StragglerDetector(self._rank)
        self._steps = 0
        self._vote: _Vote | None = None
        self._exit_code = 0
        self._has_waited_for_saves = False
        self._pid = os.getpid()
        atexit.register(self._finish)

    def should_stop(self) -> bool:
        """Call it once a step, equally often on every rank. Once it is True, it stays so.

        It starts a vote in the background, and reads the one that it started a step ago. So the answer comes a step
        late, and waits only for a rank that is a whole step behind.
        """
        if self.reason:
            return True
        if not self._steps and self._sigterm and not self._sigterm.install():
            log.warning("The guard is not on the main thread, so SIGTERM does not stop the job through it")
        self._steps += 1
        self._stopwatch.end_step()
        has_a_problem = self._alarm.problem is not None  # The alarm's thread sets this last, so it is read first.
        own = [float(each) for each in (self._alarm.is_gpu_out, has_a_problem, self._has_had_sigterm)]
        seconds = self._stopwatch.take_median() if self._steps % WINDOW_STEPS == 0 else None
        if self._group is None:
            self._decide(own)
        else:
            self._count_last_vote()
            if not self.reason:
                self._start_vote(own, seconds)
        return bool(self.reason)

    def timing(self) -> contextlib.AbstractContextManager[None]:
        """Times work of this rank's own, such as the forward pass. A rank that stays slow at it reports its GPU.

        Leave collectives out, such as those of DDP's backward pass: in them the quick ranks wait for the slow.
        """
        return self._stopwatch.timing()

    def exit(self, timeout: float = _SAVING_SECONDS) -> NoReturn:
        """Waits up to `timeout` seconds for every rank to call it, and exits.

        The code is 75 if the hardware is at fault, 143 for SIGTERM, and otherwise 1.
        """
        if not self.reason:
            raise RuntimeError("call exit only once should_stop has returned True")
        self._wait_for_saves(timeout)
        sys.exit(self._exit_code)

    def close(self) -> None:
        """Stops watching, and gives SIGTERM back, with any that came too late for a vote. A `with` calls it."""
        was_open = self._sigterm is not None and self._sigterm.is_open
        self._finish()
        if was_open and self._has_had_sigterm and not self.reason:
            signal.raise_signal(signal.SIGTERM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _has_had_sigterm(self) -> bool:
        return bool(self._sigterm and self._sigterm.has_come)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        atexit.unregister(self._finish)
        self._alarm.close()
        if self.reason:  # SIGTERM stays caught, so that a launcher's cannot change the exit code.
            self._wait_for_saves(_SAVING_SECONDS)
        elif self._sigterm:
            self._sigterm.close()
        if self._vote:
            with contextlib.suppress(RuntimeError):
                self._vote.work.wait(timedelta(seconds=_LAST_VOTE_SECONDS))
            self._vote = None

    def _wait_for_saves(self, timeout: float) -> None:
        """A launcher ends all ranks when the first exits. So even one whose own save has raised waits here."""
        if self._group is not None and dist.is_initialized() and not self._has_waited_for_saves:
            self._has_waited_for_saves = True
            try:
                dist.barrier(self._group, async_op=True).wait(timedelta(seconds=timeout))
            except RuntimeError as error:
                log.warning("Some rank has not finished saving: %s", error)

    def _start_vote(self, own: list[float], seconds: float | None) -> None:
        times = [] if seconds is None else [seconds * (rank == self._rank) for rank in range(dist.get_world_size())]
        sums = torch.tensor([*own, *times], dtype=torch.float64, device="cpu")
        self._vote = _Vote(sums, dist.all_reduce(sums, group=self._group, async_op=True))

    def _count_last_vote(self) -> None:
        vote = self._vote
        self._vote = None
        if vote:
            vote.work.wait()
            self._decide(vote.sums.tolist())

    def _decide(self, sums: list[float]) -> None:
        gpus_out, problems, sigterms, *seconds = sums
        if seconds:
            self._stragglers.judge(seconds, self._alarm.pod)
        if gpus_out or problems:
            self.reason = self._alarm.cause() or str(self._alarm.problem or "another rank's GPU has a problem")
            self.is_hardware_at_fault = bool(gpus_out)
            self._exit_code = HARDWARE_EXIT_CODE if gpus_out else 1
        elif sigterms:
            self.reason = "a rank has had SIGTERM"
            self._exit_code = _SIGTERM_EXIT_CODE
        if self.is_hardware_at_fault:
            blame_the_hardware(self.reason)
        if self.reason and self._rank == 0:
            log.warning("The job stops after %d steps: %s", self._steps, self.reason)
