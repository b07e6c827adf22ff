"""The search for a CPU config: by turns on the blocks and on each nest's register tile."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from adjoint.ir.expr import Tensor
from schedules.cpu import moves
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.cpu.model.scratch import allowance
from schedules.cpu.model.total import HardwareModel
from schedules.cpu.profile import Profile
from schedules.fusion.groups import Group
from schedules.fusion.masks.patches import is_patchy
from schedules.fusion.scans.sweep import Sweep
from schedules.learned import Term
from schedules.machine import Machine
from schedules.space import PROMISING, Space, descend
from schedules.task import Config
from schedules.work import Sizes

_CLOSE = 1.15  # times the best estimate, once blocks are chosen
_LEAST_GAIN = 0.015


class CpuSpace(Space[CpuConfig]):
    kind = "cpu"

    def __init__(
        self, group: Group, outputs: Sequence[Tensor], machine: Machine, sizes: Sizes
    ) -> None:
        self.profiles = [
            Profile(n, machine, sizes, is_patchy(n, group, outputs)) for n in group.nests
        ]
        sweep = group if isinstance(group, Sweep) else None
        independent = frozenset.intersection(*(profile.independent for profile in self.profiles))
        for profile in self.profiles:
            profile.independent = independent
            profile.is_frugal = not sweep and allowance(group.nests, outputs, sizes) < math.inf
        self._model = HardwareModel(self.profiles, outputs, machine, sweep)
        self._shared, self._machine = [a.name for a in group.shared], machine

    @functools.cached_property
    def _seeds(self) -> list[list[Tiling]]:
        registers = self._machine.vector_registers
        return [list(dict.fromkeys(moves.tiling_seeds(p, registers))) for p in self.profiles]

    def default(self) -> CpuConfig:
        return self._default

    @functools.cached_property
    def _default(self) -> CpuConfig:
        if len(self.profiles) == 1:
            blocked = sorted(self._blocked_starts(_CLOSE), key=self.predicted)
            close = [
                s for s in blocked[:2] if self.predicted(s) < _CLOSE * self.predicted(blocked[0])
            ]
            return min(map(self._refined, close), key=self.predicted)
        tilings = tuple(self._starts(n, Blocking(), 1)[0] for n in range(len(self.profiles)))
        config = self._best_blocking(CpuConfig(Blocking(), tilings))
        for n in range(len(tilings)):
            climbed = [
                self._climb_tiling(n, t, config.blocking)
                for t in self._starts(n, config.blocking, 2)
            ]
            config = config.with_tiling(n, min(climbed, key=self._tiling_cost(n, config.blocking)))
        return self._refined(config)

    def _blocked_starts(self, slack: float) -> Iterator[CpuConfig]:
        """Good blocks for a single nest depend on its vector axis, so each start gets its own."""
        best = math.inf
        for tiling in self._starts(0, Blocking(), 4):
            if self._model.nest(0, tiling, Blocking()).floor / self._machine.cores < slack * best:
                yield (config := self._best_blocking(CpuConfig(Blocking(), (tiling,))))
                best = min(best, self._model.nest(0, config.tilings[0], config.blocking).cycles)

    def rivals(self) -> list[CpuConfig]:
        """The optima with another vector axis in one nest, or with other axes on the threads."""
        best, blocking = self._default, self._default.blocking
        if len(self.profiles) == 1:
            others = list(map(self._refined, self._blocked_starts(math.inf)))
        else:
            others = [
                best.with_tiling(n, self._climb_tiling(n, start, blocking))
                for n, tiling in enumerate(best.tilings)
                for start in self._starts(n, blocking, 3)
                if start.vector != tiling.vector
            ]
        seeds = moves.blocking_seeds(best, self.profiles, self._shared, self._machine.cores)
        by_axes: dict[tuple[str, ...], CpuConfig] = {}
        for config in sorted((CpuConfig(b, best.tilings) for b in seeds), key=self.predicted):
            by_axes.setdefault(tuple(name for name, _ in config.blocking.levels), config)
        return [*others, *map(self._best_tilings, list(by_axes.values())[:3])]

    def _refined(self, config: CpuConfig) -> CpuConfig:
        for step in (self._best_tilings, self._best_blocking, self._best_tilings):
            config = step(config)
        if self._model.extravagance(config) > 1:
            config = descend(config, [self._with_fewer_copies], self.predicted, _LEAST_GAIN)
        return config

    def _with_fewer_copies(self, config: CpuConfig) -> Iterator[CpuConfig]:
        """Each with the blocks that suit it, as memory saved on a copy allows larger ones."""
        for n, tiling in enumerate(config.tilings):
            for operand, _ in tiling.packs:
                yield self._best_blocking(config.with_tiling(n, tiling.with_pack(operand, None)))

    def _tiling_cost(self, n: int, blocking: Blocking) -> Callable[[Tiling], float]:
        return lambda tiling: self._model.nest(n, tiling, blocking).predicted

    def _starts(self, n: int, blocking: Blocking, count: int) -> list[Tiling]:
        """The best seed for each of the most promising vector axes."""

        def cost(tiling: Tiling) -> float:
            # Before there are blocks, cache misses say little about a tiling.
            nest = self._model.nest(n, tiling, blocking)
            return nest.cycles if blocking.levels else nest.floor + 0.05 * nest.cycles

        def bound(tiling: Tiling) -> float:
            nest = self._model.nest(n, tiling, blocking)
            return nest.bound if blocking.levels else nest.arithmetic

        starts: dict[str | None, Tiling] = {}
        limit = math.inf
        for seed in sorted(self._seeds[n], key=bound):
            to_beat = min(limit, cost(starts[seed.vector]) if seed.vector in starts else limit)
            if bound(seed) < to_beat and cost(seed) < to_beat:
                starts[seed.vector], limit = seed, min(limit, PROMISING * cost(seed))
        return [start for start in sorted(starts.values(), key=cost) if cost(start) < limit][:count]

    def _climb_tiling(self, n: int, start: Tiling, blocking: Blocking) -> Tiling:
        profile, cost = self.profiles[n], self._tiling_cost(n, blocking)

        def neighbours(tiling: Tiling) -> Iterator[Tiling]:
            others, limit = (
                moves.tiling_neighbours(tiling, profile, blocking),
                self._model.nest(n, tiling, blocking).cycles,
            )
            return (t for t in others if self._model.nest(n, t, blocking).bound < limit)

        return descend(moves.clipped(start, profile, blocking), [neighbours], cost, _LEAST_GAIN)

    def _best_tilings(self, config: CpuConfig) -> CpuConfig:
        tilings = (self._climb_tiling(n, t, config.blocking) for n, t in enumerate(config.tilings))
        return CpuConfig(config.blocking, tuple(tilings))

    def _best_blocking(self, config: CpuConfig) -> CpuConfig:
        context = self.profiles, self._shared, self._machine.cores

        def neighbours(point: CpuConfig) -> Iterable[CpuConfig]:
            others = (
                CpuConfig(b, point.tilings) for b in moves.blocking_neighbours(point, *context)
            )
            limit = self.estimate(point)
            return (other for other in others if self._model.may_beat(other, limit))

        start = config
        for seed in (CpuConfig(b, config.tilings) for b in moves.blocking_seeds(config, *context)):
            if self._model.may_beat(seed, self.estimate(start)):
                start = min(start, seed, key=self.predicted)
        return descend(start, [neighbours], self.predicted, _LEAST_GAIN)

    def sample(self, rng: random.Random) -> CpuConfig:
        config = CpuConfig(Blocking(), tuple(rng.choice(seeds) for seeds in self._seeds))
        seeds = moves.blocking_seeds(config, self.profiles, self._shared, self._machine.cores)
        config = CpuConfig(rng.choice(list(seeds)), config.tilings)
        for _ in range(rng.randrange(3 * len(self.profiles) + 3)):
            config = self._step(config, rng.randrange(len(self.profiles)), rng)
        return config

    def mutate(self, point: CpuConfig, rng: random.Random) -> CpuConfig:
        times = [self._tiling_cost(n, point.blocking)(t) for n, t in enumerate(point.tilings)]
        return self._step(point, rng.choices(range(len(times)), times)[0], rng)

    def _step(self, config: CpuConfig, n: int, rng: random.Random) -> CpuConfig:
        """Changes the blocks, or nest `n` a little, or nest `n` wholly."""
        context = self.profiles, self._shared, self._machine.cores
        tiling = config.tilings[n]
        kinds: list[Iterable[Blocking | Tiling]] = [
            moves.blocking_neighbours(config, *context),
            moves.tiling_neighbours(tiling, self.profiles[n], config.blocking),
            (seed for seed in self._seeds[n] if seed != tiling),
        ]
        for kind in [*rng.choices(kinds, (3, 6, 1)), *kinds]:
            if choices := list(kind):
                move = rng.choice(choices)
                if isinstance(move, Blocking):
                    return CpuConfig(move, config.tilings)
                return config.with_tiling(n, move)
        return config

    def estimate(self, point: CpuConfig) -> float:
        return self._model.seconds(point)

    def features(self, point: CpuConfig) -> dict[str, float]:
        return self._model.features(point)

    def terms(self, point: CpuConfig) -> list[Term]:
        return self._model.terms(point)

    def predicted(self, point: CpuConfig) -> float:
        return self._model.predicted(point)

    def parse(self, config: Config) -> CpuConfig:
        parsed = CpuConfig.from_json(config)
        moves.check(parsed, self.profiles, self._shared)
        return parsed

    def to_json(self, point: CpuConfig) -> Config:
        return point.to_json()


class UndividedSpace(CpuSpace):
    """A large scatter without its ranges of rows: threads take columns, or private copies."""

    marker = "undivided"

    def to_json(self, point: CpuConfig) -> Config:
        return point.to_json() | {self.marker: True}
