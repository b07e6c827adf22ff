"""What a condition does over a box of points, and the loop bounds that follow from that.

For the rows 6 r ... 6 r + 5, the mask j <= i holds somewhere if j <= 6 r + 5, and everywhere if
j <= 6 r. So the loop over j stops at 6 r + 6, and needs no mask before 6 r + 1.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from adjoint.ir import build, index
from adjoint.ir.expr import INDEX, Expr, Tensor, axis, const, loads
from schedules.code.statements import Allocate, Assign, Loop, Statement, cell
from schedules.cpu.lowering.loops import Span

_MOST_UNROLLED = 8
_LARGEST = 2**61  # beyond it, sums of bounds could wrap around


class Reach:
    def __init__(self, spans: Mapping[Expr, Span]) -> None:
        self._spans, self._starts = spans, {a: span.start for a, span in spans.items()}
        self._wide = {a for a, span in spans.items() if not span.size.equals(1)}
        self._searches: list[Statement] = []
        self._found: dict[tuple[Expr, bool], Tensor] = {}

    def around(self, body: list[Statement]) -> list[Statement]:
        """`body`, after the searches through data that the bounds in it need."""
        scalars = list(self._found.values())
        return [Allocate(scalars, [*self._searches, *body], "local")] if scalars else body

    def holds(self, condition: Expr, everywhere: bool) -> Expr:
        """True only if it holds everywhere, or else false only if it holds nowhere."""
        if self._wide.isdisjoint(condition.vars):
            return build.substitute(condition, self._starts)
        match condition:
            case Expr("and" | "or", parts):
                return build.rebuild(condition, [self.holds(part, everywhere) for part in parts])
            case Expr("not", (inner,)):
                return ~self.holds(inner, not everywhere)
            case Expr("nonneg", (value,)):
                return self._extreme(value, upper=not everywhere) >= 0
            case Expr("iszero", (value,)) if max(-value.lo, value.hi) < _LARGEST:
                return self.holds((value >= 0) & (value <= 0), everywhere)
        return const(not everywhere, "bool")

    def _extreme(self, value: Expr, upper: bool) -> Expr:
        if self._wide.isdisjoint(value.vars):
            return build.substitute(value, self._starts)
        match value:
            case Expr("var"):
                return self._starts[value] + (self._spans[value].size - 1 if upper else 0)
            case Expr("linear"):
                atoms, offset = index.terms(value)
                parts = [(self._extreme(a, upper == (c > 0)), c) for a, c in atoms.items()]
                return index.linear(parts, offset)
            case _ if value.tensors:
                return self._searched(value, upper)
            case Expr("min" | "max", parts):
                return build.rebuild(value, [self._extreme(part, upper) for part in parts])
            case Expr("floordiv", (a, b)) if b.is_const and b.value > 0:
                return self._extreme(a, upper) // b
            case Expr("floormod", (a, b)) if b.is_const and b.value > 0:
                low, high = self._extreme(a, False), self._extreme(a, True)
                wraps = high // b > low // b
                return (
                    build.select(wraps, b - 1, high % b)
                    if upper
                    else build.select(wraps, 0, low % b)
                )
        return const(value.hi if upper else value.lo)

    def _searched(self, value: Expr, upper: bool) -> Expr:
        """The extreme of a value that is read from data."""
        pick, spans = build.maximum if upper else build.minimum, self._spans
        axes = [a for a in spans if a in self._wide and a in value.vars]
        sizes = [spans[a].size for a in axes]

        def at(steps: tuple[Expr | int, ...]) -> Expr:
            moved = {a: spans[a].start + step for a, step in zip(axes, steps, strict=True)}
            return build.substitute(value, self._starts | moved)

        if (
            all(n.is_const for n in sizes)
            and 0 < math.prod(n.value for n in sizes) <= _MOST_UNROLLED
        ):
            points = itertools.product(*(range(n.value) for n in sizes))
            return functools.reduce(pick, map(at, points))
        if (value, upper) not in self._found:
            self._found[value, upper] = Tensor("bound", (const(1),), INDEX)
            best = cell(self._found[value, upper], const(0))
            steps = tuple(axis(f"{a.name}_searched", n) for a, n in zip(axes, sizes, strict=True))
            search: Statement = Assign([(best, pick(best, at(steps)))])
            for step in reversed(steps):
                search = Loop(step, [search])
            self._searches += [Assign([(best, const(value.lo if upper else value.hi))]), search]
        best = cell(self._found[value, upper], const(0))
        return build.minimum(build.maximum(best, value.lo), value.hi)


class Bounds(NamedTuple):
    """Outside start <= var < stop a condition fails. If they are `exact`, it holds inside."""

    start: Expr
    stop: Expr
    exact: bool = True

    def __and__(self, other: "Bounds") -> "Bounds":
        start, stop = build.maximum(self.start, other.start), build.minimum(self.stop, other.stop)
        return Bounds(start, stop, self.exact and other.exact)


def solved(condition: Expr, var: Expr) -> Bounds:
    whole = Bounds(const(0), var.extent)
    match condition:
        case Expr("const"):
            return whole if condition.value else Bounds(const(0), const(0))
        case Expr("and", parts):
            return functools.reduce(Bounds.__and__, (solved(part, var) for part in parts))
        case Expr("or", parts):
            starts, stops, _ = zip(*(solved(part, var) for part in parts), strict=True)
            start = functools.reduce(build.minimum, starts)
            return Bounds(start, functools.reduce(build.maximum, stops), False)
        case Expr("iszero", (value,)) if max(-value.lo, value.hi) < _LARGEST:
            return solved(value >= 0, var) & solved(value <= 0, var)
        case Expr("nonneg", (value,)):
            moving = [(a, c) for a, c in index.terms(value)[0].items() if var in a.vars]
            if len(moving) == 1:
                ((atom, slope),) = moving
                rest = value - atom * slope
                edge = -(rest // slope) if slope > 0 else rest // -slope + 1
                if atom is var:
                    return whole & (
                        Bounds(edge, whole.stop) if slope > 0 else Bounds(const(0), edge)
                    )
                if atom.op == "floordiv" and atom.args[1].is_const and atom.args[1].value > 0:
                    reached = atom.args[0] >= edge * atom.args[1]
                    return solved(reached if slope > 0 else ~reached, var)
    return whole._replace(exact=False)


def can_bound(condition: Expr, along: Expr) -> bool:
    """False where the axis picks the data that the condition reads."""
    return along in condition.vars and not any(along in read.vars for read in loads([condition]))
