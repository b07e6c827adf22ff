"""What the functions are built from: fitted polynomials, and the bits of floats."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from adjoint.ir.build import call, select
from adjoint.ir.expr import Expr, Operand, const


@functools.cache
def fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> Sequence[float]:
    """Coefficients, lowest first, of the nearly best polynomial: the Chebyshev interpolant."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    b, c = (x if isinstance(x, Expr) else const(x, a.dtype) for x in (b, c))
    return call("fma", a, b, c)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def bits_of(x: Expr) -> Expr:
    return call("reinterpret", x, dtype=x.dtype.replace("float", "uint"))


def from_bits(bits: Expr) -> Expr:
    return call("reinterpret", bits, dtype=bits.dtype.replace("uint", "float"))


def bitwise(op: str, a: Expr, b: Operand) -> Expr:
    return call(op, a, b if isinstance(b, Expr) else const(b, a.dtype))


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Written so that NaN passes through."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def sign_bit(x: Expr) -> Expr:
    return bitwise("bitand", bits_of(x), 2**31)


def flip(x: Expr, sign: Expr) -> Expr:
    return from_bits(bitwise("bitxor", bits_of(x), sign))
