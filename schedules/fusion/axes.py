"""Changes of loop variables that make accesses affine, and rows longer."""

import itertools
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import FALSE, Expr, axis, const, walk
from adjoint.ir.reducers import COMBINE
from schedules.nests.nest import TIME, Nest, offset

_MOST_SPLITS = 8


def split_divided(nest: Nest) -> Nest:
    """Splits each axis that is read through // or %:  d // 7, d % 7  ->  d_o, d_i."""
    for _ in range(_MOST_SPLITS):
        found = _divided_axis(nest)
        if found is None:
            break
        nest = split(nest, *found)
    return nest


def _divided_axis(nest: Nest) -> tuple[Expr, int] | None:
    conditions = [e.args[0] for e in walk(nest.exprs) if e.op in ("nonneg", "iszero")]
    needed = walk([*map(offset, nest.reads + nest.targets), *conditions])
    # A reshape's divisions cancel in flat offsets, but an even split lines it up with its source.
    optional = walk(position for read in nest.reads for position in read.args)
    for n, expr in enumerate(needed + optional):
        if expr.op in ("floordiv", "floormod") and not expr.tensors and expr.args[1].is_const:
            dividend, divisor = expr.args[0], expr.args[1].value
            for candidate in sorted(nest.axes, key=lambda a: -a.hi):
                step = abs(index.coefficient(dividend, candidate) or 0)
                factor = divisor // step if step and divisor % step == 0 else 1
                if not 1 < factor <= candidate.hi:
                    continue
                even = (candidate.extent % factor).equals(0)
                if even or (n < len(needed) and _surplus_is_outside(nest, candidate)):
                    return candidate, factor
    return None


def _surplus_is_outside(nest: Nest, whole: Expr) -> bool:
    """Whether points past an axis's end write nothing. Within a row, they would hit the next."""
    targets = [write.targets[0] for write in nest.writes if whole in write.owned]
    beyond = build.substitute_all(targets, {whole: whole.extent})
    return all(build.in_bounds(target) is FALSE for target in beyond)


def split(nest: Nest, whole: Expr, factor: int) -> Nest:
    outer = axis(f"{whole.name}o", (whole.extent + (factor - 1)) // factor)
    inner = axis(f"{whole.name}i", factor)
    position = outer * factor + inner
    axes = [part for a in nest.axes for part in ((outer, inner) if a is whole else (a,))]
    result = nest.substituted({whole: position}, axes)
    # Surplus points of an indexed axis fall outside the tensor; those of a reduced one do not.
    if any(whole not in write.owned for write in nest.writes):
        result = replace(result, where=result.where & (position < whole.extent))
    return result.without_unit_axes()


def walk_forwards(nest: Nest) -> Nest:
    """Turns around the axes that only walk backwards through rows or chunks: n - 1 - i -> i."""
    accesses = [offset(access) for access in nest.reads + nest.targets]
    divided = [e.args[0] for e in walk(accesses) if e.op == "floordiv"]
    if any(w.reducer and w.reducer.kind not in COMBINE for w in nest.writes):
        return nest
    turned = {}
    for a in nest.axes:
        steps = {index.coefficient(position, a) for position in divided if a in position.vars}
        steps = steps or {index.coefficient(position, a) for position in accesses}
        if -1 in steps and 1 not in steps:
            turned[a] = a.extent - 1 - a
    return nest.substituted(turned, nest.axes) if turned else nest


def coalesce(nest: Nest, keep: frozenset[Expr] = frozenset()) -> Nest:
    """Joins neighbouring axes that every access walks as one."""
    for outer, inner in itertools.pairwise(nest.axes):
        if not {outer, inner} & keep and outer.name != TIME and walked_as_one(nest, outer, inner):
            whole = axis(outer.name, outer.extent * inner.extent)
            return coalesce(joined(nest, outer, inner, whole), keep)
    return nest


def joined(nest: Nest, outer: Expr, inner: Expr, whole: Expr) -> Nest:
    parts = {outer: whole // inner.extent, inner: whole % inner.extent}
    return nest.substituted(
        parts, [whole if a is outer else a for a in nest.axes if a is not inner]
    )


def walked_as_one(nest: Nest, outer: Expr, inner: Expr) -> bool:
    if not inner.extent.is_const or any(
        (outer in w.owned) != (inner in w.owned) for w in nest.writes
    ):
        return False
    pair = {outer, inner}
    accesses = [a for a in nest.reads + nest.targets if pair & a.vars]
    hidden = {access: const(0, access.dtype) for access in nest.reads}
    for expr in walk([nest.where, *nest.values]):
        if expr.op != "load" and not expr.tensors and pair & expr.vars and expr.dtype != "int64":
            return False
        if (
            expr.op != "load"
            and expr.tensors
            and any(pair & a.vars and not a.tensors for a in expr.args)
        ):
            return False
    if any(write.cover for write in nest.writes) and any(
        pair & position.vars and position.tensors for w in nest.writes for position in w.index
    ):
        return False
    for access in accesses:
        if pair & build.substitute(build.in_bounds(access), hidden).vars:
            return False
        flat = build.substitute(offset(access), hidden)
        steps = [index.coefficient(flat, a) for a in (outer, inner)]
        if steps[0] is None or steps[1] is None or steps[0] != steps[1] * inner.extent.value:
            return False
    return True


def unroll(nest: Nest, short: Expr) -> Nest:
    """One write for each value of an axis that all the writes own."""
    rest = [a for a in nest.axes if a is not short]
    copies = [nest.substituted({short: const(n)}, rest) for n in range(short.extent.value)]
    return Nest(tuple(rest), tuple(write for copy in copies for write in copy.writes), nest.where)
