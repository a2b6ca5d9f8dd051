"""Fills most of a GPU's memory with patterns, and reads them back.

Reading all of it to the host for each pattern would take minutes. So the GPU copies a pattern from each block to the
next, which carries any wrong bit along to the last block, and the host compares only that one.
"""

import ctypes
import itertools
import random
from typing import NamedTuple

from deviceapi.internal.cuda import Cuda, HostBuffer

# A block is larger than any GPU's cache, so that each copy goes through the memory itself.
_BLOCK_BYTES = 256 * 2**20
_PIECES_PER_BLOCK = 8
_FEWEST_BLOCKS = 16
_SHARE = 0.95
_OF_THE_HOSTS_OWN_BYTES = 2**30
_STAMP_BYTES = 4096
_INVERTED = bytes(range(255, -1, -1))


class Memory(NamedTuple):
    """The blocks that the test has on the GPU, and the piece of pinned host memory through which it reaches them."""

    blocks: list[int]
    block_bytes: int
    piece: HostBuffer

    @property
    def size(self) -> int:
        return len(self.blocks) * self.block_bytes

    def pieces_of(self, block: int) -> range:
        return range(block, block + self.block_bytes, len(self.piece))


def allocate_most(cuda: Cuda, free_bytes: int, *, is_integrated: bool) -> Memory:
    wanted = min(free_bytes // 2, _OF_THE_HOSTS_OWN_BYTES) if is_integrated else int(free_bytes * _SHARE)
    block_bytes = min(_BLOCK_BYTES, 2 ** ((wanted // _FEWEST_BLOCKS).bit_length() - 1))
    blocks = [cuda.allocate(block_bytes) for _ in range(wanted // block_bytes)]
    return Memory(blocks, block_bytes, cuda.allocate_pinned(block_bytes // _PIECES_PER_BLOCK))


def find_wrong_result(cuda: Cuda, memory: Memory) -> str:
    """Describes the first pattern that came back changed, or returns an empty string."""
    size = len(memory.piece)
    noise = random.randbytes(size)
    for name, pattern in (("random", noise), ("inverted", noise.translate(_INVERTED))):
        if wrong := _carry_through(cuda, memory, pattern):
            return f"the {name} pattern came back with {wrong} wrong bit{'s' if wrong > 1 else ''}"
    for byte in (0x00, 0xFF, 0x55, 0xAA):
        if wrong := _carry_through(cuda, memory, bytes([byte]) * size):
            return f"the pattern {byte:02X} came back with {wrong} wrong bit{'s' if wrong > 1 else ''}"
    return _find_overlap(cuda, memory)


def _carry_through(cuda: Cuda, memory: Memory, pattern: bytes) -> int:
    """Returns the number of wrong bits."""
    blocks = memory.blocks
    memory.piece.raw = pattern
    for address in memory.pieces_of(blocks[0]):
        cuda.write(address, memory.piece)
    for source, target in itertools.pairwise(blocks):
        cuda.copy(target, source, memory.block_bytes)
    wrong = 0
    for address in memory.pieces_of(blocks[-1]):
        ctypes.memset(memory.piece, _INVERTED[pattern[0]], len(pattern))  # A read that does nothing must not pass.
        cuda.read(address, memory.piece)
        if (returned := memory.piece.raw) != pattern:
            wrong += (int.from_bytes(returned) ^ int.from_bytes(pattern)).bit_count()
    return wrong


def _find_overlap(cuda: Cuda, memory: Memory) -> str:
    """Two addresses that lead to the same cells go unnoticed while every block has the same pattern."""
    for number, block in enumerate(memory.blocks):
        cuda.fill(block, number, memory.block_bytes)
    stamp = ctypes.create_string_buffer(_STAMP_BYTES)
    for number, block in enumerate(memory.blocks):
        cuda.read(block, stamp)
        if stamp.raw != bytes(ctypes.c_uint32(number)) * (_STAMP_BYTES // 4):
            return f"block {number} of {len(memory.blocks)} did not keep its own number"
    return ""
