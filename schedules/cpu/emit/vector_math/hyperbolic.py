"""The hyperbolic functions and their inverses."""

import math
from decimal import Decimal

from adjoint.ir.build import call, select
from adjoint.ir.expr import Expr, const
from schedules.cpu.emit.vector_math.exponential import exp
from schedules.cpu.emit.vector_math.floats import flip, format_of, sign_bit
from schedules.cpu.emit.vector_math.logarithms import log1p
from schedules.cpu.emit.vector_math.polynomials import degree_for, fit, fma, horner, series


def _sinh_tail(s: Decimal) -> Decimal:
    return series(s, lambda n: math.factorial(2 * n + 3), 20)


def sinh(x: Expr) -> Expr:
    size = call("fabs", x)
    near = fma(size * (x * x), horner(x * x, fit(_sinh_tail, 0.0, 1.0, degree_for(x, 3, 7))), size)
    half = exp(size, halvings=1)
    return flip(select(size < 1, near, half - 0.25 / half), sign_bit(x))


def cosh(x: Expr) -> Expr:
    half = exp(call("fabs", x), halvings=1)
    return half + 0.25 / half


def _tanh_tail(s: Decimal) -> Decimal:
    return ((1 - 2 / ((2 * s.sqrt()).exp() + 1)) / s.sqrt() - 1) / s


def tanh(x: Expr) -> Expr:
    size, tail = call("fabs", x), fit(_tanh_tail, 0.0, 0.625**2, degree_for(x, 4, 11))
    near, e = fma(size * (x * x), horner(x * x, tail), size), exp(size * -2)
    return flip(select(size < 0.625, near, (1 - e) / (1 + e)), sign_bit(x))


def _log_of_sum(x: Expr, sum_less_one: Expr) -> Expr:
    """log(x + r), for a root r that tends to x."""
    huge = x > 2.0 ** (format_of(x).fraction + 3)
    return log1p(select(huge, x, sum_less_one)) + select(huge, const(math.log(2), x.dtype), 0)


def asinh(x: Expr) -> Expr:
    size = call("fabs", x)
    sum_less_one = fma(size, size / (1 + call("sqrt", fma(x, x, 1))), size)
    return flip(_log_of_sum(size, sum_less_one), sign_bit(x))


def acosh(x: Expr) -> Expr:
    t = x - 1
    return select(x < 1, math.nan, _log_of_sum(x, t + call("sqrt", fma(t, t, t + t))))


def atanh(x: Expr) -> Expr:
    size = call("fabs", x)
    return flip(log1p((size + size) / (1 - size)) * 0.5, sign_bit(x))
