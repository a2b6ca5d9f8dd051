"""Measures how fast a GPU copies. Each rate is in bytes a second."""

from collections.abc import Callable

from deviceapi.internal.cuda import Cuda
from deviceapi_agent._burn_in.built_in.memory import Memory

FROM_HOST, TO_HOST, WITHIN, TO_PEER = "from-host", "to-host", "within", "to-peer"
# The best round counts, since a neighbour's job may be using the same bus or host memory.
_ROUNDS = 5
_COPIES = 8


def own_rates(cuda: Cuda, memory: Memory) -> dict[str, float]:
    first, second, *_ = memory.blocks
    return {
        FROM_HOST: _rate(cuda, lambda: cuda.write(first, memory.piece), len(memory.piece)),
        TO_HOST: _rate(cuda, lambda: cuda.read(first, memory.piece), len(memory.piece)),
        WITHIN: _rate(cuda, lambda: cuda.copy(second, first, memory.block_bytes), memory.block_bytes),
    }


def rate_to_peer(cuda: Cuda, memory: Memory, device: int, peer: int, *, is_direct: bool) -> float:
    """Without `is_direct` the copy goes through the host. Direct copies over PCIe hang on some sound machines."""
    peers_context = cuda.use(peer)
    target = cuda.allocate(memory.block_bytes), peers_context
    source = memory.blocks[0], cuda.use(device)
    if is_direct:
        cuda.enable_direct_copies(peers_context)
    return _rate(cuda, lambda: cuda.copy_between(target, source, memory.block_bytes), memory.block_bytes)


def _rate(cuda: Cuda, copy: Callable[[], None], size: int) -> float:
    def one_round() -> None:
        for _ in range(_COPIES):
            copy()

    return size * _COPIES / min(cuda.seconds_for(one_round) for _ in range(_ROUNDS))
