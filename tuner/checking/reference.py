"""The real inputs and right outputs of each kernel, from running default schedules in order."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoint.ir.evaluate import shape_at
from adjoint.ir.expr import Tensor, numpy_dtype, walk
from adjoint.ir.interpreter import Interpreter, Lazy, TooCostly
from adjoint.ir.stage import Node, equations_in
from schedules import Plan
from schedules.task import Task
from tuner.checking.inputs import draw_inputs
from tuner.checking.place import Place, Placed, size_of
from tuner.checking.tolerance import Expected, nudged, rounding_of

Values = dict[Tensor, Placed]
RunDefault = Callable[[Plan, Task, list[Placed], list[Placed]], None]

_SPOT_CHECKS = 16
_SPOT_BUDGET = 2_000_000


@dataclass(frozen=True)
class Case:
    inputs: list[Placed]
    outputs: list[Expected]


class Reference:
    def __init__(
        self, plan: Plan, run: RunDefault, sizes: Sequence[int], seed: int, examples: Sequence[Any]
    ) -> None:
        program = plan.program
        self._program, self._run, self._place = program, run, Place(plan.machine)
        self._sizes = dict(zip(program.sizes.values(), sizes, strict=True))
        exprs = walk(e for stage in equations_in(program.stages) for e in stage.exprs)
        self._rounding = rounding_of([e.dtype for e in exprs] + [t.dtype for t in program.outputs])
        self._cases: dict[str, Case] = {}
        self._results: dict[Tensor, Expected] = {}  # of the program, which every plan shares

        def outputs_for(arrays: list[Placed]) -> list[Placed]:
            values = self._evaluate(plan, plan.tasks, arrays)
            return [values[output] for output in program.outputs]

        self._inputs = list(map(self._place.put, examples)) or draw_inputs(
            self._place, program.inputs, program.stages, self._sizes, seed, outputs_for
        )
        expected = self._add_cases(plan, plan.tasks)
        self._results = {output: expected(output) for output in program.outputs}
        self.whole = Case(self._inputs, list(self._results.values()))
        self._spot_check(plan.masked.program.stages)

    def knows(self, task: Task) -> bool:
        return task.key in self._cases

    def case(self, plan: Plan, task: Task) -> Case:
        if not self.knows(task):
            self._add_cases(plan, plan.tasks[: plan.tasks.index(task) + 1])
        return self._cases[task.key]

    def _evaluate(self, plan: Plan, tasks: Sequence[Task], arrays: list[Placed]) -> Values:
        values = dict(zip(self._program.inputs, arrays, strict=True))
        for task in tasks:
            for tensor in task.outputs:
                # Not zeros: what the default fails to write must not look like a gradient.
                one = np.ones(1, numpy_dtype(tensor.dtype))
                values[tensor] = self._place.tiled(one, shape_at(tensor, self._sizes))
            self._run(
                plan, task, [values[t] for t in task.inputs], [values[t] for t in task.outputs]
            )
        return values

    def _add_cases(self, plan: Plan, tasks: Sequence[Task]) -> Callable[[Tensor], Expected]:
        place, values = self._place, self._evaluate(plan, tasks, self._inputs)
        neighbours = [
            self._evaluate(
                plan, tasks, [nudged(place, a, way, n) for n, a in enumerate(self._inputs)]
            )
            for way in (1, -1)
        ]
        done = dict(self._results)

        def expected(tensor: Tensor) -> Expected:
            if tensor not in done:
                done[tensor] = Expected(
                    place, values[tensor], [n[tensor] for n in neighbours], self._rounding
                )
            return done[tensor]

        for task in tasks:
            if not self.knows(task):
                inputs = [values[tensor] for tensor in task.inputs]
                self._cases[task.key] = Case(inputs, [expected(t) for t in task.outputs])
        return expected

    def _spot_check(self, stages: Sequence[Node]) -> None:
        """Holds the default schedule itself to the equations, wherever that is cheap."""
        program, rng = self._program, np.random.default_rng(0)
        inputs = {
            tensor: Lazy(functools.partial(self._place.picked, array), tuple(array.shape))
            for tensor, array in zip(program.inputs, self._inputs, strict=True)
        }
        interpreter = Interpreter(stages, inputs, self._sizes)
        for name, tensor, expected in zip(
            program.output_names, program.outputs, self.whole.outputs, strict=True
        ):
            if not (size := size_of(expected.values)):
                continue
            with contextlib.suppress(TooCostly):
                positions = rng.integers(0, size, _SPOT_CHECKS)
                exact = interpreter.sample(tensor, positions, _SPOT_BUDGET)
                if expected.outside(exact, positions, leeway=8).sum() > _SPOT_CHECKS // 8:
                    raise AssertionError(
                        f"the default schedule computes {name!r} differently from its equations"
                    )
