"""What one warp's access costs, given where its lanes point."""

import functools
from collections import Counter
from typing import NamedTuple

from schedules.cuda.gpu import WARP

SECTOR = 32
"""Bytes that move between L1 and L2 at once."""

_LINE = 128
_BANK = 4

Lanes = tuple[tuple[int, int], ...]
"""(threads, bytes between them) for each axis of a block, the fastest first."""


class Footprint(NamedTuple):
    sectors: int
    global_cycles: int
    shared_cycles: int


@functools.lru_cache(maxsize=2**14)
def footprint(lanes: Lanes, size: int) -> Footprint:
    """For an access of `size` bytes by each lane."""
    starts = [0]
    for threads, step in lanes:
        if len(starts) < WARP:
            starts = [start + n * step for n in range(min(threads, WARP)) for start in starts]
    distinct = set(starts[:WARP])
    words = {(start + n) // _BANK for start in distinct for n in range(0, size, _BANK)}
    conflicts = max(Counter(word % WARP for word in words).values())
    least = max(size // 8, 1)  # the path to the registers is no wider, even for a broadcast
    lines = len({start // _LINE for start in distinct})
    sectors = len({start // SECTOR for start in distinct})
    return Footprint(sectors, max(lines, least), max(conflicts, least))
