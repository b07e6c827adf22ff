"""Which masks of a sum can go, because an operand reads as zero where they fail."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, const, walk
from schedules.nests.nest import Nest
from schedules.nests.operands import padded_read
from schedules.nests.shortcuts import droppable, without_zero_guard
from schedules.work import Sizes


@dataclass(frozen=True)
class Shortcuts:
    """`nest` may ignore the conditions in `skipped`, and the ends of the axes in it.

    Ignoring one that maps to True adds 0 * x, as does dropping a guard. That changes the sum only
    by making it NaN, so a thread that ends with NaN starts again from `exact`.
    """

    exact: Nest
    nest: Nest
    skipped: dict[Expr, bool]

    @classmethod
    def of(cls, nest: Nest, internal: Collection[Tensor], sizes: Sizes, redo: bool) -> Shortcuts:
        """`internal` tensors are not loaded. Without `redo`, only exact shortcuts are taken."""
        exact = nest = without_zero_padding(nest, internal)
        if redo:
            nest, _ = without_zero_guard(nest, sizes)
        bounds = {
            read: build.conjuncts(build.in_bounds(read))
            for read in nest.reads
            if read.value not in internal
        }
        zeros = {c: [r for r in bounds if c in bounds[r]] for c in build.conjuncts(nest.where)}
        for a in nest.axes:
            zeros[a] = [r for r in bounds if (a, a.extent) in _indices_and_extents(r)]
        needs = droppable(nest, zeros, sizes)
        skipped = {mask: bool(finite) for mask, finite in needs.items() if redo or not finite}
        return cls(exact, nest, skipped)


def _indices_and_extents(read: Expr) -> list[tuple[Expr, Expr]]:
    return list(zip(read.args, read.value.shape, strict=True))


def without_zero_padding(nest: Nest, internal: Collection[Tensor] = ()) -> Nest:
    """A load outside its tensor gives zero anyway."""
    bare = {
        expr: read
        for expr in walk(nest.values)
        if (read := padded_read(expr)) is not None
        and expr.args[2] is const(0, expr.dtype)
        and read.value not in internal
    }
    return nest.substituted(bare, nest.axes) if bare else nest
