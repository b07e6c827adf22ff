"""Rough amounts of work and memory, on which fusion decisions and cost models rest."""

import math
from collections.abc import Iterable, Mapping

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, const, is_float, numpy_dtype, walk
from adjoint.ir.numeric import INTRINSICS

POLYNOMIAL, LIBRARY_CALL = 15.0, 200.0  # the least that exp and its like cost; a call for each lane
_ROUNDING = 6.0  # to bfloat16
_LONGER_SERIES = 1.4  # in float64

# In units of one vector instruction.
_COSTS = dict.fromkeys([*INTRINSICS, "foreign"], LIBRARY_CALL) | {
    "const": 0.0,
    "var": 0.0,
    "load": 0.0,
    "neg": 0.5,
    "fabs": 1.0,
    "isnan": 1.0,
    "floor": 1.0,
    "ceil": 1.0,
    "trunc": 1.0,
    "round": 1.0,
    "nearbyint": 1.0,
    "copysign": 2.0,
    "max": 2.0,
    "min": 2.0,
    "div": 8.0,
    "sqrt": 10.0,
    "rsqrt": 18.0,
    "exp": 15.0,
    "exp2": 17.0,
    "log": 26.0,
    "log2": 27.0,
    "log10": 27.0,
    "log1p": 38.0,
    "sigmoid": 23.0,
    "tanh": 32.0,
    "erf": 32.0,
    "sin": 20.0,
    "cos": 20.0,
    "pow": 100.0,
    "tan": 48.0,
    "atan": 32.0,
    "atan2": 38.0,
    "asin": 44.0,
    "acos": 48.0,
    "hypot": 44.0,
    "sinh": 36.0,
    "cosh": 27.0,
    "asinh": 66.0,
    "acosh": 58.0,
    "atanh": 52.0,
}


def op_cost(expr: Expr) -> float:
    """The cost of one node. Pure index arithmetic is free: loops absorb it."""
    if not expr.tensors and not is_float(expr.dtype):
        return 0.0
    if expr.op == "cast" and expr.dtype == "bfloat16":
        return _ROUNDING
    cost = _COSTS.get(expr.op, 1.0)
    is_longer = expr.dtype == "float64" and POLYNOMIAL <= cost < LIBRARY_CALL
    return cost * _LONGER_SERIES if is_longer else cost


def arithmetic(roots: Iterable[Expr]) -> float:
    return sum(map(op_cost, walk(roots)))


class Sizes:
    """Numbers for extents. Symbolic sizes take the user's values, else an `assumed` one."""

    def __init__(self, given: Mapping[Expr, int] | None = None, assumed: int = 256) -> None:
        self._given, self._assumed = dict(given or {}), assumed

    def of(self, extent: Expr) -> int:
        if not extent.is_const:
            values = {var: const(self._given.get(var, self._assumed)) for var in extent.vars}
            extent = build.substitute(extent, values)
        return max(int(extent.value), 0)

    def points(self, axes: Iterable[Expr]) -> int:
        return math.prod(self.of(axis.extent) for axis in axes if axis.is_axis)

    def elements(self, tensor: Tensor) -> int:
        return math.prod(map(self.of, tensor.shape))

    def bytes(self, tensor: Tensor) -> int:
        return self.elements(tensor) * numpy_dtype(tensor.dtype).itemsize
