"""The loops of a tiled nest: their order, their bounds, and the pieces they are cut into."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adjoint.ir import index
from adjoint.ir.expr import Expr, axis, const

_MOST_PEELED_PIECES = 5


@dataclass(frozen=True)
class Level:
    axis: Expr
    step: int


@dataclass(frozen=True)
class Span:
    """The part of an axis that the enclosing loops have reached."""

    start: Expr
    size: Expr


@dataclass(frozen=True)
class Piece:
    """A loop over `var`, or a single step if that is None, and the span inside it."""

    var: Expr | None
    span: Span


def pieces(
    name: str, span: Span, step: int, tail_step: int | None, cuts: Sequence[int] = ()
) -> Iterator[Piece]:
    """Whole steps, in several loops if there are `cuts`, and then the remainder.

    A remainder of symbolic size that must fit registers is walked in units of `tail_step`.
    """
    whole, rest = span.size // step, span.size % step
    edges = [const(0), *map(const, cuts), whole]
    for first, last in itertools.pairwise(edges):
        yield from _steps(name, last - first, span.start + first * step, step)
    start = span.start + whole * step
    if rest.is_const or tail_step is None:
        yield from () if rest.equals(0) else (Piece(None, Span(start, rest)),)
    else:
        var = axis(f"{name}r", (rest + (tail_step - 1)) // tail_step)
        size = const(1) if tail_step == 1 else rest - var * tail_step
        yield Piece(var, Span(start + var * tail_step, size))


def _steps(name: str, count: Expr, start: Expr, step: int) -> Iterator[Piece]:
    if count.equals(1):
        yield Piece(None, Span(start, const(step)))
    elif not count.equals(0):
        var = axis(name, count)
        yield Piece(var, Span(start + var * step, const(step)))


def peeling_cuts(conditions: Sequence[Expr], along: Expr, step: int) -> list[int]:
    """Steps at which a condition starts or stops being the same on a whole step of `along`."""
    count, cuts = along.extent.value // step, set()
    for difference in (condition.args[0] for condition in conditions):
        slope = index.coefficient(difference, along)
        if slope and not difference.tensors:
            rest = difference - along * slope
            for bound in (rest.lo, rest.hi):
                edge = -(bound // slope) if slope > 0 else bound // -slope + 1
                cuts.add(edge // step if (bound == rest.hi) == (slope > 0) else -(-edge // step))
    inside = sorted(cut for cut in cuts if 0 < cut < count)
    return inside if len(inside) < _MOST_PEELED_PIECES else []
