"""A load or a store as plain numbers: how it moves through memory along each axis."""

import operator
from collections.abc import Callable, Mapping, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, const, numpy_dtype
from schedules.nests.nest import offset
from schedules.work import Sizes

SCATTERED = 1_000_003
"""The stride that stands for an index read from data."""


class Access:
    """Axes go by name, and strides are in elements."""

    def __init__(self, expr: Expr, axes: Sequence[Expr], sizes: Sizes) -> None:
        self.expr, self.itemsize = expr, numpy_dtype(expr.dtype).itemsize
        self.tensor: Tensor = expr.value
        flat = offset(expr)
        exact = {a: index.coefficient(flat, a) for a in axes if a in flat.vars}
        self.strides = {
            a.name: _typical_stride(flat, a, sizes) if stride is None else stride
            for a, stride in exact.items()
        }
        self.irregular = frozenset(a.name for a, stride in exact.items() if stride is None)
        """The axes along which the stride is only typical."""
        self.masked = frozenset(a.name for a in axes if a in build.in_bounds(expr).vars)
        """The axes along which it may leave the tensor."""
        self.contiguous = {a for a, stride in self.strides.items() if stride == 1} - self.irregular
        names = list(self.strides)
        self.along: Callable[[Mapping[str, int]], tuple[int, ...]] = (
            operator.itemgetter(*names) if names[1:] else lambda of: tuple([of[a] for a in names])
        )
        """Picks the numbers of the axes that move it."""

    def is_contiguous(self, name: str | None) -> bool:
        return name in self.contiguous


def _typical_stride(flat: Expr, along: Expr, sizes: Sizes) -> int:
    """How far it moves at the start of an axis, which is typical of i // n and i % n."""
    moving = index.linear((a, c) for a, c in index.terms(flat)[0].items() if along in a.vars)
    if moving.tensors:
        return SCATTERED
    fixed = {v: const(0 if v.is_axis else sizes.of(v)) for v in moving.vars}
    first, second = (build.substitute(moving, fixed | {along: const(n)}).value for n in (0, 1))
    return int(second - first) or 1
