"""Begins a test, follows it, and ends it. Its state is the Gpu's `running_burn_in`, whose id is the command's."""

import contextlib
import logging
from collections.abc import Sequence
from datetime import timedelta

from deviceapi.clock import Clock
from deviceapi.errors import FailedPrecondition
from deviceapi.internal.burn_ins import REQUESTED, Cause, Verdict, describe
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.runtime.text import cut_to_bytes, printable
from deviceapi.v1alpha1 import BurnIn, BurnInOutcome, BurnInTerms, Gpu
from deviceapi_agent._burn_in.conditions import Conditions
from deviceapi_agent._burn_in.program import HUNG_WITH_PEER, INTERRUPTED, TestProgram
from deviceapi_agent._burn_in.rates import add_links_and_bests
from deviceapi_agent._burn_in.schedule import Schedule
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_client import GpuClient

log = logging.getLogger("device-agent")

# The command is killed at its timeout. The server's deadline is later, so that the verdict comes first.
_MARGIN_SECONDS = 60.0
_KILLING_SECONDS = 10.0
_MESSAGE_BYTES = 600


def own_test_of(gpu: Gpu) -> BurnIn | None:
    """Returns the test that this agent, or an earlier one, runs on the GPU and has not ended."""
    running = gpu.status.running_burn_in
    is_own = running is not None and (running.writer, running.gpu_uuid) == (EVENT_SOURCE, gpu.spec.uuid)
    return running if running and is_own and not running.verdict else None


class Runs:
    """The server keeps pods off a GPU from `begin` until `follow` has ended its test."""

    def __init__(
        self, gpus: GpuClient, runner: CommandRunner, program: TestProgram, schedule: Schedule, clock: Clock
    ) -> None:
        self._gpus = gpus
        self._runner = runner
        self._program = program
        self._schedule = schedule
        self._clock = clock
        self._conditions = Conditions(gpus)
        self._began_at: dict[str, float] = {}

    async def begin(self, gpu: Gpu, gpus: Sequence[Gpu], cause: Cause) -> str:
        """Returns the test's id. Raises FailedPrecondition if the GPU is not free, or no command can be run."""
        if self._program.takes_a_peer(gpu) and (peer := self._schedule.peer_for(gpu, gpus)):
            with contextlib.suppress(FailedPrecondition):
                return await self._begin(gpu, peer, cause)
        return await self._begin(gpu, None, cause)

    async def follow(self, gpu: Gpu, gpus: Sequence[Gpu], why_stop: str) -> bool:
        """Ends the GPU's own test if it is over or must stop, and returns whether it did."""
        running = own_test_of(gpu)
        assert running is not None
        outcome = self._runner.outcome(running.id)
        began_at = self._began_at.setdefault(running.id, self._clock.monotonic())
        late_by = self._clock.monotonic() - began_at - self._program.seconds_for(gpu)
        if outcome.is_running and late_by < _KILLING_SECONDS:
            if not (why := running.must_stop or why_stop):
                return False
            await self._runner.stop(running.id)
            result = BurnInOutcome(
                verdict=Verdict.GAVE_WAY.value, reason="GaveWay", message=f"it gave way, since {why}"
            )
        elif running.test != self._program.name:
            result = BurnInOutcome(verdict=Verdict.NOT_RUN.value, reason=INTERRUPTED, message="the test has changed")
        else:
            result = self._program.judge(gpu, outcome, is_overdue=late_by >= 0, had_a_peer=bool(running.peer_uuid))
        peer = next((each for each in gpus if each.spec.uuid == running.peer_uuid), None)
        add_links_and_bests(result.rates, running, gpu, peer)
        await self._end(gpu, running, result)
        return True

    async def stop_forgotten(self, gpus: Sequence[Gpu]) -> None:
        """Stops a command whose test the server has given up, since a pod may get its GPU."""
        for id in self._began_at.keys() - {each.id for each in map(own_test_of, gpus) if each}:
            await self._runner.stop(id)
            self._forget(id)

    async def _begin(self, gpu: Gpu, peer: Gpu | None, cause: Cause) -> str:
        try:
            id = self._runner.prepare()
        except OSError as error:
            raise FailedPrecondition(f"no command can be run: {error}") from None
        seconds = self._program.seconds_for(gpu)
        terms = BurnInTerms(id=id, cause=cause.value, test=self._program.name, peer_uuid=peer.spec.uuid if peer else "")
        terms.timeout = timedelta(seconds=seconds + _MARGIN_SECONDS)
        try:
            await self._gpus.begin_burn_in(gpu.key, terms)
        except BaseException:
            self._runner.forget(id)
            raise
        self._began_at[id] = self._clock.monotonic()
        self._runner.start(id, self._program.shell_command(gpu, peer), gpu, seconds)
        log.info("%s: its burn-in has begun (%s)", _title(gpu), cause)
        return id

    async def _end(self, gpu: Gpu, running: BurnIn, result: BurnInOutcome) -> None:
        """The condition comes first, so that no waiting pod gets a GPU that has failed."""
        result.id = running.id
        result.message = cut_to_bytes(result.message, _MESSAGE_BYTES)
        await self._conditions.show_outcome(gpu, running, result)
        with contextlib.suppress(FailedPrecondition):  # The server has given the test up meanwhile.
            await self._gpus.end_burn_in(gpu.key, result)
        self._forget(running.id)
        self._schedule.note_verdict(gpu, result.verdict)
        level = logging.WARNING if result.verdict in (Verdict.FAILED, Verdict.NOT_RUN) else logging.INFO
        log.log(level, "%s: BurnIn%s: %s", _title(gpu), result.verdict, printable(describe(result)))
        is_to_be_repeated = result.verdict == Verdict.GAVE_WAY or result.reason in (INTERRUPTED, HUNG_WITH_PEER)
        if running.cause == Cause.REQUEST and not is_to_be_repeated:
            await self._conditions.remove(gpu, REQUESTED)

    def _forget(self, id: str) -> None:
        self._runner.forget(id)
        self._began_at.pop(id, None)


def _title(gpu: Gpu) -> str:
    return f"GPU {gpu.status.hardware.index} ({gpu.spec.uuid})"
