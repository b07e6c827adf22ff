"""Lets a sum step over the zeros that a dilation inserts, as in a transposed convolution."""

from collections.abc import Iterator

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, axis, walk
from adjoint.ir.stage import Stage
from schedules.fusion.simplify import operands_of_chain


def is_dilation(stage: Stage) -> bool:
    """Whether a map spreads a tensor out, with zeros between its elements."""
    match stage.values[0]:
        case Expr("select", (condition, Expr("load"), otherwise)):
            return otherwise.equals(0) and any(_congruences(condition))
    return False


def skip_gaps(stage: Stage) -> Stage:
    """sum(x[(h + k) // 2] * w[k] for k where (h + k) % 2 == 0)

    ->  sum(x[(h + 1) // 2 + j] * w[2 j + h % 2] for j)
    """
    while gaps := gaps_in(stage):
        stage = _in_strides(stage, *gaps)
    return stage


def gaps_in(stage: Stage) -> tuple[Expr, Expr, int] | None:
    """(k, rest, stride), if a sum's terms are zero unless k + rest is a multiple of the stride."""
    if stage.reducer is None or stage.reducer.kind != "sum":
        return None
    selects = [e for e in operands_of_chain("mul", stage.values[0]) if e.op == "select"]
    masks = [stage.where, *(factor.args[0] for factor in selects if factor.args[2].equals(0))]
    for multiple, stride in (pair for mask in masks for pair in _congruences(mask)):
        for k in sorted(stage.reduce_axes, key=lambda k: -k.hi):
            if (sign := index.coefficient(multiple, k) or 0) in (1, -1) and k.hi > 0:
                return k, multiple * sign - k, stride
    return None


def _congruences(condition: Expr) -> Iterator[tuple[Expr, int]]:
    """(x, m) for each part of `condition` that says that x is a multiple of m."""
    for part in build.conjuncts(condition):
        if part.op == "iszero" and not part.tensors:
            atoms, offset = index.terms(part.args[0])
            match list(atoms.items()):
                case [(Expr("floormod", (x, m)), 1)] if m.is_const and m.value > 1:
                    yield x + offset, m.value


def _in_strides(stage: Stage, k: Expr, rest: Expr, stride: int) -> Stage:
    """The sum over those `k` for which k + rest is a multiple of `stride`."""
    j = axis(f"{k.name}s", (k.extent + (stride - 1)) // stride)
    position = j * stride + -rest % stride
    # The same value, in the form in which a division of k + rest cancels.
    cancelling = (j + (rest + (stride - 1)) // stride) * stride - rest
    replacements = {
        expr: build.substitute(expr, {k: cancelling})
        for expr in walk(stage.exprs)
        if expr.op in ("floordiv", "floormod", "nonneg") and not expr.tensors
        if rest.vars | {k} <= expr.vars
    }
    where, value = build.substitute_all(stage.exprs, replacements | {k: position})
    summed = tuple(j if a is k else a for a in stage.reduce_axes)
    where &= position < k.extent
    return Stage(stage.outputs, stage.axes, (value,), summed, stage.reducer, where)
