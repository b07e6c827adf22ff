"""Operators that only move elements."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from adjoint.ir import build, index
from adjoint.ir.build import cast, select
from adjoint.ir.expr import Expr, const, is_float
from tuner.dynamo.rerolling import stacked
from tuner.dynamo.rules.table import Call, rule
from tuner.dynamo.values import Element, Index, Shape, Value, changed


def _view(c: Call, x: Value, element: Element) -> Value:
    return Value(c.shape, x.dtype, functools.cache(element))


@rule("alias expand")
def _broadcast(c: Call, x: Value, *_: Any) -> Value:
    return _view(c, x, x.__getitem__)


@rule("detach")
def _detach(c: Call, x: Value) -> Value:
    return c.graph.stopped(x) if is_float(x.dtype) else x


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze")
def reshaped(c: Call, x: Value, *_: Any) -> Value:
    def element(i: Index) -> Expr:
        source = [const(0)] * x.rank
        for old, new in _matching_dims(x.shape, c.shape):
            flat = index.row_major([i[d] for d in new], [c.shape[d] for d in new])
            for d, position in zip(
                old, index.unravel(flat, [x.shape[d] for d in old]), strict=True
            ):
                source[d] = position
        return x.at(tuple(source))

    return _view(c, x, element)


@functools.lru_cache(maxsize=1024)
def _matching_dims(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold as many elements in both shapes."""
    dims = [[d for d, n in enumerate(shape) if not n.equals(1)] for shape in (old, new)]
    before, after = (
        list(itertools.accumulate((shape[d] for d in own), build.mul))
        for shape, own in zip((old, new), dims, strict=True)
    )
    cuts = [
        (n + 1, after.index(size) + 1) for n, size in enumerate(before[:-1]) if size in after[:-1]
    ]
    ends = [(0, 0), *cuts, (len(before), len(after))] if before else []
    return [(dims[0][a:b], dims[1][m:n]) for (a, m), (b, n) in itertools.pairwise(ends)]


@rule("permute")
def _permute(c: Call, x: Value, dims: Sequence[int]) -> Value:
    places = [x.dim(d) for d in dims]
    return _view(c, x, lambda i: x.at(tuple(i[places.index(d)] for d in range(x.rank))))


def _from_the_start(c: Call, position: Any, extent: Expr) -> Expr:
    return c.graph.size(position) + (extent if position < 0 else 0)


@rule("select select_copy")
def _select(c: Call, x: Value, dim: int, position: Any) -> Value:
    dim = x.dim(dim)
    fixed = _from_the_start(c, position, x.shape[dim])
    return _view(c, x, lambda i: x.at((*i[:dim], fixed, *i[dim:])))


@rule("slice")
def _slice(c: Call, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    dim = x.dim(dim)
    first = build.maximum(_from_the_start(c, 0 if start is None else start, x.shape[dim]), 0)
    return _view(c, x, lambda i: x.at(changed(i, dim, first + i[dim] * c.graph.size(step))))


@rule("unfold")
def _unfold(c: Call, x: Value, dim: int, size: int, step: int) -> Value:
    dim = x.dim(dim)
    return _view(c, x, lambda i: x[changed(i[:-1], dim, i[dim] * step + i[-1])])


@rule("diagonal")
def _diagonal(c: Call, x: Value, offset: int, first: int, second: int) -> Value:
    shifts = {x.dim(first): max(-offset, 0), x.dim(second): max(offset, 0)}

    def element(i: Index) -> Expr:
        rest = iter(i)
        return x.at(tuple(i[-1] + shifts[d] if d in shifts else next(rest) for d in range(x.rank)))

    return _view(c, x, element)


@rule("flip")
def _flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    flipped = set(map(x.dim, dims))
    return _view(
        c,
        x,
        lambda i: x.at(tuple(x.shape[d] - 1 - p if d in flipped else p for d, p in enumerate(i))),
    )


@rule("repeat")
def _repeat(c: Call, x: Value, _: Any) -> Value:
    extra = len(c.shape) - x.rank
    return _view(c, x, lambda i: x.at(tuple(map(build.floormod, i[extra:], x.shape))))


@rule("cat")
def _cat(c: Call, parts: Sequence[Value], dim: int) -> Value:
    dim, parts = dim % len(c.shape), [x for x in parts if not any(n.equals(0) for n in x.shape)]
    if whole := stacked(c.graph, parts):
        each = parts[0].shape[dim]
        return _view(
            c, whole, lambda i: whole.at((i[dim] // each, *changed(i, dim, i[dim] % each)))
        )
    starts = [const(0), *itertools.accumulate(x.shape[dim] for x in parts)]

    def element(i: Index, first: int = 0, last: int = len(parts)) -> Expr:
        if last - first == 1:
            return cast(parts[first][changed(i, dim, i[dim] - starts[first])], c.dtype)
        middle = (first + last) // 2
        return select(i[dim] < starts[middle], element(i, first, middle), element(i, middle, last))

    return c.graph.map(c.shape, element)


@rule("stack")
def _stack(c: Call, parts: Sequence[Value], dim: int) -> Value:
    row = c._replace(shape=changed(c.shape, dim % len(c.shape), const(1)))
    return _cat(c, [reshaped(row, part) for part in parts], dim)


def padded(c: Call, x: Value, shape: Shape, before: Sequence[Expr | int], fill: Any) -> Value:
    """`before` is for the last dimensions. A negative amount crops."""
    margins = [0] * (x.rank - len(before)) + list(before)

    def element(i: Index) -> Expr:
        source = tuple(p - margin for p, margin in zip(i, margins, strict=True))
        bounds = (b for p, n in zip(source, x.shape, strict=True) for b in (p >= 0, p < n))
        return select(build.all_of(bounds), x.at(source), c.graph.number(fill, x.dtype))

    return c.graph.map(shape, element)


@rule("constant_pad_nd")
def _pad(c: Call, x: Value, amounts: Sequence[Any], fill: Any) -> Value:
    return padded(c, x, c.shape, [c.graph.size(n) for n in amounts[-2::-2]], fill)


def _edges(c: Call, x: Value, amounts: Sequence[Any], move: Any) -> Value:
    margins = [0] * (x.rank - len(amounts) // 2) + [c.graph.size(n) for n in amounts[-2::-2]]
    dims = list(zip(margins, x.shape, strict=True))
    return _view(
        c, x, lambda i: x.at(tuple(move(p - m, n - 1) for p, (m, n) in zip(i, dims, strict=True)))
    )


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflected(c: Call, x: Value, amounts: Sequence[Any]) -> Value:
    return _edges(
        c, x, amounts, lambda p, last: select(p < 0, -p, select(p > last, last * 2 - p, p))
    )


@rule("replication_pad1d replication_pad2d replication_pad3d")
def _replicated(c: Call, x: Value, amounts: Sequence[Any]) -> Value:
    return _edges(c, x, amounts, lambda p, last: build.minimum(build.maximum(p, 0), last))
