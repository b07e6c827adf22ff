"""Takes the term of a sum apart into the operands of a matrix product."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import Expr, const, walk

ONE = const(1, "float32")
_MOST_FACTORS = 32
_LARGEST_SEARCHED = 40  # nodes


def factors_of(value: Expr) -> list[Expr]:
    factors, pending = list[Expr](), [value]
    while pending:
        match pending.pop():
            case Expr("mul", (a, b)) if len(factors) + len(pending) < _MOST_FACTORS:
                pending += [b, a]
            case Expr("neg", (a,)):
                pending += [a, -ONE]
            case Expr("div", (a, b)) if not a.is_const and not a.vars <= b.vars:
                pending += [ONE / b, a]
            case factor:
                factors.append(factor)
    return factors


def factors_along(value: Expr, summed: Collection[Expr]) -> list[Expr]:
    """As `factors_of`, with what all arms of a factor share along the `summed` axes taken out.

    x[k] * a + x[k] * b  ->  x[k] * (a + b), as in the gradient of an operand that is computed.
    """
    return [part for factor in factors_of(value) for part in _taken_out(factor, summed)]


def _taken_out(factor: Expr, summed: Collection[Expr]) -> list[Expr]:
    fixed = factor.args[:1] if factor.op == "select" else ()
    is_linear = factor.op in ("add", "sub", "select") and len(walk([factor])) <= _LARGEST_SEARCHED
    if not is_linear or any(not test.vars.isdisjoint(summed) for test in fixed):
        return [factor]
    arms = [factors_along(arm, summed) for arm in factor.args[len(fixed) :]]
    moving = [[f for f in arm if not f.vars.isdisjoint(summed)] for arm in arms]
    first, *others = [
        own for own, arm in zip(moving, arms, strict=True) if not arm[0].equals(0)
    ] or [[]]
    if not first or any(without(first, own) != [] for own in others):
        return [factor]
    rest = (product_of(f for f in arm if f.vars.isdisjoint(summed)) for arm in arms)
    return [*first, build.rebuild(factor, [*fixed, *rest])]


def product_of(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(build.mul, factors, ONE)


def without(factors: Sequence[Expr], removed: Iterable[Expr]) -> list[Expr] | None:
    """None unless all of `removed` are there."""
    rest = list(factors)
    for factor in removed:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


def unguarded(value: Expr) -> Expr:
    """0 if g == 0 else g * x  ->  g * x, which is the same unless it is NaN."""
    match value:
        case Expr("select", (Expr("eq", (gate, zero)), nothing, term)):
            if zero.equals(0) and nothing.equals(0) and gate.dtype == term.dtype:
                needed = (f for f in factors_of(gate) if not f.is_const)
                return value if without(factors_of(term), needed) is None else term
    return value


class Sides(NamedTuple):
    """A term is left * right * scale. Of the kept axes, each operand has some `own`."""

    left: Expr
    right: Expr
    scale: Expr
    own: tuple[list[Expr], list[Expr]]

    def swapped(self) -> "Sides":
        return Sides(self.right, self.left, self.scale, self.own[::-1])


def sides_of(term: Expr, kept: Sequence[Expr], summed: Collection[Expr]) -> Sides | None:
    if term.dtype != "float32":
        return None
    factors = factors_along(unguarded(term), summed)
    moving = [(f, f.vars.intersection(kept)) for f in factors if not f.vars.isdisjoint(summed)]
    for (_, a), (_, b) in itertools.combinations(moving, 2):
        if a - b and b - a and all(axes <= a or axes <= b for _, axes in moving):
            return Sides(
                product_of(f for f, axes in moving if axes <= a),
                product_of(f for f, axes in moving if not axes <= a),
                product_of(f for f in factors if f.vars.isdisjoint(summed)),
                ([x for x in kept if x in a - b], [x for x in kept if x in b - a]),
            )
    return None
