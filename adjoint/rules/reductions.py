"""How the gradient of a reduction's result reaches each of the values that it reduced."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from adjoint.cotangent import Cotangent
from adjoint.errors import NotDifferentiableError
from adjoint.gather import Names
from adjoint.graph import QUADRATIC_TAG, Graph
from adjoint.ir import build, reducers
from adjoint.ir.build import eq, select
from adjoint.ir.expr import INDEX, Expr, Tensor, const
from adjoint.ir.index import row_major
from adjoint.ir.reducers import Reducer
from adjoint.ir.stage import Stage
from adjoint.rules.scalar import first_operand_wins

PRODUCT_TYPE = "float64"
"""It holds a product that overflows or underflows float32 where its gradient does not."""


def local_result(
    graph: Graph, stage: Stage, component: int, head: Cotangent
) -> tuple[Expr, Cotangent]:
    """An expression that varies with one reduced point as the output does, and its gradient."""
    assert stage.reducer
    if any(expr.tensors for expr in (*stage.reducer.results, *stage.reducer.identity)):
        raise NotDifferentiableError("its reducer reads a tensor. Move the read into the values")
    head, value = head.where(stage.where), stage.values[0]
    match stage.reducer.kind:
        case "sum":
            return value, head
        case "max" | "min" as kind:
            return value, head.where(_is_first_extreme(graph, stage, kind))
        case "prod":
            others = _other_factors(graph, stage, head.value.dtype)
            return value, replace(head, value=head.value * others)
    if (keeps_left := _choice(stage.reducer, component)) is not None:
        chosen = _is_chosen(graph, stage, stage.reducer, keeps_left)
        return stage.values[component], head.where(chosen)
    return _between_neighbours(graph, stage, stage.reducer)[component], head


def _position(reduce_axes: Sequence[Expr]) -> Expr:
    points = [const(0) if k.extent.equals(1) else k for k in reduce_axes]
    return row_major(points, [k.extent for k in reduce_axes])


def _reduce_again(
    graph: Graph, stage: Stage, suffix: str, reducer: Reducer, values: Sequence[Expr], tag: str = ""
) -> list[Expr]:
    """Reads of another reduction over the same points."""
    shape = tuple(a.extent for a in stage.axes)
    name = f"{stage.outputs[0].name}_{suffix}"
    outputs = tuple(Tensor(name, shape, dtype) for dtype in reducer.dtypes)
    graph.add_tagged(replace(stage, outputs=outputs, values=tuple(values), reducer=reducer), tag)
    return [tensor[stage.axes] for tensor in outputs]


def _is_first_extreme(graph: Graph, stage: Stage, kind: str) -> Expr:
    """Compares positions: a value computed a second time may round differently."""
    value, position = stage.values[0], _position(stage.reduce_axes)
    static = all(k.extent.is_const for k in stage.reduce_axes)
    dtype = INDEX if static and position.hi >= 2**31 - 1 else "int32"
    reducer = reducers.first_extreme(kind, value.dtype, dtype)
    _, best = _reduce_again(
        graph, stage, f"arg{kind}", reducer, [value, build.cast(position, dtype)]
    )
    return eq(build.cast(best, INDEX), position)


def _choice(reducer: Reducer, component: int) -> Expr | None:
    """Where a component that only ever picks one of its two operands picks the left one."""
    left, right = (side[component] for side in reducers.operands(reducer.dtypes))
    result = reducer.results[component]
    if result.op not in ("select", "max", "min") or set(result.args[-2:]) != {left, right}:
        return None
    first = result.args[0] if result.op == "select" else first_operand_wins(result)
    return first if result.args[-2] is left else ~first


def _is_chosen(graph: Graph, stage: Stage, reducer: Reducer, keeps_left: Expr) -> Expr:
    """Runs the reducer again with a position that makes the same choices."""
    position = _position(stage.reduce_axes)
    (*_, left), (*_, right) = reducers.operands([*reducer.dtypes, INDEX])
    results = *reducer.results, select(keeps_left, left, right)
    tracking = Reducer(results, (*reducer.identity, const(-1)))
    *_, chosen = _reduce_again(graph, stage, "choice", tracking, [*stage.values, position])
    return eq(chosen, position)


def _other_factors(graph: Graph, stage: Stage, dtype: str) -> Expr:
    def choose(x: Expr, number: int, then: Any, otherwise: Any) -> Expr:
        then = then if isinstance(then, Expr) else const(then, PRODUCT_TYPE)
        return select(eq(x, number), then, otherwise)

    x = build.cast(stage.values[0], PRODUCT_TYPE)
    summaries = [
        _reduce_again(graph, stage, "factors", reducers.simple(kind, PRODUCT_TYPE), [value])[0]
        for kind, value in factor_summaries(x, choose)
    ]
    return build.cast(product_of_others(x, summaries, choose), dtype)


def factor_summaries(x: Any, choose: Callable[..., Any]) -> list[tuple[str, Any]]:
    """What to reduce, and how: the product of all the factors and of the nonzero ones, and the
    count, sum and sum of squares of those that are zero.

    `choose(x, n, a, b)` is a where x == n, else b.
    """
    sums = [("sum", choose(x, 0, power, 0)) for power in (1, x, x * x)]
    return [("prod", x), ("prod", choose(x, 0, 1, x)), *sums]


def product_of_others(x: Any, summaries: Sequence[Any], choose: Callable[..., Any]) -> Any:
    """The product without its factor `x`, in constant time and even if `x` is zero.

    The sums of the zeros vanish but their derivatives do not: with them, this is right when
    differentiated twice more.
    """
    whole, nonzero, zeros, first, second = summaries
    one_other = first - x
    two_others = (one_other * one_other - (second - x * x)) / 2
    other_zeros = choose(zeros, 1, 1, choose(zeros, 2, one_other, choose(zeros, 3, two_others, 0)))
    return choose(x, 0, nonzero * other_zeros, whole / x)


def _between_neighbours(graph: Graph, stage: Stage, reducer: Reducer) -> list[Expr]:
    """The result as identity + (before + point + after), for any associative `+`.

    The points before and after are reduced once for each point, so this takes quadratic time.
    Keeping their order settles ties as a sequential loop would.
    """
    names = Names(stage.axes + stage.reduce_axes)
    others = tuple(names.axis(k.name, k.extent) for k in stage.reduce_axes)
    where, *values = build.substitute_all(
        stage.exprs, dict(zip(stage.reduce_axes, others, strict=True))
    )
    here, there = _position(stage.reduce_axes), _position(others)
    skipping, present = _skipping_empty_states(reducer), const(1, "int32")
    axes = stage.axes + stage.reduce_axes

    def side(name: str, condition: Expr) -> list[Expr]:
        part = Stage(stage.outputs, axes, (), others, where=condition & where)
        return _reduce_again(graph, part, name, skipping, [*values, present], QUADRATIC_TAG)

    states = side("before", there < here), [*stage.values, present], side("after", there > here)
    return reducer.combine(reducer.identity, functools.reduce(skipping.combine, states)[:-1])


def _skipping_empty_states(reducer: Reducer) -> Reducer:
    """`reducer` with a flag for states that hold a point. A running mean of none is 0 / 0."""
    (*left, has_left), (*right, has_right) = reducers.operands([*reducer.dtypes, "int32"])
    results = [
        select(eq(has_right, 0), x, select(eq(has_left, 0), y, both))
        for x, y, both in zip(left, right, reducer.results, strict=True)
    ]
    identity = *reducer.identity, const(0, "int32")
    return Reducer((*results, build.maximum(has_left, has_right)), identity)
