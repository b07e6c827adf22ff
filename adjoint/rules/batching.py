"""Runs a registered rule, written for a plain head, on a head with leading dimensions."""

from dataclasses import replace
from typing import Any

from tvm import te

from adjoint.arguments import one_per_input, tensor_list
from adjoint.errors import NotDifferentiableError
from adjoint.gather import Names
from adjoint.graph import Graph
from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.stage import Stage
from adjoint.rules.registry import Rule


def apply_rule(graph: Graph, rule: Rule, output: te.Tensor, head: te.Tensor) -> Any:
    """What `rule` gives for the inputs of `output`, with the leading dimensions of `head`."""
    inputs, name = list(output.op.input_tensors), f"the rule for {output.op.name!r}"
    prefix = graph.tensor(head).shape[: head.ndim - output.ndim]
    if rule.batched or not prefix:
        return rule.function(output, inputs, head)

    row = te.placeholder(output.shape, output.dtype, name="head")
    gradients = one_per_input(rule.function(output, inputs, row), len(inputs), name)
    batched = {graph.tensor(row): graph.tensor(head)}
    given = tensor_list([g for g in gradients if g is not None], f"the result of {name}")
    for node in graph.stages_behind(given, [output, *inputs]):
        if batched.keys().isdisjoint(node.inputs):
            continue
        if not (stage := node.equation):
            raise NotDifferentiableError(
                f"{name} passes its head to the opaque operator {node.outputs[0].name!r}, so it "
                f"cannot be given the leading dimensions {prefix}. Pass a head of the output's "
                "shape, or handle them in the rule and register it with batched=True"
            )
        graph.add_like(_with_prefix(stage, prefix, batched), stage, batched)

    def with_prefix(gradient: Tensor) -> Tensor:
        if gradient in batched:
            return batched[gradient]
        shape = prefix + gradient.shape
        return graph.compute(gradient.name, shape, lambda axes: gradient[axes[len(prefix) :]])

    return [None if g is None else graph.export(with_prefix(graph.tensor(g))) for g in gradients]


def _with_prefix(stage: Stage, prefix: tuple[Expr, ...], batched: dict[Tensor, Tensor]) -> Stage:
    names = Names(stage.axes + stage.reduce_axes)
    leading = tuple(names.axis(f"p{n}", extent) for n, extent in enumerate(prefix))

    def widen(expr: Expr) -> Expr | None:
        is_batched = expr.op == "load" and expr.value in batched
        return batched[expr.value][leading + expr.args] if is_batched else None

    outputs = tuple(replace(tensor, shape=prefix + tensor.shape) for tensor in stage.outputs)
    stage = stage.rewritten(lambda exprs: build.transform(exprs, widen))
    return replace(stage, outputs=outputs, axes=leading + stage.axes)
