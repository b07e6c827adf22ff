"""Reductions, running totals and top-k."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import topi

import adjoint
from adjoint.ir import build, index
from adjoint.ir.build import cast, eq, select
from adjoint.ir.expr import FALSE, INDEX, Expr, const, is_float
from adjoint.ir.scan import axes_over
from tuner.dynamo.rules.table import RULES, Call, rule
from tuner.dynamo.rules.views import reshaped
from tuner.dynamo.values import Builder, Index, NotTakenError, Shape, Term, Value, wide

Dims = int | Sequence[int] | None
_LARGEST_K = 32  # beyond which top-k is a sort


class _Along:
    """A tensor as rows, for a reduction over some of its dimensions."""

    def __init__(self, c: Call, x: Value, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self._c, self._x = c, x
        self._dims = [d for d in range(x.rank) if d in map(x.dim, listed)]
        self.shape = tuple(n for d, n in enumerate(x.shape) if d not in self._dims)
        self.extents = tuple(x.shape[d] for d in self._dims)
        self.count = math.prod(self.extents, start=const(1))

    def term(self, i: Index, k: Index) -> Expr:
        kept, reduced = iter(i), iter(k)
        value = self._x.at(
            tuple(next(reduced if d in self._dims else kept) for d in range(self._x.rank))
        )
        return cast(value, "int32") if value.dtype == "bool" else value

    def position(self, i: Index, k: Index) -> Expr:
        return index.row_major(k, self.extents)

    def reduce(self, kind: str, term: Term | None = None) -> Value:
        return self._c.graph.reduce(kind, self.shape, self.extents, term or self.term)

    def total(self, kind: str, dtype: str) -> Value:
        return self.reduce(kind, lambda i, k: cast(cast(self.term(i, k), dtype), _countable(dtype)))

    def first(self, kind: str) -> Value:
        graph = self._c.graph
        return graph.first_extreme(kind, self.shape, self.extents, self.term, self.position)[1]

    def over(self, total: Value, divisor: Expr) -> Value:
        return self._c.graph.map(self.shape, lambda i: total.at(i) / cast(divisor, total.dtype))

    def result(self, value: Value) -> Value:
        """With the reduced dimensions kept, if the call keeps them."""
        return reshaped(self._c, value)


def _countable(dtype: str) -> str:
    return INDEX if dtype == "bool" else dtype


def _total(kind: str, c: Call, x: Value, dims: Any = None, *_: Any) -> Value:
    rows = _Along(c, x, dims if isinstance(dims, int | Sequence) else None)
    return rows.result(rows.total(kind, c.dtype))


@rule("mean")
def _mean(c: Call, x: Value, dims: Any = None, *_: Any) -> Value:
    rows = _Along(c, x, dims if isinstance(dims, Sequence) else None)
    return rows.result(rows.over(rows.total("sum", wide(c.dtype)), rows.count))


@rule("var_mean.correction")
def _var_mean(c: Call, x: Value, dims: Dims, correction: Any, _: bool) -> tuple[Value, Value]:
    """In two passes, which keeps the digits of data that is far from zero."""
    rows, dtype = _Along(c, x, dims), wide(c.dtype)
    mean = rows.over(rows.total("sum", dtype), rows.count)

    def square(i: Index, k: Index) -> Expr:
        deviation = cast(rows.term(i, k), dtype) - mean.at(i)
        return deviation * deviation

    lost = c.graph.number(1 if correction is None else correction, dtype)
    variance = rows.over(
        rows.reduce("sum", square), build.maximum(cast(rows.count, dtype) - lost, 0)
    )
    return rows.result(variance), rows.result(mean)


def shared_extreme(
    graph: Builder, kind: str, shape: Shape, extents: Shape, term: Term, where: Term | None = None
) -> tuple[Value, Value, Value]:
    """The max or min, and the sum and the count of the terms that tie for it.

    Where a term that is computed again may round differently, one tie is known by its position.
    """

    def position(i: Index, k: Index) -> Expr:
        return index.row_major(k, extents)

    extreme = best = graph.reduce(kind, shape, extents, term, where)
    first = None
    if not graph.repeats_exactly(term(axes_over(shape), axes_over(extents))):
        best, first = graph.first_extreme(kind, shape, extents, term, position, where)

    def tied(value: Term) -> Term:
        def masked(i: Index, k: Index) -> Expr:
            equal = eq(cast(term(i, k), best.dtype), best.at(i))
            placed = eq(cast(first.at(i), INDEX), position(i, k)) if first else FALSE
            return select(equal | placed, value(i, k), 0)

        return masked

    terms = term, lambda i, k: const(1, best.dtype)
    total, count = (graph.reduce("sum", shape, extents, tied(each), where) for each in terms)
    return extreme, total, count


def _extreme(kind: str, c: Call, x: Value, dims: Dims = None, *_: Any) -> Value:
    rows = _Along(c, x, dims)
    if not is_float(x.dtype):
        return rows.result(rows.reduce(kind))
    best, total, count = shared_extreme(c.graph, kind, rows.shape, rows.extents, rows.term)
    mean = Value(rows.shape, best.dtype, lambda i: total.at(i) / count.at(i))
    return rows.result(c.graph.with_gradient_of(best, mean))


def _extreme_and_place(kind: str, c: Call, x: Value, dim: int, _: bool) -> tuple[Value, Value]:
    rows = _Along(c, x, dim)
    return rows.result(rows.reduce(kind)), _place(kind, c, x, dim)


def _place(kind: str, c: Call, x: Value, dim: int | None, *_: Any) -> Value:
    rows = _Along(c, x if is_float(x.dtype) else _ranked(c, x), dim)
    return rows.result(rows.first(kind))


def _ranked(c: Call, x: Value) -> Value:
    if x.dtype == INDEX:
        raise NotTakenError("it ranks 64-bit integers")
    return c.graph.cast(x, "float64")


def _truth(kind: str, c: Call, x: Value, dims: Dims = None, *_: Any) -> Value:
    if dims == []:
        return c.graph.cast(x, "bool")
    rows = _Along(c, c.graph.cast(x, "bool"), dims)
    return rows.result(rows.reduce(kind))


for _kind in "max", "min":
    rule(f"a{_kind} {_kind}.default")(functools.partial(_extreme, _kind))
    RULES[f"{_kind}.dim"] = functools.partial(_extreme_and_place, _kind)
    RULES[f"arg{_kind}"] = functools.partial(_place, _kind)
RULES.update({kind: functools.partial(_total, kind) for kind in ("sum", "prod")})
RULES.update({"any": functools.partial(_truth, "max"), "all": functools.partial(_truth, "min")})


def _running(function: Callable[..., Any], c: Call, x: Value, dim: int, *_: Any) -> Value:
    if not x.rank:
        return x
    return c.graph.value(function(c.graph.tensor(c.graph.cast(x, c.dtype)), x.dim(dim)))


RULES["cumsum"] = functools.partial(_running, topi.cumsum)
RULES["cumprod"] = functools.partial(_running, topi.cumprod)
RULES["logcumsumexp"] = functools.partial(_running, adjoint.logcumsumexp)


@rule("topk")
def _topk(c: Call, x: Value, k: Any, dim: int, largest: bool, _: bool) -> list[Value]:
    if not x.rank or not is_float(x.dtype) or not isinstance(k, int) or k > _LARGEST_K:
        raise NotTakenError(f"we take only the top {_LARGEST_K} of rows of floats")
    data = c.graph.tensor(c.graph.cast(x, wide(x.dtype)))
    return list(map(c.graph.value, topi.topk(data, k, x.dim(dim), "both", not largest, "int32")))
