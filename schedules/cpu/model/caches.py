"""The cache lines that a block of a nest moves, from the footprints of its loops."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from adjoint.ir.expr import numpy_dtype
from schedules.cpu.placement import Placement
from schedules.nests.access import Access

LINE = 64
_WAY = 4096


@dataclass(frozen=True)
class Footprint:
    bytes: float
    runs: float  # contiguous pieces; a prefetcher has to find each one anew
    crowding: float  # how much more cache it takes because its rows share sets


def footprint(access: Access, ranges: Mapping[str, int], dense: bool = False) -> Footprint:
    """What `access` touches while each axis covers its range. A `dense` layout has no gaps."""
    return _footprint(access, tuple(map(ranges.__getitem__, access.strides)), dense)


@functools.lru_cache(maxsize=2**14)
def _footprint(access: Access, ranges: tuple[int, ...], dense: bool) -> Footprint:
    itemsize = numpy_dtype(access.tensor.dtype).itemsize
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
        profile, packs = placement.profile, dict(placement.tiling.packs)
        self.accesses = [*profile.reads, *profile.writes]
        self.dense = dense = [packs.get(n) == "panel" for n in range(len(profile.reads))]
        dense += [
            placement.is_turned(n)
            or (write.reducer is not None and placement.resumes(n) and placement.is_staged(n))
            for n, write in enumerate(profile.nest.writes)
        ]
        # Scratch rows are padded, so they do not crowd.
        spread = [a.tensor in placement.fresh or n in packs for n, a in enumerate(self.accesses)]
        ranges = {a: min(step, placement.extents[a]) for a, step in placement.steps.items()}
        self._footprints = [
            [footprint(a, ranges, d) for a, d in zip(self.accesses, dense, strict=True)]
        ]
        self._trips = []
        for name in reversed(placement.loops):
            step, ranges[name] = ranges[name], placement.extents[name]
            ranges[name] = max(profile.narrowed(ranges)[name], step)
            self._trips.append(ranges[name] / step)
            # A band that moves with this loop sweeps further along its other axes.
            moved = {name}.union(*(b.slopes for b in profile.bands if name in b.slopes))
            looped = {
                a: placement.extents[a] for a in moved if a in placement.loops[-len(self._trips) :]
            }
            swept = profile.narrowed(ranges | looped)
            ranges |= {a: swept[a] for a in looped}
            inner = zip(self.accesses, dense, self._footprints[-1], strict=True)
            self._footprints.append(
                [footprint(a, swept, d) if moved & a.strides.keys() else f for a, d, f in inner]
            )
        self._occupied = [
            sum(f.bytes * (1 if s else f.crowding) for f, s in zip(level, spread, strict=True))
            for level in self._footprints
        ]
        self.whole = self._footprints[-1]
        self._open_rows = [
            block
            for n, (read, block) in enumerate(zip(profile.reads, self.whole, strict=False))
            if n not in packs and profile.runs_along_time(read)
        ]
        # The rows that each access has open at once, each a stream for the prefetcher to follow.
        inward = placement.loops[::-1]
        self.streams = [
            next(
                (
                    self._footprints[n][k].runs
                    for n, a in enumerate(inward)
                    if access.is_contiguous(a)
                ),
                1,
            )
            for k, access in enumerate(self.accesses)
        ]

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
            missed = min(max(self._occupied[n] / capacity - 0.6, 0) / 0.6, 1)
            if not missed:
                break
            for inner, outer in zip(self._footprints[n], self._footprints[n + 1], strict=True):
                total_bytes += times * missed * max(inner.bytes * self._trips[n] - outer.bytes, 0)
                total_runs += times * missed * max(inner.runs * self._trips[n] - outer.runs, 0)
            times *= self._trips[n]
        return total_bytes, total_runs
