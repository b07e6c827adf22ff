"""Splits a sum of products into two sums where that saves multiplications."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, is_float, walk
from adjoint.ir.stage import Nodes, Stage, equations_in, expanded
from schedules.fusion.simplify import operands_of_chain
from schedules.work import Sizes

_LEAST_POINTS = 2**16
_LEAST_SHRINKAGE = 8


class _Split(NamedTuple):
    """The `inner` factors are summed first, over `summed`, which the `outer` ones ignore."""

    inner: list[Expr]
    outer: list[Expr]
    summed: list[Expr]

    def identity(self) -> tuple[object, dict[Expr, Expr]]:
        """What equal inner sums have in common, and the names that its axes have there."""
        ordered = sorted(self.inner, key=lambda factor: sorted(t.name for t in factor.tensors))
        axes = [expr for expr in walk(ordered) if expr.is_axis]
        names = {a: axis(f"{a in self.summed}{n}", a.extent) for n, a in enumerate(axes)}
        return tuple(build.substitute_all(ordered, names)), names


def factor_sums(graph: Nodes, sizes: Sizes) -> Nodes:
    """sum(x[i] * w[i, j] * y[j] for i, j)  ->  sum(x[i] * sum(w[i, j] * y[j] for j) for i).

    Stages that can use the same inner sum, as a gradient and its forward pass can, share its cost.
    """
    stages = equations_in(graph)
    users = Counter(key for s in stages for key in {p.identity()[0] for p in _splits(s, sizes)})
    made: dict[object, Expr] = {}

    def work(stage: Stage, split: _Split) -> float:
        rest = [a for a in stage.axes + stage.reduce_axes if a not in split.summed]
        key, inside = split.identity()
        inner = 0 if key in made else sizes.points(inside) * max(len(split.inner) - 1, 1)
        return inner / max(users[key], 1) + sizes.points(rest) * len(split.outer)

    def factored(stage: Stage) -> Iterator[Stage]:
        if not (splits := list(_splits(stage, sizes))):
            yield stage
            return
        split = min(splits, key=functools.partial(work, stage))
        if work(stage, split) >= 0.7 * _multiplications(stage, sizes):
            yield stage
            return
        key, names = split.identity()
        if key not in made:
            first, partial = _inner_stage(stage, split)
            made[key] = build.substitute(partial, names)
            yield from factored(first)
        partial = build.substitute(made[key], {name: a for a, name in names.items()})
        remaining = tuple(k for k in stage.reduce_axes if k not in split.summed)
        total, reducer = _product([partial, *split.outer]), stage.reducer if remaining else None
        yield from factored(replace(stage, values=(total,), reduce_axes=remaining, reducer=reducer))

    return expanded(graph, factored)


def _multiplications(stage: Stage, sizes: Sizes) -> int:
    points = sizes.points(stage.axes + stage.reduce_axes)
    products = [e for e in walk(stage.values) if e.op == "mul" and sizes.points(e.vars) == points]
    return points * max(len(products), 1)


def _splits(stage: Stage, sizes: Sizes) -> Iterator[_Split]:
    if stage.reducer is None or stage.reducer.kind != "sum" or stage.where is not TRUE:
        return
    (value,), points = stage.values, sizes.points(stage.axes + stage.reduce_axes)
    known = all(k.extent.is_const for k in stage.reduce_axes)
    if not known or not is_float(value.dtype) or points < _LEAST_POINTS:
        return
    # A pass over a tensor is bound by memory, which a second stage would only add to.
    if any(sizes.elements(read.value) * 2 > points for read in stage.reads):
        return
    factors = operands_of_chain("mul", value)
    for k in reversed(stage.reduce_axes):
        inner = [f for f in factors if k in f.vars]
        outer = [f for f in factors if k not in f.vars]
        own = _product(inner).vars - _product(outer).vars if inner and outer else ()
        summed = [a for a in stage.reduce_axes if a in own]
        if sizes.points(summed) >= _LEAST_SHRINKAGE:
            yield _Split(inner, outer, summed)


def _inner_stage(stage: Stage, split: _Split) -> tuple[Stage, Expr]:
    """The inner sum, and a read of it."""
    product = _product(split.inner)
    kept = [
        a for a in stage.axes + stage.reduce_axes if a in product.vars and a not in split.summed
    ]
    axes = tuple(axis(f"i{n}", a.extent) for n, a in enumerate(kept))
    summed = tuple(axis(f"k{n}", a.extent) for n, a in enumerate(split.summed))
    value = build.substitute(product, dict(zip(kept + split.summed, axes + summed, strict=True)))
    partial = Tensor(f"{stage.outputs[0].name}_inner", tuple(a.extent for a in kept), value.dtype)
    return Stage((partial,), axes, (value,), summed, stage.reducer), partial[tuple(kept)]


def _product(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(build.mul, factors)
