"""Proves that a maximum only stabilises exponentials, and so has a gradient of exactly zero.

softmax and logsumexp give the same result for any m in exp(x - m). Following m anyway would
cost a pass to find its position and another to sum terms that cancel.
"""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, is_float, walk
from adjoint.ir.stage import Stage


@dataclass(frozen=True)
class _Shift:
    """When m grows by d, a value grows by rate * d[at], or is multiplied by exp of that."""

    multiplies: bool
    rate: Fraction
    at: tuple[Expr, ...]


class _Unknown(Exception):
    """A value responds to the shift in some other way."""


def cancels(
    maximum: Stage,
    consumers: Mapping[Tensor, Sequence[tuple[int, Tensor]]],
    equation: Callable[[Tensor], Stage | None],
    outputs: Collection[Tensor],
) -> bool:
    """Whether no output changes when each element of `maximum` is shifted by any amount.

    `consumers` gives each tensor's readers with their topological ranks, and `equation` gives
    a reader's stage, or None if something else decides its gradient.
    """
    shifts = {maximum.outputs[0]: (maximum.axes, _Shift(False, Fraction(1), maximum.axes))}
    waiting = dict(consumers.get(maximum.outputs[0], ()))
    ranks = sorted(waiting)
    while ranks:
        tensor = waiting[heapq.heappop(ranks)]
        stage = equation(tensor)
        try:
            shift = _of_stage(stage, shifts)
        except _Unknown:
            return False
        if stage and shift:
            shifts[tensor] = stage.axes, shift
            for rank, reader in consumers.get(tensor, ()):
                if rank not in waiting:
                    waiting[rank] = reader
                    heapq.heappush(ranks, rank)
    return not any(tensor in outputs for tensor in shifts)


def _of_stage(
    stage: Stage | None, shifts: Mapping[Tensor, tuple[tuple[Expr, ...], _Shift]]
) -> _Shift | None:
    if stage is None or (stage.reducer and stage.reducer.kind != "sum"):
        raise _Unknown
    known: dict[Expr, _Shift | None] = {}
    for expr in walk(stage.values):
        known[expr] = None
        if expr.op == "load" and expr.value in shifts:
            axes, shift = shifts[expr.value]
            at = build.substitute_all(shift.at, dict(zip(axes, expr.args, strict=True)))
            known[expr] = replace(shift, at=tuple(at))
        elif is_float(expr.dtype) and any(known[arg] for arg in expr.args):
            known[expr] = _of_operation(expr, [known[arg] for arg in expr.args])
    result = known[stage.values[0]]
    if result and stage.reducer:
        varies = any(not i.vars.isdisjoint(stage.reduce_axes) for i in result.at)
        if varies or not result.multiplies:
            raise _Unknown
    return result


def _of_operation(expr: Expr, operands: Sequence[_Shift | None]) -> _Shift | None:
    moving = [shift for shift in operands if shift]
    first = moving[0]
    if any((shift.multiplies, shift.at) != (first.multiplies, first.at) for shift in moving):
        raise _Unknown
    rates = [shift.rate if shift else Fraction(0) for shift in operands]
    match expr.op, first.multiplies:
        case ("cast", _) | ("neg", True):
            return first
        case ("exp", False) | ("log", True):
            return replace(first, multiplies=not first.multiplies)
        case ("add", False) | ("mul", True):
            rate = rates[0] + rates[1]
        case ("sub", False) | ("div", True):
            rate = rates[0] - rates[1]
        case "neg", False:
            rate = -first.rate
        case "mul" | "div", False if (
            expr.args[1].is_const and 0 < abs(expr.args[1].value) < math.inf
        ):
            rate = first.rate * Fraction(expr.args[1].value) ** (1 if expr.op == "mul" else -1)
        case ("add" | "sub", True) | ("select", _):
            unmoved = 0 if first.multiplies else math.inf
            terms = zip(expr.args[-2:], rates[-2:], strict=True)
            if not all(
                r == first.rate or (a.is_const and abs(a.value) == unmoved) for a, r in terms
            ):
                raise _Unknown
            return first
        case _:
            raise _Unknown
    return replace(first, rate=rate) if rate else None
