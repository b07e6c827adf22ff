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
from schedules.machine import Machine
from schedules.space import PROMISING, Space, descend
from schedules.task import Config
from schedules.work import Sizes

_CLOSE = 1.15  # times the best estimate, once blocks are chosen
_LEAST_GAIN = 0.015


class CpuSpace(Space[CpuConfig]):
    def __init__(
        self, group: Group, outputs: Sequence[Tensor], machine: Machine, sizes: Sizes
    ) -> None:
        self.profiles = [
            Profile(n, machine, sizes, is_patchy(n, group, outputs)) for n in group.nests
        ]
        sweep = group if isinstance(group, Sweep) else None
        for profile in self.profiles:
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
            limit = _CLOSE * self.estimate(self._blocked_starts[0])
            close = [s for s in self._blocked_starts[:2] if self.estimate(s) < limit]
            return min(map(self._refined, close), key=self.estimate)
        tilings = tuple(self._starts(n, Blocking(), 1)[0] for n in range(len(self.profiles)))
        config = self._best_blocking(CpuConfig(Blocking(), tilings))
        for n in range(len(tilings)):
            climbed = [
                self._climb_tiling(n, t, config.blocking)
                for t in self._starts(n, config.blocking, 2)
            ]
            config = config.with_tiling(n, min(climbed, key=self._tiling_cost(n, config.blocking)))
        return self._refined(config)

    @functools.cached_property
    def _blocked_starts(self) -> list[CpuConfig]:
        """Good blocks for a single nest depend on its vector axis, so each start gets its own."""
        starts = [CpuConfig(Blocking(), (t,)) for t in self._starts(0, Blocking(), 4)]
        return sorted(map(self._best_blocking, starts), key=self.estimate)

    def rivals(self) -> list[CpuConfig]:
        """The optima with another vector axis in one nest, or with other axes on the threads."""
        best, blocking = self._default, self._default.blocking
        if len(self.profiles) == 1:
            others = list(map(self._refined, self._blocked_starts))
        else:
            others = [
                best.with_tiling(n, self._climb_tiling(n, start, blocking))
                for n, tiling in enumerate(best.tilings)
                for start in self._starts(n, blocking, 3)
                if start.vector != tiling.vector
            ]
        seeds = moves.blocking_seeds(best, self.profiles, self._shared, self._machine.cores)
        by_axes: dict[tuple[str, ...], CpuConfig] = {}
        for config in sorted((CpuConfig(b, best.tilings) for b in seeds), key=self.estimate):
            by_axes.setdefault(tuple(name for name, _ in config.blocking.levels), config)
        return [*others, *map(self._best_tilings, list(by_axes.values())[:3])]

    def _refined(self, config: CpuConfig) -> CpuConfig:
        for step in (self._best_tilings, self._best_blocking, self._best_tilings):
            config = step(config)
        if self._model.extravagance(config) > 1:
            config = descend(config, [self._with_fewer_copies], self.estimate, _LEAST_GAIN)
        return config

    def _with_fewer_copies(self, config: CpuConfig) -> Iterator[CpuConfig]:
        """Each with the blocks that suit it, as memory saved on a copy allows larger ones."""
        for n, tiling in enumerate(config.tilings):
            for operand, _ in tiling.packs:
                yield self._best_blocking(config.with_tiling(n, tiling.with_pack(operand, None)))

    def _tiling_cost(self, n: int, blocking: Blocking) -> Callable[[Tiling], float]:
        return lambda tiling: self._model.nest(n, tiling, blocking)["cycles"]

    def _starts(self, n: int, blocking: Blocking, count: int) -> list[Tiling]:
        """The best seed for each of the most promising vector axes."""

        def cost(tiling: Tiling) -> float:
            # Before there are blocks, cache misses say little about a tiling.
            terms = self._model.nest(n, tiling, blocking)
            return terms["cycles"] if blocking.levels else terms["floor"] + 0.05 * terms["cycles"]

        starts: dict[str | None, Tiling] = {}
        for seed in sorted(self._seeds[n], key=cost):
            starts.setdefault(seed.vector, seed)
        limit = PROMISING * min(map(cost, starts.values()))
        return [start for start in starts.values() if cost(start) < limit][:count]

    def _climb_tiling(self, n: int, start: Tiling, blocking: Blocking) -> Tiling:
        profile = self.profiles[n]
        neighbours = functools.partial(moves.tiling_neighbours, profile=profile, blocking=blocking)
        start = moves.clipped(start, profile, blocking)
        return descend(start, [neighbours], self._tiling_cost(n, blocking), _LEAST_GAIN)

    def _best_tilings(self, config: CpuConfig) -> CpuConfig:
        tilings = (self._climb_tiling(n, t, config.blocking) for n, t in enumerate(config.tilings))
        return CpuConfig(config.blocking, tuple(tilings))

    def _best_blocking(self, config: CpuConfig) -> CpuConfig:
        context = self.profiles, self._shared, self._machine.cores

        def neighbours(point: CpuConfig) -> Iterable[CpuConfig]:
            return (CpuConfig(b, point.tilings) for b in moves.blocking_neighbours(point, *context))

        seeds = [CpuConfig(b, config.tilings) for b in moves.blocking_seeds(config, *context)]
        start = min([config, *seeds], key=self.estimate)
        return descend(start, [neighbours], self.estimate, _LEAST_GAIN)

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
