"""Forward mode, as reverse mode applied twice.

A gradient is linear in its head: g(u) = u J. So its own gradient by u, under the head v, is J v,
and no rule is needed but those of reverse mode.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tvm import te

from adjoint.api import differentiate
from adjoint.arguments import tensor_list
from adjoint.errors import NotDifferentiableError
from adjoint.ir.tvm.walks import producers_first, sources_of, tensor_key

Tensors: TypeAlias = te.Tensor | Sequence[te.Tensor]


def jvp(output: Tensors, inputs: Tensors, tangents: Tensors) -> list[te.Tensor]:
    """How each output changes when the inputs change by `tangents`, to first order.

    Each tangent has the shape of its input. An output of integers gets zeros.
    """
    outputs, inputs = tensor_list(output, "output"), tensor_list(inputs, "inputs")
    tangents = tensor_list(tangents, "tangents")
    if len(tangents) != len(inputs) or not inputs:
        raise ValueError(f"jvp needs one tangent per input: {len(inputs)}, not {len(tangents)}")
    for x, tangent in zip(inputs, tangents, strict=True):
        if x.ndim != tangent.ndim:
            raise ValueError(f"the tangent of {x.name!r} must have its shape, {list(x.shape)}")
    heads = [te.placeholder(y.shape, y.dtype, f"{y.name}_head") for y in outputs]
    results = list(differentiate(differentiate(outputs, inputs, heads).result, heads, tangents))
    read = {tensor_key(source) for op in producers_first(results) for source in sources_of(op)}
    for y, head in zip(outputs, heads, strict=True):
        if tensor_key(head) in read:
            raise NotDifferentiableError(
                f"{y.name!r} has no forward-mode derivative, as a gradient rule behind it is not "
                "linear in its head. Make the rule linear, or use reverse mode"
            )
    return results
