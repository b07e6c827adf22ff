"""Tilings that suit a kind of loop structure, from which the search starts."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from schedules.cuda.config import AS_STORED, Tiling
from schedules.cuda.geometry import MOST_POINTS
from schedules.cuda.gpu import WARP, ceil_div
from schedules.cuda.profile import SHORT_AXIS, Profile, product
from schedules.cuda.tile_access import TileAccess

_ACCUMULATORS = 64
_UNROLLED = 512
_LEAST_REUSE = 3


def single_thread(profile: Profile) -> Tiling:
    """Valid for any kernel on any GPU."""
    ones = (1,) * len(profile.axes)
    order = _by_stride(profile, profile.largest)
    return Tiling(order, ones, ones, ones, ones, (None,) * len(profile.operands), 1)


def streaming(profile: Profile) -> Iterator[Tiling]:
    """Neighbouring threads touch neighbouring vectors, and nothing is staged."""
    base = single_thread(profile)
    sizes = (256, 1024) if len(profile.parts) > 1 else (256,)
    accesses = profile.largest, profile.outputs[0].access
    for order in dict.fromkeys(_by_stride(profile, access) for access in accesses):
        free = [a for a in order if a not in profile.serial]
        for first, second, size in itertools.product((1, 4, 16, 32), (1, 4), sizes):
            wanted = zip(free, (first, second), strict=False)
            registers = {a: near(profile.extents[a], n) for a, n in wanted}
            tiling = base._replace(order=order).with_counts("registers", registers)
            for lead in (WARP, size):
                spread = _with_threads(profile, tiling, dict.fromkeys(free[:1], lead), free, size)
                yield from (spread, with_enough_blocks(profile, spread))


def contracting(profile: Profile) -> Iterator[Tiling]:
    """A register tile over one or two kept axes, with windows and phases unrolled whole."""
    extents, first = profile.extents, profile.parts[0]
    points = product(extents, first.axes)
    reused = [_LEAST_REUSE * o.elements(extents) <= points for o in profile.operands]
    if not any(reused) or profile.serial:
        return
    order = _by_stride(profile, first.outputs[0].access)
    windows = {
        a for o in profile.operands for d in o.dims if len(d.slopes) > 1 for a, _ in d.slopes
    }
    short = [a for a in order if extents[a] <= (SHORT_AXIS if a in windows else 4)]
    short.sort(key=lambda a: (not any(a in axes for axes in first.phases), extents[a]))
    kept = [a for a in order if a not in profile.contracted and a not in short]
    deep = [a for a in profile.contracted if a not in short]
    deep.sort(key=lambda a: min(abs(o.strides[a]) or math.inf for o in profile.operands))
    pairs = [*itertools.combinations(kept, 1), *itertools.combinations(kept, 2), ()]
    for pair, side, size in itertools.product(pairs, (8, 4), (256, 128)):
        registers: dict[int, int] = {}
        for a, wanted in [*((a, extents[a]) for a in short), *((a, side) for a in pair)]:
            held = math.prod(n for b, n in registers.items() if b not in profile.contracted)
            room = MOST_POINTS // math.prod(registers.values())
            room = room if a in profile.contracted else min(room, _ACCUMULATORS // held)
            registers[a] = (
                wanted if a in short and wanted <= room else near(extents[a], min(wanted, room))
            )
        for a in deep[:1]:
            registers[a] = near(extents[a], min(_UNROLLED // math.prod(registers.values()), 8))
        tiling = single_thread(profile)._replace(order=order).with_counts("registers", registers)
        rest = [*(a for a in order if a not in profile.contracted), *deep]
        tiling = _with_threads(profile, tiling, dict.fromkeys(pair, 16), rest, size)
        tiling = with_enough_blocks(profile, tiling)
        yield tiling
        shared = tuple(
            next((a for a in pair if a in operand.axes), AS_STORED) if is_reused else None
            for operand, is_reused in zip(profile.operands, reused, strict=True)
        )
        yield tiling._replace(shared=shared, buffers=2)
        for a in deep[:1]:
            depth = near(ceil_div(extents[a], registers[a] * tiling.threads[a]), 8 // registers[a])
            yield tiling._replace(shared=shared, buffers=2).with_counts("depth", {a: depth})


def crossed(profile: Profile) -> Iterator[Tiling]:
    """For reductions along different axes: one is carried through the loop, in many registers.

    The others are finished at every step, each from as many points of one thread as can be.
    """
    reduced = {output.reduced for output in profile.outputs if output.reduced}
    if len(reduced) < 2 or len(profile.parts) > 1:
        return
    base = single_thread(profile)
    common = [a for a in base.order if a not in profile.looped]
    for walked, many, few, size in itertools.product(reduced, (8, 16, 32), (2, 4), (WARP, 128)):
        across = [a for a in base.order if a in profile.looped and a not in walked]
        wanted = dict.fromkeys(across[:1], many) | dict.fromkeys(walked[-1:], few)
        registers = {a: near(profile.extents[a], n) for a, n in wanted.items()}
        tiling = base._replace(order=(*common, *across, *walked)).with_counts(
            "registers", registers
        )
        tiling = _with_threads(profile, tiling, {}, common[:1] + across, size)
        tiles = {
            a: ceil_div(profile.extents[a], tiling.threads[a] * tiling.registers[a]) for a in across
        }
        have = math.prod(tiles.values()) * product(profile.extents, common[1:])
        more = max(32 * profile.gpu.multiprocessors * WARP // size // have, 1)
        yield (
            tiling.with_counts("blocks", tiles | {walked[-1]: more})
            if profile.splittable
            else tiling
        )


def with_enough_blocks(profile: Profile, tiling: Tiling, waves: int = 4) -> Tiling:
    """Splits reductions, the slowest axis first, until every multiprocessor has `waves` blocks."""
    counts = zip(profile.extents, tiling.depth, tiling.threads, tiling.registers, strict=True)
    tiles = [ceil_div(extent, d * t * r) for extent, d, t, r in counts]
    have = math.prod(n for a, n in enumerate(tiles) if a not in profile.looped)
    blocks = {}
    for a in sorted(profile.splittable, key=lambda a: -abs(profile.largest.strides[a])):
        blocks[a] = max(min(waves * profile.gpu.multiprocessors // have, tiles[a]), 1)
        have *= blocks[a]
    return tiling.with_counts("blocks", blocks)


def near(extent: int, wanted: int) -> int:
    """A count of at most `wanted`, preferably one that divides `extent`."""
    wanted = max(wanted, 1)
    if extent <= wanted:
        return extent
    even = 1 << wanted.bit_length() - 1
    dividing = (n for n in (even, *range(wanted, wanted // 2, -1)) if extent % n == 0)
    return next(dividing, even)


def _by_stride(profile: Profile, access: TileAccess) -> tuple[int, ...]:
    def key(a: int) -> tuple[float, float]:
        return abs(access.strides[a]) or math.inf, abs(profile.largest.strides[a]) or math.inf

    return tuple(sorted(range(len(profile.axes)), key=key))


def _with_threads(
    profile: Profile, tiling: Tiling, first: Mapping[int, int], rest: Sequence[int], size: int
) -> Tiling:
    """Gives the `first` axes up to so many threads each, and the `rest` what is left of `size`."""
    size = min(size, profile.gpu.block_threads)
    threads: dict[int, int] = {}
    for a, most in [*first.items(), *((a, size) for a in rest if a not in first)]:
        room = min(size // math.prod(threads.values()), most)
        needed = ceil_div(profile.extents[a], tiling.registers[a])
        if a in profile.looped:  # shuffles join powers of two
            threads[a] = min(1 << (needed - 1).bit_length(), 1 << room.bit_length() - 1)
        else:
            threads[a] = near(needed, room)
    return tiling.with_counts("threads", threads)
