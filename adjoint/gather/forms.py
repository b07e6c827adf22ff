"""Recognises and tidies the kinds of index that can be inverted."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import FALSE, INDEX, TRUE, Expr, const, walk

Form = dict[Expr, Expr]
"""A linear form: the coefficient of each axis, a number or a product of sizes."""

_MOST_BRANCHES = 8
_TYPICAL_SIZE = const(1000)
_PIECEWISE = ("select", "min", "max")
_CONDITIONS = ("nonneg", "iszero", "and", "or", "not")


def has_axes(expr: Expr) -> bool:
    return any(var.is_axis for var in expr.vars)


def estimate(size: Expr) -> int:
    """A number to rank `size` by, whether or not it is symbolic."""
    return build.substitute(size, dict.fromkeys(size.vars, _TYPICAL_SIZE)).hi


def linear_form(expr: Expr, unknowns: Collection[Expr]) -> tuple[Form, Expr] | None:
    """`expr` as a linear form in `unknowns` plus a rest without them, if it is one."""
    if expr.tensors:
        return None
    atoms, offset = index.terms(expr)
    form: Form = {}
    rest = []
    for atom, scale in atoms.items():
        if atom.vars.isdisjoint(unknowns):
            rest.append((atom, scale))
            continue
        factors = index.factors(atom)
        moving = [factor for factor in factors if has_axes(factor)]
        if len(moving) > 1 or not moving[0].is_axis:
            return None
        sizes = (factor for factor in factors if factor is not moving[0])
        coefficient = functools.reduce(build.mul, sizes, const(scale))
        form[moving[0]] = form[moving[0]] + coefficient if moving[0] in form else coefficient
    if any(c.lo < 0 < c.hi for c in form.values()):
        return None
    return form, index.linear(rest, offset)


def value_range(form: Form) -> tuple[Expr, Expr]:
    """The least and greatest value of `form` over its axes."""
    reach = [(c * (axis.extent - 1), c.lo < 0) for axis, c in form.items()]
    least = index.linear((end, 1) for end, negative in reach if negative)
    return least, index.linear((end, 1) for end, negative in reach if not negative)


def magnitude(coefficient: Expr) -> Expr:
    return -coefficient if coefficient.lo < 0 else coefficient


def leading_digit(form: Form) -> Expr | None:
    """The axis whose one step is longer than the whole range of the others, if there is one."""
    top = max(form, key=lambda axis: estimate(magnitude(form[axis])))
    least, greatest = value_range({axis: c for axis, c in form.items() if axis is not top})
    return top if (greatest - least < magnitude(form[top])) is TRUE else None


def is_mixed_radix(form: Form) -> bool:
    """Whether the axes are digits of the form's value, and so follow from it."""
    form = dict(form)
    while form:
        if (top := leading_digit(form)) is None:
            return False
        del form[top]
    return True


def is_division(expr: Expr) -> bool:
    """Whether `expr` is // or % of something that moves, by a positive size that does not."""
    if expr.op not in ("floordiv", "floormod") or expr.dtype != INDEX or expr.tensors:
        return False
    return has_axes(expr.args[0]) and not has_axes(expr.args[1]) and expr.args[1].lo >= 0


def is_quasi_affine(root: Expr, also: Collection[str] = ()) -> bool:
    """Whether `root` is made of axes, sums, and products and divisions by sizes."""

    def allowed(expr: Expr) -> bool:
        if expr.op == "mul":
            return expr.dtype == INDEX and not all(map(has_axes, expr.args))
        is_index = expr.dtype in (INDEX, "bool")
        return is_index and (expr.op in ("var", "linear", *also) or is_division(expr))

    return not root.tensors and all(allowed(expr) for expr in walk([root]) if has_axes(expr))


def affine_cases(indices: Sequence[Expr], mask: Expr) -> Iterator[tuple[Sequence[Expr], Expr]]:
    """Splits a clamped or reflected read into affine reads, each with its own mask.

    x[max(i - 1, 0)]  ->  x[i - 1] where i >= 1, and x[0] where i < 1
    """
    piecewise = [i for i in indices if is_quasi_affine(i, (*_PIECEWISE, *_CONDITIONS))]
    branches = [expr for expr in walk(piecewise) if expr.op in _PIECEWISE and has_axes(expr)]
    if not branches or len(branches) > _MOST_BRANCHES:
        yield indices, mask
        return
    *_, a, b = (branch := branches[0]).args
    taken = branch.args[0] if branch.op == "select" else (a <= b if branch.op == "min" else a >= b)
    for condition, value in ((taken, a), (~taken, b)):
        if (narrower := mask & condition) is not FALSE:
            yield from affine_cases(build.substitute_all(indices, {branch: value}), narrower)


def reshape_offset(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr | None:
    """The read's offset in memory, if the divisions in its indices cancel there."""
    if not any(map(is_division, walk(indices))) or not all(map(is_quasi_affine, indices)):
        return None
    offset = index.row_major(indices, shape)
    for rule in (_as_quotient, _as_single_quotient):
        offset = _rewritten(offset, rule)
    return None if any(map(is_division, walk([offset]))) else offset


def _rewritten(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    return build.transform([root], rule)[0]


def _as_quotient(expr: Expr) -> Expr | None:
    """x % c  ->  x - c * (x // c)"""
    if expr.op != "floormod":
        return None
    x, divisor = expr.args
    return x - x // divisor * divisor


def _as_single_quotient(expr: Expr) -> Expr | None:
    """(a + x // d) // c  ->  (a * d + x) // (d * c), so that equal quotients look equal."""
    if not is_division(expr):
        return None
    for atom, scale in index.terms(expr.args[0])[0].items():
        if scale == 1 and atom.op == "floordiv" and is_division(atom):
            x, d = atom.args
            return ((expr.args[0] - atom) * d + x) // (d * expr.args[1])
    return None
