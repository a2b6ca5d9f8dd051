"""Trains with Lightning, and saves a checkpoint when a GPU fails or SIGTERM comes. Copy `StopTogether`.

Run it as `device-job torchrun --nproc-per-node 2 lightning_job.py FOLDER`.
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from deviceapi_client.job.torch import Guard


class StopTogether(lightning.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_fit_start(self, *_: object) -> None:
        self.guard = Guard()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        if self.guard.should_stop():
            trainer.save_checkpoint(self.path)
            self.guard.exit()


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.global_step and self.global_step % 20 == 0:
            print(f"rank {self.global_rank} is at step {self.global_step}", flush=True)
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        callbacks=[StopTogether(Path(sys.argv[1], "last.ckpt"))],
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(100_000, 8)), num_workers=2))
