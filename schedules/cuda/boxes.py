"""The shape of a tile in shared memory, and how a block's threads share the work of filling it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schedules.cuda.gpu import ceil_div, round_up
from schedules.cuda.tile_access import Dimension, TileAccess


class Side(NamedTuple):
    """A side runs along a dimension of the tensor, so that a window is held once, or an axis."""

    size: int
    slopes: tuple[tuple[int, int], ...]  # (axis, how far it moves along this side)
    dim: int | None = None
    low: int = 0  # where it starts along `dim`, less the terms that change from tile to tile


@dataclass(frozen=True)
class Box:
    access: TileAccess
    sides: tuple[Side, ...]  # in the tensor's order
    strides: tuple[int, ...]
    elements: int
    width: int  # elements that a thread copies at once along the last side
    threads: tuple[int, ...]  # that copy, along each side

    @functools.cached_property
    def turns(self) -> tuple[int, ...]:
        """How often each thread copies, along each side."""
        return tuple(map(ceil_div, _in_vectors(self.sides, self.width), self.threads))

    @functools.cached_property
    def axis_strides(self) -> tuple[int, ...]:
        strides = [0] * len(self.access.strides)
        for side, stride in zip(self.sides, self.strides, strict=True):
            for a, slope in side.slopes:
                strides[a] += slope * stride
        return tuple(strides)

    @property
    def bytes(self) -> int:
        return self.elements * self.access.itemsize


@functools.lru_cache(maxsize=4096)
def box_of(
    access: TileAccess, spans: tuple[int, ...], whole: tuple[bool, ...], inner: int, threads: int
) -> Box:
    """The tile over `spans` points of each axis; `whole` says where that is exactly the axis."""
    sides: list[Side] = []
    for n, dim in enumerate(access.dims):
        found = _window(dim, n, spans, whole)
        by_axes = [a for a, _ in sorted(dim.slopes, key=lambda term: -abs(term[1])) if spans[a] > 1]
        for side in [found] if found else [Side(spans[a], ((a, 1),)) for a in by_axes]:
            sides = [*(other for other in sides if other != side), side]
    sides = [side for side in sides if side.size > 1] or [Side(1, ())]

    last, width = sides[-1], access.aligned
    moving = (c * spans[a] for a, c in last.slopes if not whole[a])
    width = math.gcd(width, *moving) if last.dim == len(access.dims) - 1 else 1
    if last.size < width:
        width = 1
    shift = last.low % width
    sides[-1] = last._replace(size=round_up(last.size + shift, width), low=last.low - shift)

    innermost = max(range(len(sides)), key=lambda n: (inner in dict(sides[n].slopes), n))
    in_vectors = sides[innermost].size % 2 == 0 and sides[innermost].size >= access.width
    return padded_box(access, sides, innermost, access.width if in_vectors else 1, width, threads)


def _window(dim: Dimension, n: int, spans: Sequence[int], whole: Sequence[bool]) -> Side | None:
    """The side along a dimension, unless the tile leaves gaps in it or has no fixed shape."""
    steps = [c * (spans[a] - 1) for a, c in dim.terms]
    low, size = dim.offset + sum(min(step, 0) for step in steps), 1 + sum(map(abs, steps))
    for atom, c, axes in dim.others:
        if any(spans[a] > 1 for a in axes):
            if atom.tensors or len(atom.vars) > len(axes) or not all(whole[a] for a in axes):
                return None
            low, size = low + min(c * atom.lo, c * atom.hi), size + abs(c) * (atom.hi - atom.lo)
    slopes = tuple((a, c) for a, c in dim.slopes if spans[a] > 1)
    return Side(size, slopes, n, low) if size <= math.prod(spans[a] for a, _ in slopes) else None


def padded_box(
    access: TileAccess, sides: Sequence[Side], innermost: int, unit: int, width: int, threads: int
) -> Box:
    """Rows are an odd number of `unit`s apart, so that neighbours fall in different banks."""
    strides, stride = [0] * len(sides), 1
    for n in (innermost, *(n for n in reversed(range(len(sides))) if n != innermost)):
        strides[n] = stride if stride <= unit else (ceil_div(stride, unit) | 1) * unit
        stride = strides[n] * sides[n].size
    # 32 bytes keep the second buffer aligned, for tensor cores too.
    elements = round_up(stride, 32 // access.itemsize)
    copiers = _copiers(_in_vectors(sides, width), threads)[1]
    return Box(access, tuple(sides), tuple(strides), elements, width, copiers)


def _in_vectors(sides: Sequence[Side], width: int) -> tuple[int, ...]:
    return (*(side.size for side in sides[:-1]), sides[-1].size // width)


@functools.lru_cache(maxsize=2**14)
def _copiers(sizes: tuple[int, ...], threads: int) -> tuple[float, tuple[int, ...]]:
    """(turns, threads along each side). Every turn is a constant step from a thread's first."""
    if not sizes:
        return 1, ()
    options = []
    for turns in range(fewest := ceil_div(sizes[-1], threads), min(4 * fewest, sizes[-1]) + 1):
        count = ceil_div(sizes[-1], turns)
        rest, outer = _copiers(sizes[:-1], threads // count)
        # Cutting an inner side costs a little: it shortens the runs that a warp reads.
        options.append((rest * turns * (1.15 if turns > fewest else 1), (*outer, count)))
        if len(options) == 4:
            break
    return min(options)
