"""Stores a costly value that a stage computes at several neighbouring points.

    dx[i] = f(x[i - 1], x[i]) - f(x[i], x[i + 1])
    ->  part[j] = f(x[j - 1], x[j]) for j <= n;   dx[i] = part[i] - part[i + 1]

The gradient of any function of differences has this form.
"""

from collections import defaultdict

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, is_float, loads, walk
from adjoint.ir.scan import indices_of
from adjoint.ir.stage import Stage
from schedules.fusion.recompute import axes_as_read, is_costly
from schedules.work import Sizes, arithmetic

_LEAST_SAVED = 24  # operations for each point
_LONGEST_SHIFT = 8

Shift = dict[Expr, int]


def outline_shifted(stage: Stage, sizes: Sizes, largest_bytes: int) -> list[Stage]:
    if stage.reducer or len(stage.reads) < 2 or not is_costly(stage.values[0]):
        return [stage]
    families: dict[Expr, dict[Expr, Shift]] = defaultdict(dict)
    for expr in walk(stage.values):
        if is_float(expr.dtype) and is_costly(expr) and (shift := _shift_of(expr)):
            centred = build.substitute(expr, {a: a - n for a, n in shift.items()})
            families[centred][expr] = shift
    saved = {centred: (len(own) - 1) * arithmetic([centred]) for centred, own in families.items()}
    best = max(saved, key=saved.__getitem__, default=None)
    if best is None or saved[best] < _LEAST_SAVED:
        return [stage]
    members, used = families[best], axes_as_read(best)
    first, last = (
        {a: pick(s.get(a, 0) for s in members.values()) for a in used} for pick in (min, max)
    )
    shape = tuple(a.extent + (last[a] - first[a]) for a in used)
    tensor = Tensor(f"{stage.outputs[0].name}_shifted", shape, best.dtype)
    if sizes.bytes(tensor) > largest_bytes:
        return [stage]
    axes = tuple(axis(f"i{n}", extent) for n, extent in enumerate(shape))
    moved = {a: at + first[a] for a, at in zip(used, indices_of(axes), strict=True)}
    reads = {
        expr: tensor[tuple(a + (shift.get(a, 0) - first[a]) for a in used)]
        for expr, shift in members.items()
    }
    rest = stage.rewritten(lambda exprs: build.substitute_all(exprs, reads))
    part = Stage((tensor,), axes, (build.substitute(best, moved),))
    return [part, *outline_shifted(rest, sizes, largest_bytes)]


def _shift_of(expr: Expr) -> Shift | None:
    """The least constant that is added to each axis, if indices are all that use the axes.

    A condition on an axis would not do: it may have been simplified for the axis's own range.
    """
    shift: Shift = {}
    for position in (position for read in loads([expr]) for position in read.args if position.vars):
        atoms, offset = index.terms(position)
        (a, step), *others = atoms.items()
        if others or step != 1 or not a.is_axis or abs(offset) > _LONGEST_SHIFT:
            return None
        shift[a] = min(shift.get(a, offset), offset)
    bare = (
        a for e in walk([expr]) if e.op != "load" and e.tensors for a in e.args if not a.tensors
    )
    return None if any(a.vars for a in bare) else shift
