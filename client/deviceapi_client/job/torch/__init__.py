"""Stops all ranks of a `torch.distributed` job at the same step. It needs PyTorch, which is no dependency of ours."""

from deviceapi_client.job.torch._guard import Guard
from deviceapi_client.job.torch._sigterm import shield_worker

__all__ = ["Guard", "shield_worker"]
