"""Schedules for the copies, fills and small reductions that surround a kernel."""

import math

from schedules.cpu.config import Blocking, Tiling
from schedules.nests.access import Access
from schedules.nests.nest import Nest
from schedules.work import Sizes

WORTH_THREADS = 2**15
_BLOCKS_PER_CORE = 8


def plain_tiling(nest: Nest, lanes: int, sizes: Sizes) -> Tiling:
    extents = {a.name: sizes.of(a.extent) for a in nest.axes}
    if not extents:
        return Tiling(None, ())
    write = Access(nest.targets[0], nest.axes, sizes)
    read = Access(nest.reads[-1], nest.axes, sizes) if nest.reads else write
    reduced = [a.name for a in nest.reduced(nest.writes[0])]
    order = sorted(extents, key=lambda a: (a in reduced, -abs(read.strides.get(a, math.inf))))
    contiguous = [a for side in (write, read) for a in extents if side.is_contiguous(a)]

    def filled(name: str) -> float:
        return extents[name] / (-(-extents[name] // lanes) * lanes or 1)

    if len(set(contiguous)) == 2:
        # A transposition: squares of vectors are turned in registers.
        vector = contiguous[-1] if read.masked else max(contiguous, key=filled)
        (other,) = set(contiguous) - {vector}
        return Tiling(vector, tuple(order)).with_tile({other: min(extents[other], lanes)})
    vector = contiguous[0] if contiguous else order[-1]
    return Tiling(vector, tuple(order)).with_tile({vector: 4 if vector in reduced else 1})


def plain_blocking(nest: Nest, tiling: Tiling, lanes: int, sizes: Sizes, cores: int) -> Blocking:
    owned = [a for a in nest.axes if a in nest.writes[0].owned]
    if cores == 1 or sizes.points(owned or nest.axes) < WORTH_THREADS * (1 if owned else 4):
        return Blocking()
    extents = {a.name: sizes.of(a.extent) for a in owned or nest.axes}
    levels, blocks = [], 1
    for name in (name for name in tiling.order if name in extents):
        step = tiling.count(name) * (16 * lanes if name == tiling.vector else 1)
        if extents[name] > step and blocks < _BLOCKS_PER_CORE * cores:
            levels.append((name, step))
            blocks *= -(-extents[name] // step)
    return Blocking(tuple(levels), len(levels))
