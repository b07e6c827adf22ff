"""Sines, and angles and lengths in the plane."""

import math
from decimal import Decimal

from adjoint.ir import build
from adjoint.ir.build import call, select
from adjoint.ir.expr import Expr, const
from schedules.cpu.emit.vector_math.floats import (
    FUSED,
    bits_of,
    bitwise,
    flip,
    format_of,
    libm,
    rarely,
    sign_bit,
)
from schedules.cpu.emit.vector_math.polynomials import (
    PI,
    degree_for,
    fit,
    fma,
    horner,
    pieces,
    series,
)

_LARGEST_REDUCED_ANGLE = 2.0**20
_LARGEST_REST = 0.53 * math.pi  # the count of half turns may be rounded the wrong way


def _sin_tail(s: Decimal) -> Decimal:
    return -series(-s, lambda n: math.factorial(2 * n + 3), 20)


def sine(name: str, quarter_turns: int, x: Expr) -> Expr:
    """sin(|x| + quarter_turns * pi / 2), reduced to about |r| <= pi / 2."""
    form, size = format_of(x), call("fabs", x)
    turns = fma(size, 1 / math.pi, 0.5) if quarter_turns else size * (1 / math.pi)
    rounded = turns + form.rounder
    n, r = rounded - form.rounder - quarter_turns / 2, size
    for piece in pieces(PI, form.fraction + 1, 3):
        r = call(FUSED, n, const(-piece, x.dtype), r)
    tail = horner(r * r, fit(_sin_tail, 0.0, _LARGEST_REST**2, degree_for(x, 4, 8)))
    sign = bitwise("shl", bits_of(rounded), form.width - 1)
    fast = flip(
        fma(r * (r * r), tail, r), sign if quarter_turns else bitwise("bitxor", sign, sign_bit(x))
    )
    return rarely(size > _LARGEST_REDUCED_ANGLE, libm(name, x), fast)


def _atan_tail(s: Decimal) -> Decimal:
    """Through half the angle, whose series converges quickly."""
    halving = 1 + (1 + s).sqrt()
    return (2 / halving * series(-s / halving**2, lambda n: 2 * n + 1) - 1) / s


def _first_quadrant(y: Expr, x: Expr) -> Expr:
    steep = y > x
    slope = select(steep, x, y) / select(steep, y, x)
    # 0 / 0 and inf / inf are directions too.
    t = select(build.eq(x, y), select(x > 0, const(1, x.dtype), 0), slope)
    angle = fma(t * (t * t), horner(t * t, fit(_atan_tail, 0.0, 1.0, degree_for(t, 8, 20))), t)
    return select(steep, math.pi / 2 - angle, angle)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = _first_quadrant(call("fabs", y), call("fabs", x))
    leftwards = ~build.eq(sign_bit(x), 0)
    return flip(select(leftwards, math.pi - angle, angle), sign_bit(y))


def atan(x: Expr) -> Expr:
    return flip(_first_quadrant(call("fabs", x), const(1, x.dtype)), sign_bit(x))


def _other_side(x: Expr) -> Expr:
    return call("sqrt", (1 - x) * (1 + x))


def asin(x: Expr) -> Expr:
    return flip(_first_quadrant(call("fabs", x), _other_side(x)), sign_bit(x))


def acos(x: Expr) -> Expr:
    return atan2(_other_side(x), x)


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of two where a square would leave the range."""
    a, b, edge = call("fabs", x), call("fabs", y), 2.0 ** (format_of(x).bias // 2 - 8)
    larger, step = select(a > b, a, b), const(2.0 ** (format_of(x).bias * 3 // 4), x.dtype)
    scale, back = (
        select(larger > edge, down, select(larger < 1 / edge, 1 / down, 1))
        for down in (1 / step, step)
    )
    length = call("sqrt", fma(a * scale, a * scale, (b * scale) * (b * scale))) * back
    return select(build.eq(a, math.inf) | build.eq(b, math.inf), math.inf, length)
