"""Groups nests under shared outer loops, so that what they exchange stays in cache."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from adjoint.ir import index
from adjoint.ir.expr import Expr, Tensor, axis, walk
from adjoint.ir.stage import Flow
from schedules.fusion.axes import coalesce, joined, walked_as_one
from schedules.fusion.greedy import Offer, merge_greedily
from schedules.nests.masks import live_points, masks_in
from schedules.nests.nest import TIME, Nest, Write
from schedules.work import Sizes, op_cost

_MOST_NESTS = 24
_LARGE_MATRIX = 2**16  # elements
_SERIAL_WORK = 2**16  # less than this runs on one thread anyway
_OPERATIONS_PER_BYTE = 64  # nests that do more for each shared byte gain nothing from a cache


@dataclass(frozen=True)
class Group:
    """Nests in order, all having the `shared` axes, and correct when run block by block."""

    nests: tuple[Nest, ...]
    shared: tuple[Expr, ...]

    @classmethod
    def of(cls, nest: Nest) -> Group:
        return cls((nest,), nest.axes)

    @functools.cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for nest in self.nests for tensor in nest.outputs))

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        read = dict.fromkeys(tensor for nest in self.nests for tensor in nest.inputs)
        return tuple(tensor for tensor in read if tensor not in self.outputs)

    @property
    def summary(self) -> str:
        """Such as "sum+map 4096x1024", after the largest nest."""
        nest = max(self.nests, key=lambda nest: Sizes().points(nest.axes))
        kinds = (
            "scatter" if w.cover else w.reducer.kind if w.reducer else "map" for w in nest.writes
        )
        shape = "x".join(repr(a.extent) for a in nest.axes) or "1"
        others = f" and {len(self.nests) - 1} more" if len(self.nests) > 1 else ""
        return f"{'+'.join(dict.fromkeys(kinds))} {shape}{others}"

    def canonical(self) -> Self:
        """Shared axes named g0, g1, ... and the others a0, a1, ..., as configs refer to them."""
        return self.sharing({a: axis(f"g{n}", a.extent) for n, a in enumerate(self.shared)})

    def coalesced(self) -> Self:
        """With neighbouring axes joined: in all the nests if they are shared, else in any."""
        for outer, inner in itertools.pairwise(self.shared):
            if all(walked_as_one(nest, outer, inner) for nest in self.nests):
                whole = axis(outer.name, outer.extent * inner.extent)
                nests = tuple(joined(nest, outer, inner, whole) for nest in self.nests)
                shared = tuple(whole if a is outer else a for a in self.shared if a is not inner)
                return replace(self, nests=nests, shared=shared).coalesced()
        return replace(self, nests=tuple(coalesce(n, frozenset(self.shared)) for n in self.nests))

    def sharing(self, names: dict[Expr, Expr]) -> Self:
        """The group with only the axes in `names` shared, under their new names."""
        nests = []
        for nest in self.nests:
            own = [a for a in nest.axes if a not in names and a.name != TIME]
            renaming = names | {a: axis(f"a{n}", a.extent) for n, a in enumerate(own)}
            unchanged = all(old is new for old, new in renaming.items())
            nests.append(nest if unchanged else nest.renamed(renaming))
        return replace(self, nests=tuple(nests), shared=tuple(names.values()))

    def slices(self, tensor: Tensor) -> dict[tuple[int, int], Expr]:
        """{(dimension, slice length): axis} where every access keeps to the axis's own slice."""
        accesses = [a for n in self.nests for a in n.reads + n.targets if a.value is tensor]
        found = [
            {
                (dim, length): a
                for dim, position in enumerate(access.args)
                for a in self.shared
                if (length := _slice_length(position, a))
            }
            for access in accesses
        ]
        return {key: a for key, a in found[0].items() if all(f.get(key) is a for f in found)}


def _slice_length(position: Expr, candidate: Expr) -> int:
    """m if `position` is m * candidate + rest with 0 <= rest < m, else 0."""
    step = index.coefficient(position, candidate)
    if not step or position.tensors:
        return 0
    rest = position - candidate * step
    return step if rest.lo >= 0 and rest.hi < step else 0


def group_nests(groups: Sequence[Flow], sizes: Sizes, workers: int, huge: int) -> list[Flow]:
    """`workers` independent blocks keep the target busy. Over `huge` bytes must not be stored."""
    return merge_greedily(groups, Group, lambda a, b: _merged(a, b, sizes, workers, huge))


def _merged(
    first: Group, second: Group, sizes: Sizes, workers: int, huge: int
) -> Offer[Group] | None:
    if len(first.nests) + len(second.nests) > _MOST_NESTS:
        return None
    flowing = [tensor for tensor in second.inputs if tensor in first.outputs]
    common = [tensor for tensor in second.inputs if tensor in first.inputs]
    pairings = {t: _pair_axes(first, second, t) for t in flowing + common}
    binding = flowing or [max(common, key=sizes.bytes)]
    pairs = [p for p in pairings[binding[0]] if all(p in pairings[t] for t in binding)]
    pairs = list({theirs: (mine, theirs) for mine, theirs in dict(pairs).items()}.values())
    # To share an input by columns would break up its rows, which costs more than it saves.
    rows = {
        a for (dim, _), a in first.slices(binding[0]).items() if dim < len(binding[0].shape) - 1
    }
    if not pairs or not (flowing or any(mine in rows for mine, _ in pairs)):
        return None
    saved = sum(2 * sizes.bytes(t) for t in flowing)
    saved += sum(sizes.bytes(t) for t in common if set(pairs) <= set(pairings[t]))
    touching = [n for n in first.nests + second.nests if {*binding} & {*n.inputs, *n.outputs}]
    # A group that holds a huge tensor takes in all that keeps its blocks, lest that be stored.
    holders = (g for g in (first, second) if any(sizes.bytes(t) > huge for t in g.outputs))
    urged = any(len(g.shared) == len(pairs) or sizes.bytes(binding[0]) > huge for g in holders)
    if not urged and max(_work(nest, sizes) for nest in touching) > _OPERATIONS_PER_BYTE * saved:
        return None
    if not urged and any(_needs_own_blocks(nest, second, sizes) for nest in touching):
        return None
    names = [axis(f"g{n}", mine.extent) for n, (mine, _) in enumerate(pairs)]
    mine, theirs = (dict(zip(side, names, strict=True)) for side in zip(*pairs, strict=True))
    writes = [
        (write, {name for a, name in side.items() if a in write.owned})
        for group, side in ((first, mine), (second, theirs))
        for nest in group.nests
        for write in nest.writes
    ]
    small = sum(sizes.points(nest.axes) for nest in first.nests + second.nests) < _SERIAL_WORK
    if not small and not _keeps_workers_busy(names, writes, sizes, workers, saved):
        return None
    return saved, lambda: Group(
        first.sharing(mine).nests + second.sharing(theirs).nests, tuple(names)
    )


def _pair_axes(first: Group, second: Group, tensor: Tensor) -> list[tuple[Expr, Expr]]:
    theirs = second.slices(tensor)
    return [
        (mine, theirs[key])
        for key, mine in first.slices(tensor).items()
        if key in theirs and theirs[key].extent is mine.extent
    ]


def _work(nest: Nest, sizes: Sizes) -> float:
    """Operations that a contraction repeats for each element; a map is bound by memory."""
    every_axis = set(nest.axes)
    if any(every_axis <= access.vars and _is_dense(access) for access in nest.reads + nest.targets):
        return 0.0
    varying = [e for e in walk(nest.values) if every_axis <= e.vars]
    points = live_points(nest.axes, masks_in(nest.where), sizes)
    return points * max(sum(map(op_cost, varying)), 1.0) / 2


def _needs_own_blocks(nest: Nest, reader: Group, sizes: Sizes) -> bool:
    """Threads that share out the rows of a ragged loop cannot share those of a large scatter."""
    scattered = (t for n in reader.nests for w in n.writes if w.cover for t in w.tensors)
    is_ragged = any(mask.tensors for mask in masks_in(nest.where))
    crowded = is_ragged and any(sizes.elements(tensor) >= _LARGE_MATRIX for tensor in scattered)
    return crowded or _picks_matrices(nest, sizes)


def _picks_matrices(nest: Nest, sizes: Sizes) -> bool:
    """Whether data picks a large operand, which must then be cut into blocks of its own."""
    return any(
        sizes.points(a for at in read.args if not at.tensors for a in at.vars) >= _LARGE_MATRIX
        for read in nest.reads
        if any(at.tensors for at in read.args) and len(read.vars) < len(nest.axes)
    )


def _is_dense(access: Expr) -> bool:
    return all(len(position.vars) <= 1 for position in access.args)


def _keeps_workers_busy(
    shared: Sequence[Expr],
    writes: Sequence[tuple[Write, set[Expr]]],
    sizes: Sizes,
    workers: int,
    saved: float,
) -> bool:
    """Each write comes with the shared axes that it owns."""

    def balanced(axes: Sequence[Expr]) -> bool:
        blocks = sizes.points(axes)
        return blocks >= 0.85 * workers * math.ceil(blocks / workers)

    if balanced([a for a in shared if all(a in owned for _, owned in writes)]):
        return True
    # Otherwise each worker needs a private copy of what is reduced along the shared axes.
    carried = {t for write, owned in writes if len(owned) < len(shared) for t in write.tensors}
    return balanced(shared) and workers * sum(map(sizes.bytes, carried)) <= saved
