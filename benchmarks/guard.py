"""What `Guard` adds to a 100 ms step of four ranks under torchrun. It needs PyTorch: run `make test-torch` first."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import report
from deviceapi_fake import FakePod

RANKS, ROUNDS, STEPS, STEP_SECONDS = 4, 10, 20, 0.1


def rank() -> None:
    """Sleeps, as a rank does that waits for its GPU, and then has one all-reduce, as for its gradients."""
    import torch
    import torch.distributed as dist

    from deviceapi_client.job.torch import Guard

    dist.init_process_group("gloo")
    guard = Guard()
    gradients = torch.ones(1)
    calls = []

    def bare_step() -> None:
        time.sleep(STEP_SECONDS)
        dist.all_reduce(gradients)

    def guarded_step() -> None:
        with guard.timing():
            time.sleep(STEP_SECONDS)
        dist.all_reduce(gradients)
        start = time.perf_counter()
        assert not guard.should_stop()
        calls.append(time.perf_counter() - start)

    means = {bare_step: [], guarded_step: []}
    for _ in range(ROUNDS):
        for step, seen in means.items():
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            seen.append((time.perf_counter() - start) / STEPS * 1000)
    if dist.get_rank() == 0:
        added = [guarded - bare for bare, guarded in zip(*means.values(), strict=True)]
        figures = {"bare ms": means[bare_step], "added ms": added, "call ms": [each * 1000 for each in calls]}
        report({name: statistics.median(each) for name, each in figures.items()})


def main() -> None:
    with FakePod(RANKS):
        torchrun = Path(sys.executable).with_name("torchrun")
        command = [torchrun, "--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}", "-m", "benchmarks.guard"]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, check=True)


if __name__ == "__main__":
    rank() if "RANK" in os.environ else main()
