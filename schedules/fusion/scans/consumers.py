"""Moves into a loop the nests that read its rows as they come, so those need not be kept.

for t: s[t] = f(s[t - 1])       ->     for t:
y[t, d] = sum(s[t, d, n])                  s[t % 2] = f(s[(t - 1) % 2])
                                           y[t, d] = sum(s[t % 2, d, n])
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, walk
from adjoint.ir.scan import axes_over, without
from adjoint.ir.stage import Flow
from schedules.fusion.greedy import Offer, each, merge_greedily
from schedules.fusion.scans.loop import Member, Rows, TimeLoop, shared_axes
from schedules.nests.nest import Nest, Write
from schedules.work import POLYNOMIAL, Sizes, op_cost

_LONGEST_LAG = 64
_MOST_MEMBERS = 48
_MOST_REUSE = 8  # a contraction that uses each element more often runs faster over all the steps
_IN_ANY_ORDER = ("sum", "prod", "max", "min")


@dataclass(frozen=True)
class Breadth:
    """What a target needs of the axes other than time."""

    slices: int
    """Independent slices that keep it busy."""
    points: int
    """Points in a step, below which time itself is cut into chunks."""
    splits_sums: bool
    """Whether several slices may add to one result."""


def slices_of(nests: list[Nest], breadth: Breadth) -> list[list[Expr]]:
    return [
        axes
        for axes in shared_axes(nests)
        if breadth.splits_sums
        or all(a in w.owned for a, nest in zip(axes, nests, strict=True) for w in nest.writes)
    ]


def absorb_consumers(
    flows: Sequence[Flow], sizes: Sizes, breadth: Breadth, largest_bytes: int
) -> list[Flow]:
    """Later loops choose first, so that a gradient's stages join its own loop."""

    def slices(loop: TimeLoop) -> int:
        return math.prod(sizes.of(axes[0].extent) for axes in slices_of(loop.nests, breadth))

    def merge(loop: Flow, nest: Flow) -> Offer[Flow] | None:
        if not isinstance(loop, TimeLoop) or not isinstance(nest, Nest):
            return None
        member = _as_member(nest, loop) if len(loop.members) < _MOST_MEMBERS else None
        if member is None:
            return None
        largest = max((t for t in nest.inputs if t in loop.outputs), key=sizes.elements)
        reuse = sizes.points(nest.axes) / max(sizes.elements(largest), 1)
        larger = replace(loop, members=(*loop.members, member))
        if reuse > _MOST_REUSE and sizes.bytes(largest) <= largest_bytes:
            return None
        if slices(larger) < min(slices(loop), breadth.slices):
            return None
        return loop.number, lambda: larger

    flows = merge_greedily(flows, (TimeLoop, Nest), merge)
    rows = {t: r for flow in flows if isinstance(flow, TimeLoop) for t, r in flow.rows.items()}
    flows = each(flows, Nest, lambda nest: _with_rows_copied(nest, rows))
    return merge_greedily(flows, (TimeLoop, Nest), merge)


def _with_rows_copied(nest: Nest, rows: Mapping[Tensor, Rows]) -> list[Nest]:
    """A nest that cannot join a loop, and reads only single rows of it, reads copies that can."""
    copies: dict[tuple[Tensor, Expr], Nest] = {}

    def copied(expr: Expr) -> Expr | None:
        if expr.op != "load" or expr.value not in rows:
            return None
        tensor, dim = expr.value, rows[expr.value].dim
        if (row := expr.args[dim]).tensors or any(var.is_axis for var in row.vars):
            return None
        if (tensor, row) not in copies:
            copy = replace(tensor, shape=without(tensor.shape, dim))
            axes = axes_over(copy.shape)
            write = Write((copy,), axes, (tensor[*axes[:dim], row, *axes[dim:]],))
            copies[tensor, row] = Nest(axes, (write,)).without_unit_axes()
        return copies[tensor, row].outputs[0][without(expr.args, dim)]

    reader = nest.rewritten(lambda exprs: build.transform(exprs, copied))
    return [*copies.values(), reader] if copies else [nest]


def _as_member(nest: Nest, loop: TimeLoop) -> Member | None:
    reads = [read for read in nest.reads if read.value in loop.outputs]
    if nest.where is not TRUE and not all(write.reducer for write in nest.writes):
        return None
    if not reads or any(read.value not in loop.rows for read in reads):
        return None
    steps = [loop.rows[read.value].step_of(read) for read in reads]
    moving = [a for a in nest.axes if a in steps[0].vars]
    along = max(moving, key=lambda a: a.hi, default=None)
    sign = 1 if along is None else index.coefficient(steps[0], along)
    if sign not in (1, -1) or any(write.cover for write in nest.writes):
        return None
    for write in (w for w in nest.writes if along is not None and along not in w.owned):
        if write.reducer is None or write.reducer.kind not in _IN_ANY_ORDER:
            return None
    # Starting at step 0, it would read each row this many steps too early.
    member = Member.of(nest, along, steps[0] * 0, backwards=sign == -1)
    leads = [-lag for _, lag in loop.lags(member)]
    if any(member.row in lead.vars or lead.tensors for lead in leads):
        return None
    origin = index.extreme(leads[0], upper=True)
    start = origin + max((lead - origin).hi for lead in leads)
    if any((start - lead).hi > _LONGEST_LAG for lead in leads):
        return None
    # One step later, it may share its arithmetic with a member over the same points.
    twins = (m for m in loop.members if m.row is member.row and _has_costly_twin(m, member))
    return replace(member, start=start + any(twin.start is start + 1 for twin in twins))


def _has_costly_twin(first: Member, second: Member) -> bool:
    calls = (
        {(e.op, e.tensors) for e in walk(member.nest.values) if op_cost(e) >= POLYNOMIAL}
        for member in (first, second)
    )
    return bool(next(calls) & next(calls))
