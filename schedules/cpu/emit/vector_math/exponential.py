"""exp, and what follows from it directly."""

import math
from decimal import Decimal

from adjoint.ir.build import call, cast, select
from adjoint.ir.expr import Expr
from adjoint.ir.signs import sign_of
from schedules.cpu.emit.vector_math.floats import (
    at_least,
    at_most,
    bits_of,
    bitwise,
    flip,
    format_of,
    from_bits,
    rarely,
    sign_bit,
)
from schedules.cpu.emit.vector_math.polynomials import (
    PI,
    PRECISE,
    degree_for,
    fit,
    fma,
    horner,
    pieces,
    series,
)

LN2 = math.log(2)
_HEADROOM = 64  # doublings, which take a subnormal result's power of two into the normal range
# The least relative error, 9e-8, of any quintic that is exact at 0. An interpolant would need more.
_SINGLE = 1, 0.999999707, 0.499991489, 0.16667637, 0.0418980216, 0.00829029771


def ln2_pieces(x: Expr) -> list[float]:
    return pieces(PRECISE.ln(2), degree_for(x, 9, 32), 2)


def _exp_tail(r: Decimal) -> Decimal:
    return series(r, lambda n: math.factorial(n + 2), 20)


def _series(r: Expr, scale: float = 1.0) -> Expr:
    """scale * exp(r), for |r| <= ln(2) / 2."""
    terms = _SINGLE if r.dtype == "float32" else (1, 1, *fit(_exp_tail, -LN2 / 2, LN2 / 2, 9))
    return horner(r, [scale * coefficient for coefficient in terms])


def _power_of_two(biased: Expr) -> Expr:
    return from_bits(bitwise("shl", biased, format_of(from_bits(biased)).fraction))


def _reduced(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """r = x - n ln(2), and a float whose low bits hold n + offset."""
    (high, low), rounder = ln2_pieces(x), format_of(x).rounder + offset
    rounded = fma(x, 1 / LN2, rounder)
    n = rounded - rounder
    return fma(n, -low, fma(n, -high, x)), rounded


def exp(x: Expr, halvings: int = 0, rest: Expr | None = None) -> Expr:
    """exp(x + rest) / 2^halvings, which overflows only if the result does. `rest` is tiny.

    One power of two cannot span the whole range, so the largest results take a branch.
    """
    bias = format_of(x).bias
    offset = bias + _HEADROOM - halvings
    # At the clamp that power is exactly zero, so -inf masks cause no slow denormals.
    r, rounded = _reduced(at_least(x, -offset * LN2), offset)
    near_one = _series(r if rest is None else r + rest, 2.0**-_HEADROOM)
    usual = near_one * _power_of_two(bits_of(rounded))
    if sign_of(x) < 0:
        return usual
    step = 2.0**_HEADROOM
    large = near_one * step * _power_of_two(bits_of(rounded) - 2 * _HEADROOM) * step
    large = select(x > (bias + 1.4 + halvings) * LN2, math.inf, large)
    return rarely(x > (bias - _HEADROOM - 1) * LN2, large, usual)


def exp2(x: Expr, dtype: str | None = None) -> Expr:
    """The result may have a narrower `dtype` than `x`.

    Two factors of about 2^(n/2) let the product overflow and underflow by itself.
    """
    dtype = dtype or x.dtype
    form = format_of(cast(x, dtype))
    x, rounder = at_most(at_least(x, -2 * form.bias), form.bias + 2), form.rounder + 2 * form.bias
    rounded = cast(x, dtype) + rounder
    n, half = cast(rounded - rounder, x.dtype), bitwise("shr", bits_of(rounded), 1)
    near_one = _series(cast((x - n) * LN2, dtype))
    return near_one * _power_of_two(half) * _power_of_two(bits_of(rounded) - half)


def sigmoid(x: Expr) -> Expr:
    e = exp(-call("fabs", x))
    return select(x >= 0, 1, e) / (1 + e)


def _erf_over_x(s: Decimal) -> Decimal:
    return 2 / PI.sqrt() * series(-s, lambda n: math.factorial(n) * (2 * n + 1), 30 + 4 * int(s))


def _erf_ratio(s: Decimal) -> Decimal:
    return _erf_over_x(s) - 1


def _log_erfc(t: Decimal) -> Decimal:
    return (1 - (t + 1) * _erf_over_x((t + 1) ** 2)).ln()


def erf(x: Expr) -> Expr:
    size, last = call("fabs", x), degree_for(x, 4, 6)  # from which on it rounds to 1
    near = fma(size, horner(x * x, fit(_erf_ratio, 0.0, 1.0, degree_for(x, 6, 11))), size)
    log_erfc = fit(_log_erfc, 0.0, last - 1.0, degree_for(x, 8, 24))
    far = 1 - exp(-call("fabs", horner(at_most(size, last) - 1, log_erfc)))
    return flip(select(size < 1, near, far), sign_bit(x))
