"""The real inputs and right outputs of each kernel, from running default schedules in order."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoint.ir.evaluate import Array, shape_at
from adjoint.ir.expr import Tensor, numpy_dtype, walk
from adjoint.ir.stage import Stage
from schedules import Plan, Program
from schedules.task import Task
from tuner.expected import Expected, nudged, rounding_of
from tuner.interpreter import Interpreter, TooCostly
from tuner.messages import Job
from tuner.samples import draw_inputs

Values = dict[Tensor, Array]
RunDefault = Callable[[Plan, Task, list[Array], list[Array]], None]

_SPOT_CHECKS = 16
_SPOT_BUDGET = 2_000_000


@dataclass(frozen=True)
class Case:
    inputs: list[Array]
    outputs: list[Expected]


class Reference:
    def __init__(self, job: Job, program: Program, plan: Plan, run: RunDefault) -> None:
        self._program, self._run = program, run
        self._sizes = dict(zip(program.sizes.values(), job.sizes, strict=True))
        exprs = walk(e for stage in program.stages if isinstance(stage, Stage) for e in stage.exprs)
        self._rounding = rounding_of([e.dtype for e in exprs] + [t.dtype for t in program.outputs])
        self._cases: dict[str, Case] = {}

        def outputs_for(arrays: list[Array]) -> list[Array]:
            values = self._evaluate(plan, plan.tasks, arrays)
            return [values[output] for output in program.outputs]

        self._inputs = job.examples or draw_inputs(
            program.inputs, program.stages, self._sizes, job.seed, outputs_for
        )
        expected = self._add_cases(plan, plan.tasks)
        self.whole = Case(self._inputs, [expected(output) for output in program.outputs])
        self._spot_check()

    def case(self, plan: Plan, task: Task) -> Case:
        if task.key not in self._cases:
            self._add_cases(plan, plan.tasks[: plan.tasks.index(task) + 1])
        return self._cases[task.key]

    def _evaluate(self, plan: Plan, tasks: Sequence[Task], arrays: list[Array]) -> Values:
        values = dict(zip(self._program.inputs, arrays, strict=True))
        for task in tasks:
            for tensor in task.outputs:
                # Not zeros: what the default fails to write must not look like a gradient.
                values[tensor] = np.ones(shape_at(tensor, self._sizes), numpy_dtype(tensor.dtype))
            self._run(
                plan, task, [values[t] for t in task.inputs], [values[t] for t in task.outputs]
            )
        return values

    def _add_cases(self, plan: Plan, tasks: Sequence[Task]) -> Callable[[Tensor], Expected]:
        values = self._evaluate(plan, tasks, self._inputs)
        neighbours = [
            self._evaluate(plan, tasks, [nudged(a, way, n) for n, a in enumerate(self._inputs)])
            for way in (1, -1)
        ]
        done: dict[Tensor, Expected] = {}

        def expected(tensor: Tensor) -> Expected:
            if tensor not in done:
                done[tensor] = Expected(
                    values[tensor], [n[tensor] for n in neighbours], self._rounding
                )
            return done[tensor]

        for task in tasks:
            if task.key not in self._cases:
                inputs = [values[tensor] for tensor in task.inputs]
                self._cases[task.key] = Case(inputs, [expected(t) for t in task.outputs])
        return expected

    def _spot_check(self) -> None:
        """Holds the default schedule itself to the equations, wherever that is cheap."""
        program, rng = self._program, np.random.default_rng(0)
        inputs: dict[Tensor, Any] = dict(zip(program.inputs, self._inputs, strict=True))
        interpreter = Interpreter(program.stages, inputs, self._sizes)
        for name, tensor, expected in zip(
            program.output_names, program.outputs, self.whole.outputs, strict=True
        ):
            if not expected.values.size:
                continue
            with contextlib.suppress(TooCostly):
                positions = rng.integers(0, expected.values.size, _SPOT_CHECKS)
                exact = interpreter.sample(tensor, positions, _SPOT_BUDGET)
                if expected.outside(exact, positions, leeway=8).sum() > _SPOT_CHECKS // 8:
                    raise AssertionError(
                        f"the default schedule computes {name!r} differently from its equations"
                    )
