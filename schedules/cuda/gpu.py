"""What a GPU allows, and how fast it is."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from adjoint.ir.expr import numpy_dtype
from schedules.gpus import capability, most_shared_bytes
from schedules.machine import TF32, Machine

WARP = 32
ALIGNMENT = 16
"""Bytes in the widest access, and the boundary on which every argument must start."""
MOST_BLOCKS = 2**31 - 1
THREAD_REGISTERS = 255
EXPECTED = 0
"""As a count of resident blocks: as many as the hardware model expects to fit."""

_STATIC_SHARED_BYTES = 48 * 2**10
_MOST_THREADS = 1024
_REGISTER_FILE = 2**16

# The best-known card of each architecture stands for it. The columns follow the fields of Gpu.
_CARDS = {
    75: (40, 1.5e9, 0.3e12, 4, 64, 1024, 64, 2, 512),  # T4
    80: (108, 1.4e9, 1.7e12, 40, 164, 2048, 64, 32, 1024),  # A100
    86: (82, 1.7e9, 0.85e12, 6, 100, 1536, 128, 2, 256),  # RTX 3090
    89: (128, 2.5e9, 0.9e12, 72, 100, 1536, 128, 2, 256),  # RTX 4090
    90: (132, 1.75e9, 3.0e12, 50, 228, 2048, 128, 64, 1280),  # H100
    100: (148, 1.85e9, 7.0e12, 126, 228, 2048, 128, 64, 1280),  # B200
    120: (170, 2.4e9, 1.6e12, 96, 100, 1536, 128, 2, 256),  # RTX 5090
}


@dataclass(frozen=True)
class Gpu:
    """The limits decide which configs are valid. The rest only steers the choice among them."""

    arch: int
    block_threads: int
    block_shared_bytes: int
    block_registers: int
    dynamic_shared_bytes: int  # for a kernel that asks for more than the usual
    tf32: bool  # whether float32 products may keep fewer bits

    multiprocessors: int
    clock: float
    memory_bandwidth: float
    l2_megabytes: int
    # These describe one multiprocessor; lanes are multiply-adds per cycle.
    shared_kilobytes: int
    resident_threads: int
    float32_lanes: int
    float64_lanes: int
    tensor_lanes: int

    @staticmethod
    @functools.cache
    def of(machine: Machine) -> Gpu:
        target = machine.target
        arch = capability(target["arch"])
        if arch < min(_CARDS):
            raise ValueError(f"CUDA 13 compiles for sm_{min(_CARDS)} and later, not for sm_{arch}")
        threads = [target.get(key, _MOST_THREADS) for key in _THREAD_LIMITS]
        card = _CARDS[max(known for known in _CARDS if known <= arch)]
        shared = target.get("max_shared_memory_per_block", _STATIC_SHARED_BYTES)
        most = most_shared_bytes(target["arch"])
        return Gpu(
            arch,
            min(_MOST_THREADS, *threads),
            min(_STATIC_SHARED_BYTES, shared),
            target.get("registers_per_block", _REGISTER_FILE),
            # A device reports the usual 48 KB, whatever a kernel may ask of it.
            most if shared == _STATIC_SHARED_BYTES else min(shared, most),
            bool(target.get(TF32)),
            *card,
        )

    @property
    def cache_bytes(self) -> int:
        """What stays in L2. Its two halves may each hold a copy."""
        return self.l2_megabytes * 2**19

    def registers_allowed(self, threads: int) -> int:
        """Each of a multiprocessor's four schedulers gives its warps registers in eights."""
        warps = 4 * ceil_div(threads, 4 * WARP)
        return min(self.block_registers // (warps * WARP) // 8 * 8, THREAD_REGISTERS)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        threads = round_up(threads, WARP)
        by_registers = _REGISTER_FILE // (threads * round_up(registers, 8))
        by_memory = self.shared_kilobytes * 2**10 // (shared_bytes + 2**10)
        return max(min(self.resident_threads // threads, by_registers, by_memory, 32), 1)


_THREAD_LIMITS = ("max_num_threads", "max_threads_per_block")


@functools.cache
def vector_width(dtype: str) -> int:
    """Elements in the widest access. Single bytes are not worth unpacking."""
    itemsize = numpy_dtype(dtype).itemsize
    return ALIGNMENT // itemsize if itemsize > 1 else 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
