"""A kernel as a tunable CUDA task."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from adjoint.ir.expr import Tensor, const
from schedules.backend import Backend
from schedules.code.statements import Allocate, Block, Statement, cell
from schedules.cuda.emit.compiler import build_cuda
from schedules.cuda.emit.function import CudaFunctionBuilder
from schedules.cuda.emit.statements import Report
from schedules.cuda.gpu import Gpu
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.profile import Profile
from schedules.cuda.ragged import Ragged
from schedules.cuda.regroup import canonical, regroup
from schedules.cuda.slabs import SlabsTask
from schedules.cuda.spaces.ragged import RaggedSpace
from schedules.cuda.spaces.seeded import SeededSpace
from schedules.cuda.spaces.sweeps import SweepSpace
from schedules.cuda.spaces.tiled import TiledSpace
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.planning.passes import KNOBS, TensorPasses
from schedules.cuda.tensor.recipe import Recipe
from schedules.cuda.tensor.space import TensorSpace
from schedules.fingerprint import fingerprint
from schedules.fusion.greedy import each
from schedules.fusion.groups import Group
from schedules.fusion.scans.consumers import Breadth
from schedules.fusion.scans.sweep import Sweep
from schedules.fusion.slabs import Slabs
from schedules.machine import Machine
from schedules.nests.nest import Nest
from schedules.space import GroupTask, SpacedTask
from schedules.task import Config, Task
from schedules.work import Sizes


class CudaTask(GroupTask):
    def __init__(
        self, group: Group, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        kernel, self._gpu, self._sizes = canonical(group), Gpu.of(machine), sizes
        super().__init__(kernel, group.inputs, outputs, kernel.summary)

    def make_spaces(self) -> list[SeededSpace[Any]]:
        first, *others = self.group.nests
        if not others and (ragged := Ragged.of(first, self._sizes)):
            return [RaggedSpace(ragged, self._gpu, self._sizes)]
        return [TiledSpace(Profile(self.group, self.outputs, self._gpu, self._sizes))]

    def lower(self, config: Config) -> Statement:
        space, point = self.parse(config)
        results = Results()
        results.scratch += [tensor for tensor in self.group.outputs if tensor not in self.outputs]
        return _with_helpers(space.lower(point, results), results, self._gpu, self._sizes)


class ChainTask(SpacedTask):
    def __init__(
        self, chain: Chain, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        self.chain, self._gpu, self._sizes = chain, Gpu.of(machine), sizes
        self.inputs, self.outputs, self.summary = chain.inputs, outputs, chain.summary
        self.key = fingerprint([chain, self.inputs, outputs])

    def make_spaces(self) -> list[TensorSpace]:
        return [TensorSpace(Recipe.valid(self.chain), self._gpu, self._sizes)]

    def lower(self, config: Config) -> Statement:
        space, point = self.parse(config)
        results = Results()
        kernel = space.lowered(point, self.outputs, results)
        return _with_helpers(kernel, results, self._gpu, self._sizes)


def _with_helpers(kernel: Statement, results: Results, gpu: Gpu, sizes: Sizes) -> Statement:
    def helper(nest: Nest) -> Statement:
        group = canonical(Group.of(nest.without_unit_axes()))
        space = TiledSpace(Profile(group, nest.outputs, gpu, sizes, splits=False))
        return space.lower(space.starts[0], Results())

    after = [*results.collections, *results.followers]
    return Allocate(results.scratch, [*map(helper, results.fills), kernel, *map(helper, after)])


class SweepTask(GroupTask):
    def __init__(
        self, sweep: Sweep, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        self._space = SweepSpace(sweep, Gpu.of(machine), sizes)
        super().__init__(sweep, sweep.inputs, outputs, sweep.summary)

    def make_spaces(self) -> list[SweepSpace]:
        return [self._space]

    def lower(self, config: Config) -> Statement:
        return self._space.lowered(self._space.parse(config), self.outputs)


def _task(
    group: Group | Chain | Slabs, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
) -> Task:
    if isinstance(group, Slabs):
        steps: list[Any] = each(group.flows, Group, lambda inner: regroup(inner, machine, sizes))
        needed = set(group.outputs).union(*(step.inputs for step in steps))
        tasks = [
            _task(s, tuple(filter(needed.__contains__, s.outputs)), machine, sizes) for s in steps
        ]
        return SlabsTask(group, tasks, outputs, sizes)
    if isinstance(group, Chain):
        return ChainTask(group, outputs, machine, sizes)
    if isinstance(group, Sweep):
        return SweepTask(group, outputs, machine, sizes)
    return CudaTask(group, outputs, machine, sizes)


def _reporting(flags: Mapping[int, Tensor], scratch: Sequence[Tensor], body: Block) -> Block:
    report = Report([(cell(flag, const(0)), const(number)) for number, flag in flags.items()])
    return [Allocate([*scratch, *flags.values()], [*body, report])]


BACKEND = Backend(
    workers=lambda machine: 1,  # whether a group keeps the GPU busy is for `regroup` to say
    breadth=lambda machine: Breadth(Gpu.of(machine).multiprocessors, 2**14, splits_sums=False),
    task=_task,
    function=CudaFunctionBuilder,
    compiler=lambda module, machine: functools.partial(build_cuda, module, machine),
    reporting=_reporting,
    regroup=regroup,
    passes=TensorPasses,
    knobs=KNOBS,
    fusion={"recompute": 100},  # a GPU does about that many operations while it stores a value
)
