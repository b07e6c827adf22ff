"""A reduction whose range along one axis is read from data."""

from dataclasses import dataclass

from adjoint.ir.expr import Expr
from schedules.nests.masks import bounded_axes, density, masks_in
from schedules.nests.nest import Nest, Write
from schedules.work import Sizes

_ATOMIC_SUMS = ("float32", "float64", "int32", "uint32", "int64", "uint64")
_DENSEST = 0.1  # fuller nests run faster in tiles


@dataclass(frozen=True)
class Ragged:
    nest: Nest
    along: Expr
    bounds: tuple[Expr, ...]  # the masks that bound that axis

    @staticmethod
    def of(nest: Nest, sizes: Sizes) -> "Ragged | None":
        masks = [mask for mask in masks_in(nest.where) if mask.tensors]
        if not masks or not all(write.reducer for write in nest.writes):
            return None
        along = max(bounded_axes(masks[0]), key=lambda a: a.hi)
        bounds = tuple(mask for mask in masks if along in bounded_axes(mask))
        is_clamped = along.hi < sizes.points(v for m in bounds for v in m.vars - {along}) // 16
        return (
            Ragged(nest, along, bounds)
            if is_clamped or density(bounds, sizes) <= _DENSEST
            else None
        )

    @property
    def rows(self) -> frozenset[Expr]:
        return frozenset(v for bound in self.bounds for v in bound.vars if v.is_axis) - {self.along}

    def gathers(self, write: Write) -> bool:
        """Whether one thread can finish each result in a register."""
        return not write.cover and self.rows <= write.owned and self.along not in write.owned

    def spread(self, write: Write) -> list[Expr]:
        """The axes that threads share out, the fastest last."""
        free = write.indexed | self.rows if has_atomic_form(write) else write.owned
        return [a for a in self.nest.axes if a in free and a is not self.along]


def has_atomic_form(write: Write) -> bool:
    reducer = write.reducer
    return reducer is not None and reducer.kind == "sum" and reducer.dtypes[0] in _ATOMIC_SUMS
