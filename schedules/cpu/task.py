"""A group of nests as a tunable CPU task."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from adjoint.ir.expr import Tensor, const
from schedules.backend import Backend
from schedules.checking import message_of
from schedules.code.function import FunctionBuilder
from schedules.code.statements import Allocate, Block, Require, Statement, cell
from schedules.cpu import space
from schedules.cpu.blocks import lower_blocks
from schedules.cpu.compiler import build_llvm
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.cpu.model import CostModel
from schedules.cpu.profile import Profile
from schedules.cpu.vectors import CpuEmitter
from schedules.fingerprint import fingerprint
from schedules.fusion.groups import Group
from schedules.fusion.scatter import partitioned
from schedules.machine import Machine
from schedules.task import Config, Task
from schedules.work import Sizes

T = TypeVar("T")

_PROMISING, _CLOSE = 1.8, 1.15  # times the best estimate, before and after choosing blocks


class CpuTask(Task):
    def __init__(
        self, group: Group, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        group = group.coalesced()
        if len(group.nests) == 1:
            group = Group.of(partitioned(group.nests[0], machine.cores, sizes))
        self._group, self._machine, self._sizes = group.canonical(), machine, sizes
        self._shared = [a.name for a in self._group.shared]
        self.inputs, self.outputs = group.inputs, outputs
        self.key = fingerprint([self._group, self.inputs, outputs])
        self.summary = group.summary

    @functools.cached_property
    def _profiles(self) -> list[Profile]:
        return [Profile(nest, self._machine, self._sizes) for nest in self._group.nests]

    @functools.cached_property
    def _model(self) -> CostModel:
        return CostModel(self._profiles, self.outputs, self._machine)

    @functools.cached_property
    def _seeds(self) -> list[list[Tiling]]:
        registers = self._machine.vector_registers
        return [list(dict.fromkeys(space.tiling_seeds(p, registers))) for p in self._profiles]

    def default(self) -> Config:
        return self._default.to_json()

    @functools.cached_property
    def _default(self) -> CpuConfig:
        """Descends the hardware model, by turns on the blocks and on the register tiles."""
        if len(self._profiles) == 1:
            limit = _CLOSE * self._model.seconds(self._blocked_starts[0])
            close = [s for s in self._blocked_starts[:2] if self._model.seconds(s) < limit]
            return min(map(self._refined, close), key=self._model.seconds)
        tilings = tuple(self._starts(n, Blocking(), 1)[0] for n in range(len(self._profiles)))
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
        return sorted(map(self._best_blocking, starts), key=self._model.seconds)

    def rivals(self) -> list[Config]:
        """The optima with another vector axis in one nest, or with other axes on the threads."""
        best, blocking = self._default, self._default.blocking
        if len(self._profiles) == 1:
            others = list(map(self._refined, self._blocked_starts))
        else:
            others = [
                best.with_tiling(n, self._climb_tiling(n, start, blocking))
                for n, tiling in enumerate(best.tilings)
                for start in self._starts(n, blocking, 3)
                if start.vector != tiling.vector
            ]
        seeds = space.blocking_seeds(best, self._profiles, self._shared, self._machine.cores)
        by_axes: dict[tuple[str, ...], CpuConfig] = {}
        for config in sorted((CpuConfig(b, best.tilings) for b in seeds), key=self._model.seconds):
            by_axes.setdefault(tuple(name for name, _ in config.blocking.levels), config)
        others += map(self._best_tilings, list(by_axes.values())[:3])
        limit = _PROMISING * self._model.seconds(best)
        ranked = sorted(dict.fromkeys(others), key=self._model.seconds)
        return [c.to_json() for c in ranked if c != best and self._model.seconds(c) < limit][:5]

    def _refined(self, config: CpuConfig) -> CpuConfig:
        for step in (self._best_tilings, self._best_blocking, self._best_tilings):
            config = step(config)
        return config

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
        limit = _PROMISING * min(map(cost, starts.values()))
        return [start for start in starts.values() if cost(start) < limit][:count]

    def _climb_tiling(self, n: int, start: Tiling, blocking: Blocking) -> Tiling:
        profile = self._profiles[n]
        neighbours = functools.partial(space.tiling_neighbours, profile=profile, blocking=blocking)
        return _climb(
            space.clipped(start, profile, blocking), neighbours, self._tiling_cost(n, blocking)
        )

    def _best_tilings(self, config: CpuConfig) -> CpuConfig:
        tilings = (self._climb_tiling(n, t, config.blocking) for n, t in enumerate(config.tilings))
        return CpuConfig(config.blocking, tuple(tilings))

    def _best_blocking(self, config: CpuConfig) -> CpuConfig:
        context = self._profiles, self._shared, self._machine.cores

        def neighbours(point: CpuConfig) -> Iterable[CpuConfig]:
            return (CpuConfig(b, point.tilings) for b in space.blocking_neighbours(point, *context))

        seeds = [CpuConfig(b, config.tilings) for b in space.blocking_seeds(config, *context)]
        return _climb(
            min([config, *seeds], key=self._model.seconds), neighbours, self._model.seconds
        )

    def sample(self, rng: random.Random) -> Config:
        config = CpuConfig(Blocking(), tuple(rng.choice(seeds) for seeds in self._seeds))
        seeds = space.blocking_seeds(config, self._profiles, self._shared, self._machine.cores)
        config = CpuConfig(rng.choice(list(seeds)), config.tilings)
        for _ in range(rng.randrange(3 * len(self._profiles) + 3)):
            config = self._step(config, rng.randrange(len(self._profiles)), rng)
        return config.to_json()

    def mutate(self, config: Config, rng: random.Random) -> Config:
        parsed = self._parse(config)
        times = [self._tiling_cost(n, parsed.blocking)(t) for n, t in enumerate(parsed.tilings)]
        return self._step(parsed, rng.choices(range(len(times)), times)[0], rng).to_json()

    def _step(self, config: CpuConfig, n: int, rng: random.Random) -> CpuConfig:
        """Changes the blocks, or nest `n` a little, or nest `n` wholly."""
        context = self._profiles, self._shared, self._machine.cores
        tiling = config.tilings[n]
        moves: list[Iterable[Blocking | Tiling]] = [
            space.blocking_neighbours(config, *context),
            space.tiling_neighbours(tiling, self._profiles[n], config.blocking),
            (seed for seed in self._seeds[n] if seed != tiling),
        ]
        for kind in [*rng.choices(moves, (3, 6, 1)), *moves]:
            if choices := list(kind):
                move = rng.choice(choices)
                if isinstance(move, Blocking):
                    return CpuConfig(move, config.tilings)
                return config.with_tiling(n, move)
        return config

    def estimate(self, config: Config) -> float:
        return self._model.seconds(self._parse(config))

    def features(self, config: Config) -> dict[str, float]:
        return self._model.features(self._parse(config))

    def lower(self, config: Config) -> Statement:
        return lower_blocks(self._profiles, self.outputs, self._parse(config), self._machine)

    def _parse(self, config: Config) -> CpuConfig:
        parsed = CpuConfig.from_json(config)
        space.check(parsed, self._profiles, self._shared)
        return parsed


def _climb(start: T, neighbours: Callable[[T], Iterable[T]], cost: Callable[[T], float]) -> T:
    """Takes a large gain as soon as it is found, else the best of all, until none is left."""
    while True:
        best, lowest, current = start, 0.985 * cost(start), cost(start)
        for neighbour in neighbours(start):
            if (time := cost(neighbour)) < lowest:
                best, lowest = neighbour, time
                if lowest < 0.85 * current:
                    break
        if best is start:
            return start
        start = best


def _reporting(flags: Mapping[int, Tensor], scratch: Sequence[Tensor], body: Block) -> Block:
    """A call that fails frees nothing more, so the flags are on the stack and outlive the rest."""
    required = [
        Require(cell(flag, const(0)) < 1, "IndexError", message_of(number))
        for number, flag in flags.items()
    ]
    return [Allocate(list(flags.values()), [Allocate(scratch, body), *required], "local")]


BACKEND = Backend(
    workers=lambda machine: machine.cores,
    task=CpuTask,
    function=lambda machine, *program: FunctionBuilder(CpuEmitter(), *program),
    build=build_llvm,
    reporting=_reporting,
)
