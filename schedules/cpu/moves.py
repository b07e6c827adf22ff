"""Where the search for a CPU config starts, and the neighbours of any config."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adjoint.ir.reducers import RANKINGS
from schedules.cpu.config import PACKS, Blocking, CpuConfig, Tiling
from schedules.cpu.profile import Profile, lanes_for
from schedules.nests.nest import TIME
from schedules.task import ConfigError

_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 16)
_MOST_TILE_WORK = 2400  # instructions in one unrolled tile
_MOST_TILE_POINTS = 160
_MOST_LEVELS = 4
_STRETCHES = (128, 256, 512, 1024)
_RANKING_WORK = 16  # instructions of an insertion, for each part of the state
_WORTH_PACKING = 128.0  # uses of each element
_WORTH_WIDENING = 16.0


def check(config: CpuConfig, profiles: Sequence[Profile], shared: Sequence[str]) -> None:
    names = [name for name, _ in config.blocking.levels]
    if len(config.tilings) != len(profiles) or len(set(names) & set(shared)) != len(names):
        raise ConfigError("the config's nests or blocked axes are not those of this kernel")
    if any(
        size >= max(profiles[0].axes[name].extent.hi, 1) for name, size in config.blocking.levels
    ):
        raise ConfigError("a block is as long as its axis")
    if not all(map(is_valid, config.tilings, profiles)):
        raise ConfigError("a tiling does not fit its nest")


def is_valid(tiling: Tiling, profile: Profile) -> bool:
    tiled = {name for name, _ in tiling.tile} | ({tiling.vector} - {None})
    points = math.prod(count for _, count in tiling.tile)
    # An access that is not contiguous along the vector may be made lane by lane.
    accesses = profile.reads + profile.writes
    scattered = sum(tiling.vector in access.irregular for access in accesses) * 4 * profile.lanes
    work = points * (profile.instructions + len(accesses) + scattered)
    ranked = (w for w in profile.nest.writes if w.reducer and w.reducer.kind in RANKINGS)
    work += points * _RANKING_WORK * sum(len(write.tensors) for write in ranked)
    return (
        len(tiling.order) == len(profile.axes)
        and set(tiling.order) == profile.axes.keys()
        and tiled <= profile.axes.keys() - profile.sequential - profile.stepped
        and (points == 1 or (points <= _MOST_TILE_POINTS and work <= _MOST_TILE_WORK))
        and (not tiling.stretch or tiling.stretch in _stretches(tiling, profile))
        and all(n in range(len(profile.reads)) and pack in PACKS for n, pack in tiling.packs)
    )


def _stretches(tiling: Tiling, profile: Profile) -> list[tuple[str, int]]:
    """Where blocks hold whole rows, a long sum may run in parts whose operands stay in cache."""
    if not profile.is_frugal or len(profile.writes) > 1 or profile.sequential:
        return []
    long = (a for a in profile.reduced[0] if a.startswith("a") and a != tiling.vector)
    return [
        (name, length)
        for name in sorted(long)
        for length in _STRETCHES
        if 4 * length <= profile.extents[name] and length % tiling.count(name) == 0
    ]


def _points(profile: Profile, tiling: Tiling, name: str, blocking: Blocking | None = None) -> int:
    """The points, or vectors, along an axis within one block."""
    extent = 1 if name in profile.stepped else profile.extents[name]
    for blocked, size in blocking.levels if blocking else ():
        extent = min(extent, size) if blocked == name else extent
    return -(-extent // lanes_for(extent, profile.lanes)) if name == tiling.vector else extent


def _reuse(profile: Profile, operand: int) -> float:
    points = math.prod(profile.extents.values()) * profile.share(dict.fromkeys(profile.axes, 1))
    return points / max(profile.used_elements(profile.operands[operand]), 1)


def tiling_seeds(profile: Profile, registers: int) -> Iterator[Tiling]:
    """For each axis to vectorise, its natural loop order with a few register tiles."""
    free = [name for name in profile.axes if name not in profile.sequential | profile.stepped]
    if not free:
        yield Tiling(None, tuple(profile.axes))
    # An axis that fills few lanes is only a vector where there is no better one.
    longest = min(max((profile.extents[name] for name in free), default=0), profile.lanes * 3 / 4)
    for vector in (name for name in free if profile.extents[name] >= longest):
        for reduced in dict.fromkeys(profile.reduced):
            order = _natural_order(profile, reduced - profile.sequential)
            base = Tiling(vector, order, prefetch=profile.is_frugal or profile.gathers_rows)
            partners = [name for name in free if name != vector and name not in reduced]
            for tile in _register_tiles(base, profile, partners if reduced else [], registers):
                if is_valid(tiling := base.with_tile(tile), profile):
                    yield _with_natural_packs(tiling, profile)


def _register_tiles(
    base: Tiling, profile: Profile, partners: Sequence[str], registers: int
) -> Iterator[dict[str, int]]:
    """Vectors times broadcasts: as many accumulators as leave room for the operands."""
    assert base.vector
    # A short axis that a write steps along, such as a stride phase, completes its cache lines.
    short = {
        name: profile.extents[name]
        for name in partners
        if profile.extents[name] <= 4 and profile.writes[0].is_contiguous(name)
    }
    for vectors in (n for n in (1, 2, 4) if n <= _points(profile, base, base.vector)):
        for fixed in [{}, short][: 1 + bool(short)]:
            tile = {base.vector: vectors, **fixed}
            width = math.prod(tile.values())
            row = width * len(profile.writes)
            most = max((n for n in range(1, 9) if n * row + min(n, width) < registers), default=1)
            yield tile
            for partner in (name for name in partners if name not in tile):
                yield tile | {partner: min(most, profile.extents[partner])}


def _natural_order(profile: Profile, inner: frozenset[str]) -> tuple[str, ...]:
    """Axes in `inner` last; within each part, those that move furthest in memory first."""
    accesses = profile.reads + profile.writes
    largest = max(accesses, key=lambda access: (len(access.strides), access in profile.writes))
    dense = len(largest.strides) == len(profile.axes)

    # Loops with computed bounds, such as the taps of a stride phase, go around the plain ones.
    bounded = {
        a
        for c, share in profile.densities.items()
        if share < 0.8 and c not in profile.masks
        for a in profile.names(c.vars)
    }

    # So do the rows whose ranges are read from data, unless tiles of them would skip little.
    ranges = {a for band in profile.bands if 64 * band.width < band.length for a in band.searched}

    def rank(name: str) -> tuple[bool, bool, float]:
        if name in ranges:
            return False, False, -math.inf
        if profile.sequential:
            return name in inner, name not in profile.sequential, 0
        stride = abs(largest.strides[name]) if dense else 0
        return name in inner, name in inner and name not in bounded, -stride

    return tuple(sorted(profile.axes, key=lambda name: (name not in profile.stepped, rank(name))))


def _with_natural_packs(tiling: Tiling, profile: Profile) -> Tiling:
    for n, read in enumerate(profile.reads):
        in_order = tiling.vector not in read.strides or read.is_contiguous(tiling.vector)
        if tiling.vector in read.strides and profile.runs_along_time(read):
            worth_it = 0.0
        elif profile.stepped and in_order and not profile.reduced[0] - profile.stepped:
            worth_it = math.inf  # each step reads it once
        elif tiling.vector in read.strides:
            worth_it = _WORTH_PACKING if read.is_contiguous(tiling.vector) else 4
        else:  # a broadcast that no reduce loop walks along takes a cache line at every step
            along = profile.reduced[0].intersection(read.strides)
            worth_it = (
                _WORTH_PACKING if along and not any(map(read.is_contiguous, along)) else math.inf
            )
        worth_it = min(worth_it, _WORTH_WIDENING) if profile.operands[n].is_widened else worth_it
        if _reuse(profile, n) >= worth_it and tiling.along_vector(profile.window_steps[n], 1) == 1:
            tiling = tiling.with_pack(n, "panel")
        elif read.masked & profile.tiled_axes(tiling) and _reuse(profile, n) >= 2:
            tiling = tiling.with_pack(n, "copy")
    return tiling


def clipped(tiling: Tiling, profile: Profile, blocking: Blocking) -> Tiling:
    """The same schedule, with no tile longer than its block."""
    return tiling.with_tile(
        {a: min(n, _points(profile, tiling, a, blocking)) for a, n in tiling.tile}
    )


def tiling_neighbours(tiling: Tiling, profile: Profile, blocking: Blocking) -> Iterator[Tiling]:
    tiling = clipped(tiling, profile, blocking)
    moves = dict.fromkeys(_tiling_moves(tiling, profile, blocking))
    return (other for other in moves if other != tiling and is_valid(other, profile))


def _tiling_moves(tiling: Tiling, profile: Profile, blocking: Blocking) -> Iterator[Tiling]:
    loops = [a for a in tiling.order if tiling.count(a) < _points(profile, tiling, a, blocking)]
    for name in profile.axes:
        count, points = tiling.count(name), _points(profile, tiling, name, blocking)
        counts = [n for n in _COUNTS if n <= points]
        near = [n for n in counts if n < count][-2:] + [n for n in counts if n > count][:2]
        for other in dict.fromkeys([*near, 1, counts[-1] if points <= 9 else 4]):
            yield tiling.with_tile({name: other})
        # Trading one tile side for another keeps the registers full.
        for partner, theirs in tiling.tile:
            if partner != name:
                yield tiling.with_tile({name: min(theirs * count, counts[-1]), partner: 1})
                if count < counts[-1]:
                    yield tiling.with_tile(
                        {name: count + 1, partner: theirs * count // (count + 1)}
                    )
    for here, name in enumerate(loops):
        rest = [other for other in tiling.order if other != name]
        places = [rest.index(loops[0]), rest.index(loops[here - 1])] if here else []
        for there in places + [len(rest)] * (name != loops[-1]):
            yield replace(tiling, order=(*rest[:there], name, *rest[there:]))
    if profile.is_frugal or profile.gathers_rows:
        yield replace(tiling, prefetch=not tiling.prefetch)
        yield from (replace(tiling, stretch=s) for s in (None, *_stretches(tiling, profile)))
    for n in range(len(profile.reads)):
        if _reuse(profile, n) >= 2 or profile.runs_along_time(profile.reads[n]):
            yield from (tiling.with_pack(n, pack) for pack in (None, *PACKS))


def _block_sizes(
    config: CpuConfig, profiles: Sequence[Profile], name: str, cores: int
) -> list[int]:
    """Sizes that cut an axis evenly into whole register tiles."""
    extent = profiles[0].extents[name]
    steps = [
        tiling.count(name) * (profile.lanes if tiling.vector == name else 1)
        for tiling, profile in zip(config.tilings, profiles, strict=True)
        if 8 * profile.extents.get(TIME, 1) >= max(p.extents.get(TIME, 1) for p in profiles)
    ]  # the nests that start or end a scan have no say
    symbolic = name in profiles[0].symbolic
    return _even_sizes(extent, max(steps), math.lcm(*steps), cores, symbolic)


@functools.lru_cache(maxsize=1024)
def _even_sizes(extent: int, longest: int, common: int, cores: int, symbolic: bool) -> list[int]:
    sizes = {1}
    for step in {longest, common}:
        doublings = range(extent.bit_length())
        parts = {base << n for base in (1, cores, 3 * cores) for n in doublings}
        sizes |= {-(-extent // (count * step)) * step for count in parts}
    return sorted(
        size for size in sizes if size < (extent / 4 if symbolic else extent) or size == 1
    )


def blocking_seeds(
    config: CpuConfig, profiles: Sequence[Profile], shared: Sequence[str], cores: int
) -> Iterator[Blocking]:
    """One axis cut into blocks, alone or inside single steps of the axes that lie further out."""
    yield Blocking()
    order = [name for name in config.tilings[0].order if name in shared]
    # Where the results have enough blocks, splitting a reduction is left to the neighbours.
    owned = [a for a in order if not any(a in r for p in profiles for r in p.reduced)]
    if math.prod(profiles[0].extents[a] for a in owned) >= 256 * cores:
        order = owned
    order = [name for name in order if profiles[0].extents[name] > 4 or name in order[:3]]
    for n, name in enumerate(order):
        outer = tuple((a, 1) for a in order[:n])
        for size in dict.fromkeys([*_block_sizes(config, profiles, name, cores)[::-2], 1]):
            for levels in dict.fromkeys([((name, size),), (*outer, (name, size))]):
                if len(levels) <= _MOST_LEVELS and all(
                    profiles[0].axes[a].extent.hi > 1 for a, _ in levels
                ):
                    yield Blocking(levels, len(levels) if cores > 1 else 0)
                    if profiles[0].is_frugal:
                        yield Blocking(levels, 0)


def blocking_neighbours(
    config: CpuConfig, profiles: Sequence[Profile], shared: Sequence[str], cores: int
) -> Iterator[Blocking]:
    levels, parallel = list(config.blocking.levels), config.blocking.parallel
    present = [name for name, _ in levels]
    for n, (name, size) in enumerate(levels):
        sizes = _block_sizes(config, profiles, name, cores)
        for other in [s for s in sizes if s < size][-3:] + [s for s in sizes if s > size][:3]:
            yield Blocking((*levels[:n], (name, other), *levels[n + 1 :]), parallel)
        yield Blocking((*levels[:n], *levels[n + 1 :]), parallel - (n < parallel))
        if n:
            yield Blocking((*levels[: n - 1], levels[n], levels[n - 1], *levels[n + 1 :]), parallel)
    for name in shared if len(levels) < _MOST_LEVELS else ():
        if name not in present and profiles[0].axes[name].extent.hi > 1:
            for size in _block_sizes(config, profiles, name, cores)[::-2][:5]:
                yield Blocking((*levels, (name, size)), parallel)
                if cores > 1:
                    yield Blocking(
                        (*levels[:parallel], (name, size), *levels[parallel:]), parallel + 1
                    )
    if parallel:
        yield Blocking(tuple(levels), parallel - 1)
    if parallel < len(levels) and cores > 1:
        yield Blocking(tuple(levels), parallel + 1)
