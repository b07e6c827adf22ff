"""A load or a store as plain numbers: how it moves through memory along each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, const, numpy_dtype, walk
from schedules.cuda.limits import vector_width
from schedules.work import Sizes


@dataclass(frozen=True)
class Dimension:
    """One index. Axes go by their number in the kernel."""

    extent: int
    offset: int
    terms: tuple[tuple[int, int], ...]  # (axis, coefficient)
    others: tuple[tuple[Expr, int, tuple[int, ...]], ...]  # (atom, coefficient, its axes)
    slopes: tuple[tuple[int, int], ...]  # as `terms`, with a guess for the axes of the others

    def reach(self, counts: Sequence[int]) -> int:
        """The distinct values that it takes over neighbouring points, `counts` along each axis."""
        points = span = 1
        for a, slope in self.slopes:
            points *= counts[a]
            span += abs(slope) * (counts[a] - 1)
        return min(points, span)


class Access:
    def __init__(self, expr: Expr, axes: Sequence[Expr], sizes: Sizes) -> None:
        self.expr, self.view = expr, _rejoined(expr)
        self.tensor: Tensor = expr.value
        self.itemsize, self.width = numpy_dtype(expr.dtype).itemsize, vector_width(expr.dtype)
        self.bytes = sizes.bytes(self.tensor)
        self.may_overrun = build.in_bounds(expr) is not TRUE
        shape = self.view.value.shape
        self.dims = [
            _dimension(position, max(sizes.of(extent), 1), axes)
            for position, extent in zip(self.view.args, shape, strict=True)
        ]
        self.axes = tuple(n for n, a in enumerate(axes) if a in expr.vars)
        by_data = {a for d in self.dims for atom, _, on in d.others if atom.tensors for a in on}
        self.looked_up = tuple(sorted(by_data))
        """The axes along which an index is read from data."""
        strides = [0] * len(axes)
        for n, dim in enumerate(self.dims):
            position, row = self.view.args[n], math.prod(d.extent for d in self.dims[n + 1 :])
            for a, slope in dim.slopes:
                divided = dim.others and not position.tensors
                strides[a] += row * (_first_step(position, axes[a], sizes) if divided else slope)
        self.strides = tuple(stride or int(a in self.axes) for a, stride in enumerate(strides))
        known = bool(shape) and shape[-1].is_const and not self.dims[-1].others
        self.aligned = math.gcd(self.dims[-1].extent, self.width) if known else 1
        """The elements in the widest vector that divides every row."""

    def elements(self, counts: Sequence[int]) -> int:
        by_dims = by_axes = 1
        for dim in self.dims:
            by_dims *= dim.reach(counts)
        for a in self.axes:
            by_axes *= counts[a]
        return min(by_dims, by_axes)

    def contiguous(self, counts: Sequence[int]) -> int:
        """The elements that lie side by side in a tile."""
        length = 1
        for dim in reversed(self.dims):
            if dim.extent > 1 and not any(abs(c) == 1 and counts[a] > 1 for a, c in dim.slopes):
                break
            reach = min(dim.reach(counts), dim.extent)
            length *= reach
            if reach < dim.extent:
                break
        return length


def _dimension(position: Expr, extent: int, axes: Sequence[Expr]) -> Dimension:
    atoms, offset = index.terms(position)
    terms = tuple((axes.index(atom), c) for atom, c in atoms.items() if atom.is_axis)
    others = tuple(
        (atom, c, tuple(n for n, a in enumerate(axes) if a in atom.vars))
        for atom, c in atoms.items()
        if not atom.is_axis
    )
    # An index that is read from data lands far from its neighbour's.
    guesses = {a: extent // 3 | 1 if atom.tensors else c for atom, c, on in others for a in on}
    return Dimension(extent, offset, terms, others, tuple((guesses | dict(terms)).items()))


def _first_step(position: Expr, along: Expr, sizes: Sizes) -> int:
    """How far an index moves at the start of an axis, which is typical of i // n and i % n."""
    start = {var: const(0 if var.is_axis else sizes.of(var)) for var in position.vars}
    moved = build.substitute(position, start | {along: const(1)})
    step = moved - build.substitute(position, start)
    return int(step.value) if step.is_const else 1


def _rejoined(access: Expr) -> Expr:
    """x[i // n, i % n] as a load from a view of x with the one index i, and without unit rows."""
    indices: list[Expr] = []
    shape: list[Expr] = []
    for position, extent in zip(access.args, access.value.shape, strict=True):
        if position.equals(0) and extent.equals(1):
            continue
        if indices and _is_remainder(position, extent):
            joined = indices[-1] * extent + position
            if _divisions(joined) < _divisions(indices[-1]) + _divisions(position):
                indices[-1], shape[-1] = joined, shape[-1] * extent
                continue
        indices.append(position)
        shape.append(extent)
    return Tensor(access.value.name, tuple(shape), access.dtype)[tuple(indices)]


def _is_remainder(position: Expr, extent: Expr) -> bool:
    return extent.is_const and position.lo >= 0 and position.hi < extent.value


def _divisions(position: Expr) -> int:
    return sum(e.op in ("floordiv", "floormod") for e in walk([position]))
