"""The bits of float32 and float64."""

from typing import NamedTuple

from adjoint.ir.build import call, select
from adjoint.ir.expr import Expr, Operand, const, node

RARELY = "rarely"
"""A select whose first choice is computed only for a vector in which some lane needs it."""
LIBM = "libm_"
"""Before a function's name: the C library computes it, lane by lane."""
FUSED = "fused"
"""a * b + c with one rounding, even on a CPU that has no instruction for it."""


class Format(NamedTuple):
    width: int
    fraction: int  # bits
    bias: int  # of the exponent

    @property
    def rounder(self) -> float:
        """Adding it leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.fraction


def format_of(x: Expr) -> Format:
    return Format(32, 23, 127) if x.dtype == "float32" else Format(64, 52, 1023)


def bits_of(x: Expr) -> Expr:
    return call("reinterpret", x, dtype=x.dtype.replace("float", "uint"))


def from_bits(bits: Expr) -> Expr:
    return call("reinterpret", bits, dtype=bits.dtype.replace("uint", "float"))


def bitwise(op: str, a: Expr, b: Operand) -> Expr:
    return call(op, a, b if isinstance(b, Expr) else const(b, a.dtype))


def at_least(x: Expr, low: float) -> Expr:
    """Written so that NaN passes through."""
    return select(x < low, low, x)


def at_most(x: Expr, high: float) -> Expr:
    return select(x > high, high, x)


def sign_bit(x: Expr) -> Expr:
    return bitwise("bitand", bits_of(x), 2 ** (format_of(x).width - 1))


def flip(x: Expr, sign: Expr) -> Expr:
    return from_bits(bitwise("bitxor", bits_of(x), sign))


def upper_half(x: Expr) -> Expr:
    """The first 26 bits of a float64. The product of two of these is exact."""
    return from_bits(bitwise("bitand", bits_of(x), 2**64 - 2**27))


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    return node(RARELY, (condition, rare, usual), usual.dtype)


def libm(name: str, *operands: Expr) -> Expr:
    return node(LIBM + name, operands, operands[0].dtype)
