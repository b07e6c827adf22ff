"""A kernel as a tunable CUDA task."""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from adjoint.ir.expr import Tensor, const
from schedules.backend import Backend
from schedules.code.statements import Allocate, Block, Statement, cell
from schedules.cuda.compiler import build_cuda
from schedules.cuda.contraction import Contraction
from schedules.cuda.function import CudaFunctionBuilder
from schedules.cuda.instructions import Report
from schedules.cuda.limits import Gpu
from schedules.cuda.profile import Profile
from schedules.cuda.regroup import canonical, regroup
from schedules.cuda.results import Results
from schedules.cuda.space import Space
from schedules.cuda.tensor_space import TensorSpace
from schedules.cuda.tiled_space import TiledSpace
from schedules.fingerprint import fingerprint
from schedules.fusion.groups import Group
from schedules.machine import Machine
from schedules.nest import Nest
from schedules.task import Config, ConfigError, Task
from schedules.work import Sizes


class CudaTask(Task):
    def __init__(
        self, group: Group, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        self._group, self._gpu, self._sizes = canonical(group), Gpu.of(machine), sizes
        self.inputs, self.outputs = group.inputs, outputs
        self.key = fingerprint([self._group, self.inputs, outputs])
        self.summary = self._group.summary

    @functools.cached_property
    def _spaces(self) -> list[Space[Any]]:
        spaces: list[Space[Any]] = [
            TiledSpace(Profile(self._group, self.outputs, self._gpu, self._sizes))
        ]
        first, *others = self._group.nests
        if not others and (contraction := Contraction.of(first, self._sizes)):
            spaces.append(TensorSpace(contraction, self._gpu, self._sizes))
        return [space for space in spaces if space.starts]

    def _parse(self, config: Config) -> tuple[Space[Any], Any]:
        if not isinstance(config, dict):
            raise ConfigError(f"a config is a dict of knobs, not {config!r}")
        space = self._spaces[-1 if "tensor_cores" in config else 0]
        return space, space.parse(config)

    def default(self) -> Config:
        space = min(self._spaces, key=lambda space: space.seconds(space.best))
        return space.to_json(space.best)

    def sample(self, rng: random.Random) -> Config:
        space = rng.choice(self._spaces + self._spaces[1:])
        return space.to_json(space.sample(rng))

    def mutate(self, config: Config, rng: random.Random) -> Config:
        space, point = self._parse(config)
        return space.to_json(space.step(point, rng))

    def estimate(self, config: Config) -> float:
        space, point = self._parse(config)
        return space.costs(point).seconds(self._gpu)

    def features(self, config: Config) -> dict[str, float]:
        space, point = self._parse(config)
        return space.features(point)

    def lower(self, config: Config) -> Statement:
        space, point = self._parse(config)
        results = Results()
        kernel = space.lower(point, results)
        body = [*map(self._helper, results.fills), kernel, *map(self._helper, results.collections)]
        private = [tensor for tensor in self._group.outputs if tensor not in self.outputs]
        return Allocate([*private, *results.scratch], body)

    def _helper(self, nest: Nest) -> Statement:
        group = canonical(Group.of(nest.without_unit_axes()))
        space = TiledSpace(Profile(group, nest.outputs, self._gpu, self._sizes, splits=False))
        return space.lower(space.starts[0], Results())


def _reporting(flags: Mapping[int, Tensor], scratch: Sequence[Tensor], body: Block) -> Block:
    report = Report([(cell(flag, const(0)), const(number)) for number, flag in flags.items()])
    return [Allocate([*scratch, *flags.values()], [*body, report])]


BACKEND = Backend(
    workers=lambda machine: 1,  # whether a group keeps the GPU busy is for `regroup` to say
    task=CudaTask,
    function=CudaFunctionBuilder,
    build=build_cuda,
    reporting=_reporting,
    regroup=regroup,
    fusion={"recompute": 100},  # a GPU does about that many operations while it stores a value
)
