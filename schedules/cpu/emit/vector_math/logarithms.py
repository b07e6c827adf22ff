"""Logarithms and powers."""

import functools
import math
from decimal import Decimal

import numpy as np

from adjoint.ir import build
from adjoint.ir.build import call, cast, select
from adjoint.ir.expr import Expr, const
from schedules.cpu.emit.vector_math.exponential import LN2, exp, exp2, ln2_pieces
from schedules.cpu.emit.vector_math.floats import (
    bits_of,
    bitwise,
    flip,
    format_of,
    from_bits,
    libm,
    rarely,
    sign_bit,
    upper_half,
)
from schedules.cpu.emit.vector_math.polynomials import PRECISE, fit, fma, horner, pieces, series

_ROOT_HALF = math.sqrt(0.5)
_LARGEST_SQUARE = 0.0295  # of (m - 1) / (m + 1)
_LARGEST_BY_ROOTS = 2.5
_LARGEST_AMPLIFIED = 64  # y * log(m), beyond which the series' own rounding would show in x^y


def _frexp(x: Expr) -> tuple[Expr, Expr]:
    """(m, e) with x = m * 2^e and sqrt(1/2) <= m < sqrt(2), for a positive finite x."""
    _, fraction, bias = format_of(x)
    tiny = x < 2.0 ** (1 - bias)
    one, root_half, whole = (
        int(np.array(value, x.dtype).view(bits_of(x).dtype))
        for value in (1, _ROOT_HALF, 2.0**fraction)
    )
    shifted = bits_of(select(tiny, x * 2.0**fraction, x)) + (one - root_half)
    mantissa = from_bits(bitwise("bitand", shifted, 2**fraction - 1) + root_half)
    # As the low bits of a float: most CPUs cannot convert a vector of int64.
    biased = from_bits(bitwise("bitor", bitwise("shr", shifted, fraction), whole))
    offset = const(2**fraction + bias, x.dtype)
    return mantissa, biased - select(tiny, offset + fraction, offset)


def _log_tail(f: Decimal) -> Decimal:
    return series(-f, lambda n: n + 3, 30)


def _atanh_tail(s: Decimal) -> Decimal:
    return 2 * series(s, lambda n: 2 * n + 3, 20)


def _with_specials(x: Expr, ordinary: Expr) -> Expr:
    not_positive = select(build.eq(x, 0), const(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, ordinary, x), not_positive)


def log(x: Expr) -> Expr:
    (m, e), (high, low) = _frexp(x), ln2_pieces(x)
    f = m - 1
    if x.dtype == "float32":
        tail = horner(f, [-0.5, *fit(_log_tail, _ROOT_HALF - 1, 2 * _ROOT_HALF - 1, 7)])
        small = fma(f * f, tail, e * low)
    else:  # log(m) = 2 atanh(s), and 2 s = f - s f
        s = f / (m + 1)
        tail = horner(s * s, fit(_atanh_tail, 0.0, _LARGEST_SQUARE, 6))
        small = fma(s, fma(s * s, tail, -f), e * low)
    return _with_specials(x, fma(e, high, f + small))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    lost = select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return log(u) + lost


def _log2_widened(x: Expr) -> Expr:
    """log2 of a float32, to about 1e-11 in float64."""
    m, e = (cast(part, "float64") for part in _frexp(x))
    s, tail = (m - 1) / (m + 1), fit(_atanh_tail, 0.0, _LARGEST_SQUARE, 3)
    ordinary = fma(s, horner(s * s, [coefficient / LN2 for coefficient in (2, *tail)]), e)
    return _with_specials(cast(x, "float64"), ordinary)


def _log_in_two_parts(x: Expr) -> tuple[Expr, Expr]:
    """log of a float64, as its upper half and the rest."""
    (m, e), (high, low) = _frexp(x), ln2_pieces(x)
    f, inverse = m - 1, 1 / (m + 1)
    s_high, f_high = upper_half(f * inverse), upper_half(f)
    s_low = fma(-s_high, f - f_high, fma(-s_high, f_high, fma(s_high, -2, f))) * inverse
    s = s_high + s_low
    tail = horner(s * s, fit(_atanh_tail, 0.0, _LARGEST_SQUARE, 7))
    small = fma(s * (s * s), tail, fma(e, low, s_low + s_low))
    upper = upper_half(fma(e, high, fma(s_high, 2, small)))
    return upper, fma(s_high, 2, fma(e, high, -upper)) + small


def log_to_base(base: int, x: Expr) -> Expr:
    """Exact at the powers of the base."""
    if x.dtype == "float32":
        return cast(_log2_widened(x) * (1 / math.log2(base)), x.dtype)
    (upper, rest), scale = _log_in_two_parts(x), PRECISE.divide(1, PRECISE.ln(base))
    high, low = pieces(scale, 26, 2)
    return _with_specials(x, fma(upper, high, fma(upper, low, rest * float(scale))))


def _magnitude(size: Expr, y: Expr) -> Expr:
    if y.is_const and abs(y.value) <= _LARGEST_BY_ROOTS and (4 * y.value).is_integer():
        return _by_roots(size, y.value)
    if size.dtype == "float32":
        return exp2(_log2_widened(size) * cast(y, "float64"), "float32")
    (upper, rest), y_high = _log_in_two_parts(size), upper_half(y)
    ordinary = exp(y_high * upper, rest=fma(y - y_high, upper, y * rest))
    amplified = call("fabs", y * (_frexp(size)[0] - 1))
    usual = (amplified < _LARGEST_AMPLIFIED) & (size < math.inf) & (call("fabs", y * upper) < 1e4)
    at_zero = select(y > 0, const(0, y.dtype), math.inf)
    return rarely(~usual, libm("pow", size, y), select(build.eq(size, 0), at_zero, ordinary))


def power(x: Expr, y: Expr) -> Expr:
    size = call("fabs", x)
    magnitude = select(build.eq(size, 1), 1, _magnitude(size, y))
    whole = build.eq(call("floor", y), y)
    odd = whole & ~build.eq(call("floor", y * 0.5), y * 0.5)
    signed = select(odd, flip(magnitude, sign_bit(x)), magnitude)
    undefined = ((x < 0) & (x > -math.inf) & ~whole) | (call("isnan", y) & ~build.eq(x, 1))
    return select(build.eq(y, 0), 1, select(undefined, math.nan, signed))


def exp10(x: Expr) -> Expr:
    if x.dtype == "float32":
        return exp2(cast(x, "float64") * math.log2(10), "float32")
    return _magnitude(const(10, x.dtype), x)


def _by_roots(size: Expr, y: float) -> Expr:
    """For a small multiple of a quarter. The factors all lean one way, so none overflows early."""
    whole, quarters = divmod(int(abs(y) * 4), 4)
    root = call("sqrt", size)
    fraction = [const(1, size.dtype), call("sqrt", root), root, root * call("sqrt", root)][quarters]
    factors = [fraction] + [size] * whole
    return functools.reduce(build.mul if y > 0 else build.div, factors, const(1, size.dtype))
