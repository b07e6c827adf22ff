"""Recognises a reducer that finds the position of an extreme, as topi's argmax and argmin do."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np

from adjoint.ir import build, reducers
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import Expr, Tensor, is_float, numpy_dtype, walk
from adjoint.ir.reducers import Reducer
from adjoint.ir.scan import indices_of
from adjoint.ir.stage import Stage

_ONLY_COMPARES = ("var", "cast", "lt", "le", "eq", "nonneg", "iszero", "and", "or", "not", "select")


def as_first_extreme(stage: Stage) -> list[Stage]:
    """With our own reducer, which kernels know to be cheap, and in which NaN wins as in NumPy."""
    reducer = stage.reducer
    if not reducer or reducer.kind != "custom" or sorted(map(is_float, reducer.dtypes)) != [0, 1]:
        return [stage]
    order = (0, 1) if is_float(reducer.dtypes[0]) else (1, 0)
    value, position = (stage.values[n] for n in order)
    counts = not position.tensors and position.lo >= 0 and position.hi < 2**31 - 1
    symbolic = not position.tensors and position.lo >= 0 and position.dtype == "int32"
    if not (counts or symbolic) or not (found := _behaviour(reducer, order)):
        return [stage]
    kind, sign = found
    ours = reducers.first_extreme(kind, value.dtype)
    states = tuple(Tensor("extreme", stage.outputs[0].shape, dtype) for dtype in ours.dtypes)
    signed = build.cast(build.cast(position, "int64") * sign, "int32")
    best, at = (state[indices_of(stage.axes)] for state in states)
    results = best, build.cast(build.cast(at, "int64") * sign, position.dtype)
    is_empty = build.eq(at, ours.identity[1])
    return [
        replace(stage, outputs=states, values=(value, signed), reducer=ours),
        *(
            Stage(
                (stage.outputs[n],), stage.axes, (build.select(is_empty, reducer.identity[n], x),)
            )
            for n, x in zip(order, results, strict=True)
        ),
    ]


def _behaviour(reducer: Reducer, order: tuple[int, int]) -> tuple[str, int] | None:
    """max or min, and 1 if ties go to the first position or -1 if to the last.

    A reducer that only compares its operands does the same for all in the same order.
    """
    start = reducer.identity[order[0]]
    if not all(map(_only_compares, walk(reducer.results))) or not start.is_const:
        return None
    if not abs(start.value) >= float(ml_dtypes.finfo(numpy_dtype(start.dtype)).max):
        return None
    x, y, i, j = np.array(list(itertools.product([1, 2], repeat=4))).T
    left, right = reducers.operands(reducer.dtypes)
    operands = [side[n] for n in order for side in (left, right)]
    results = evaluate(reducer.results, dict(zip(operands, (x, y, i, j), strict=True)))
    kind, better = ("max", x > y) if start.value < 0 else ("min", x < y)
    for sign in 1, -1:
        keeps = better | ((x == y) & (sign * i < sign * j))
        expected = np.where(keeps, x, y), np.where(keeps, i, j)
        if all((results[n] == values).all() for n, values in zip(order, expected, strict=True)):
            return kind, sign
    return None


def _only_compares(expr: Expr) -> bool:
    if expr.op == "linear":
        return sorted(expr.value[0]) == [-1, 1] and expr.value[1] in (0, -1)
    return expr.op in _ONLY_COMPARES and (expr.op != "cast" or not is_float(expr.args[0].dtype))
