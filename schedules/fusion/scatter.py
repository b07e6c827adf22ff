"""Turns one-hot sums into scatters and gathers, whose cost is linear in the indices."""

from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, axis
from schedules.nests.masks import masks_in
from schedules.nests.nest import Nest
from schedules.work import Sizes

_SHORTEST_SOLVED = 8
_LARGEST_DUPLICATED_BYTES = 2**17
_CACHE_LINE = 16  # elements
_WIDEST_UNDIVIDED_ROW = 2**13  # threads share out the columns of a wider one, which is even


def solve_one_hot(nest: Nest, sizes: Sizes) -> Nest:
    """dx[v] = sum(g[i] for i where v == ids[i])  ->  dx[ids[i]] += g[i]."""
    (write,) = nest.writes
    if write.reducer is None or not nest.reduced(write):
        return nest
    solutions = [
        (sizes.of(unknown.extent), unknown, condition)
        for condition in build.conjuncts(nest.where)
        if condition.op == "iszero"
        for unknown in nest.axes
        if index.coefficient(condition.args[0], unknown) in (1, -1)
        and _is_worth_solving(nest, condition.args[0], unknown, sizes)
    ]
    if not solutions:
        return _with_selects(nest)
    _, unknown, condition = max(solutions, key=lambda solution: solution[0])
    difference = condition.args[0]
    value = unknown - difference * (index.coefficient(difference, unknown) or 1)
    cover = write.cover
    if unknown in write.owned:
        spare = {unknown: axis(f"{unknown.name}_all", unknown.extent)}
        cover = tuple(build.substitute_all(cover or write.index, spare))
    others = build.all_of(c for c in build.conjuncts(nest.where) if c is not condition)
    nest = Nest(nest.axes, (replace(write, cover=cover),), others)
    nest = nest.substituted({unknown: value}, [a for a in nest.axes if a is not unknown])
    in_range = (value >= 0) & (value < unknown.extent)
    return solve_one_hot(replace(nest, where=in_range & nest.where), sizes)


def _with_selects(nest: Nest) -> Nest:
    """A comparison with data that changes along the reduction is a select, not a loop bound."""
    (write,) = nest.writes
    assert write.reducer
    parts = build.conjuncts(nest.where)
    tests = [c for c in parts if c.tensors and c.op == "iszero"]
    if not tests or write.cover or write.reducer.kind == "custom" or len(write.values) > 1:
        return nest
    value = build.select(build.all_of(tests), write.values[0], write.reducer.identity[0])
    where = build.all_of(c for c in parts if c not in tests)
    return Nest(nest.axes, (replace(write, values=(value,)),), where)


def _is_worth_solving(nest: Nest, difference: Expr, unknown: Expr, sizes: Sizes) -> bool:
    (write,) = nest.writes
    if unknown not in write.owned:
        return True
    # If a reduced axis can be solved for instead, the result stays a gather.
    if any(index.coefficient(difference, k) in (1, -1) for k in nest.reduced(write)):
        return False
    is_long = sizes.of(unknown.extent) >= _SHORTEST_SOLVED
    return unknown in write.index and bool(write.cover or is_long or masks_in(nest.where))


def partitioned(nest: Nest, parts: int, sizes: Sizes) -> Nest:
    """Gives a large scatter an axis whose points each own a range of rows, and skip all others.

    Threads that take one part each need no atomics and no private copies.
    """
    write = nest.writes[0]
    if not write.cover or parts == 1 or sizes.bytes(write.tensors[0]) <= _LARGEST_DUPLICATED_BYTES:
        return nest
    # Each part would have to walk every range of a ragged loop, or test every column's own row.
    columns = [a for a in nest.axes if a in write.owned]
    repeats = masks_in(nest.where) or any(at.tensors and at.vars & {*columns} for at in write.index)
    if sizes.points(columns) >= (parts * _CACHE_LINE if repeats else _WIDEST_UNDIVIDED_ROW):
        return nest
    dim = next(n for n, position in enumerate(write.cover) if position.vars)
    spare, row = write.cover[dim], write.index[dim]
    if not spare.is_axis or spare in nest.axes:
        return nest
    part, rows = axis("part", parts), (spare.extent + (parts - 1)) // parts
    cover = (*write.cover[:dim], part * rows + axis(spare.name, rows), *write.cover[dim + 1 :])
    mine = (row >= part * rows) & (row < (part + 1) * rows)
    return Nest((part, *nest.axes), (replace(write, cover=cover),), nest.where & mine)
