"""An argmax or argmin that meets its positions in rising order needs no rule for ties."""

from collections.abc import Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr
from schedules.nests.nest import Nest, Write

Digit = tuple[Expr, int, int]
"""A loop along an axis: the axis, the loop's step, and the furthest that it moves."""


def meets_positions_in_order(nest: Nest, write: Write, digits: Sequence[Digit]) -> bool:
    """`digits` are the loops around the update, outermost first."""
    assert write.reducer
    if not write.reducer.kind.startswith("arg") or nest.where is not TRUE or write.resumes:
        return False
    position = build.cast(write.values[1], "int64")
    reduced = nest.reduced(write)
    if position.tensors or not position.vars.intersection(nest.axes) <= set(reduced):
        return False
    reach = 0
    for a, step, furthest in reversed([digit for digit in digits if digit[0] in reduced]):
        slope = index.coefficient(position, a)
        if slope is None or slope * step <= reach:
            return False
        reach += slope * min(furthest, a.hi // step * step)
    return True


def with_later(kind: str, state: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
    """The state after a later point. It must start at the first position, not at the identity's."""
    old, new = state[0], values[0]
    keep = (new <= old if kind == "argmax" else old <= new) | build.call("isnan", old)
    return [build.select(keep, a, b) for a, b in zip(state, values, strict=True)]
