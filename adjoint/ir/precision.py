"""The same equation with its float arithmetic in other types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import Expr, node, scalar, walk
from adjoint.ir.reducers import Reducer
from adjoint.ir.stage import Stage

TIED_TO_A_TYPE = ("reinterpret", "foreign", "nextafter")

Leaf = Callable[[Expr, list[Expr]], Expr]


def retyped(stage: Stage, types: Mapping[str, str], leaf: Leaf) -> Stage:
    """`stage` computing in `types[t]` for each type t there. Its outputs are left as they are.

    `leaf` gives each load and each cast from its new operands. Its result is then converted.
    """

    def rewrite(roots: Sequence[Expr]) -> tuple[Expr, ...]:
        done: dict[Expr, Expr] = {}
        for expr in walk(roots):
            result = _node(expr, [done[arg] for arg in expr.args], types, leaf)
            done[expr] = build.cast(result, types.get(result.dtype, result.dtype))
        return tuple(done[root] for root in roots)

    reducer = stage.reducer and Reducer(
        *map(rewrite, (stage.reducer.results, stage.reducer.identity))
    )
    return replace(stage.rewritten(rewrite), reducer=reducer)


def _node(expr: Expr, args: list[Expr], types: Mapping[str, str], leaf: Leaf) -> Expr:
    if expr.op == "var" and expr.dtype in types:
        return scalar(expr.name.removeprefix("$"), types[expr.dtype])
    if expr.op in ("load", "cast"):
        return leaf(expr, args)
    if expr.op in TIED_TO_A_TYPE:
        exact = tuple(build.cast(a, old.dtype) for a, old in zip(args, expr.args, strict=True))
        return node(expr.op, exact, expr.dtype, expr.value)
    if expr.is_const or expr.op in build.CONSTRUCTORS or expr.dtype not in types:
        return build.rebuild(expr, args)
    return build.call(expr.op, *args)
