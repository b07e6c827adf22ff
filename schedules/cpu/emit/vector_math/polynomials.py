"""Polynomials that stand in for smooth functions. They are fitted in 60 decimal digits."""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal

from adjoint.ir.build import call
from adjoint.ir.expr import Expr, Operand, const

Smooth = Callable[[Decimal], Decimal]

PRECISE = decimal.Context(prec=60)
PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")


def series(x: Decimal, divisor: Callable[[int], int], terms: int = 40) -> Decimal:
    """The sum of x^n / divisor(n)."""
    return sum((x**n / divisor(n) for n in range(1, terms)), Decimal(1) / divisor(0))


@functools.cache
def fit(function: Smooth, low: float, high: float, degree: int) -> Sequence[float]:
    """Coefficients, lowest first, of the nearly best polynomial: the Chebyshev interpolant."""
    angles = (math.pi * (n + 0.5) / (degree + 1) for n in range(degree + 1))
    nodes = [Decimal((high + low + (high - low) * math.cos(angle)) / 2) for angle in angles]
    with decimal.localcontext(PRECISE):
        differences = list(map(function, nodes))
        for gap in range(1, degree + 1):
            for n in range(degree, gap - 1, -1):
                differences[n] = (differences[n] - differences[n - 1]) / (nodes[n] - nodes[n - gap])
        total: list[Decimal] = []
        for node, difference in zip(nodes[::-1], differences[::-1], strict=True):
            pairs = zip([difference, *total], [*total, Decimal(0)], strict=True)
            total = [shifted - node * own for shifted, own in pairs]
    return list(map(float, total))


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """With one rounding or two, as suits the CPU."""
    b, c = (x if isinstance(x, Expr) else const(x, a.dtype) for x in (b, c))
    return call("fma", a, b, c)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def degree_for(x: Expr, single: int, double: int) -> int:
    return single if x.dtype == "float32" else double


def pieces(number: Decimal, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are rounded to so many `bits`."""
    parts = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(number)
        parts.append(math.ldexp(round(mantissa * 2**bits), exponent - bits))
        number = PRECISE.subtract(number, Decimal(parts[-1]))
    return [*parts, float(number)]
