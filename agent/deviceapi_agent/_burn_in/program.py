"""The program that tests a GPU: how it is started, and what its outcome says of the GPU."""

import hashlib
import shlex
import signal
import sys
from dataclasses import dataclass

import msgspec

from deviceapi.internal.burn_ins import Verdict
from deviceapi.internal.cuda import CUDA_LIBRARY
from deviceapi.v1alpha1 import BurnInOutcome, BurnInRate, Gpu
from deviceapi_agent._burn_in import built_in
from deviceapi_agent._burn_in.built_in.report import Report
from deviceapi_agent._burn_in.rates import nvlinks_between
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.runner import KILLED, Outcome

INTERRUPTED = "Interrupted"
HUNG_WITH_PEER = "HungWithPeer"
# Raise its number when the test changes, since that ends any suspicion of it, and starts the best rates afresh.
_BUILT_IN_NAME = "built-in-1"
# The built-in test's own work is a few seconds. Starting CUDA without persistence mode can take many more.
_BUILT_IN_SECONDS = 60.0
_TRY_AGAIN = 75  # This is EX_TEMPFAIL.
_CANNOT_RUN = (_TRY_AGAIN, 126, 127)
_ENDED_BY_A_SIGNAL = range(129, 160)


@dataclass(frozen=True)
class TestProgram:
    """The operator's command, or the built-in test if that is empty."""

    command: str
    timeout: float
    driver_root: DriverRoot

    @property
    def name(self) -> str:
        if self.command:
            return f"command-{hashlib.sha256(self.command.encode()).hexdigest()[:12]}"
        return _BUILT_IN_NAME

    def takes_a_peer(self, gpu: Gpu) -> bool:
        return not (self.command or gpu.status.hardware.mig_enabled)

    def seconds_for(self, gpu: Gpu) -> float:
        return self.timeout if self.command else min(self.timeout, _BUILT_IN_SECONDS * len(_cuda_devices(gpu)))

    def shell_command(self, gpu: Gpu, peer: Gpu | None) -> str:
        if self.command:
            return self.driver_root.mounted_for(self.command)
        flags = [f"--library={self.driver_root.library(CUDA_LIBRARY)}"]
        if (numa_node := gpu.status.hardware.numa_node) is not None:
            flags.append(f"--numa-node={numa_node}")
        if peer:
            flags += [f"--peer={peer.spec.uuid}", *(["--nvlink"] if nvlinks_between(gpu, peer) else [])]
        runs = [shlex.join([sys.executable, "-m", built_in.__name__, uuid, *flags]) for uuid in _cuda_devices(gpu)]
        runs[-1] = f"exec {runs[-1]}"
        return self.driver_root.mounted_for(" && ".join(runs), with_device_nodes=True)

    def judge(self, gpu: Gpu, outcome: Outcome, *, is_overdue: bool, had_a_peer: bool) -> BurnInOutcome:
        """Takes a command that has ended, or that should have."""
        if is_overdue and (outcome.is_running or outcome.code == KILLED):
            if had_a_peer:
                return _outcome(Verdict.NOT_RUN, HUNG_WITH_PEER, "it or its peer has hung, so it is tested again alone")
            return _outcome(Verdict.FAILED, "Hung", f"it did not end within {self.seconds_for(gpu):g} s")
        if outcome.code is None:
            return _outcome(Verdict.NOT_RUN, INTERRUPTED, "it was killed along with its agent")
        if outcome.code in _ENDED_BY_A_SIGNAL:
            said = f": {outcome.output}" if outcome.output else ""
            return _outcome(
                Verdict.NOT_RUN, "Crashed", f"it was ended by {signal.Signals(outcome.code - 128).name}{said}"
            )
        if not self.command:
            return _from_the_report(gpu, outcome)
        if outcome.code == 0:
            return _outcome(Verdict.PASSED, "Passed", f"its command {outcome.describe()}")
        verdict = Verdict.NOT_RUN if outcome.code in _CANNOT_RUN else Verdict.FAILED
        return _outcome(verdict, f"Exit{outcome.code}", f"its command {outcome.describe()}")


def _cuda_devices(gpu: Gpu) -> list[str]:
    """CUDA cannot use a GPU in MIG mode as a whole, and shows a process only one MIG device."""
    return [mig.uuid for mig in gpu.status.hardware.mig_devices] or [gpu.spec.uuid]


def _from_the_report(gpu: Gpu, outcome: Outcome) -> BurnInOutcome:
    try:
        report = msgspec.json.decode(outcome.last_line, type=Report)
    except msgspec.DecodeError:
        return _outcome(Verdict.NOT_RUN, "Crashed", f"it {outcome.describe()}")
    result = _outcome(report.verdict, report.reason, report.message)
    if not (migs := gpu.status.hardware.mig_devices):
        result.rates = [BurnInRate(name=name, bytes_per_second=rate) for name, rate in report.rates.items()]
    elif report.verdict is Verdict.PASSED:
        result.message = f"each of its {len(migs)} MIG devices kept every pattern"
    return result


def _outcome(verdict: Verdict, reason: str, message: str) -> BurnInOutcome:
    return BurnInOutcome(verdict=verdict.value, reason=reason, message=message)
