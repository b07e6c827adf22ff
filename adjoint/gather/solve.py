"""Solves a read's index equations one at a time, the most telling first."""

from collections.abc import Sequence

from adjoint.gather import forms
from adjoint.gather.domain import Domain, Equation, Gather
from adjoint.gather.invert import can_invert, impose, invert
from adjoint.gather.window import fit_window
from adjoint.ir import build, index
from adjoint.ir.expr import Expr, const, walk


def solve(
    domain: Domain, targets: Sequence[Expr], indices: Sequence[Expr], optimize: bool
) -> Gather:
    """The gather over the points of `domain` where indices == targets."""
    domain.equations = _equations(targets, indices, optimize)
    domain.replace({a: const(0) for a in domain.axes if a.extent.equals(1)})
    if optimize:
        _eliminate(domain)
    while domain.equations:
        _compare(domain, domain.equations.pop(0))
    return domain.finish(targets)


def _equations(targets: Sequence[Expr], indices: Sequence[Expr], optimize: bool) -> list[Equation]:
    shape = [target.extent for target in targets]
    targets = [const(0) if target.extent.equals(1) else target for target in targets]
    if optimize and (offset := forms.reshape_offset(indices, shape)) is not None:
        size = index.row_major([extent - 1 for extent in shape], shape) + 1
        return [Equation(offset, index.row_major(targets, shape), size)]
    return [Equation(*dimension) for dimension in zip(indices, targets, shape, strict=True)]


def _eliminate(domain: Domain) -> None:
    domain.tighten()
    domain.split_divided_axes()
    for equation in domain.equations:
        _clear_fractional_stride(domain, equation)
    _name_quotients(domain)
    while domain.equations:
        unknowns = set(domain.unknowns)
        options = [(forms.linear_form(e.index, unknowns), e) for e in domain.equations]
        linear = [(*split, e) for split, e in options if split and can_invert(split[0])]
        if not linear:
            break
        form, rest, equation = min(linear, key=lambda option: _urgency(option[0], option[2]))
        domain.equations = [e for e in domain.equations if e is not equation]
        if equation.target is None:
            impose(domain, form, -rest)
            continue
        value = equation.target - build.substitute(rest, domain.coordinates)
        for coordinate, position in invert(domain, form, value):
            domain.set_coordinate(coordinate, position)
    while domain.equations:
        _search(domain, domain.equations.pop(0))
    domain.tighten()


def _urgency(form: forms.Form, equation: Equation) -> tuple[int, int]:
    """Equations that determine all their axes go first, since they shorten the others."""
    is_tie = equation.target is None
    if forms.is_mixed_radix(form):
        return 0 if is_tie else 1, len(form)
    return 3 if is_tie else 2, len(form)


def _clear_fractional_stride(domain: Domain, equation: Equation) -> None:
    """t == a i // c + k  ->  c t == a i - r + c k, with r < c, as in adaptive pooling.

    With a > c the quotient skips values, so as an axis of its own it would make the sum too long.
    """
    atoms = index.terms(equation.index)[0]
    divisions = [expr for expr in walk([equation.index]) if forms.is_division(expr)]
    if len(divisions) != 1 or atoms.get(quotient := divisions[0]) != 1:
        return
    dividend, divisor = quotient.args
    if (
        quotient.op != "floordiv"
        or not divisor.is_const
        or not forms.is_quasi_affine(equation.index)
    ):
        return
    if max(map(abs, index.terms(dividend)[0].values())) > divisor.value:
        rest = equation.index - quotient - _coordinate_for(domain, equation)
        equation.index = dividend - domain.new_axis("r", divisor) + rest * divisor
        equation.target = None


def _coordinate_for(domain: Domain, equation: Equation) -> Expr:
    """An axis that stands for the equation's target."""
    assert equation.target is not None and equation.extent is not None
    coordinate = domain.new_axis("t", equation.extent)
    domain.set_coordinate(coordinate, equation.target)
    return coordinate


def _name_quotients(domain: Domain) -> None:
    """x[e // c], x[e % c]  ->  x[q], x[r], with the further equation e == c q + r."""
    named: dict[tuple[Expr, ...], tuple[Expr, Expr]] = {}

    def name(expr: Expr) -> Expr | None:
        if not forms.is_division(expr):
            return None
        if expr.args not in named:
            dividend, divisor = expr.args
            first, last = (index.extreme(dividend, upper) // divisor for upper in (False, True))
            quotient = domain.new_axis("q", last - first + 1) + first
            remainder = domain.new_axis("r", divisor)
            domain.equations.append(Equation(dividend - quotient * divisor - remainder))
            named[expr.args] = quotient, remainder
        return named[expr.args][expr.op == "floormod"]

    for equation in list(domain.equations):
        if forms.is_quasi_affine(equation.index):
            (equation.index,) = build.transform([equation.index], name)


def _search(domain: Domain, equation: Equation) -> None:
    """An equation with no closed-form solution: compares indices in as few places as it can."""
    position, unknowns = equation.index, domain.unknowns
    if equation.target is not None and not position.tensors and position.vars.isdisjoint(unknowns):
        known = build.substitute(position, domain.coordinates)
        domain.reached.append(build.eq(equation.target, known))
        return
    coordinate = _compare(domain, equation)
    if coordinate is not None and (window := fit_window(position, unknowns, domain.axes)):
        step = domain.new_axis(window.axis.name, const(window.width), window.axis)
        domain.replace({window.axis: window.start(coordinate) + step})


def _compare(domain: Domain, equation: Equation) -> Expr | None:
    """Keeps an equation as a condition: a one-hot sum, which a scheduler can turn into a scatter.

    gradient[ids[i]] += v[i]  ->  gradient[t] = sum(v[i] for i where t == ids[i])

    Returns the axis that stands for the equation's target, if it has one.
    """
    if equation.target is None:
        domain.conditions.append(build.eq(equation.index, 0))
        return None
    coordinate = _coordinate_for(domain, equation)
    domain.checks.append(build.eq(coordinate, equation.index))
    return coordinate
