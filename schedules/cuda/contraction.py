"""Recognises a sum of products of float16 operands as a batch of matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, axis
from schedules.cuda.masks import without_zero_padding
from schedules.nests.nest import Nest, element_count
from schedules.nests.shortcuts import without_zero_guard
from schedules.work import Sizes

BATCH, ROW, COLUMN, DEPTH = range(4)

_SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Contraction:
    """result[batch, row, column] = sum over depth of left[batch, row, depth] * right[...].

    Each of the four axes joins several of the nest's, so a convolution needs no copy of its input.
    """

    axes: tuple[Expr, ...]
    nest: Nest  # over those axes, with every mask and guard
    operands: tuple[Expr, Expr]
    masks: tuple[Expr, Expr]  # each operand counts as zero where its mask fails
    adds_zeros: bool  # so that 0 * inf may make a result NaN

    @staticmethod
    def of(nest: Nest, sizes: Sizes) -> Contraction | None:
        write, *siblings = nest.writes
        if siblings or write.cover or write.reducer is None or write.reducer.kind != "sum":
            return None
        exact = without_zero_padding(nest)
        bare, _ = without_zero_guard(exact, sizes)
        match bare.values:
            case (Expr("mul", (Expr("cast", (left,)), Expr("cast", (right,)))) as product,):
                halves = all(x.op == "load" and x.dtype == "float16" for x in (left, right))
                if not halves or product.dtype != "float32":
                    return None
            case _:
                return None
        # Columns are what the result stores side by side.
        if write.index and write.index[-1].vars & (left.vars - right.vars):
            left, right = right, left
        kept = [a for a in nest.axes if a in write.owned]
        groups = [
            [a for a in kept if (a in left.vars) == (a in right.vars)],
            [a for a in kept if a in left.vars and a not in right.vars],
            [a for a in kept if a in right.vars and a not in left.vars],
            list(nest.reduced(write)),
        ]
        if min(map(sizes.points, groups[ROW:])) < _SHORTEST_SIDE:
            return None
        conditions = build.conjuncts(nest.where)
        on_left = [c for c in conditions if c.vars.isdisjoint(groups[COLUMN])]
        on_right = [c for c in conditions if c.vars.isdisjoint(groups[ROW])]
        if {*on_left, *on_right} != set(conditions):
            return None
        axes = tuple(
            axis(name, element_count([a.extent for a in group]))
            for name, group in zip(("batch", "row", "column", "depth"), groups, strict=True)
        )
        parts: dict[Expr, Expr] = {}
        for whole, group in zip(axes, groups, strict=True):
            parts.update(zip(group, index.unravel(whole, [a.extent for a in group]), strict=True))
        masks = build.all_of(on_left), build.all_of(on_right)
        left, right, on_a, on_b = build.substitute_all([left, right, *masks], parts)
        adds_zeros = bare is not exact or set(on_left) != set(on_right)
        return Contraction(
            axes, exact.substituted(parts, axes), (left, right), (on_a, on_b), adds_zeros
        )
