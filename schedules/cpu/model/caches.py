"""The cache lines that a block of a nest moves, from the footprints of its loops."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from schedules.cpu.placement import Placement
from schedules.nests.access import Access

LINE = 64
_WAY, _WAYS = 4096, 8


class Footprint(NamedTuple):
    bytes: float
    runs: float  # contiguous pieces; a prefetcher has to find each one anew
    crowding: float  # how much more cache it takes because its rows share sets


def footprint(access: Access, ranges: Mapping[str, int], dense: bool = False) -> Footprint:
    """What `access` touches while each axis covers its range. A `dense` layout has no gaps."""
    return _footprint(access, access.along(ranges), dense)


@functools.lru_cache(maxsize=2**14)
def _footprint(access: Access, ranges: tuple[int, ...], dense: bool) -> Footprint:
    itemsize = access.itemsize
    levels = [[1, 1]]  # stride and span: the first is contiguous, the others are rows of it
    for stride, extent in sorted(zip(map(abs, access.strides.values()), ranges, strict=True)):
        if extent > 1:
            unit, span = levels[-1]
            gap = 0 if dense or unit > 1 else LINE // itemsize
            if stride <= max(unit * span, gap) and stride % unit == 0:
                levels[-1][1] += stride // unit * (extent - 1)
            else:
                levels.append([stride, extent])
    run, runs = levels[0][1] * itemsize, math.prod(span for _, span in levels[1:])
    if dense or runs == 1:
        return Footprint(run * runs, 1, 1)
    lines = max(run + LINE / 2, LINE)
    crowding = math.gcd(levels[1][0] * itemsize, _WAY) / lines if levels[1][1] > 6 else 1
    return Footprint(lines * runs, runs, max(crowding, 1))


class MemoryModel:
    def __init__(self, placement: Placement) -> None:
        profile, packs = placement.profile, placement.packs
        self.accesses = [*profile.reads, *profile.writes]
        self.dense = dense = [packs.get(n) == "panel" for n in range(len(profile.reads))]
        dense += [
            placement.is_turned(n)
            or (write.reducer is not None and placement.resumes(n) and placement.is_staged(n))
            for n, write in enumerate(profile.nest.writes)
        ]
        # Scratch rows are padded, so they do not crowd.
        spread = [a.tensor in placement.fresh or n in packs for n, a in enumerate(self.accesses)]
        extents, pairs = placement.extents, list(zip(self.accesses, dense, strict=True))
        ranges = {a: min(step, extents[a]) for a, step in placement.steps.items()}
        level = [footprint(a, ranges, d) for a, d in pairs]
        self._footprints, self._trips = [level], []
        for name in reversed(placement.loops):
            step, ranges[name], swept, moved = ranges[name], extents[name], ranges, {name}
            if profile.bands:
                ranges[name] = max(profile.narrowed(ranges)[name], step)
            self._trips.append(ranges[name] / step)
            if profile.bands:  # one that moves with this loop sweeps further along its other axes
                moved.update(*(band.slopes for band in profile.bands if name in band.slopes))
                looped = {a: extents[a] for a in moved if a in placement.loops[-len(self._trips) :]}
                swept = profile.narrowed(ranges | looped)
                ranges |= {a: swept[a] for a in looped}
            level = level.copy()
            for k, (access, is_dense) in enumerate(pairs):
                if not moved.isdisjoint(access.strides):
                    level[k] = _footprint(access, access.along(swept), is_dense)
            self._footprints.append(level)
        self._spread = spread
        self.whole = self._footprints[-1]
        self._open_rows = [
            block
            for n, (read, block) in enumerate(zip(profile.reads, self.whole, strict=False))
            if profile.stepped and n not in packs and profile.runs_along_time(read)
        ]
        # The rows that each access has open at once, each a stream for the prefetcher to follow.
        inward = placement.loops[::-1]
        self.streams = [1.0] * len(pairs)
        for n, name in reversed(list(enumerate(inward))):
            for k, access in enumerate(self.accesses):
                if name in access.contiguous:
                    self.streams[k] = self._footprints[n][k].runs

    def evicts_itself(self, k: int) -> bool:
        """Whether the rows that the innermost loop visits are more than one set of L1 holds."""
        inner = self._footprints[min(1, len(self._trips))][k]
        return (
            not self._spread[k]
            and inner.crowding * inner.bytes > _WAYS * _WAY
            and inner.crowding > _WAYS
        )

    def lost_between_steps(self, capacity: int) -> float:
        """The lines that a scan along rows fetches again at each step."""
        crowded = sum(block.runs * LINE * max(block.crowding, 1) for block in self._open_rows)
        return sum(block.runs for block in self._open_rows) * (crowded > capacity)

    def refetched(self, capacity: int) -> tuple[float, float]:
        """The bytes and runs that enter a cache of `capacity`, beyond the first touch."""
        total_bytes = total_runs = 0.0
        times = 1.0
        for n in reversed(range(len(self._trips))):
            # A loop reuses data only if one of its steps fits; near the limit, partly.
            level, trips, occupied = self._footprints[n], self._trips[n], 0.0
            for part, is_spread in zip(level, self._spread, strict=True):
                occupied += part.bytes if is_spread else part.bytes * part.crowding
            if (missed := min(occupied / capacity / 0.6 - 1, 1)) <= 0:
                break
            for inner, outer in zip(level, self._footprints[n + 1], strict=True):
                total_bytes += times * missed * max(inner.bytes * trips - outer.bytes, 0)
                total_runs += times * missed * max(inner.runs * trips - outer.runs, 0)
            times *= trips
        return total_bytes, total_runs
