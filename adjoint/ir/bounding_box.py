"""Fits a fixed box around a reduction range that moves with the output position or the data."""

from collections.abc import Callable, Sequence

from adjoint.ir import build, index
from adjoint.ir.evaluate import can_tabulate, tabulate
from adjoint.ir.expr import Expr, axis, const, loads

_UNBOUNDED = 2**31 - 2


def box_extent(extent: Expr, values_at: Callable[[Expr], Sequence[Expr]]) -> Expr:
    """The largest value of `extent`, in terms of symbolic sizes only.

    `values_at(k)` gives the reduced values at reduce index k. A range that is read from data
    cannot be longer than a tensor dimension that k walks along.
    """
    axes = [var for var in extent.vars if var.is_axis]
    if not axes and not extent.tensors:
        return build.maximum(extent, 0) if extent.is_const else extent
    if can_tabulate(extent):
        return const(tabulate(extent, axes).max(initial=0))
    bound = index.extreme(extent, upper=True)
    if not (bound.is_const and bound.value >= _UNBOUNDED):
        return bound
    probe = axis("?", _UNBOUNDED)
    for read in loads(values_at(probe)):
        for position, dimension in zip(read.args, read.value.shape, strict=True):
            if index.coefficient(position, probe):
                return build.cast(dimension, extent.dtype)
    raise ValueError(
        f"cannot bound the reduction range {extent!r}: clamp its extent with te.min(extent, limit)"
    )
