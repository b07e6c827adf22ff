"""Transcendentals as branch-free polynomials. TVM would call libm once per lane."""

import functools
from collections.abc import Callable

from adjoint.ir.build import call, cast
from adjoint.ir.expr import Expr
from adjoint.ir.numeric import INTRINSICS
from schedules.cpu.emit.vector_math import circular, exponential, hyperbolic, logarithms
from schedules.cpu.emit.vector_math.floats import FUSED as FUSED
from schedules.cpu.emit.vector_math.floats import LIBM as LIBM
from schedules.cpu.emit.vector_math.floats import RARELY as RARELY
from schedules.cpu.emit.vector_math.floats import flip, sign_bit

_INSTRUCTIONS = {"sqrt", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan"}
LIBRARY = frozenset(INTRINSICS.keys() - _INSTRUCTIONS)
"""What is left to libm if `expand` has nothing for it."""

_RULES: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "exp10": logarithms.exp10,
    "ldexp": lambda x, n: x * exponential.exp2(cast(n, x.dtype)),
    "sigmoid": exponential.sigmoid,
    "erf": exponential.erf,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "log2": functools.partial(logarithms.log_to_base, 2),
    "log10": functools.partial(logarithms.log_to_base, 10),
    "pow": logarithms.power,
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
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "copysign": lambda x, y: flip(call("fabs", x), sign_bit(y)),
}


def expand(expr: Expr) -> Expr | None:
    return _RULES[expr.op](*expr.args) if expr.op in _RULES else None
