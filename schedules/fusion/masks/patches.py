"""A tensor that is read only inside its mask need not be written outside it."""

from collections.abc import Collection
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, const
from adjoint.ir.stage import Stage
from schedules.fusion.groups import Group
from schedules.nests.masks import masks_of
from schedules.nests.nest import Nest, Write


def masked_nest(stage: Stage) -> Nest:
    """A map that is zero outside some masks gets them as its `where`, like a reduction."""
    if stage.reducer or not (masks := masks_of(stage)):
        return Nest.of(stage)
    condition, value, zero = stage.values[0].args
    rest = build.all_of(c for c in build.conjuncts(condition) if c not in masks)
    inside = build.select(rest, value, zero)
    return Nest.of(replace(stage, values=(inside,), where=build.all_of(masks)))


def is_patchy(nest: Nest, group: Group, needed: Collection[Tensor]) -> bool:
    """Whether its conditions rule out whole results, and nothing reads any of those."""
    axes = set(nest.axes)
    pairs = [
        (write, condition)
        for write in nest.writes
        for condition in build.conjuncts(nest.where)
        if axes & condition.vars <= write.indexed
    ]
    return bool(pairs) and all(_is_unread(*pair, group, needed) for pair in pairs)


def with_needed_zeros(group: Group, needed: Collection[Tensor]) -> Group:
    """Afterwards, a plain store under a `where` may write anything outside it."""

    def kept(nest: Nest) -> Nest:
        if nest.where is TRUE or all(w.reducer for w in nest.writes):
            return nest
        return nest if is_patchy(nest, group, needed) else _unmasked(nest)

    # A nest that loses its masks reads more, so readers go first.
    for n in reversed(range(len(group.nests))):
        group = replace(
            group, nests=(*group.nests[:n], kept(group.nests[n]), *group.nests[n + 1 :])
        )
    return group


def _unmasked(nest: Nest) -> Nest:
    writes = []
    for write in nest.writes:
        fills = write.reducer.identity if write.reducer else (const(0, write.values[0].dtype),)
        pairs = zip(write.values, fills, strict=True)
        writes.append(replace(write, values=tuple(build.select(nest.where, *p) for p in pairs)))
    return Nest(nest.axes, tuple(writes))


def _is_unread(write: Write, condition: Expr, group: Group, needed: Collection[Tensor]) -> bool:
    if write.cover or any(tensor in needed for tensor in write.tensors):
        return False
    for reader in group.nests:
        for read in (read for read in reader.reads if read.value in write.tensors):
            point = point_at(write.index, read.args)
            known = all(var in point for var in condition.vars if var.is_axis)
            if not known or not build.implies(reader.where, build.substitute(condition, point)):
                return False
    return True


def point_at(written: tuple[Expr, ...], element: tuple[Expr, ...]) -> dict[Expr, Expr]:
    """The axes' values at which an index is `element`:  8 a + b == i  ->  a = i // 8, b = i % 8."""
    point = {}
    for position, wanted in zip(written, element, strict=True):
        digits, offset = index.terms(position)
        rest = wanted - offset
        for a, step in digits.items():
            position -= a * step
            if not a.is_axis or (position - offset).lo < 0 or (position - offset).hi >= step:
                break
            point[a], rest = rest // step, rest % step
    return point
