"""Cuts a group into the runs of nests that one kernel can hold.

Such nests all walk the same rows, and either the same columns or none. A block owns whole rows,
so what one nest computes for a row or a point is in the right thread for the next.
"""

from collections.abc import Sequence

from adjoint.ir.expr import Expr, axis
from schedules.cuda.gpu import Gpu
from schedules.cuda.ragged import Ragged
from schedules.fusion.axes import coalesce
from schedules.fusion.greedy import Offer, merge_greedily
from schedules.fusion.groups import Group
from schedules.fusion.scans.sweep import Sweep
from schedules.machine import Machine
from schedules.nests.nest import Nest
from schedules.work import Sizes

_LONGEST_LONE_ROW = 2**15  # a longer one is shared out among blocks, if there are few of them


def regroup(group: Group, machine: Machine, sizes: Sizes) -> list[Group]:
    if isinstance(group, Sweep):
        return [group]
    gpu = Gpu.of(machine)

    def merge(first: Group, second: Group) -> Offer[Group] | None:
        nests = first.nests + second.nests
        rows = _rows(nests)
        if any(Ragged.of(nest, sizes) for nest in nests):
            return None
        if rows is None or not _pays(nests, rows, gpu, sizes):
            return None
        common = {*first.inputs, *first.outputs}.intersection(second.inputs)
        return sum(map(sizes.bytes, common)), lambda: Group(nests, rows)

    return merge_greedily([Group.of(nest) for nest in group.canonical().nests], Group, merge)


def canonical(group: Group) -> Group:
    """The kernel with as few axes as it can have: rows g0, g1, ... and columns a0, a1, ...."""
    if len(group.nests) == 1:
        return Group((coalesce(group.nests[0]),), ()).canonical()
    if _rows((joined := group.coalesced()).nests) == joined.shared:
        group = joined
    nests = group.nests
    columns = [a for a in all_axes(nests) if a not in group.shared]
    names = {a: axis(f"g{n}", a.extent) for n, a in enumerate(group.shared)}
    rows = tuple(names.values())
    names |= {a: axis(f"a{n}", a.extent) for n, a in enumerate(columns)}
    return Group(tuple(nest.renamed(names) for nest in nests), rows)


def all_axes(nests: Sequence[Nest]) -> tuple[Expr, ...]:
    return max((nest.axes for nest in nests), key=len)


def _rows(nests: Sequence[Nest]) -> tuple[Expr, ...] | None:
    """The axes that blocks may share out, or None if the nests do not fit one kernel."""
    every = frozenset(all_axes(nests))
    writes = [write for nest in nests for write in nest.writes]
    outputs = {tensor for write in writes for tensor in write.tensors}
    passed = {read for nest in nests for read in nest.reads if read.value in outputs}
    if any(w.cover for w in writes) or passed - {t for w in writes for t in w.targets}:
        return None
    spaces = {frozenset(nest.axes) for nest in nests} - {every}
    for nest in nests:
        for write in nest.writes:
            if write.reducer and passed.intersection(write.targets):
                spaces.add(write.owned.intersection(nest.axes))
    if len(spaces) > 1 or not all(space <= every for space in spaces):
        return None
    rows = next(iter(spaces), every)
    return tuple(a for a in all_axes(nests) if a in rows)


def _pays(nests: Sequence[Nest], rows: Sequence[Expr], gpu: Gpu, sizes: Sizes) -> bool:
    every = all_axes(nests)
    length = sizes.points(a for a in every if a not in rows)
    if length > _LONGEST_LONE_ROW and sizes.points(rows) < gpu.multiprocessors:
        return False
    large = [nest for nest in nests if len(nest.axes) == len(every)]
    if all(map(_streams, large)):
        return True
    # A contraction needs a tiling of its own, but takes in the work that follows on its results.
    alone = len(large) == 1 and large[0] is nests[0]
    return alone and sizes.points(rows) >= length


def _streams(nest: Nest) -> bool:
    """Whether some access visits a new element at every point."""
    return any(
        access.vars.issuperset(nest.axes) and all(len(i.vars) <= 1 for i in access.args)
        for access in nest.reads + nest.targets
    )
