"""Gradient rules for what has no equation to differentiate: extern operators and calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import te, tirx

from adjoint.arguments import one_per_input
from adjoint.errors import NotDifferentiableError
from adjoint.graph import Graph
from adjoint.ir import build
from adjoint.ir.expr import Expr, const
from adjoint.ir.numeric import INTRINSICS

CustomRule = Callable[[Expr, Expr], Sequence[Expr | None] | None]
"""(operation, its gradient) -> a gradient per operand, or None to use the built-in rule."""

RuleFunction = Callable[[Any, list[Any], Any], Any]
Decorated = TypeVar("Decorated", bound=RuleFunction)


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    batched: bool


_rules: dict[str, Rule] = {}


def register_gradient(name: str, *, batched: bool = False) -> Callable[[Decorated], Decorated]:
    """Registers `rule(output, inputs, head)`, which returns one gradient, or None, per input.

    `name` is the name or tag of a `te.extern` operator, and the arguments are tensors. Or it is
    the function of a `call_pure_extern` or an intrinsic such as "tirx.round", and they are scalar
    expressions. A later rule for the same name replaces the earlier one.

    `head` has the shape of `output`. With `batched`, it may have further leading dimensions,
    which the rule's gradients must then have too; without, they are added to what it returns.
    """
    if not isinstance(name, str):
        raise TypeError('name the operator, as in @adjoint.register_gradient("my_op")')

    def register(function: Decorated) -> Decorated:
        _rules[name] = Rule(function, batched)
        return function

    return register


def operator_rule(output: te.Tensor) -> Rule:
    op = output.op
    if rule := _rules.get(op.name) or _rules.get(op.tag):
        return rule
    raise NotDifferentiableError(
        f"cannot differentiate {output.name!r}: {_missing(op.name, 'opaque operator', 'tensor')}"
    )


def _missing(name: str, what: str, unit: str) -> str:
    return (
        f"the {what} {name!r} has no gradient rule. Add one:\n\n"
        f"    @adjoint.register_gradient({name!r})\n"
        f"    def rule(output, inputs, head):\n"
        f"        return [...]  # one {unit} per input, or None\n\n"
        "or treat the result as a constant with adjoint.stop_gradient"
    )


def scalar_rule(graph: Graph) -> CustomRule:
    """Applies registered rules to the calls inside expressions."""

    def apply(call: Expr, g: Expr) -> Sequence[Expr | None] | None:
        if call.op == "foreign":
            name = next((text for text in call.value[1] if text), call.value[0])
            if name not in _rules:
                raise NotDifferentiableError(_missing(name, "call", "expression"))
        elif call.op not in INTRINSICS or (name := f"tirx.{call.op}") not in _rules:
            return None
        # The rule is linear in the head, so it runs in the call's own type on a head of one.
        one = const(1, call.dtype)
        values = [call, *call.args, one]
        stand_ins = [tirx.Var(f"v{n}", value.dtype) for n, value in enumerate(values)]
        partials = _rules[name].function(stand_ins[0], stand_ins[1:-1], stand_ins[-1])
        scope = dict(zip(stand_ins, values, strict=True))
        return [
            None if p is None else g * build.cast(graph.importer.expr(_as_expr(p), scope), g.dtype)
            for p in one_per_input(partials, len(call.args), f"the rule for {name!r}")
        ]

    return apply


def _as_expr(value: Any) -> Any:
    return tirx.const(value, "float64") if isinstance(value, int | float) else value
