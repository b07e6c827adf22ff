"""Keeps a large state only at every K-th step, and computes the rest again where it is read.

for t: s[t] = f(s[t - 1])            for t: s = f(s); saved[t // K] = s if t % K == K - 1
for t backwards: g(s[t])       ->    for each chunk, backwards:
                                         from saved, run its K steps of f, keeping them
                                         for its steps, backwards: g(s[t])
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, const
from adjoint.ir.scan import axes_over, indices_of, without
from adjoint.ir.stage import Flow
from schedules.fusion.scans.loop import NOW, Member, Replay, Rows, TimeLoop
from schedules.nests.nest import TIME, Nest, Write
from schedules.work import Sizes

_WIDEST_WINDOW = 64
_LEAST_SAVING = 2


def add_checkpoints(
    flows: Sequence[Flow],
    outputs: Collection[Tensor],
    sizes: Sizes,
    largest_bytes: int,
    interval: int | None,
) -> list[Flow]:
    """Without an `interval`, it is the one that needs the least memory."""
    flows = list(flows)
    for n in range(len(flows)):
        if not isinstance(source := flows[n], TimeLoop) or source.replays:
            continue
        others = (flow for flow in flows if not isinstance(flow, TimeLoop))
        staying = set(outputs).union(*(flow.inputs for flow in others))
        for m in range(n + 1, len(flows)):
            if isinstance(reader := flows[m], TimeLoop):
                read = [t for t in reader.inputs if t in source.rows and t not in staying]
                if sum(map(sizes.bytes, read)) > largest_bytes:
                    pair = _replayed(source, reader, read, sizes, interval)
                    source, flows[m] = pair or (source, reader)
        flows[n] = source
    return flows


def _replayed(
    source: TimeLoop, reader: TimeLoop, read: Sequence[Tensor], sizes: Sizes, interval: int | None
) -> tuple[TimeLoop, TimeLoop] | None:
    replayed = (member for replay in reader.replays for member in replay.members)
    window = _window(source, reader, read)
    if window is None or any(tensor in read for member in replayed for tensor in member.inputs):
        return None
    newest, behind = window
    members = _behind(source, read)
    tensors = list(dict.fromkeys(tensor for member in members for tensor in member.outputs))
    lags = {t: max(source.longest_lags.get(t, 0), behind.get(t, 0)) for t in tensors}
    if not all(tensor in source.rows for tensor in tensors):
        return None
    margin, steps = max(lags.values()), max(sizes.of(m.row.extent) for m in members)
    length = max(interval or _best_interval(tensors, lags, steps, sizes), margin)
    if _LEAST_SAVING * (length + margin) > steps:
        return None

    copies = {tensor: replace(tensor) for tensor in tensors}
    saving, restoring = [], []
    for tensor in (tensor for tensor in tensors if lags[tensor]):
        save, restore = _save_and_restore(tensor, source.rows[tensor], lags[tensor], length)
        saving.append(save)
        restoring.append(restore)
    again = [replace(m, nest=_reading(m.nest, copies)) for m in restoring + members]
    # The reader enters a chunk at its last step if it goes backwards, and else at its first.
    entry = length - 1 if index.coefficient(newest, NOW) == -1 else 0
    rings = tuple((copies[t], source.rows[t].dim, length + lags[t]) for t in tensors)
    first, enters = newest // length * length, build.eq(newest % length, entry)
    replay = Replay(tuple(again), len(restoring), margin, length, first, enters, rings)
    kept = {tensor: copies[tensor] for tensor in read}
    readers = tuple(replace(m, nest=_reading(m.nest, kept)) for m in reader.members)
    return (
        replace(source, members=(*source.members, *saving)),
        replace(reader, members=readers, replays=(*reader.replays, replay)),
    )


def _window(
    source: TimeLoop, reader: TimeLoop, read: Sequence[Tensor]
) -> tuple[Expr, dict[Tensor, int]] | None:
    """The newest step of `source` that the reader needs NOW, and how far behind it each read is."""
    needs = []
    for member in reader.members:
        for access in (access for access in member.nest.reads if access.value in read):
            step = source.rows[access.value].step_of(access)
            needs.append((access.value, step, member))
    signs = {index.coefficient(step, m.row) for _, step, m in needs if m.row in m.step.vars}
    if signs not in ({1}, {-1}):
        return None
    sign = signs.pop() or 1
    offsets = [(tensor, step - member.step * sign) for tensor, step, member in needs]
    origin = index.extreme(offsets[0][1], upper=True)
    newest = origin + max((offset - origin).hi for _, offset in offsets)
    behind: dict[Tensor, int] = {}
    for tensor, offset in offsets:
        behind[tensor] = max(behind.get(tensor, 0), (newest - offset).hi)
    return (NOW * sign + newest, behind) if max(behind.values()) <= _WIDEST_WINDOW else None


def _behind(loop: TimeLoop, tensors: Collection[Tensor]) -> list[Member]:
    """The members that `tensors` need, with only the writes that they need."""
    needed = set(tensors)
    while True:
        members = []
        for member in loop.members:
            if writes := tuple(w for w in member.nest.writes if needed.intersection(w.tensors)):
                members.append(replace(member, nest=replace(member.nest, writes=writes)))
        inner = {tensor for member in members for tensor in member.inputs if tensor in loop.outputs}
        if inner <= needed:
            return members
        needed |= inner


def _best_interval(
    tensors: Sequence[Tensor], lags: dict[Tensor, int], steps: int, sizes: Sizes
) -> int:
    """K rows of each tensor are kept, and steps / K times its lag."""
    saved = sum(sizes.bytes(tensor) * lags[tensor] for tensor in tensors)
    return max(round(math.sqrt(steps * saved / sum(map(sizes.bytes, tensors)))), 1)


def _save_and_restore(tensor: Tensor, rows: Rows, lag: int, length: int) -> tuple[Member, Member]:
    """Both copy the `lag` rows that come before each chunk. One that does not exist is zero."""
    count = tensor.shape[rows.dim]
    start = rows.origin if rows.sign == 1 else rows.origin - count + 1
    rest = axes_over(without(tensor.shape, rows.dim))
    chunks = (start + count + lag - 1) // length + 1
    saved = Tensor("checkpoint", (chunks, const(lag), *(a.extent for a in rest)), tensor.dtype)

    def copy(first: Expr, steps: Expr, saves: bool) -> Member:
        row = axis(TIME, steps)
        at, ahead = list(indices_of(rest)), first + row + lag
        at.insert(rows.dim, (first + row - rows.origin) * rows.sign)
        kept = saved[ahead // length, ahead % length % lag, *indices_of(rest)]
        target, value = (kept, tensor[tuple(at)]) if saves else (tensor[tuple(at)], kept)
        axes = row, *(a for a in rest if not a.extent.equals(1))
        nest = Nest(axes, (Write((target.value,), target.args, (value,)),))
        return Member(nest, first, (ahead % length < lag) & (ahead >= 0))

    return copy(const(-lag), (chunks - 1) * length + lag, True), copy(start, count, False)


def _reading(nest: Nest, names: dict[Tensor, Tensor]) -> Nest:
    return nest.rewritten(lambda exprs: build.redirect(exprs, names))
