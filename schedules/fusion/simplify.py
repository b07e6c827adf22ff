"""Rewrites that make one stage plainer."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import FALSE, TRUE, Expr, Tensor, const, dtype_range, is_float, walk
from adjoint.ir.stage import Stage

_MOST_UNROLLED = 4
_LARGEST_EXPANDED_POWER = 4


def tidy(stage: Stage) -> Stage:
    """Moves index masks from the value to `where`, and turns trivial reductions into maps."""
    stage = stage.rewritten(lambda exprs: build.transform(exprs, _plainer))
    if stage.reducer is None:
        return stage
    identity = stage.reducer.identity
    stage = (
        _lift_mask(stage, *identity) if len(identity) == 1 else _lift_common_mask(stage, identity)
    )
    if stage.where is FALSE or any(k.extent.equals(0) for k in stage.reduce_axes):
        return replace(stage, values=identity, reduce_axes=(), where=TRUE)
    return stage


def define_divisions(stage: Stage) -> Stage:
    """As in NumPy, an integer division by 0 gives 0, and one of the lowest value by -1 wraps."""

    def defined(expr: Expr) -> Expr | None:
        if expr.op not in ("floordiv", "floormod", "truncdiv", "truncmod"):
            return None
        a, b = expr.args
        by_size = b.vars and not b.tensors and not any(var.is_axis for var in b.vars)
        by_zero = build.eq(b, 0) if b.lo <= 0 <= b.hi else FALSE
        wraps = build.eq(b, -1) if b.lo <= -1 <= b.hi and a.lo == dtype_range(a.dtype)[0] else FALSE
        if by_size or (by_zero | wraps) is FALSE:
            return None
        result = build.rebuild(expr, [a, build.select(by_zero | wraps, 1, b)])
        if expr.op.endswith("mod"):
            return result
        return build.select(by_zero, 0, build.select(wraps, -a, result))

    return stage.rewritten(lambda exprs: build.transform(exprs, defined))


def is_empty(tensor: Tensor) -> bool:
    return any(extent.equals(0) for extent in tensor.shape)


def _plainer(expr: Expr) -> Expr | None:
    if expr.op == "load" and is_empty(expr.value):
        return const(0, expr.dtype)
    match expr:
        # Exact, as distinct floats never differ by zero. With <=, inf - inf would tell them apart.
        case Expr("lt", (Expr("sub", (a, b)), zero)) if zero.equals(0) and is_float(a.dtype):
            return a < b
        case Expr("lt", (zero, Expr("sub", (a, b)))) if zero.equals(0) and is_float(a.dtype):
            return b < a
        # This branch was there only to give the kink a gradient of zero.
        case Expr("select", (Expr("eq", (x, zero)), same, Expr("fabs", (y,)) as magnitude)):
            return magnitude if x is y and zero is same and zero.equals(0) else None
    if expr.op == "div" and expr.args[1].is_const:
        mantissa, exponent = math.frexp(expr.args[1].value)
        exact = abs(mantissa) == 0.5 and abs(exponent) < 14
        return expr.args[0] * (1 / expr.args[1].value) if exact else None
    if expr.op != "pow" or not expr.args[1].is_const:
        return None
    base, exponent = expr.args[0], expr.args[1].value
    if exponent == -1:
        return 1 / base
    if exponent not in range(_LARGEST_EXPANDED_POWER + 1):
        return None
    square = base * base
    return [const(1, base.dtype), base, square, square * base, square * square][int(exponent)]


def _lift_mask(stage: Stage, identity: Expr) -> Stage:
    match stage.values[0]:
        case Expr("select", (condition, value, otherwise)) if otherwise is identity:
            pass
        case Expr("neg", (Expr("select", (condition, value, otherwise)),)) if (
            otherwise is identity and identity.equals(0)
        ):
            value = -value
        case Expr(
            "select",
            (Expr("eq", (Expr("select", (condition, inner, zero)) as masked, other)), otherwise, _),
        ) if zero is other is otherwise is identity:
            # 0 if g == 0 else ..., where g is itself masked.
            value = build.substitute(stage.values[0], {masked: inner})
        case Expr("select", (condition, otherwise, value)) if otherwise is identity:
            condition = ~condition
        case _:
            return stage
    parts = build.conjuncts(condition)
    on_indices = [part for part in parts if _is_about_indices(part)]
    if not on_indices:
        return stage
    rest = build.all_of(part for part in parts if part not in on_indices)
    where = build.all_of([stage.where, *on_indices])
    lifted = replace(stage, values=(build.select(rest, value, identity),), where=where)
    return _lift_mask(lifted, identity)


def _lift_common_mask(stage: Stage, identity: Sequence[Expr]) -> Stage:
    """For a tuple, each of whose values is the identity where a condition fails."""
    tests = (e.args[0] for e in reversed(walk(stage.values)) if e.op == "select")
    for part in (part for test in tests for part in build.conjuncts(test)):
        outside = build.substitute_all(stage.values, {part: FALSE})
        if _is_about_indices(part) and tuple(outside) == tuple(identity):
            inside = tuple(build.substitute_all(stage.values, {part: TRUE}))
            lifted = replace(stage, values=inside, where=stage.where & part)
            return _lift_common_mask(lifted, identity)
    return stage


def _is_about_indices(condition: Expr) -> bool:
    if condition.op in ("and", "or", "not"):
        return all(map(_is_about_indices, condition.args))
    return not condition.tensors or not any(is_float(arg.dtype) for arg in condition.args)


def is_one_hot(condition: Expr) -> bool:
    """Whether `condition` compares a position with one that is read from data."""
    return any(part.op == "iszero" and part.tensors for part in build.conjuncts(condition))


def unroll_short(stage: Stage) -> Stage:
    """A reduction of a few terms as a plain expression, which can then be fused like any other."""
    extents = [k.extent for k in stage.reduce_axes]
    if stage.reducer is None or len(stage.values) > 1 or not all(n.is_const for n in extents):
        return stage
    terms = math.prod(n.value for n in extents)
    if terms > (_MOST_UNROLLED if stage.where is TRUE else 1):
        return stage
    identity = stage.reducer.identity[0]
    term = build.select(stage.where, stage.values[0], identity)
    total = identity
    for point in itertools.product(*(range(n.value) for n in extents)):
        value = build.substitute(term, dict(zip(stage.reduce_axes, map(const, point), strict=True)))
        (total,) = stage.reducer.combine([total], [value])
    return Stage(stage.outputs, stage.axes, (total,))


def operands_of_chain(op: str, value: Expr, depth: int = 6) -> list[Expr]:
    """The terms of a sum, or the factors of a product."""
    if value.op != op or not depth:
        return [value]
    return [part for arg in value.args for part in operands_of_chain(op, arg, depth - 1)]
