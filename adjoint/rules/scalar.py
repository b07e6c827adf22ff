"""The derivative of each scalar operation.

A rule takes the incoming gradient g, the operation's result y and its operands, and gives the
gradient of one operand. `None` stands for an operand that gets no gradient.
"""

import math
from collections.abc import Callable

from adjoint.ir import build
from adjoint.ir.build import call, eq, select
from adjoint.ir.expr import Expr, const

Rule = Callable[..., Expr]


def _divided(g: Expr, y: Expr, divisor: Expr) -> Expr:
    """g / divisor; a divisor that many elements share costs one division between them."""
    return g * (1 / divisor) if divisor.vars < y.vars else g / divisor


def _with_sign_of(x: Expr, g: Expr) -> Expr:
    return select(x < 0, -g, g)


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.equals(0) or exponent.equals(1):
        return base if exponent.equals(1) else const(1, base.dtype)
    return base * base if exponent.equals(2) else call("pow", base, exponent)


def _pow_base(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    if b.equals(0):
        return const(0, g.dtype)
    return g * select(eq(b, 0) & eq(a, 0), 0, b * _power(a, b - 1))


def _pow_exponent(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    return g * select(eq(a, 0) & (b >= 0), 0, y * call("log", a))


def _fmod_divisor(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    """The quotient comes from the remainder: trunc(a / b) is off by one where a / b rounds up."""
    return -g * call("round", (a - call("fmod", a, b)) / b)


def _over_squared_norm(x: Expr, a: Expr, b: Expr) -> Expr:
    """x / (a^2 + b^2), scaled so that the squares neither overflow nor vanish."""
    scale = build.maximum(call("fabs", a), call("fabs", b))
    a, b = a / scale, b / scale
    return x / scale / (a * a + b * b) / scale


RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "neg": (lambda g, y, x: -g,),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: _divided(g, y, b), lambda g, y, a, b: -_divided(g, y, b) * y),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "exp10": (lambda g, y, x: g * y * math.log(10),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / x * (1 / math.log(2)),),
    "log10": (lambda g, y, x: g / x * (1 / math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sqrt": (lambda g, y, x: g * (0.5 / y),),
    "rsqrt": (lambda g, y, x: g * (y * y * y * -0.5),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "erf": (lambda g, y, x: g * (call("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
    "sin": (lambda g, y, x: g * call("cos", x),),
    "cos": (lambda g, y, x: -g * call("sin", x),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "asin": (lambda g, y, x: g * call("rsqrt", (1 - x) * (x + 1)),),
    "acos": (lambda g, y, x: -g * call("rsqrt", (1 - x) * (x + 1)),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "atan2": (
        lambda g, y, a, b: g * _over_squared_norm(b, a, b),
        lambda g, y, a, b: -g * _over_squared_norm(a, a, b),
    ),
    "sinh": (lambda g, y, x: g * call("cosh", x),),
    "cosh": (lambda g, y, x: g * call("sinh", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g / call("cosh", y),),
    "acosh": (lambda g, y, x: g * call("rsqrt", x - 1) * call("rsqrt", x + 1),),
    "atanh": (lambda g, y, x: g / ((1 - x) * (x + 1)),),
    "pow": (_pow_base, _pow_exponent),
    "hypot": (
        lambda g, y, a, b: g * select(eq(y, 0), 0, a / y),
        lambda g, y, a, b: g * select(eq(y, 0), 0, b / y),
    ),
    "ldexp": (
        lambda g, y, x, n: g * call("exp2", n),
        lambda g, y, x, n: g * y * math.log(2),
    ),
    "copysign": (
        lambda g, y, a, b: _with_sign_of(a, g) * call("copysign", const(1, g.dtype), b),
        None,
    ),
    "nextafter": (lambda g, y, a, b: g, None),
    "fabs": (lambda g, y, x: _with_sign_of(x, g),),
    "fmod": (lambda g, y, a, b: g, _fmod_divisor),
    "floor": (None,),
    "ceil": (None,),
    "trunc": (None,),
    "round": (None,),
    "nearbyint": (None,),
}


def first_operand_wins(extreme: Expr) -> Expr:
    """Where a float max or min passes its gradient to its first operand.

    A tie goes to the first operand of max and the second of min. Against a constant, on either
    side, that must come out as the derivative from the right.
    """
    a, b = extreme.args
    if not a.tensors:
        return ~(b >= a) if extreme.op == "max" else ~(b < a)
    return a >= b if extreme.op == "max" else a < b
