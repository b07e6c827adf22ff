"""The shallow contractions with large results, which a chain recomputes tile by tile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from adjoint.ir import build, reducers
from adjoint.ir.expr import Expr, Tensor, axis
from adjoint.ir.scan import axes_over
from adjoint.ir.stage import Stage
from schedules.cuda.tensor.chain import SIDE, Product, joined
from schedules.cuda.tensor.factors import ONE, Sides, factors_of, sides_of, unguarded
from schedules.cuda.tensor.operands import is_exact, masked
from schedules.cuda.tensor.planning.precision import Halves, Precision
from schedules.work import Sizes

DEEPEST = 256
_SHALLOWEST = 8
_LEAST_GROWTH = 2  # of the plane over its two operands
_SHORTEST_SIDE = 64
_LEAST_DISTANCE = 2.0**-12  # of the squared lengths. Below it, their difference has too few bits


@dataclass(frozen=True)
class Plane:
    """`stage` sums over one axis. `axes` are its row and its column, either way round."""

    stage: Stage
    sides: Sides
    axes: tuple[Expr, Expr]
    rounding: Precision | None
    lengths: tuple[Stage, ...] = ()  # of each side's vectors, if it sums squared differences
    is_guarded: bool = False

    @staticmethod
    def of(stage: Stage, halves: Halves, sizes: Sizes) -> Plane | None:
        if not stage.reducer or stage.reducer.kind != "sum":
            return None
        if stage.where.vars.intersection(stage.reduce_axes):
            return None
        depth, parts = joined(SIDE, stage.reduce_axes)
        if not depth.extent.is_const or not _SHALLOWEST <= depth.extent.value <= DEEPEST:
            return None
        term = build.substitute(stage.values[0], parts)
        difference = _squared_difference(term)
        sides = sides_of(build.mul(*difference) if difference else term, stage.axes, [depth])
        if not sides:
            return None
        row, column = (max(own, key=lambda a: sizes.of(a.extent)) for own in sides.own)
        rows, columns = sizes.of(row.extent), sizes.of(column.extent)
        is_large = rows * columns >= _LEAST_GROWTH * (rows + columns) * depth.extent.value
        rounding = halves.rounding(stage.outputs[0], (sides.left, sides.right))
        if (
            not is_large
            or min(rows, columns) < _SHORTEST_SIDE
            or not (rounding or halves.in_pieces)
        ):
            return None
        if difference and not (rounding and all(is_exact(x, rounding.dtype) for x in difference)):
            return None
        lengths = tuple(_squared_length(x, depth) for x in (sides.left, sides.right) if difference)
        single = Stage(
            stage.outputs,
            stage.axes,
            (build.select(stage.where, term, 0),),
            (depth,),
            stage.reducer,
            stage.where,
        )
        return Plane(single, sides, (row, column), rounding, lengths, unguarded(term) is not term)

    def ends_of(self, read: Expr) -> tuple[Expr, Expr]:
        """The row and the column of a read."""
        row, column = (read.args[self.stage.axes.index(a)] for a in self.axes)
        return row, column

    def product(self, read: Expr, tile: Expr) -> Product:
        """For a read at a chain's axes."""
        point, sides, (depth,) = self._point(read), self.sides, self.stage.reduce_axes
        if self.ends_of(read)[0] is not tile.args[0]:
            sides = sides.swapped()
        value = tile * build.substitute(sides.scale, point)
        if self.lengths:
            own = (_axes_of(x, depth) for x in (self.sides.left, self.sides.right))
            a, b = (
                s.outputs[0][tuple(point[x] for x in at)]
                for s, at in zip(self.lengths, own, strict=True)
            )
            distance = a + b - tile * 2
            value = build.select((a + b) * _LEAST_DISTANCE <= distance, distance, math.nan)
        value = masked(value, build.substitute(self.stage.where, point))
        exprs = build.substitute_all([self.stage.values[0], sides.left, sides.right], point)
        term, left, right = exprs
        return Product(tile, depth, term, left, right, value, bool(self.lengths) or self.is_guarded)

    def picked(self, read: Expr) -> tuple[Stage, Expr]:
        """A stage for only the elements that a read picks, and the read of that."""
        (depth,) = self.stage.reduce_axes
        used, summed = _axes_of(read, depth), axis("k0", depth.extent)
        axes = axes_over([a.extent for a in used])
        term = build.substitute(self.stage.values[0], {**self._point(read), depth: summed})
        term = build.substitute(term, dict(zip(used, axes, strict=True)))
        tensor = Tensor("picked", tuple(a.extent for a in used), read.dtype)
        return Stage((tensor,), axes, (term,), (summed,), self.stage.reducer), tensor[tuple(used)]

    def _point(self, read: Expr) -> Mapping[Expr, Expr]:
        return dict(zip(self.stage.axes, read.args, strict=True))


def _squared_difference(term: Expr) -> tuple[Expr, ...]:
    match factors_of(term) if term.dtype == ONE.dtype else []:
        case [Expr("sub", operands) as first, second] if first is second:
            return operands
        case [Expr("pow", (Expr("sub", operands), power))] if power.equals(2):
            return operands
    return ()


def _axes_of(expr: Expr, depth: Expr) -> list[Expr]:
    return sorted((a for a in expr.vars if a.is_axis and a is not depth), key=lambda a: a.name)


def _squared_length(operand: Expr, depth: Expr) -> Stage:
    used = _axes_of(operand, depth)
    axes, summed = axes_over([a.extent for a in used]), axis("k0", depth.extent)
    value = build.substitute(operand, dict(zip((*used, depth), (*axes, summed), strict=True)))
    tensor = Tensor("length", tuple(a.extent for a in used), "float32")
    return Stage((tensor,), axes, (value * value,), (summed,), reducers.simple("sum", "float32"))
