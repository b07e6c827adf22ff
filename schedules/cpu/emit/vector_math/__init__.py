"""Float32 transcendentals as branch-free polynomials. TVM would call libm once per lane."""

import functools
import math
from collections.abc import Callable

from adjoint.ir.build import call, cast
from adjoint.ir.expr import Expr
from adjoint.ir.numeric import INTRINSICS
from schedules.cpu.emit.vector_math import circular, exponential, hyperbolic
from schedules.cpu.emit.vector_math.circular import PATCHED as PATCHED
from schedules.cpu.emit.vector_math.polynomials import flip, sign_bit

_INSTRUCTIONS = {"sqrt", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan"}
LIBRARY = frozenset(INTRINSICS.keys() - _INSTRUCTIONS)
"""What is left to libm if `expand` has nothing for it."""

_FLOAT32: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "log": exponential.log,
    "log1p": exponential.log1p,
    "log2": lambda x: cast(exponential.log2_wide(x), "float32"),
    "log10": lambda x: cast(exponential.log2_wide(x) * math.log10(2), "float32"),
    "pow": exponential.power,
    "erf": exponential.erf,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "sin": functools.partial(circular.sine, "sin", 0),
    "cos": functools.partial(circular.sine, "cos", 1),
    "tan": lambda x: circular.sine("sin", 0, x) / circular.sine("cos", 1, x),
    "asin": circular.asin,
    "acos": circular.acos,
    "atan": circular.atan,
    "atan2": circular.atan2,
    "hypot": circular.hypot,
    "copysign": lambda x, y: flip(call("fabs", x), sign_bit(y)),
}
_ANY_PRECISION: dict[str, Callable[..., Expr]] = {
    "sigmoid": exponential.sigmoid,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "exp2": functools.partial(exponential.power_of, 2),
    "exp10": functools.partial(exponential.power_of, 10),
    "ldexp": lambda x, n: x * exponential.power_of(2, cast(n, x.dtype)),
}


def expand(expr: Expr) -> Expr | None:
    rules = _FLOAT32 if expr.dtype == "float32" and expr.op in _FLOAT32 else _ANY_PRECISION
    return rules[expr.op](*expr.args) if expr.op in rules else None
