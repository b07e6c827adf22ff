"""topk, sort and argsort. The gradient of a value goes to the element that it came from."""

from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, te, tirx, topi

from adjoint.errors import NotDifferentiableError
from adjoint.graph import GATE_TAG
from adjoint.rules.registry import register_gradient

TOPK = "topk_cpu"


class Order(NamedTuple):
    axis: int
    ascending: bool
    results: str  # "values", "indices" or "both"


def order_of(op: Any) -> Order:
    """Reads the options from the operator's call of TVM's runtime."""
    calls: list[Any] = []
    tvm_ffi.structural_walk(op.body, (ir.Call, calls.append))
    rank = op.input_tensors[0].ndim
    for call in calls:
        match [arg.value for arg in call.args if isinstance(arg, ir.StringImm | tirx.IntImm)]:
            case ["tvm.contrib.sort.topk", _, axis, results, ascending]:
                return Order(axis % rank, bool(ascending), results)
            case ["tvm.contrib.sort.sort", axis, ascending]:
                return Order(axis % rank, bool(ascending), "values")
            case ["tvm.contrib.sort.argsort", axis, ascending]:
                return Order(axis % rank, bool(ascending), "indices")
    raise NotDifferentiableError(
        f"cannot differentiate {op.name!r}: it is not topi's, or its k is not a Python integer"
    )


@register_gradient(TOPK, batched=True)
@register_gradient("sort_cpu", batched=True)
def _sorted(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[te.Tensor | None]:
    (data,), (axis, ascending, results) = inputs, order_of(output.op)
    if results == "indices" or output.value_index == 1:
        return [None]
    if results == "both":
        positions = output.op.output(1)
    elif output.op.name == TOPK and not output.shape[axis].same_as(data.shape[axis]):
        positions = topi.topk(data, int(output.shape[axis]), axis, "indices", ascending, "int32")
    else:
        positions = topi.argsort(data, None, axis, ascending, "int32")
    extra, rank = head.ndim - output.ndim, te.reduce_axis((0, output.shape[axis]), "rank")

    def element(*i: Any) -> Any:
        ranked = *i[: extra + axis], rank, *i[extra + axis + 1 :]
        came_from = positions(*ranked[extra:]).astype("int64") == i[extra + axis]
        return te.sum(te.if_then_else(came_from, head(*ranked), tirx.const(0, head.dtype)), rank)

    shape = *head.shape[:extra], *data.shape
    return [te.compute(shape, element, f"d_{data.name}", GATE_TAG)]


@register_gradient("argsort_cpu", batched=True)
def _positions(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[None]:
    """They may be floats, but are whole numbers."""
    return [None]
