"""exp and log, and what follows from them directly."""

import math
from typing import Any

import numpy as np

from adjoint.ir import build
from adjoint.ir.build import call, cast, select
from adjoint.ir.expr import Expr, const
from adjoint.ir.numeric import INTRINSICS
from schedules.cpu.emit.vector_math.polynomials import (
    bits_of,
    bitwise,
    clamp,
    fit,
    flip,
    fma,
    from_bits,
    horner,
    sign_bit,
)

_LN2, _LN2_HIGH = math.log(2), 0.693359375  # few enough bits that n * high is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _exp_tail(r: Any) -> Any:
    return sum(r**n / math.factorial(n + 2) for n in range(16))


def _scaled_exp(r: Expr, rounded: Expr) -> Expr:
    """exp(r) * 2^n for |r| <= ln(2) / 2, where the low bits of `rounded` hold n + 254.

    Two factors of about 2^(n/2) let the product overflow and underflow by itself.
    """
    series = horner(r, [1, 1, *fit(_exp_tail, -_LN2 / 2, _LN2 / 2, 4)])
    half = bitwise("shr", bits_of(rounded), 1)
    first, second = (
        from_bits(bitwise("shl", part, 23)) for part in (half, bits_of(rounded) - half)
    )
    return series * first * second


def exp(x: Expr, halvings: int = 0) -> Expr:
    """exp(x) / 2^halvings, which overflows only if the result does."""
    # At the lower clamp both factors are exactly zero, so -inf masks cause no slow denormals.
    x = clamp(x, (halvings - 254) * _LN2, 89 + halvings)
    rounded = fma(x, 1 / _LN2, _ROUNDER + 254 - halvings)
    n = rounded - (_ROUNDER + 254 - halvings)
    return _scaled_exp(fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x)), rounded)


def _exp2(x: Expr) -> Expr:
    """For a float32 or float64 `x`; the result is float32."""
    x = clamp(x, -254, 129)
    rounded = cast(x, "float32") + (_ROUNDER + 254)
    n = cast(rounded - (_ROUNDER + 254), x.dtype)
    return _scaled_exp(cast((x - n) * _LN2, "float32"), rounded)


def _frexp(x: Expr) -> tuple[Expr, Expr]:
    """(m, e) with x = m * 2^e and sqrt(1/2) <= m < sqrt(2), for a positive finite x."""
    tiny = x < float(np.finfo("float32").smallest_normal)
    root_half = int(np.float32(math.sqrt(0.5)).view("uint32"))
    shifted = bits_of(select(tiny, x * 2**23, x)) - root_half
    exponent = bitwise("shr", call("reinterpret", shifted, dtype="int32"), 23)
    mantissa = from_bits(bitwise("bitand", shifted, 2**23 - 1) + root_half)
    return mantissa, cast(exponent, "float32") - select(tiny, const(23, "float32"), 0)


def _log_tail(f: Any) -> Any:
    return sum((-f) ** n / (n + 3) for n in range(60))


def _log_specials(x: Expr, ordinary: Expr) -> Expr:
    not_positive = select(build.eq(x, 0), const(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, ordinary, x), not_positive)


def log(x: Expr) -> Expr:
    m, e = _frexp(x)
    f = m - 1
    tail = horner(f, [-0.5, *fit(_log_tail, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 7)])
    small = fma(f * f, tail, e * (_LN2 - _LN2_HIGH))
    return _log_specials(x, fma(e, _LN2_HIGH, f + small))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    lost = select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return log(u) + lost


def _atanh_ratio(s: Any) -> Any:
    return sum(2 * s**n / (2 * n + 1) for n in range(20)) / _LN2


def log2_wide(x: Expr) -> Expr:
    """log2 of a float32, to about 1e-11 in float64."""
    m, e = (cast(part, "float64") for part in _frexp(x))
    s = (m - 1) / (m + 1)
    ordinary = fma(s, horner(s * s, fit(_atanh_ratio, 0.0, 0.0295, 4)), e)
    return _log_specials(cast(x, "float64"), ordinary)


def power(x: Expr, y: Expr) -> Expr:
    size = call("fabs", x)
    magnitude = select(build.eq(size, 1), 1, _exp2(log2_wide(size) * cast(y, "float64")))
    whole = build.eq(call("floor", y), y)
    odd = whole & ~build.eq(call("floor", y * 0.5), y * 0.5)
    signed = select(odd, flip(magnitude, sign_bit(x)), magnitude)
    undefined = ((x < 0) & (x > -math.inf) & ~whole) | (call("isnan", y) & ~build.eq(x, 1))
    return select(build.eq(y, 0), 1, select(undefined, math.nan, signed))


def sigmoid(x: Expr) -> Expr:
    negative = -call("fabs", x)
    e = exp(negative) if x.dtype == "float32" else call("exp", negative)
    return select(x >= 0, 1, e) / (1 + e)


def power_of(base: float, x: Expr) -> Expr:
    if x.dtype != "float32":
        return call("pow", const(base, x.dtype), x)
    return _exp2(x) if base == 2 else _exp2(cast(x, "float64") * math.log2(base))


def _erf_ratio(s: Any) -> Any:
    return INTRINSICS["erf"](np.sqrt(s)) / np.sqrt(s) - 1


def _log_erfc(t: Any) -> Any:
    return np.log(np.vectorize(math.erfc)(t + 1))


def erf(x: Expr) -> Expr:
    size = call("fabs", x)
    near = fma(size, horner(x * x, fit(_erf_ratio, 0.0, 1.0, 6)), size)
    far = 1 - exp(horner(select(size > 4, 4, size) - 1, fit(_log_erfc, 0.0, 3.0, 8)))
    return flip(select(size < 1, near, far), sign_bit(x))
