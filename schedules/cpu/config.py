"""The knobs of a CPU task, and their JSON form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from schedules.nests.nest import TIME
from schedules.task import Config, ConfigError, positive

T = TypeVar("T")

PACKS = ("copy", "panel")
"""An operand may be copied with its padding, or also rearranged into the order of its use."""


@dataclass(frozen=True)
class Tiling:
    """How one nest runs within a block. Axes go by name, and operands by number."""

    vector: str | None
    order: tuple[str, ...]  # loops, outermost first
    tile: tuple[tuple[str, int], ...] = ()  # points, or vectors, held in registers at once
    packs: tuple[tuple[int, str], ...] = ()
    stretch: tuple[str, int] | None = None  # a loop around all the others, over parts of an axis
    prefetch: bool = False  # rows that data picks, and columns that a loop walks down

    def count(self, name: str) -> int:
        for tiled, count in self.tile:
            if tiled == name:
                return count
        return 1

    def along_vector(self, values: Mapping[str, T], otherwise: T) -> T:
        return values.get(self.vector, otherwise) if self.vector else otherwise

    def with_tile(self, counts: Mapping[str, int]) -> Tiling:
        tile = tuple(sorted((a, n) for a, n in (dict(self.tile) | dict(counts)).items() if n > 1))
        return Tiling(self.vector, self.order, tile, self.packs, self.stretch, self.prefetch)

    def with_pack(self, operand: int, pack: str | None) -> Tiling:
        packs = sorted((n, p) for n, p in (dict(self.packs) | {operand: pack}).items() if p)
        return replace(self, packs=tuple(packs))


@dataclass(frozen=True)
class Blocking:
    """Loops over (shared axis, block size), outermost first; the first `parallel` use threads."""

    levels: tuple[tuple[str, int], ...] = ()
    parallel: int = 0

    def by_steps(self) -> Blocking:
        """To the model and to the helper nests, a scan's time is one more level."""
        return Blocking((*self.levels, (TIME, 1)), self.parallel)


@dataclass(frozen=True)
class CpuConfig:
    blocking: Blocking
    tilings: tuple[Tiling, ...]

    def with_tiling(self, nest: int, tiling: Tiling) -> CpuConfig:
        return CpuConfig(self.blocking, (*self.tilings[:nest], tiling, *self.tilings[nest + 1 :]))

    def to_json(self) -> Config:
        levels, parallel = [list(level) for level in self.blocking.levels], self.blocking.parallel
        nests = [
            {
                "vector": tiling.vector,
                "order": list(tiling.order),
                "tile": dict(tiling.tile),
                "pack": {str(operand): pack for operand, pack in tiling.packs},
            }
            | ({"stretch": dict([tiling.stretch])} if tiling.stretch else {})
            | ({"prefetch": True} if tiling.prefetch else {})
            for tiling in self.tilings
        ]
        return {"parallel": levels[:parallel], "serial": levels[parallel:], "nests": nests}

    @staticmethod
    def from_json(config: Config) -> CpuConfig:
        try:
            levels = tuple((a, positive(n)) for a, n in config["parallel"] + config["serial"])
            tilings = tuple(
                Tiling(
                    nest["vector"],
                    tuple(nest["order"]),
                    tuple(sorted((a, positive(n)) for a, n in nest["tile"].items())),
                    tuple(sorted((int(n), pack) for n, pack in nest["pack"].items())),
                    next(((a, positive(n)) for a, n in nest.get("stretch", {}).items()), None),
                    bool(nest.get("prefetch")),
                )
                for nest in config["nests"]
            )
            parsed = CpuConfig(Blocking(levels, len(config["parallel"])), tilings)
            hash(parsed)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"not a CPU config: {error!r}") from None
        return parsed
