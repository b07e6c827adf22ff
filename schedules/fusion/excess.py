"""Finds the stages of a gradient that cost far more than the rest of the program."""

from adjoint.ir import build, index
from adjoint.ir.stage import Stage, equations_in
from schedules.frontend.program import Program
from schedules.fusion.masks.forms import plain_masks
from schedules.nests.masks import live_points, masks_of
from schedules.work import Sizes

_FAR_MORE = 20
_NOTICEABLE = 10**7  # iterations


def costly_stages(program: Program, sizes: Sizes) -> dict[str, float]:
    """By name: how many times the iterations of all the other stages."""
    work: dict[str | None, float] = {None: 0.0}
    for stage in equations_in(plain_masks(list(program.stages)) if program.quadratic else ()):
        name = program.quadratic.get(stage.outputs[0])
        work[name] = work.get(name, 0) + _iterations(stage, sizes)
    rest = max(work[None], 1)
    least = max(_FAR_MORE * rest, _NOTICEABLE)
    return {name: count / rest for name, count in work.items() if name and count > least}


def _iterations(stage: Stage, sizes: Sizes) -> float:
    """An axis that must equal an index is not looped over."""
    axes = list(stage.axes + stage.reduce_axes)
    for test in (c.args[0] for c in build.conjuncts(stage.where) if c.op == "iszero"):
        solvable = [a for a in axes if index.coefficient(test, a) in (1, -1)]
        axes = [a for a in axes if a not in solvable[:1]]
    return live_points(axes, masks_of(stage), sizes)
