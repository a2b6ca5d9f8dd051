"""Four real ranks on two fake nodes, under torchrun and gloo."""

import random
from pathlib import Path

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.timeout(180)]
EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = EXAMPLES / "distributed_job.py"
RUNNING = "rank 3 is at step 20"


def saved_steps(job):
    import torch

    return [torch.load(job.folder / f"rank-{rank}.pt")["step"] for rank in range(4)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))])
def test_all_ranks_save_the_same_step_after_one_xid(job, seed):
    generator = random.Random(seed)
    job.start(PLAIN)
    job.wait_for(RUNNING)
    generator.choice(job.pods).inject_xid(48, gpu=generator.randrange(2))
    assert job.codes() == [75, 75], job.log
    assert len(set(saved_steps(job))) == 1
    assert "Xid 48" in job.log


def test_they_do_after_a_sigterm_of_one_pod_too_and_the_hardware_is_not_blamed(job):
    job.start(PLAIN)
    job.wait_for(RUNNING)
    job.launchers[1].terminate()
    assert not {0, 75}.intersection(job.codes()), job.log
    assert len(set(saved_steps(job))) == 1
    assert "a rank has had SIGTERM" in job.log


def test_with_no_server_a_job_warns_once_and_runs_to_its_end(job):
    job.start(PLAIN, STEPS="50", DEVICE_API_CONTAINER_ROOT=str(job.folder))
    assert job.codes() == [0, 0], job.log
    assert saved_steps(job) == [50] * 4
    assert job.log.count("The guard cannot see") == 4


@pytest.mark.parametrize("cause", ["Xid", "SIGTERM"])
def test_lightning_saves_and_stops(job, cause):
    import torch

    job.start(EXAMPLES / "lightning_job.py")
    job.wait_for(RUNNING)
    if cause == "Xid":
        job.pods[1].inject_xid(48)
    else:
        job.launchers[1].terminate()
    assert (job.codes() == [75, 75]) == (cause == "Xid"), job.log
    assert torch.load(job.folder / "last.ckpt")["global_step"] >= 20


SLOW_AND_THEN_DEAD = """
import os, time, torch, torch.distributed as dist
from deviceapi_client.job.torch import Guard

dist.init_process_group("gloo")
guard, rank = Guard(sigterm=False), dist.get_rank()
for step in range(70):
    with guard.timing():
        time.sleep(0.1 if rank == 3 else 0.03)
    dist.all_reduce(torch.ones(1))
    assert not guard.should_stop()
dist.barrier()
print(f"rank {rank} is in a kernel", flush=True)
if rank == 3:
    time.sleep(600)  # It never answers again, as when its GPU has fallen off the bus.
dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1, 2, 3]))
"""


def test_a_straggler_is_reported_and_every_pod_blames_the_hardware_for_a_rank_that_hangs(job):
    (script := job.folder / "script.py").write_text(SLOW_AND_THEN_DEAD)
    job.start(script)
    job.wait_for("rank 3 is in a kernel")
    reports = [
        pod.run(pod.clientset.device_v1alpha1.events.list(field_selector="reason=JobReport")).items for pod in job.pods
    ]
    assert [[event.object_name for event in events] for events in reports] == [[], job.pods[1].gpus[1:]]
    assert reports[1][0].report.reason == "Straggler"

    job.pods[1].inject_xid(79, gpu=1)
    verdict = next(
        each for each in Path(f"/proc/{job.launchers[0].pid}/fd").iterdir() if "verdict" in str(each.readlink())
    )
    while not verdict.read_text():
        job.pods[0].run(job.pods[0].server.settle())
    for launcher in job.launchers:  # This stands in for NCCL's watchdog, which ends a job that hangs.
        launcher.terminate()
    assert job.codes() == [75, 75], job.log


ONE_SAVE_RAISES = """
import atexit, pathlib, sys, time, torch.distributed as dist
from datetime import timedelta
from deviceapi_client.job.torch import Guard

dist.init_process_group("gloo")
dist.distributed_c10d.default_pg_timeout = timedelta(seconds=3)
atexit.register(lambda: print(f"rank {rank} ends after {len(list(folder.glob('*.pt')))} saves", flush=True))
guard, rank, folder = Guard(), dist.get_rank(), pathlib.Path(sys.argv[1])
time.sleep(5 if rank == 0 else 0)  # An evaluation that takes longer than PyTorch's default timeout.
while not guard.should_stop():
    time.sleep(0.01)
assert rank != 3
time.sleep(1)
(folder / f"{rank}.pt").touch()
guard.exit()
"""


def test_the_ranks_wait_for_a_long_evaluation_and_one_whose_save_raises_waits_for_the_others(job):
    (script := job.folder / "script.py").write_text(ONE_SAVE_RAISES)
    job.pods[1].inject_xid(48, gpu=1)
    job.start(script)
    assert job.codes() == [75, 75], job.log
    assert "rank 3 ends after 3 saves" in job.log
