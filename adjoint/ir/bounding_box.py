"""Fits a fixed box around a reduction range that moves with the output position or the data.

x[k] for i <= k < i + 3              ->   x[i + k] for k < 3
x[k] for off[i] <= k < off[i + 1]    ->   x[k] for k < len(x), where off[i] <= k < off[i + 1]
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from adjoint.ir import build, index
from adjoint.ir.evaluate import can_tabulate, tabulate
from adjoint.ir.expr import FALSE, Expr, Tensor, axis, const, loads

_UNBOUNDED = 2**31 - 2
_PROBE = axis("?", _UNBOUNDED)


class Box(NamedTuple):
    """The range lies in [origin, origin + extent), unless it `overruns` what it walks."""

    origin: Expr
    extent: Expr
    walked: Tensor | None = None
    overruns: Expr = FALSE


class Overrun(NamedTuple):
    """At a point of `axes` where `condition` holds, a range of `result` leaves `walked`."""

    axes: tuple[Expr, ...]
    condition: Expr
    result: Tensor
    walked: Tensor


def box_around(start: Expr, extent: Expr, values_at: Callable[[Expr], Sequence[Expr]]) -> Box:
    """`values_at(k)` gives the reduced values at reduce index k."""
    axes = [var for var in extent.vars if var.is_axis]
    if not axes and not extent.tensors:
        return Box(start, build.maximum(extent, 0) if extent.is_const else extent)
    if can_tabulate(extent):
        return Box(start, const(tabulate(extent, axes).max(initial=0)))
    bound = index.extreme(extent, upper=True)
    if not (bound.is_const and bound.value >= _UNBOUNDED):
        return Box(start, bound)
    values, stop = values_at(_PROBE), start + extent
    for read in _unguarded_reads(values):
        if _PROBE in read.args:
            length = read.value.shape[read.args.index(_PROBE)]
            outside = (start < stop) & ((start < 0) | (stop > length))
            return Box(const(0), length, read.value, outside)
    for read in loads(values):
        for position, length in zip(read.args, read.value.shape, strict=True):
            if index.coefficient(position, _PROBE):
                return Box(start, length, read.value, extent > length)
    raise ValueError(
        f"cannot bound the reduction range {extent!r}: clamp its extent with te.min(extent, limit)"
    )


def _unguarded_reads(values: Sequence[Expr]) -> Iterator[Expr]:
    pending, seen = list(reversed(values)), set()
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            yield from [expr] if expr.op == "load" else []
            guards = expr.op in ("select", "and", "or") and _PROBE in expr.args[0].vars
            pending += reversed(expr.args[:1] if guards else expr.args)
