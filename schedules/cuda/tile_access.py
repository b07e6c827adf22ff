"""What a tile of points touches of a tensor, dimension by dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, walk
from schedules.cuda.gpu import vector_width
from schedules.nests.access import Access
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


class TileAccess:
    def __init__(self, expr: Expr, axes: Sequence[Expr], sizes: Sizes) -> None:
        access, self.width = Access(expr, axes, sizes), vector_width(expr.dtype)
        self.expr, self.tensor, self.itemsize = expr, access.tensor, access.itemsize
        self.view = _rejoined(expr)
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
        strides = [access.strides.get(a.name, int(a in expr.vars)) for a in axes]
        for a in self.looked_up:  # these move by whole rows, which keeps them aligned
            strides[a] = sum(
                dict(dim.slopes).get(a, 0) * math.prod(d.extent for d in self.dims[n + 1 :])
                for n, dim in enumerate(self.dims)
            )
        self.strides = tuple(strides)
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
