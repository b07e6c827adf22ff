"""Reverse mode through one scalar expression, from its value down to the tensors it reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from adjoint.cotangent import Cotangent, accumulator, total
from adjoint.errors import NotDifferentiableError
from adjoint.ir import build
from adjoint.ir.expr import FALSE, Expr, Tensor, const, is_float, walk
from adjoint.rules.registry import CustomRule
from adjoint.rules.scalar import RULES, first_operand_wins

Factored = tuple[tuple[Expr, ...], Expr]


def pull_back(
    seeds: Sequence[tuple[Expr, Cotangent]],
    wanted: frozenset[Tensor],
    stored: Mapping[Expr, Expr],
    custom: CustomRule,
) -> dict[Expr, Cotangent]:
    """The gradient of each distinct read of a `wanted` tensor, given those of some expressions.

    `stored` maps a subexpression to a read that gives its value without recomputing it.
    """
    nodes = walk(root for root, _ in seeds)
    gates = _Gates(nodes)
    arriving: dict[Expr, list[Cotangent]] = {}
    for root, seed in seeds:
        arriving.setdefault(root, []).append(seed)

    def is_active(expr: Expr) -> bool:
        return is_float(expr.dtype) and not wanted.isdisjoint(expr.tensors)

    reads = {}
    for expr in reversed(nodes):
        if expr not in arriving or not is_active(expr):
            continue
        cotangent = total(arriving.pop(expr))
        if expr.op == "load":
            if expr.value in wanted:
                reads[expr] = cotangent
            continue
        # A stored value would hide the gates among its factors.
        result = expr if gates.found else stored.get(expr, expr)
        for operand, part in _step(expr, result, cotangent, is_active, custom):
            if part.mask is not FALSE and not part.value.equals(0):
                arriving.setdefault(operand, []).append(gates.extract(part))
    return dict(reversed(reads.items()))


def _step(
    expr: Expr,
    result: Expr,
    cotangent: Cotangent,
    is_active: Callable[[Expr], bool],
    custom: CustomRule,
) -> Iterator[tuple[Expr, Cotangent]]:
    match expr:
        case Expr("select", (Expr("vanishes"), _, product)):
            # A guard only turns 0 * NaN into 0: the product still varies with a gate that is 0.
            yield product, cotangent
        case Expr("select", (condition, then, otherwise)):
            yield then, cotangent.where(condition)
            yield otherwise, cotangent.where(~condition)
        case Expr("max" | "min", (a, b)):
            condition = first_operand_wins(expr)
            yield a, cotangent.where(condition)
            yield b, cotangent.where(~condition)
        case Expr("mul", (a, b)) if a is b:
            g = cotangent.value
            yield a, replace(cotangent, value=g * 2 * build.cast(a, g.dtype))
        case _:
            values = _operand_gradients(expr, result, cotangent.value, is_active, custom)
            for operand, value in zip(expr.args, values, strict=True):
                if value is not None and is_active(operand):
                    typed = build.cast(value, accumulator(operand.dtype))
                    yield operand, replace(cotangent, value=typed)


def _operand_gradients(
    expr: Expr, result: Expr, g: Expr, is_active: Callable[[Expr], bool], custom: CustomRule
) -> Sequence[Expr | None]:
    if expr.op == "cast":
        return [g]
    if expr.op == "reinterpret":
        _refuse_bit_tricks(expr, is_active)
    if not any(map(is_active, expr.args)):
        return [None] * len(expr.args)
    if (values := custom(expr, g)) is not None:
        return values
    operands = [build.cast(operand, g.dtype) for operand in (result, *expr.args)]
    return [
        rule(g, *operands) if rule and is_active(operand) else None
        for rule, operand in zip(RULES[expr.op], expr.args, strict=True)
    ]


def _refuse_bit_tricks(expr: Expr, is_active: Callable[[Expr], bool]) -> None:
    """Integers carry no gradient, but a float that goes through its own bits should have one."""
    if any(e.op == "reinterpret" and is_active(e.args[0]) for e in walk([expr])):
        raise NotDifferentiableError(
            "it computes a float from the bits of another. Write it with float operations, "
            "or give the gradient with differentiate(..., override=...)"
        )


class _Gates:
    """The gates of the guards in an expression that is itself a gradient."""

    def __init__(self, nodes: Sequence[Expr]) -> None:
        self.found = {expr.args[0] for expr in nodes if expr.op == "vanishes"}
        self._factored: dict[Expr, Factored] = {}

    def extract(self, cotangent: Cotangent) -> Cotangent:
        """Moves the gates among the factors of the value to `gates`, so they guard again."""
        if not self.found:
            return cotangent
        for expr in walk([cotangent.value]):
            if expr not in self._factored:
                self._factored[expr] = self._factor(expr)
        gates, rest = self._factored[cotangent.value]
        return Cotangent(rest, cotangent.mask, cotangent.gates + gates)

    def _factor(self, expr: Expr) -> Factored:
        if expr in self.found:
            return (expr,), const(1, expr.dtype)
        if expr.op not in ("mul", "neg", "div", "cast") or not is_float(expr.dtype):
            return (), expr
        parts = [self._factored[arg] for arg in expr.args]
        if expr.op == "div":
            parts[1] = (), expr.args[1]
        gates = tuple(gate for own, _ in parts for gate in own)
        return gates, build.rebuild(expr, [rest for _, rest in parts])
