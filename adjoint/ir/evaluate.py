"""Evaluates expressions with NumPy, over whole grids of axis values at once."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjoint.ir.expr import Expr, Tensor, is_float, numpy_dtype, walk
from adjoint.ir.numeric import FUNCTIONS

Array = NDArray[Any]

_MOST_POINTS = 2**22


def evaluate(
    roots: Sequence[Expr], known: Mapping[Any, Any], floats: type[Any] | None = None
) -> list[Any]:
    """Values of `roots`, given broadcastable values for variables and arrays for tensors.

    `floats` is a NumPy type that replaces each float expression's own.
    """
    values: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for expr in walk(roots):
            value = _apply(expr, [values[arg] for arg in expr.args], known)
            dtype = floats if floats and is_float(expr.dtype) else numpy_dtype(expr.dtype)
            values[expr] = np.asarray(value).astype(dtype, copy=False)
    return [values[root] for root in roots]


def shape_at(tensor: Tensor, sizes: Mapping[Expr, int]) -> tuple[int, ...]:
    return tuple(max(int(extent), 0) for extent in evaluate(tensor.shape, sizes))


def can_tabulate(expr: Expr) -> bool:
    """Whether `expr` depends only on axes of known extents, with few enough points to list."""
    if expr.tensors or not all(var.is_axis and var.extent.is_const for var in expr.vars):
        return False
    few = math.prod(var.extent.value for var in expr.vars) <= _MOST_POINTS
    return few and all(part.op != "foreign" for part in walk([expr]))


def tabulate(expr: Expr, axes: Sequence[Expr], floats: type[Any] | None = None) -> Any:
    """The value of `expr` at every point of `axes`."""
    shape = [axis.extent.value for axis in axes]
    grid = dict(zip(axes, np.ix_(*map(np.arange, shape)), strict=True))
    return np.broadcast_to(evaluate([expr], grid, floats)[0], shape)


def _apply(expr: Expr, args: list[Any], known: Mapping[Expr | Tensor, Any]) -> Any:
    match expr.op:
        case "const":
            return expr.value
        case "var":
            return known[expr]
        case "load":
            # Both branches of a select are evaluated here, so guarded reads must not fail.
            array = known[expr.value]
            if array.size == 0:
                return np.zeros(np.broadcast_shapes(*(i.shape for i in args)))
            return array[
                tuple(np.clip(i, 0, n - 1) for i, n in zip(args, array.shape, strict=True))
            ]
        case "linear":
            return sum((c * a for c, a in zip(expr.value[0], args, strict=True)), expr.value[1])
        case "cast":
            return args[0]
        case "reinterpret":
            return args[0].view(numpy_dtype(expr.dtype))
        case "and" | "or":
            return functools.reduce(np.logical_and if expr.op == "and" else np.logical_or, args)
    return FUNCTIONS[expr.op](*args)
