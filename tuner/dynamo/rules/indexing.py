"""Reads and writes at positions that come from data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from adjoint.ir import build, index
from adjoint.ir.build import cast, eq, select
from adjoint.ir.expr import INDEX, TRUE, Expr, const, is_float
from tuner.dynamo.rules.reductions import shared_extreme
from tuner.dynamo.rules.table import Call, rule
from tuner.dynamo.values import Builder, Index, NotTakenError, Shape, Term, Value, changed, wide


def _position(ids: Value, at: Sequence[Expr]) -> Expr:
    return cast(ids[at], INDEX)


def _table(c: Call, x: Value) -> Value:
    """An index is checked against a tensor, which a view or a formula is not."""
    return c.graph.value(c.graph.tensor(x))


@rule("gather")
def _gather(c: Call, x: Value, dim: int, ids: Value, sparse: bool) -> Value:
    if sparse or not x.rank or not ids.rank:
        raise NotTakenError("its gradient is sparse, or it has a 0-d tensor")
    table = _table(c, x)
    return c.graph.map(c.shape, lambda i: table.at(changed(i, x.dim(dim), _position(ids, i))))


@rule("index_select")
def _index_select(c: Call, x: Value, dim: int, ids: Value) -> Value:
    if not x.rank:
        raise NotTakenError("it has a 0-d tensor")
    table, dim = _table(c, x), x.dim(dim)
    return c.graph.map(c.shape, lambda i: table.at(changed(i, dim, _position(ids, [i[dim]]))))


@rule("embedding")
def _embedding(c: Call, x: Value, ids: Value, padding: int, *unusual: bool) -> Value:
    if any(unusual):
        raise NotTakenError("its gradient is sparse, or scaled by frequency")
    table, frozen = _table(c, x), c.graph.stopped(x)

    def element(i: Index) -> Expr:
        at = _position(ids, i[:-1]), i[-1]
        return (
            select(eq(at[0], c.graph.size(padding)), frozen.at(at), table.at(at))
            if padding >= 0
            else table.at(at)
        )

    return c.graph.map(c.shape, element)


class _Picks:
    """x[:, a, b] and its like. The tensors broadcast to one shape, which takes the place of their
    dimensions if those are neighbours, and else comes first."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        self._x, self._ids = x, {d: ids for d, ids in enumerate(indices) if ids}
        if any(ids.dtype in ("bool", "uint8") for ids in self._ids.values()):
            raise NotTakenError("it is indexed by a mask")
        self.dims, rank = list(self._ids), max(ids.rank for ids in self._ids.values())
        columns = zip(
            *((const(1),) * (rank - v.rank) + v.shape for v in self._ids.values()), strict=True
        )
        self.shape = tuple(next((n for n in each if not n.equals(1)), each[0]) for each in columns)
        self._start = self.dims[0] if self.dims[-1] - self.dims[0] < len(self.dims) else 0

    def positions(self, k: Index) -> list[Expr]:
        given = ((_position(ids, k), self._x.shape[d]) for d, ids in self._ids.items())
        return [select(p < 0, p + extent, p) for p, extent in given]

    def source(self, i: Index) -> Index:
        end = self._start + len(self.shape)
        picked, kept = iter(self.positions(i[self._start : end])), iter(i[: self._start] + i[end:])
        return tuple(next(picked if d in self._ids else kept) for d in range(self._x.rank))

    def among_picked(self, i: Index, k: Index) -> Index:
        kept = [p for d, p in enumerate(i) if d not in self._ids]
        return *kept[: self._start], *k, *kept[self._start :]


@rule("index.Tensor _unsafe_index")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    table, picks = _table(c, x), _Picks(x, indices)
    return c.graph.map(c.shape, lambda i: table.at(picks.source(i)))


class _Scatter(NamedTuple):
    """Element i receives `update(i, k)` from each point k of `extents` at which `hits(i, k)`."""

    graph: Builder
    x: Value
    extents: Shape
    update: Term
    hits: Term

    def _reduced(self, kind: str, term: Term) -> Value:
        return self.graph.reduce(kind, self.x.shape, self.extents, term, self.hits)

    def _own(self, i: Index) -> Expr:
        return cast(self.x.at(i), wide(self.x.dtype))

    def overwritten(self) -> Value:
        last = self._reduced("max", lambda _, k: cast(index.row_major(k, self.extents), "int32"))

        def element(i: Index) -> Expr:
            point = index.unravel(cast(last.at(i), INDEX), self.extents) if self.extents else []
            return select(last.at(i) >= 0, self.update(i, tuple(point)), self.x.at(i))

        return self.graph.map(self.x.shape, element)

    def combined(self, mode: str, include_self: bool = True) -> Value:
        dtype = wide(self.x.dtype)
        if dtype == "bool" or (mode != "sum" and not is_float(dtype)):
            raise NotTakenError(f"it scatters {dtype} by {mode}")
        count = self._reduced("sum", lambda *_: const(1, dtype))
        combine = self._extreme(mode[1:], include_self) if mode in ("amax", "amin") else None
        total = self._reduced("prod" if mode == "prod" else "sum", self.update)

        def element(i: Index) -> Expr:
            own, value = self._own(i), total.at(i)
            if combine:
                value = combine.at(i)
            elif include_self:
                value = own * value if mode == "prod" else own + value
            value = value / (count.at(i) + int(include_self)) if mode == "mean" else value
            return value if include_self else select(count.at(i) > 0, value, own)

        return self.graph.map(self.x.shape, element)

    def _extreme(self, kind: str, include_self: bool) -> Value:
        graph, shape = self.graph, self.x.shape
        best, total, count = shared_extreme(
            graph, kind, shape, self.extents, self.update, self.hits
        )
        better = build.maximum if kind == "max" else build.minimum
        result = (
            graph.map(shape, lambda i: better(best.at(i), self._own(i))) if include_self else best
        )

        def mean_of_ties(i: Index) -> Expr:
            own, theirs = self._own(i), best.at(i)
            beats = (lambda a, b: a > b) if kind == "max" else build.lt
            # PyTorch counts the element itself among the ties even where it takes no part.
            ties = count.at(i) + cast(eq(own, theirs), own.dtype)
            if not include_self:
                return total.at(i) / ties
            shared = (total.at(i) + select(eq(own, theirs), own, 0)) / ties
            return select(beats(own, theirs), own, shared)

        return graph.with_gradient_of(result, Value(shape, result.dtype, mean_of_ties))


def _scatter(
    c: Call,
    x: Value,
    dims: Sequence[int],
    extents: Shape,
    places: Callable[[Index, Index], Sequence[Expr]],
    update: Term,
    inside: Term = lambda *_: TRUE,
) -> _Scatter:
    if not x.rank:
        raise NotTakenError("it has a 0-d tensor")
    # To read a position from a table of them checks it.
    rows = [_table(c, Value((x.shape[d],), INDEX, lambda i: i[0])) for d in dims]

    def hits(i: Index, k: Index) -> Expr:
        targets = (table.at((p,)) for table, p in zip(rows, places(i, k), strict=True))
        return build.all_of([inside(i, k), *map(eq, targets, (i[d] for d in dims))])

    return _Scatter(c.graph, x, extents, lambda i, k: cast(update(i, k), x.dtype), hits)


def _elements(c: Call, x: Value, dim: int, ids: Value, source: Any) -> _Scatter:
    dim = x.dim(dim)
    if ids.rank != x.rank or (isinstance(source, Value) and source.rank != x.rank):
        raise NotTakenError("it has a 0-d tensor")

    def update(i: Index, k: Index) -> Expr:
        return (
            source.at(changed(i, dim, *k))
            if isinstance(source, Value)
            else c.graph.number(source, x.dtype)
        )

    def inside(i: Index, k: Index) -> Expr:
        return build.all_of(i[d] < n for d, n in enumerate(ids.shape) if d != dim)

    return _scatter(
        c,
        x,
        [dim],
        ids.shape[dim : dim + 1],
        lambda i, k: [_position(ids, changed(i, dim, *k))],
        update,
        inside,
    )


def _rows(c: Call, x: Value, dim: int, ids: Value, source: Value, scale: Any = 1) -> _Scatter:
    dim = x.dim(dim)

    def update(i: Index, k: Index) -> Expr:
        value = source[changed(i, dim, *k)]
        return value if scale == 1 else value * c.graph.number(scale, value.dtype)

    return _scatter(c, x, [dim], ids.shape or (const(1),), lambda _, k: [_position(ids, k)], update)


@rule("scatter.src scatter.value")
def _scatter_over(c: Call, *args: Any) -> Value:
    return _elements(c, *args).overwritten()


@rule("scatter_add scatter_reduce")
def _scatter_reduce(c: Call, x: Value, dim: int, ids: Value, source: Value, *how: Any) -> Value:
    return _elements(c, x, dim, ids, source).combined(*how or ["sum"])


@rule("index_add")
def _index_add(c: Call, *args: Any) -> Value:
    return _rows(c, *args).combined("sum")


@rule("index_reduce")
def _index_reduce(c: Call, x: Value, dim: int, ids: Value, source: Value, *how: Any) -> Value:
    return _rows(c, x, dim, ids, source).combined(*how)


@rule("index_copy")
def _index_copy(c: Call, *args: Any) -> Value:
    return _rows(c, *args).overwritten()


@rule("index_put")
def _index_put(
    c: Call, x: Value, indices: Sequence[Value | None], values: Value, add: bool
) -> Value:
    picks = _Picks(x, indices)

    def update(i: Index, k: Index) -> Expr:
        return values[(const(0),) * values.rank + picks.among_picked(i, k)]

    scatter = _scatter(c, x, picks.dims, picks.shape, lambda _, k: picks.positions(k), update)
    return scatter.combined("sum") if add else scatter.overwritten()
