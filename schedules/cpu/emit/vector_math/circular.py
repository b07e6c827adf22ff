"""Sines, and angles and lengths in the plane."""

import math
from typing import Any

import numpy as np

from adjoint.ir import build
from adjoint.ir.build import call, cast, select
from adjoint.ir.expr import Expr, const, node
from schedules.cpu.emit.vector_math.polynomials import (
    bits_of,
    bitwise,
    fit,
    flip,
    fma,
    horner,
    sign_bit,
)

PATCHED = "patched_"
"""patched_f(rare, fast, x) is `fast`, except that lanes where `rare` holds call libm's f(x)."""

_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_PI_HIGH = math.floor(math.pi * 2**24) / 2**24
_PI_LOW = (math.pi - _PI_HIGH) + math.sin(math.pi)
_LARGEST_REDUCED_ANGLE = 2.0**22


def _sin_tail(s: Any) -> Any:
    return sum(-((-s) ** n) / math.factorial(2 * n + 3) for n in range(14))


def sine(name: str, quarter_turns: int, x: Expr) -> Expr:
    """sin(x + quarter_turns * pi / 2), reduced in float64 to |r| <= pi / 2."""
    wide = cast(x, "float64")
    rounded = wide * (1 / math.pi) + quarter_turns / 2 + _ROUNDER
    half_turns = rounded - _ROUNDER
    n = half_turns - quarter_turns / 2
    r = cast(fma(n, -_PI_LOW, fma(n, -_PI_HIGH, wide)), "float32")
    sine = r * horner(r * r, [1, *fit(_sin_tail, 0.0, (math.pi / 2) ** 2, 4)])
    fast = flip(sine, bitwise("shl", cast(bits_of(rounded), "uint32"), 31))
    return node(PATCHED + name, (call("fabs", x) > _LARGEST_REDUCED_ANGLE, fast, x), x.dtype)


def _atan_tail(s: Any) -> Any:
    return (np.arctan(np.sqrt(s)) / np.sqrt(s) - 1) / s


def _first_quadrant(y: Expr, x: Expr) -> Expr:
    steep = y > x
    slope = select(steep, x, y) / select(steep, y, x)
    # 0 / 0 and inf / inf are directions too.
    t = select(build.eq(x, y), select(x > 0, const(1, x.dtype), 0), slope)
    angle = fma(t * (t * t), horner(t * t, fit(_atan_tail, 0.0, 1.0, 8)), t)
    return select(steep, math.pi / 2 - angle, angle)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = _first_quadrant(call("fabs", y), call("fabs", x))
    leftwards = call("reinterpret", x, dtype="int32") < 0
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
    a, b = cast(x, "float64"), cast(y, "float64")
    infinite = build.eq(call("fabs", x), math.inf) | build.eq(call("fabs", y), math.inf)
    return select(infinite, math.inf, cast(call("sqrt", fma(a, a, b * b)), "float32"))
