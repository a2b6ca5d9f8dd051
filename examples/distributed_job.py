"""Trains with DDP. All ranks save the same step when a GPU fails or SIGTERM comes. Five lines are the guard's.

Run it as `device-job torchrun --nproc-per-node 2 distributed_job.py FOLDER`.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from deviceapi_client.job.torch import Guard  # 1

STEPS = int(os.environ.get("STEPS", "100000"))


def train(folder: Path) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    guard = Guard()  # 2
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(STEPS, 8)), num_workers=2)

    def save(step: int) -> None:
        torch.save({"step": step, "model": model.module.state_dict()}, folder / f"rank-{dist.get_rank()}.pt")

    for step, (batch,) in enumerate(loader, start=1):
        optimizer.zero_grad()
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"rank {dist.get_rank()} is at step {step}", flush=True)
        if guard.should_stop():  # 3
            save(step)  # 4
            guard.exit()  # 5
    save(STEPS)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
