"""A plan: a program cut into tasks for one machine, under one choice of fusion knobs."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import s_tir

from adjoint.ir.expr import Tensor, const
from adjoint.ir.stage import (
    Opaque,
    equations_in,
)
from schedules.backend import OpaqueTask, backend_for
from schedules.code.function import FunctionBuilder
from schedules.code.statements import Allocate, Block, If, Statement, cell
from schedules.code.storage import peak_bytes
from schedules.frontend.index_checks import data_checks, size_checks
from schedules.frontend.program import Program
from schedules.fusion.greedy import each
from schedules.fusion.groups import Group
from schedules.fusion.masks.spreading import Masked, Reach, spread_masks
from schedules.fusion.pipeline import Appetite, fuse, knobs_of
from schedules.machine import Machine
from schedules.task import Config, ConfigError, Task
from schedules.work import Sizes

_TYPICAL_POINTS = 2**23


class Plan:
    """`sizes` are the symbolic sizes to optimise for; the code serves every size."""

    def __init__(
        self,
        program: Program,
        machine: Machine,
        fusion: Config | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.program, self.machine = program, machine
        self._backend = backend_for(machine)
        self._knobs = {**knobs_of(program), **self._backend.knobs}
        defaults = {knob: choices[0] for knob, choices in self._knobs.items()}
        self.fusion: Config = {**defaults, **self._backend.fusion, **(fusion or {})}
        for knob, choice in self.fusion.items():
            if choice not in self._knobs.get(knob, ()):
                raise ConfigError(f"{choice!r} is not a choice of the fusion knob {knob!r}")
        self._given_sizes = dict(sizes or {})
        if unknown := self._given_sizes.keys() - program.sizes.keys():
            raise ValueError(f"no symbolic size is named {min(unknown)!r}: {list(program.sizes)}")
        self.sizes = _numbers(program, self._given_sizes)
        self._checking, self._flags = data_checks(program)
        checked = (t for t in self._checking.inputs if t not in program.inputs + program.outputs)
        self._main = replace(program, outputs=(*program.outputs, *checked))
        self._passes = self._backend.passes(program, machine, self.fusion, self.sizes)
        self._spreads_masks = self._backend.skips_tiles or self._passes.wants_masks()
        self.masked = self._masked(self._main, speculates=self._spreads_masks)
        self.tasks = self._fused(self.masked.program)

    def _masked(self, program: Program, speculates: bool) -> Masked:
        reach = Reach.ALL if self._backend.skips_tiles else Reach.REDUCTIONS
        return spread_masks(
            program, self.sizes, reach if self._spreads_masks else Reach.NONE, speculates
        )

    def _tasks(self, program: Program) -> list[Task]:
        return self._fused(self._masked(program, speculates=False).program)

    def _fused(self, program: Program) -> list[Task]:
        backend, machine, sizes = self._backend, self.machine, self.sizes
        appetite = Appetite(
            backend.workers(machine), backend.breadth(machine), backend.skips_tiles, self._passes
        )
        steps = fuse(program, self.fusion, sizes, appetite)
        steps = each(steps, Group, lambda group: backend.regroup(group, machine, sizes))
        needed = set(program.outputs).union(*(step.inputs for step in steps))
        return [self._task(step, needed) for step in steps]

    def _task(self, step: Any, needed: set[Tensor]) -> Task:
        if isinstance(step, Opaque):
            return OpaqueTask(step)
        outputs = tuple(tensor for tensor in step.outputs if tensor in needed)
        return self._backend.task(step, outputs, self.machine, self.sizes)

    @functools.cached_property
    def fusion_knobs(self) -> dict[str, tuple[Any, ...]]:
        """The knobs and choices that give this program different tasks."""
        knobs = {}
        for knob, choices in self._knobs.items():
            distinct = {self._task_keys(): self.fusion[knob]}
            for choice in (c for c in choices if c != self.fusion[knob]):
                fusion = self.fusion | {knob: choice}
                other = Plan(self.program, self.machine, fusion, self._given_sizes)
                distinct.setdefault(other._task_keys(), choice)
            if len(distinct) > 1:
                knobs[knob] = tuple(distinct.values())
        return knobs

    def _task_keys(self) -> tuple[str, ...]:
        return tuple(task.key for task in self.tasks)

    def schedule(self, configs: Mapping[str, Config] | None = None) -> s_tir.Schedule:
        """The whole program; a task whose key is not in `configs` takes its default."""
        return self._whole(configs or {}).schedule()

    def workload(self, configs: Mapping[str, Config] | None = None) -> tvm.IRModule:
        """The module on which the trace of `schedule(configs)` replays."""
        return self._whole(configs or {}).module

    def schedule_task(self, task: Task, config: Config) -> s_tir.Schedule:
        """One task, taking its inputs, its outputs and every symbolic size."""
        tensors, scalars = task.inputs + task.outputs, list(self.program.sizes.values())
        return self._backend.function(
            self.machine, tensors, scalars, [task.lower(config)]
        ).schedule()

    def scratch_bytes(self, configs: Mapping[str, Config] | None = None) -> int:
        """The most memory that a call holds beside its inputs and outputs."""
        return peak_bytes(self.lower(configs or {}), self.sizes, self.machine.cores)

    def _whole(self, configs: Mapping[str, Config]) -> FunctionBuilder:
        return self.function(self.lower(configs))

    def function(self, body: Block) -> FunctionBuilder:
        tensors, scalars = self.program.inputs + self.program.outputs, self.program.scalar_sizes
        return self._backend.function(self.machine, tensors, scalars, body)

    def lower(self, configs: Mapping[str, Config]) -> Block:
        """The loop program."""
        chosen = dict(configs)

        def code_of(task: Task) -> Statement:
            if task.key not in chosen:
                chosen[task.key] = task.default()
            return task.lower(chosen[task.key])

        return self.lower_with(code_of)

    def lower_with(self, code_of: Callable[[Task], Statement]) -> Block:
        program = self.program

        def lowered(tasks: Sequence[Task], kept: Collection[Tensor]) -> tuple[list[Tensor], Block]:
            """Their scratch and their code."""
            lasting = set(kept)
            scratch = [tensor for task in tasks for tensor in task.outputs if tensor not in lasting]
            return scratch, list(map(code_of, tasks))

        flags = self._flags if program.raises else {}
        if (check := self.masked.check) and program.raises:
            (failed,), results = check.outputs, self._main.outputs
            fast = Allocate(*lowered(self.tasks + self._fused(check), (*results, failed)))
            again = Allocate(*lowered(self._tasks(self._main), results))
            body: Block = [Allocate([failed], [fast, If(cell(failed, const(0)) > 0, [again])])]
            scratch = [tensor for tensor in results if tensor not in program.outputs]
        else:
            scratch, body = lowered(self.tasks, program.outputs)
        if flags:
            more, checks = lowered(self._tasks(self._checking), flags.values())
            reported = self._backend.reporting(flags, scratch + more, [*body, *checks])
            return [*size_checks(program.checks), *reported]
        return [*size_checks(program.checks), Allocate(scratch, body)]


def _numbers(program: Program, given: Mapping[str, int]) -> Sizes:
    """Sizes left open are assumed large enough to need threads: the kernel serves those too."""
    known = {program.sizes[name]: n for name, n in given.items()}
    spaces = [s.axes + s.reduce_axes for s in equations_in(program.stages)]
    for assumed in (4**n for n in range(3, 11)):
        sizes = Sizes(known, assumed)
        if len(known) == len(program.sizes) or sum(map(sizes.points, spaces)) >= _TYPICAL_POINTS:
            break
    return sizes
