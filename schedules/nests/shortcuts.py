"""When a sum can drop a mask, because an operand reads as zero where the mask fails.

    sum(x[i + k] * w[k] for k where i + k < n)  ->  sum(x_padded[i + k] * w[k] for k)

That adds terms 0 * w, so w must be finite. A CPU checks this first. A GPU thread instead adds up
its terms again, masked, if its sum ends as NaN.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from adjoint.ir.expr import Expr, const
from schedules.nests.nest import Nest
from schedules.nests.operands import Operand, operands_of
from schedules.work import Sizes

_LEAST_REUSE_TO_CHECK = 8


def droppable(
    nest: Nest, zeros: Mapping[Expr, Collection[Expr]], sizes: Sizes, widened: bool = False
) -> dict[Expr, list[Operand]]:
    """{mask: what must be finite without it}. `zeros` are the reads that vanish with each mask."""
    needs = {
        m: _must_be_finite(nest, nest.values, reads, sizes, widened)
        for m, reads in zeros.items()
        if reads
    }
    return {mask: operands for mask, operands in needs.items() if operands is not None}


def _must_be_finite(
    nest: Nest, values: Sequence[Expr], zeros: Collection[Expr], sizes: Sizes, widened: bool
) -> list[Operand] | None:
    """The operands that have to be finite for `values` to vanish wherever `zeros` do.

    None if the values need not vanish, or if checking would cost too much of the nest's time.
    """
    if any(write.reducer is None or write.reducer.kind != "sum" for write in nest.writes):
        return None
    cofactors = [_cofactors(value, zeros) for value in values]
    known = {operand.expr: operand for operand in operands_of(nest, widened)}
    others = dict.fromkeys(factor for factors in cofactors for factor in factors or ())
    if None in cofactors or not others.keys() <= known.keys() or (others and len(nest.writes) > 1):
        return None
    checked = [known[expr] for expr in others]
    affordable = sizes.points(nest.axes) // _LEAST_REUSE_TO_CHECK
    return checked if all(operand.elements(sizes) <= affordable for operand in checked) else None


def _cofactors(value: Expr, zeros: Collection[Expr], depth: int = 8) -> list[Expr] | None:
    """What the `zeros` are multiplied by in `value`, or None if it is not such a product."""
    if value in zeros or value.equals(0):
        return []
    match value if depth else None:
        case Expr("neg", (a,)):
            return _cofactors(a, zeros, depth - 1)
        case Expr("div", (a, b)) if b.is_const and abs(b.value) > 0:
            return _cofactors(a, zeros, depth - 1)
        case Expr("add" | "sub" | "select", args):
            left, right = (_cofactors(arg, zeros, depth - 1) for arg in args[-2:])
            return None if left is None or right is None else left + right
        case Expr("mul", args):
            parts = [_cofactors(arg, zeros, depth - 1) for arg in args]
            if parts != [None, None]:
                factors = [
                    f for a, p in zip(args, parts, strict=True) for f in ([a] if p is None else p)
                ]
                return [f for f in factors if not (f.is_const and math.isfinite(f.value))]
    return None


def without_zero_guard(
    nest: Nest, sizes: Sizes, widened: bool = False
) -> tuple[Nest, list[Operand]]:
    """sum(0 if g == 0 else g * x)  ->  sum(g * x), which is the same if the listed x are finite."""
    match nest.values:
        case (Expr("select", (Expr("eq", (g, zero)), nothing, value)),):
            if zero is nothing is const(0, value.dtype):
                bare = replace(nest, writes=(replace(nest.writes[0], values=(value,)),))
                checked = _must_be_finite(bare, [value], [g], sizes, widened)
                if checked is not None:
                    return bare, checked
    return nest, []
