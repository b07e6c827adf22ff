"""Running totals along any axis, as scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx, topi

from adjoint.arguments import one_tensor
from adjoint.cotangent import accumulator
from adjoint.ir.expr import is_float
from adjoint.operators import stop_gradient
from adjoint.scans import scan


def cummax(tensor: te.Tensor, axis: int = 0) -> te.Tensor:
    """The largest element so far along `axis`. Among ties, the gradient goes to the first."""
    dtype = str(one_tensor(tensor, "cummax").dtype)
    lowest = tirx.const(-math.inf, dtype) if is_float(dtype) else te.min_value(dtype)
    return running(te.max, lowest, [tensor], axis, name="cummax")


def logcumsumexp(tensor: te.Tensor, axis: int = 0) -> te.Tensor:
    """log(cumsum(exp(tensor))) along `axis`, without overflow."""
    dtype = str(one_tensor(tensor, "logcumsumexp").dtype)
    if not is_float(dtype):
        raise TypeError(f"logcumsumexp needs floats, and {tensor.name!r} holds {dtype}")
    x, along = topi.cast(tensor, accumulator(dtype)), _checked(axis, tensor)
    top = cummax(x, along)
    zero, largest = tirx.const(0, x.dtype), te.max_value(str(x.dtype))
    shift = stop_gradient(_each(lambda m: te.max(te.min(m, largest), -largest), "shift", top))

    def fall(*i: Any) -> Any:
        before = shift(*i[:along], te.max(i[along] - 1, 0), *i[along + 1 :])
        return te.exp(before - shift(*i))

    falls, terms = (
        te.compute(x.shape, fall, "fall"),
        _each(lambda v, m: te.exp(v - m), "term", x, shift),
    )
    sums = running(lambda s, a, b: s * a + b, zero, [falls, terms], along, name="sum_of_exps")
    return _each(lambda s, m: (te.log(s) + m).astype(dtype), "logcumsumexp", sums, shift)


def running(
    combine: Callable[..., Any],
    start: Any,
    operands: Sequence[te.Tensor],
    axis: int,
    *,
    exclusive: bool = False,
    name: str = "running",
) -> te.Tensor:
    """total = combine(total, *elements) along `axis`. The total has the type of `start`."""
    axis, rank = _checked(axis, operands[0]), operands[0].ndim
    rows = [topi.transpose(t, [axis, *range(axis), *range(axis + 1, rank)]) for t in operands]

    def step(total: te.Tensor, elements: list[te.Tensor]) -> tuple[te.Tensor, te.Tensor]:
        new = _each(combine, name, total, *elements)
        return new, total if exclusive else new

    init = te.compute(list(rows[0].shape)[1:], lambda *_: start, f"{name}_start")
    totals = scan(step, init, rows, name=name)[1]
    return topi.transpose(totals, [*range(1, axis + 1), 0, *range(axis + 1, rank)])


def _each(function: Callable[..., Any], name: str, *tensors: te.Tensor) -> te.Tensor:
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)), name)


def _checked(axis: int, tensor: te.Tensor) -> int:
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(f"{tensor.name!r} has {tensor.ndim} dimensions, and no axis {axis}")
    return axis % int(tensor.ndim)
