"""The knobs of a CUDA task, and their JSON form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from schedules.cuda.gpu import EXPECTED
from schedules.cuda.profile import Profile
from schedules.task import Config, ConfigError, positive

COUNTS = ("threads", "registers", "depth", "blocks")
AS_STORED = -1
"""A shared tile keeps its tensor's order of dimensions."""

_AS_STORED_NAME, _EXPECTED_NAME = "as stored", "expected"


class Tiling(NamedTuple):
    """Each count has one entry for each axis. A tile is depth * threads * registers long."""

    order: tuple[int, ...]  # of the axes among a block's threads, the fastest first
    threads: tuple[int, ...]
    registers: tuple[int, ...]  # points of one thread, unrolled
    depth: tuple[int, ...]  # turns of a loop within one shared tile
    blocks: tuple[int, ...]  # that share out a reduced axis
    shared: tuple[int | None, ...]  # for each operand: None, AS_STORED or its innermost axis
    buffers: int
    resident: int = EXPECTED  # caps the registers, so that this many blocks fit one multiprocessor

    def with_counts(self, knob: str, counts: Mapping[int, int]) -> Tiling:
        changed: Any = tuple(counts.get(a, n) for a, n in enumerate(getattr(self, knob)))
        return self._replace(**{knob: changed})

    def to_json(self, profile: Profile) -> Config:
        names = profile.names
        config: Config = {
            knob: {name: n for name, n in zip(names, getattr(self, knob), strict=True) if n > 1}
            for knob in COUNTS
        }
        shared = {
            str(operand): _AS_STORED_NAME if inner == AS_STORED else names[inner]
            for operand, inner in enumerate(self.shared)
            if inner is not None
        }
        order = [names[a] for a in self.order]
        config |= {"order": order, "shared": shared}
        return config | {"buffers": self.buffers, "resident": self.resident or _EXPECTED_NAME}

    @staticmethod
    def from_json(config: Config, profile: Profile) -> Tiling:
        numbers = {name: a for a, name in enumerate(profile.names)}
        operands = {str(n): n for n in range(len(profile.operands))}
        try:
            counts = [{numbers[a]: positive(n) for a, n in config[k].items()} for k in COUNTS]
            order = tuple(numbers[name] for name in config["order"])
            layouts = numbers | {_AS_STORED_NAME: AS_STORED}
            shared = {operands[n]: layouts[inner] for n, inner in config["shared"].items()}
            buffers, resident = positive(config["buffers"]), config["resident"]
            resident = EXPECTED if resident == _EXPECTED_NAME else positive(resident)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"not a config of this CUDA task: {error!r}") from None
        threads, registers, depth, blocks = (
            tuple(given.get(a, 1) for a in numbers.values()) for given in counts
        )
        staged = tuple(map(shared.get, operands.values()))
        return Tiling(order, threads, registers, depth, blocks, staged, buffers, resident)


class Stepping(NamedTuple):
    """A scan. With no `slices`, each nest of each step is a launch of its own."""

    threads: int
    slices: int  # points of the shared axes that one block takes through all the steps

    def to_json(self) -> Config:
        return self._asdict()

    @staticmethod
    def from_json(config: Config) -> Stepping:
        try:
            slices = config["slices"] if config["slices"] == 0 else positive(config["slices"])
            return Stepping(positive(config["threads"]), slices)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"not a config of a CUDA scan: {error!r}") from None
