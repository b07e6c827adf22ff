"""Which operands can be copied into shared memory as they are, 16 bytes at a time."""

import functools
from typing import NamedTuple

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, axis, loads
from schedules.nests.nest import offset

CHUNK = 8
"""The elements in 16 bytes."""


class Copy(NamedTuple):
    """An operand that is `read` where `mask` holds, and zero elsewhere."""

    read: Expr
    mask: Expr


def as_copy(operand: Expr) -> Copy | None:
    match operand:
        case Expr("load"):
            return Copy(operand, build.in_bounds(operand))
        case Expr("cast", (inner,)) if operand.dtype == "float32":
            return as_copy(inner)
        case Expr("select", (mask, inner, zero)) if zero.equals(0) and (copy := as_copy(inner)):
            return Copy(copy.read, mask & copy.mask)
    return None


def is_exact(operand: Expr, dtype: str) -> bool:
    """Whether a 16-bit type holds all its values."""
    match operand:
        case Expr("cast", (inner,)) if operand.dtype == "float32":
            return inner.dtype in (dtype, "bool", "int8", "uint8")
        case Expr("select", (_, a, b)):
            return is_exact(a, dtype) and is_exact(b, dtype)
    return operand.equals(0)


def rounded(value: Expr, dtype: str) -> Expr:
    return value if is_exact(value, dtype) else build.cast(build.cast(value, dtype), "float32")


@functools.lru_cache(maxsize=1024)
def runs_along(operand: Expr, along: Expr, dtype: str) -> bool:
    """Whether each whole chunk along an axis is one aligned piece of memory, under one mask."""
    copy = as_copy(operand)
    if not copy or copy.read.dtype != dtype or along not in copy.read.vars:
        return False
    chunk, lane = axis("chunk", (along.extent + (CHUNK - 1)) // CHUNK), axis("within", CHUNK)
    place, mask = build.substitute_all(
        [offset(copy.read), copy.mask], {along: chunk * CHUNK + lane}
    )
    start = place - lane
    return lane not in start.vars | mask.vars and (start % CHUNK).equals(0)


def inner_axis(operand: Expr, axes: tuple[Expr, Expr]) -> Expr:
    """Of two axes, the one along which the operand's reads take the shortest steps."""

    def step(along: Expr) -> int:
        origin = {a: index.linear([], 0) for a in operand.vars if a.is_axis}
        places = (offset(read) for read in loads([operand]) if along in read.vars)
        steps = (
            build.substitute(place, origin | {along: origin[along] + 1})
            - build.substitute(place, origin)
            for place in places
        )
        return min((abs(s.value) for s in steps if s.is_const and s.value), default=2**31)

    return min(axes, key=step)


def masked(operand: Expr, mask: Expr) -> Expr:
    return operand if mask is TRUE else build.select(mask, operand, 0)
