"""Brings the many ways to write a mask into one: comparisons of indices, where they are used."""

import functools
from collections.abc import Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import INDEX, Expr, Tensor, const, is_float, walk
from adjoint.ir.stage import Nodes, Stage, map_of
from schedules.fusion.simplify import tidy
from schedules.nests.masks import SHORTEST, is_mask

_LARGEST_PATTERN = 60  # nodes


def plain_masks(graph: Nodes) -> Nodes:
    """A tensor that only holds a pattern, such as a triangle of ones, is put where it is read."""
    patterns: dict[Tensor, Stage] = {}

    def rule(expr: Expr) -> Expr | None:
        if expr.op == "load" and (stage := patterns.get(expr.value)) and not _may_stray(expr):
            return build.substitute(stage.values[0], dict(zip(stage.axes, expr.args, strict=True)))
        return _compared(expr)

    plain: Nodes = []
    for node in graph:
        if stage := node.equation:
            node = tidy(stage.rewritten(functools.partial(build.transform, rule=rule)))
            if (stage := map_of(node)) and _is_pattern(stage):
                patterns[stage.outputs[0]] = stage
        plain.append(node)
    return plain


def candidates_in(exprs: Sequence[Expr]) -> list[Expr]:
    """The masks outside which a test in `exprs` always goes one way."""
    tests = (
        e.args[0] for e in walk(exprs) if e.op in ("select", "cast") and e.args[0].dtype == "bool"
    )
    parts = (part for test in tests for way in (test, ~test) for part in build.conjuncts(way))
    return [part for part in dict.fromkeys(parts) if is_mask(part)]


def _may_stray(read: Expr) -> bool:
    return bool(build.in_bounds(read).tensors)


def _is_pattern(stage: Stage) -> bool:
    """Whether it is a constant, or follows from indices and from integers that it broadcasts."""
    axes = {a for a in stage.axes if not a.extent.equals(1)}
    broadcast = all(not is_float(read.dtype) and not axes <= read.vars for read in stage.reads)
    return broadcast and len(walk(stage.values)) <= _LARGEST_PATTERN


def _compared(expr: Expr) -> Expr | None:
    match expr:
        case Expr("lt" | "le" | "eq", (a, b)) if is_float(a.dtype):
            return _test_of_pattern(expr, a, b)
        case Expr("lt" | "eq", (a, b)) if a.dtype != INDEX:
            return _test_of_pattern(expr, a, b)
        case Expr("iszero", (value,)) if value.op in ("select", "cast"):
            return _test_of_pattern(expr, value, const(0))
        case Expr("lt", (a, b)):
            return _with_data_clamped(a, b)
        case Expr("nonneg", (value,)):
            return _two_sided(value)
    return None


def _test_of_pattern(test: Expr, a: Expr, b: Expr) -> Expr | None:
    """(1.0 if c else 0.0) > 0  ->  c."""
    for choice, other in (a, b), (b, a):
        match choice:
            case Expr("select", (condition, x, y)) if x.is_const and y.is_const:
                pass
            case Expr("cast", (condition,)) if condition.dtype == "bool":
                x, y = const(1, choice.dtype), const(0, choice.dtype)
            case _:
                continue
        if other.is_const:
            return build.select(condition, *(build.substitute(test, {choice: c}) for c in (x, y)))
    return None


def _with_data_clamped(a: Expr, b: Expr) -> Expr | None:
    """k < offsets[i], with the offset cut to a range in which a difference cannot wrap around."""
    sides = []
    for side in a, b:
        data = index.linear((x, c) for x, c in index.terms(side)[0].items() if x.tensors)
        sides.append((data, side - data))
    steps = sides[1][1] - sides[0][1]
    long = any(x.is_axis and x.extent.hi >= SHORTEST for x in index.terms(steps)[0])
    if not long or not any(data.equals(0) for data, _ in sides):
        return None
    limit = max(-steps.lo, steps.hi) + 1
    left, right = (build.minimum(build.maximum(x, -limit), limit) + rest for x, rest in sides)
    return left < right


def _two_sided(value: Expr) -> Expr | None:
    """abs(i - j) <= w  ->  i - j <= w and j - i <= w."""
    for atom, factor in index.terms(value)[0].items():
        match atom:
            case Expr("select", (Expr("nonneg", (sign,)), x, y)) if (x + y).equals(0):
                if not any(sign is x + n for n in (0, -1)):
                    continue
                largest = True
            case Expr("max" | "min" as op, (x, y)):
                largest = op == "max"
            case _:
                continue
        if not atom.tensors and len(atom.vars) > 1:
            sides = [value + (option - atom) * factor >= 0 for option in (x, y)]
            sides = build.transform(sides, _compared)
            return build.any_of(sides) if largest == (factor > 0) else build.all_of(sides)
    return None
