"""cumsum and cumprod, in linear time and without dividing."""

from collections.abc import Callable
from typing import Any

from tvm import te, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from adjoint.cotangent import accumulator
from adjoint.rules.options import recover_options
from adjoint.rules.registry import register_gradient

RECURRENCE = "adjoint_recurrence"


@register_gradient("cumsum_generic", batched=True)
def _cumsum(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[te.Tensor]:
    axis, exclusive = options_of(output, topi.cumsum)
    along = head.ndim - output.ndim + (axis or 0)
    dtype = accumulator(str(head.dtype))
    sums = topi.flip(topi.cumsum(topi.flip(head, along), along, dtype, exclusive), along)
    return [_unflatten(sums, inputs[0]) if axis is None else sums]


@register_gradient("cumprod_generic", batched=True)
def _cumprod(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[te.Tensor]:
    """dx[k] = (x[0] ... x[k-1]) * (g[k] + x[k+1] * (g[k+1] + x[k+2] * (...)))"""
    axis, exclusive = options_of(output, topi.cumprod)
    along, dtype = (axis or 0) - output.ndim, accumulator(str(head.dtype))
    x = topi.reshape(inputs[0], output.shape) if axis is None else inputs[0]
    x, y, g = (topi.cast(_swap_with_last(t, along), dtype) for t in (x, output, head))
    before, g = (y, _shifted(g, 1, 0)) if exclusive else (_shifted(y, -1, 1), g)
    gradient = _swap_with_last(before * _from_the_end(x, g), along)
    return [_unflatten(gradient, inputs[0]) if axis is None else gradient]


@register_gradient(RECURRENCE, batched=True)
def _recurrence_rule(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[Any]:
    carried = _from_the_end(inputs[0], head)
    return [carried * _shifted(output, -1, 0), carried]


def options_of(output: te.Tensor, operator: Callable[..., te.Tensor]) -> tuple[Any, ...]:
    """The axis, and whether it is exclusive."""
    axes = [*range(output.op.input_tensors[0].ndim), None]
    choices = {"axis": axes, "exclusive": (False, True), "dtype": [str(output.dtype)]}
    return recover_options(output, operator, **choices)[:2]


def _unflatten(gradient: te.Tensor, like: te.Tensor) -> te.Tensor:
    return topi.reshape(gradient, [*list(gradient.shape)[:-1], *like.shape])


def _swap_with_last(tensor: te.Tensor, axis: int) -> te.Tensor:
    order = list(range(tensor.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return topi.transpose(tensor, order)


def _shifted(tensor: te.Tensor, offset: int, fill: float) -> te.Tensor:
    """tensor[..., k + offset], and `fill` beyond the ends."""

    def element(*axes: Any) -> Any:
        k = axes[-1] + offset
        inside = te.all(k >= 0, k < tensor.shape[-1])
        return te.if_then_else(inside, tensor(*axes[:-1], k), te.const(fill, tensor.dtype))

    return te.compute(tensor.shape, element, name=f"{tensor.name}_shifted")


def _from_the_end(factors: te.Tensor, terms: te.Tensor) -> te.Tensor:
    """s[k] = terms[k] + factors[k + 1] * s[k + 1], along the last axis."""
    factors = topi.broadcast_to(_shifted(factors, 1, 0), terms.shape)
    last = terms.ndim - 1
    return topi.flip(recurrence(topi.flip(factors, last), topi.flip(terms, last)), last)


def recurrence(factors: te.Tensor, terms: te.Tensor) -> te.Tensor:
    """s[k] = terms[k] + factors[k] * s[k - 1], along the last axis."""
    *rows, length = terms.shape

    def loops(inputs: list[Any], outputs: list[Any]) -> Any:
        with IRBuilder() as builder:
            a, b, s = (T.buffer_proxy(buffer) for buffer in (*inputs, *outputs))
            with T.parallel(0, topi.utils.prod(rows)) as row, T.serial(0, length) as k:
                at = row * length + k
                s[at] = te.if_then_else(k > 0, b[at] + a[at] * s[at - 1], b[at])
            return builder.get()

    return te.extern(
        [terms.shape], [factors, terms], loops, name=RECURRENCE, dtype=str(terms.dtype)
    )
