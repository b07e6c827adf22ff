"""Finds the reads that may leave their tensors, and the exact condition under which they do.

    z[n, label[n]]                                 label[n] < 0 or label[n] >= 10
    if_then_else(label[n] != -100, z[n, ...], 0)   the same, and label[n] != -100
    if_then_else(0 <= i < 10, x[i], 0)             never

Kernels read zero outside a tensor, so memory is safe either way. A check turns it into an error.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.bounding_box import Overrun
from adjoint.ir.evaluate import can_tabulate, tabulate
from adjoint.ir.expr import FALSE, TRUE, Expr, Tensor, axis, walk
from adjoint.ir.stage import Stage

_MOST_PATHS = 8


@dataclass(frozen=True)
class Check:
    """The call fails if `strays` holds at any point of `axes`."""

    axes: tuple[Expr, ...]
    strays: Expr
    possible: Expr  # a condition on sizes alone, without which it never does
    message: str

    @property
    def reads_data(self) -> bool:
        return bool(self.strays.tensors)


def checks_of(
    stage: Stage, name: str, name_of: Callable[[Tensor], str], gates: Collection[Expr]
) -> Iterator[Check]:
    """Raises ValueError for a read that is sure to stray, as the shapes do not fit.

    `gates` guard a gradient's copies of reads that the forward pass has made already.
    """
    every = stage.axes + stage.reduce_axes
    runs = build.all_of(a.extent > 0 for a in every)
    for read, paths in _paths_to_reads(stage, gates).items() if runs is not FALSE else ():
        for dim, (position, extent) in enumerate(zip(read.args, read.value.shape, strict=True)):
            inside = (position >= 0) & (position < extent)
            open_paths = [path for path in paths if not build.implies(path, inside)]
            if not position.tensors:  # any guard on such an index is taken to be enough
                open_paths = [p for p in open_paths if _says_nothing_of(p, position)]
            if not open_paths:
                continue
            place = f"along dimension {dim}, whose size is {extent!r}" * extent.is_const
            place = place or f"along dimension {dim}"
            reading = f"{name!r} reads {name_of(read.value)!r}"
            strays = build.any_of(open_paths) & ~inside
            if position.tensors:
                message = f"{reading} at an index that is out of range {place}. {_REMEDY}"
                yield _check(every, runs & strays, runs, message)
            elif (reach := _reach(position)) and extent.is_const and TRUE in open_paths:
                if reach[0] < 0 or reach[1] >= extent.value:
                    raise ValueError(f"{reading} at {reach[0]} to {reach[1]} {place}")
            else:
                low, high = (index.extreme(position, upper) for upper in (False, True))
                possible = runs & ((low < 0) | (high >= extent))
                if possible is not FALSE:
                    yield _check(every, strays, possible, f"{reading} beyond its end {place}")


def check_of_range(overrun: Overrun, name_of: Callable[[Tensor], str]) -> Check:
    result, walked = name_of(overrun.result), name_of(overrun.walked)
    runs = build.all_of(a.extent > 0 for a in overrun.axes)
    message = f"{result!r} reduces over a range that reaches outside {walked!r}. Check its offsets"
    return _check(overrun.axes, runs & overrun.condition, runs, message)


_REMEDY = "To read zero there, write adjoint.or_zero(tensor[...])"


def _says_nothing_of(path: Expr, position: Expr) -> bool:
    return (
        not path.tensors
        and path.vars.isdisjoint(position.vars)
        and bool(position.vars or path is TRUE)
    )


def _reach(position: Expr) -> tuple[int, int] | None:
    """The least and the greatest value, if they are known exactly."""
    if all(a.is_axis and a.extent.is_const for a in index.terms(position)[0]):
        return position.lo, position.hi
    if not can_tabulate(position):
        return None
    values = tabulate(position, list(position.vars))
    return int(values.min()), int(values.max())


def _check(every: Collection[Expr], strays: Expr, possible: Expr, message: str) -> Check:
    """Over only the axes that matter, under names that make equal checks equal."""
    used = [a for a in every if a in strays.vars]
    names = {a: axis(f"i{n}", a.extent) for n, a in enumerate(used)}
    return Check(tuple(names.values()), build.substitute(strays, names), possible, message)


def _paths_to_reads(stage: Stage, gates: Collection[Expr]) -> dict[Expr, list[Expr]]:
    """For each read that may stray, the conditions under any of which it is made."""
    order, doubtful = walk(stage.exprs), set[Expr]()
    for expr in order:
        strays = expr.op == "load" and build.in_bounds(expr) is not TRUE
        if strays or not doubtful.isdisjoint(expr.args):
            doubtful.add(expr)
    paths: dict[Expr, list[Expr]] = defaultdict(list, {stage.where: [TRUE]})
    for value in stage.values:
        paths[value].append(stage.where)
    for expr in (expr for expr in reversed(order) if expr in doubtful):
        paths[expr] = _fewest(paths[expr])
        for arg, guard in _guarded_operands(expr, gates):
            if arg in doubtful:
                paths[arg] += [path & guard for path in paths[expr]]
    return {expr: paths[expr] for expr in order if expr.op == "load" and expr in doubtful}


def _guarded_operands(expr: Expr, gates: Collection[Expr]) -> list[tuple[Expr, Expr]]:
    match expr:
        case Expr("select", (condition, _, _)) if condition in gates:
            return [(condition, TRUE)]
        case Expr("select", (condition, then, otherwise)):
            return [(condition, TRUE), (then, condition), (otherwise, ~condition)]
        case Expr("and", args):
            return [(arg, build.all_of(args[:n])) for n, arg in enumerate(args)]
        case Expr("or", args):
            return [(arg, ~build.any_of(args[:n])) for n, arg in enumerate(args)]
    return [(arg, TRUE) for arg in expr.args]


def _fewest(paths: list[Expr]) -> list[Expr]:
    """Leaves out each path that implies a shorter one. Too many become one."""
    kept: list[Expr] = []
    for path in sorted(dict.fromkeys(paths), key=lambda path: len(build.conjuncts(path))):
        if path is not FALSE and not any(build.implies(path, other) for other in kept):
            kept.append(path)
    if len(kept) <= _MOST_PATHS:
        return kept
    common = (c for c in build.conjuncts(kept[0]) if all(build.implies(p, c) for p in kept))
    return [build.all_of([*common, build.any_of(kept)])]
