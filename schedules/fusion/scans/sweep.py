"""Finishes a loop over time: merges its siblings, and finds its slices and its rings."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from adjoint.ir import build
from adjoint.ir.evaluate import can_tabulate, tabulate
from adjoint.ir.expr import Expr, Tensor, axis, walk
from adjoint.ir.scan import without
from schedules.fusion.greedy import Offer, merge_greedily
from schedules.fusion.groups import Group
from schedules.fusion.scans.consumers import Breadth, slices_of
from schedules.fusion.scans.loop import NOW, Member, Replay, TimeLoop
from schedules.fusion.siblings import merged_siblings
from schedules.nests.nest import Nest
from schedules.nests.timing import Ring, Timing
from schedules.work import Sizes


@dataclass(frozen=True)
class Sweep(Group):
    """A group whose nests take turns, one row of their axis TIME at each step.

    A slice along the shared axes needs no other, from the first step to the last.
    """

    step: Expr
    timings: tuple[Timing, ...]
    rings: tuple[Ring, ...]
    """For the tensors that nothing outside reads. Each has its rows along its first dimension."""

    @property
    def summary(self) -> str:
        return f"scan of {super().summary}"

    def share(self, n: int) -> float:
        """About how many of its rows nest `n` computes: a checkpoint copies only a few."""
        parts = build.conjuncts(self.timings[n].runs)
        periodic = (part for part in parts if any(e.op == "floormod" for e in walk([part])))
        shares = (tabulate(part, list(part.vars)).mean() for part in periodic if can_tabulate(part))
        return max(float(math.prod(shares)), 0.01)


def merge_members(loop: TimeLoop, sizes: Sizes, crossed: bool) -> TimeLoop:
    """Within one step, earlier rows are as good as other tensors."""
    earlier = {tensor: replace(tensor) for tensor in loop.rows}
    starts = [m for m in loop.members if _starts_a_state(m, loop)]
    members = []
    for member in (member for member in loop.members if member not in starts):
        old = [read for read, lag in loop.lags(member) if lag.lo > 0]
        rule = functools.partial(_from_earlier, old, earlier)
        nest = member.nest.rewritten(functools.partial(build.transform, rule=rule))
        members.append(replace(member, nest=nest))

    def merge(first: Member, second: Member) -> Offer[Member] | None:
        if first.start is not second.start or first.row is not second.row:
            return None
        nests = (replace(m.nest, axes=m.nest.axes[1:]) for m in (first, second))
        if not (offer := merged_siblings(next(nests), next(nests), sizes, crossed)):
            return None
        nest = offer[1]()
        return offer[0], lambda: replace(first, nest=replace(nest, axes=(first.row, *nest.axes)))

    names = {proxy: tensor for tensor, proxy in earlier.items()}
    merged = [
        replace(member, nest=member.nest.rewritten(lambda exprs: build.redirect(exprs, names)))
        for member in merge_greedily(members, Member, merge)
    ]
    return replace(loop, members=(*starts, *merged))


def _starts_a_state(member: Member, loop: TimeLoop) -> bool:
    later = loop.members[loop.members.index(member) + 1 :]
    return any(member.outputs[0] in other.outputs for other in later)


def _from_earlier(old: list[Expr], earlier: Mapping[Tensor, Tensor], expr: Expr) -> Expr | None:
    return earlier[expr.value][expr.args] if expr in old else None


def finished(loop: TimeLoop, needed: Collection[Tensor], breadth: Breadth) -> list[Sweep]:
    """`needed` are the tensors that something outside reads. With none, nothing is left."""
    if set(loop.outputs).isdisjoint(needed):
        return []
    loop = _without_unread(loop, needed)
    first = functools.reduce(build.minimum, (member.start for member in loop.members))
    end = functools.reduce(build.maximum, (m.start + m.row.extent for m in loop.members))
    step = axis("step", end - first)
    now = first if step.extent.equals(1) else first + step
    timings = [t for replay in loop.replays for t in _replay_timings(replay, step, now)]
    timings += [_timing(member, now) for member in loop.members]

    private = {t: rows.dim for t, rows in loop.rows.items() if t not in needed}
    lengths = {tensor: loop.longest_lags[tensor] + 1 for tensor in private}
    for tensor, dim, length in (ring for replay in loop.replays for ring in replay.rings):
        private[tensor], lengths[tensor] = dim, length
    nests, names = _rows_first(loop.nests, private)
    rings = tuple(
        Ring(names[tensor], length) for tensor, length in lengths.items() if tensor in names
    )

    slices = slices_of(nests, breadth)
    shared = tuple(axis(f"g{n}", axes[0].extent) for n, axes in enumerate(slices))
    nests = [
        Group.of(nest)
        .sharing({axes[n]: a for axes, a in zip(slices, shared, strict=True)})
        .nests[0]
        for n, nest in enumerate(nests)
    ]
    return [Sweep(tuple(nests), shared, step, tuple(timings), rings)]


def _without_unread(loop: TimeLoop, needed: Collection[Tensor]) -> TimeLoop:
    read = {*needed, *loop.states}.union(*(nest.inputs for nest in loop.nests))
    members = []
    for member in loop.members:
        if writes := tuple(w for w in member.nest.writes if read.intersection(w.tensors)):
            members.append(replace(member, nest=replace(member.nest, writes=writes)))
    return replace(loop, members=tuple(members))


def _timing(member: Member, now: Expr) -> Timing:
    row = now - member.start
    runs = (row >= 0) & (row < member.row.extent)
    return Timing(row, runs & build.substitute(member.when, {member.row: row}))


def _replay_timings(replay: Replay, step: Expr, now: Expr) -> list[Timing]:
    """The rows before a chunk are restored, and then its own are computed."""
    turn = axis("again", replay.margin + replay.length)
    first, enters = build.substitute_all([replay.first, replay.when], {NOW: now})
    timings = []
    for n, member in enumerate(replay.members):
        timing = _timing(member, first - replay.margin + turn)
        in_its_part = turn < replay.margin if n < replay.restoring else turn >= replay.margin
        timings.append(Timing(timing.row, in_its_part & timing.runs, turn, enters | (step < 1)))
    return timings


def _rows_first(
    nests: list[Nest], dims: Mapping[Tensor, int]
) -> tuple[list[Nest], dict[Tensor, Tensor]]:
    """The tensors of one write share an index, so they are turned together or not at all."""
    writes = (write for nest in nests for write in nest.writes)
    stuck = {t for w in writes if not all(t in dims for t in w.tensors) for t in w.tensors}
    names = {
        t: replace(t, shape=(t.shape[dim], *without(t.shape, dim)))
        for t, dim in dims.items()
        if t not in stuck
    }

    def turned(expr: Expr) -> Expr | None:
        if expr.op != "load" or expr.value not in names:
            return None
        dim = dims[expr.value]
        return names[expr.value][expr.args[dim], *without(expr.args, dim)]

    return [nest.rewritten(lambda exprs: build.transform(exprs, turned)) for nest in nests], names
