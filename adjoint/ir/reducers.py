"""Commutative reducers, and the well-known ones by structure."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.ir import build, ranking
from adjoint.ir.expr import Expr, const, dtype_range, is_float, scalar


@dataclass(frozen=True)
class Reducer:
    """`results` combine two states, written in the variables of `operands`."""

    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(value.dtype for value in self.identity)

    @functools.cached_property
    def kind(self) -> str:
        """sum, prod, max, min, argmax or argmin (see `first_extreme`), largest or smallest (see
        `first_k`), or custom."""
        if len(self.results) == 1:
            known = {kind: simple(kind, self.dtypes[0]) for kind in COMBINE}
        elif len(self.results) == 2 and is_float(self.dtypes[0]) and not is_float(self.dtypes[1]):
            known = {f"arg{kind}": first_extreme(kind, *self.dtypes) for kind in ("max", "min")}
        else:
            known = {}
        k = len(self.results) // 2
        if k and self.dtypes == (self.dtypes[0],) * k + (ranking.POSITION,) * k:
            known |= {kind: first_k(k, kind == "largest", self.dtypes[0]) for kind in RANKINGS}
        return next((kind for kind, reducer in known.items() if reducer == self), "custom")

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        if self.kind in RANKINGS and right[1] is self.identity[1]:  # a single point
            entries, (new, *_) = map(ranking.entries_of, (left, right))
            return ranking.state_of(ranking.inserted(entries, new, self.kind == "largest"))
        lhs, rhs = operands(self.dtypes)
        bindings = dict(zip((*lhs, *rhs), (*left, *right), strict=True))
        return build.substitute_all(self.results, bindings)


def operands(dtypes: Sequence[str]) -> tuple[list[Expr], list[Expr]]:
    """The variables that stand for a reducer's left and right states."""
    left = [scalar(f"x{n}", dtype) for n, dtype in enumerate(dtypes)]
    return left, [scalar(f"y{n}", dtype) for n, dtype in enumerate(dtypes)]


RANKINGS = ("largest", "smallest")
COMBINE = {"sum": build.add, "prod": build.mul, "max": build.maximum, "min": build.minimum}


@functools.cache
def simple(kind: str, dtype: str) -> Reducer:
    """The sum, prod, max or min of one value."""
    (x,), (y,) = operands([dtype])
    lowest, highest = (-math.inf, math.inf) if is_float(dtype) else dtype_range(dtype)
    identity = {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]
    return Reducer((COMBINE[kind](x, y),), (const(identity, dtype),))


@functools.cache
def first_extreme(kind: str, dtype: str, position_dtype: str = "int32") -> Reducer:
    """The max or min of (value, position) pairs; NaN wins, and ties go to the lowest position.

    The tie-break is part of the combiner, so the result does not depend on the loop order.
    """
    (x, x_at), (y, y_at) = operands([dtype, position_dtype])
    x_nan, y_nan = build.call("isnan", x), build.call("isnan", y)
    earlier = build.le(build.cast(x_at, "int64"), build.cast(y_at, "int64"))
    better = y < x if kind == "max" else x < y
    keep = better | (earlier & (build.eq(x, y) | x_nan)) | (x_nan & ~y_nan)
    results = build.select(keep, x, y), build.select(keep, x_at, y_at)
    nowhere = const(dtype_range(position_dtype)[1], position_dtype)
    return Reducer(results, (simple(kind, dtype).identity[0], nowhere))


@functools.cache
def first_k(k: int, largest: bool, dtype: str) -> Reducer:
    """See `adjoint.ir.ranking`. A point is its own entry, followed by empty ones."""
    identity = ranking.state_of([ranking.nothing(largest, dtype)] * k)
    left, right = map(ranking.entries_of, operands([value.dtype for value in identity]))
    return Reducer(tuple(ranking.state_of(ranking.merged(left, right, largest))), tuple(identity))
