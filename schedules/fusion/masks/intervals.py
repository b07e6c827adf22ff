"""Interval arithmetic whose ends are expressions, so that a kernel can work them out.

If a value may be NaN, so is one of its ends.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import Expr, const

_BY_CORNERS = (
    *("add", "sub", "neg", "mul", "max", "min", "cast", "exp", "exp2", "log", "log2", "log10"),
    *("log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "atan", "asinh", "sinh", "floor", "ceil"),
)


class Interval(NamedTuple):
    low: Expr
    high: Expr

    @staticmethod
    def around(values: Iterable[Expr]) -> "Interval":
        distinct = list(dict.fromkeys(values))
        return Interval(*(functools.reduce(f, distinct) for f in (build.minimum, build.maximum)))

    @staticmethod
    def unknown(dtype: str) -> "Interval":
        return Interval(*[const(math.nan, dtype)] * 2)

    def is_only(self, value: Expr) -> Expr:
        return build.eq(self.low, value) & build.eq(self.high, value)


def applied(operation: Expr, operands: Sequence[Interval]) -> Interval:
    """The values of a float operation, given those of its operands."""
    corners = (build.rebuild(operation, corner) for corner in itertools.product(*operands))
    dtype, last = operation.dtype, operands[-1]
    match operation.op:
        case op if op in _BY_CORNERS:
            return Interval.around(corners)
        case "div":
            clear_of_zero = (last.low > 0) | (last.high < 0)
            return Interval.around(build.select(clear_of_zero, c, math.nan) for c in corners)
        case "fabs":
            return Interval.around([*corners, const(0, dtype)])
        case "sin" | "cos":
            return Interval.around(end * 0 + sign for end in last for sign in (-1, 1))
    return Interval.unknown(dtype)
