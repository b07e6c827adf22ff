"""The space of tilings, which serves every kernel."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

from schedules.code.statements import Statement
from schedules.cuda.config import AS_STORED, COUNTS, Tiling
from schedules.cuda.geometry import Geometry
from schedules.cuda.gpu import EXPECTED, ceil_div
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.kernel import lower_tiles
from schedules.cuda.model.counts import costs_of
from schedules.cuda.model.seconds import Costs
from schedules.cuda.profile import Profile
from schedules.cuda.spaces import seeds
from schedules.cuda.spaces.seeded import SeededSpace, ladder, next_rung
from schedules.task import Config

_MOST = {"threads": 1024, "registers": 64, "depth": 64, "blocks": 4096}


class TiledSpace(SeededSpace[Tiling]):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile.gpu)
        self._profile = profile

    def seeds(self) -> Iterator[Tiling]:
        yield seeds.single_thread(self._profile)
        yield from map(self._tidy, seeds.streaming(self._profile))
        yield from map(self._tidy, seeds.contracting(self._profile))
        yield from map(self._tidy, seeds.crossed(self._profile))

    def family(self, point: Tiling) -> Hashable:
        return point.registers

    def moves(self) -> Iterator[Callable[[Tiling], Tiling]]:
        for change in self._changes():
            yield functools.partial(self._moved, change)

    def _moved(self, change: Callable[[Tiling], Tiling], tiling: Tiling) -> Tiling:
        changed = change(tiling)
        return tiling if changed == tiling else self._tidy(changed)

    def _changes(self) -> Iterator[Callable[[Tiling], Tiling]]:
        profile, partial = self._profile, functools.partial
        free = [a for a in range(len(profile.axes)) if a not in profile.serial]
        allowed = dict(
            zip(COUNTS, (free, free, profile.contracted, profile.splittable), strict=True)
        )
        for knob, axes in allowed.items():
            for a, direction in itertools.product(axes, (2, -2, 1, -1)):
                yield partial(self._resized, (knob, a, direction))
        for waves in (1, 2, 4, 16) if profile.splittable else ():
            yield partial(seeds.with_enough_blocks, profile, waves=waves)
        for n, operand in enumerate(profile.operands):
            for inner in (None, AS_STORED, *operand.axes):
                yield partial(_staged, n, inner)
        yield lambda tiling: tiling._replace(buffers=3 - tiling.buffers)
        yield self._with_other_cap
        for a, place in itertools.product(free, (0, 1)):
            yield partial(_reordered, a, place)
        # Trades keep the size of a tile, a block or a thread's work.
        for a in free:
            for up, down in itertools.permutations((k for k in COUNTS[:3] if a in allowed[k]), 2):
                yield partial(self._traded, (down, a, -2), (up, a, 2))
        for knob, (a, b) in itertools.product(COUNTS[:2], itertools.permutations(free, 2)):
            yield partial(self._traded, (knob, a, -2), (knob, b, 2))

    def _with_other_cap(self, tiling: Tiling) -> Tiling:
        """From the cap on registers that is expected to fit, to none, and back."""
        return tiling._replace(resident=1 if tiling.resident == EXPECTED else EXPECTED)

    def _resized(self, change: tuple[str, int, int], tiling: Tiling) -> Tiling:
        knob, a, direction = change
        others = (getattr(tiling, k)[a] for k in COUNTS[:3] if k != knob)
        extent = self._profile.extents[a]
        left = extent if knob == "registers" else ceil_div(extent, math.prod(others))
        count = next_rung(ladder(left, _MOST[knob]), getattr(tiling, knob)[a], direction)
        return tiling.with_counts(knob, {a: count})

    def _traded(
        self, down: tuple[str, int, int], up: tuple[str, int, int], tiling: Tiling
    ) -> Tiling:
        smaller = self._resized(down, tiling)
        return tiling if smaller == tiling else self._resized(up, smaller)

    def _tidy(self, tiling: Tiling) -> Tiling:
        """One form for tilings that give the same code, and no thread that is always idle."""
        profile, threads, blocks = self._profile, list(tiling.threads), list(tiling.blocks)
        for a, extent in enumerate(profile.extents):
            needed = ceil_div(extent, tiling.registers[a] * tiling.depth[a])
            if threads[a] >= 2 * needed:
                threads[a] = 1 << (needed - 1).bit_length()
            blocks[a] = min(blocks[a], ceil_div(needed, threads[a]))
        order = [a for a in tiling.order if threads[a] > 1]
        order += [a for a in self._idle_order if threads[a] == 1]
        staged = any(inner is not None for inner in tiling.shared)
        return tiling._replace(
            order=tuple(order),
            threads=tuple(threads),
            blocks=tuple(blocks),
            buffers=tiling.buffers if staged and profile.looped else 1,
        )

    @functools.cached_property
    def _idle_order(self) -> tuple[int, ...]:
        return seeds.single_thread(self._profile).order

    def costs(self, point: Tiling) -> Costs:
        return costs_of(Geometry(self._profile, point))

    def features(self, point: Tiling) -> dict[str, float]:
        geometry = Geometry(self._profile, point)
        exchanges = geometry.exchanges.values()
        counts = {
            "points": math.prod(point.registers),
            "depth": math.prod(point.depth),
            "steps": math.prod(geometry.steps),
            "lead_threads": math.prod(point.threads[a] for a in point.order[:1]),
            "lead_run": math.prod(geometry.runs[a] for a in point.order[:1]),
            "accumulators": sum(map(geometry.slots, geometry.exchanges)),
            "chunks": max(map(geometry.chunks, self._profile.outputs)),
            "ways": max((exchange.ways for exchange in exchanges), default=1),
            "copies": sum(math.prod(box.turns) for box in geometry.boxes.values()),
            "turned": sum(box.strides[-1] > 1 for box in geometry.boxes.values()),
            "ragged": sum(map(geometry.is_ragged, range(len(point.order)))),
            "staged": len(geometry.boxes),
            "buffers": geometry.buffers,
            "nests": len(self._profile.parts),
        }
        return costs_of(geometry).features(self.gpu) | {k: float(n) for k, n in counts.items()}

    def lower(self, point: Tiling, results: Results) -> Statement:
        geometry = Geometry(self._profile, point)
        return lower_tiles(geometry, results, costs_of(geometry).promised(self.gpu))

    def parse(self, config: Config) -> Tiling:
        return Tiling.from_json(config, self._profile)

    def to_json(self, point: Tiling) -> Config:
        return point.to_json(self._profile)


def _staged(operand: int, inner: int | None, tiling: Tiling) -> Tiling:
    return tiling._replace(shared=(*tiling.shared[:operand], inner, *tiling.shared[operand + 1 :]))


def _reordered(a: int, place: int, tiling: Tiling) -> Tiling:
    order = [b for b in tiling.order if b != a]
    return tiling._replace(order=(*order[:place], a, *order[place:]))
