"""Configs for a shape that a log lacks, from the nearest one that it has."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from adjoint.ir.expr import is_float, walk
from adjoint.ir.stage import equations_in
from schedules import Machine, Plan, Program
from schedules.task import ConfigError, Task
from schedules.work import Sizes
from tuner.building.plans import plan_for
from tuner.log import program_text
from tuner.log.history import Choice, History, SizeValues
from tuner.log.logfile import Index
from tuner.log.records import Config, ProgramRecord, StepRecord
from tuner.runtime.signature import Signature

_MOST_PROGRAMS = 64
_SLOWEST = 1.3  # times the default's estimate, beyond which a config does not suit the new shape


def borrowed_choice(
    program: Program, machine: Machine, sizes: SizeValues, index: Index, device: str | None
) -> tuple[Choice, str] | None:
    """The choice, and the shapes that it was tuned at."""
    wanted = _outline(str(Signature.of(program)))
    alike = [r for r in index.programs() if _outline(r.signature) == wanted][-_MOST_PROGRAMS:]
    operations = _operations(program)
    runs = [
        (other, step)
        for record in alike
        for other, step in _runs(record, index, machine, device)
        if _operations(other) == operations
    ]
    if not runs:
        return None
    ours = _shapes(plan_for(program, machine, sizes, None))
    try:
        other, step = min(
            runs,
            key=lambda run: _distance(ours, _shapes(plan_for(run[0], machine, run[1].sizes, None))),
        )
        tuned, plan = (
            plan_for(other, machine, step.sizes, step.fusion),
            plan_for(program, machine, sizes, step.fusion),
        )
    except ConfigError:
        return None
    pairs = zip(program.inputs, _shapes(tuned), strict=True)
    there = Sizes({e: n for x, shape in pairs for e, n in zip(x.shape, shape, strict=False)})
    offers, configs = defaultdict(list), dict[str, Config]()
    for donor in tuned.tasks:
        offers[_kind(donor)].append(donor)
    for task in plan.tasks:
        if offers[_kind(task)] and (donor := offers[_kind(task)].pop(0)).key in step.configs:
            with contextlib.suppress(ConfigError):
                configs |= _if_suited(task, task.adopted(step.configs[donor.key], donor, there))
    shapes = ", ".join("x".join(map(str, shape)) or "()" for shape in _shapes(tuned))
    return (Choice(sizes, step.fusion, configs), shapes) if configs else None


def _runs(
    record: ProgramRecord, index: Index, machine: Machine, device: str | None
) -> Iterable[tuple[Program, StepRecord]]:
    records = index.records(record.program)
    history = History(records, machine.target, device)
    tuned_at = dict.fromkeys(r.sizes for r in records if isinstance(r, StepRecord))
    steps = [step for at in tuned_at if (step := history.best_step(record.program, at))]
    program = program_text.restore(record.graph) if steps else None
    return [(program, step) for step in steps if program]


def _outline(signature: str) -> list[tuple[str, int]]:
    """The type and the rank of each argument."""
    return [
        (dtype, len(shape.split(", ")))
        for dtype, shape in re.findall(r": (\w+)\[(.*?)\]", signature)
    ]


def _operations(program: Program) -> set[object]:
    stages = list(equations_in(program.stages))
    calls = {
        e.op
        for s in stages
        for e in walk(s.values)
        if is_float(e.dtype) and e.op not in ("const", "cast", "select")
    }
    return {
        *calls,
        *((s.reducer.kind, len(s.axes), len(s.reduce_axes)) for s in stages if s.reducer),
    }


def _shapes(plan: Plan) -> list[list[int]]:
    return [[plan.sizes.of(extent) for extent in tensor.shape] for tensor in plan.program.inputs]


def _distance(first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]) -> float:
    pairs = (pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=False))
    return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)


def _kind(task: Task) -> str:
    """Its summary with no extents: "sum 512x512x128 and 1 more" is "sum and 1 more"."""
    return re.sub(r" [^a-mo-z].*?(?= and \d+ more$|$)", "", task.summary, count=1)


def _if_suited(task: Task, config: Config) -> dict[str, Config]:
    """Blocks that are too long for the new shape give way to the default's."""
    default = task.default()
    blocks = {knob: default[knob] for knob in ("parallel", "serial") if knob in default}
    for candidate in config, config | blocks:
        try:
            if task.estimate(candidate) <= _SLOWEST * task.estimate(default):
                return {task.key: candidate}
        except ConfigError:
            continue
    return {}
