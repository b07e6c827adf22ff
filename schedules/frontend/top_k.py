"""topi.topk with a small k as a reduction, which fuses with what computes its input."""

import contextlib
from typing import Any

from tvm import te

from adjoint.cotangent import accumulator
from adjoint.errors import NotDifferentiableError
from adjoint.ir import build, ranking, reducers
from adjoint.ir.expr import Expr, Tensor, axis, is_float
from adjoint.ir.scan import axes_over, indices_of, without
from adjoint.ir.stage import Node, Stage
from adjoint.rules.sorting import TOPK, Order, order_of

LARGEST_K = 32


def as_reduction(op: Any, node: Node) -> list[Stage] | None:
    if isinstance(op, te.ExternOp) and op.name == TOPK:
        with contextlib.suppress(NotDifferentiableError):
            order = order_of(op)
            k, length = (t.shape[order.axis] for t in (node.outputs[0], node.inputs[0]))
            if (length - k).hi < 0:
                raise ValueError(
                    f"topk asks for {k} of the {length} in {op.input_tensors[0].name!r}"
                )
            if k.is_const and 0 < k.value <= LARGEST_K:
                return _stages(node, order, k.value)
    return None


def _stages(node: Node, order: Order, k: int) -> list[Stage]:
    (data,), dim, largest = node.inputs, order.axis, not order.ascending
    dtype = accumulator(data.dtype) if is_float(data.dtype) else data.dtype
    rows, column = axes_over(without(data.shape, dim)), axis("k0", data.shape[dim])
    *at, position = indices_of((*rows, column))
    element = build.cast(data[*at[:dim], position, *at[dim:]], dtype)
    point = ranking.Entry(element, build.cast(position, ranking.POSITION))
    values = ranking.state_of([point, *[ranking.nothing(largest, dtype)] * (k - 1)])
    states = tuple(Tensor("ranked", without(data.shape, dim), value.dtype) for value in values)
    stages = [Stage(states, rows, tuple(values), (column,), reducers.first_k(k, largest, dtype))]
    parts = {"values": [states[:k]], "indices": [states[k:]], "both": [states[:k], states[k:]]}
    for output, ranked in zip(node.outputs, parts[order.results], strict=True):
        indices = indices_of(axes := axes_over(output.shape))
        value = _picked([tensor[without(indices, dim)] for tensor in ranked], indices[dim])
        stages.append(Stage((output,), axes, (build.cast(value, output.dtype),)))
    return stages


def _picked(options: list[Expr], number: Expr) -> Expr:
    value = options[-1]
    for n in reversed(range(len(options) - 1)):
        value = build.select(number <= n, options[n], value)
    return value
