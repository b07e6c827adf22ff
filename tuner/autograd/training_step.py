"""From an operator's inputs and outputs to its training step."""

from collections.abc import Sequence
from typing import Any

from tvm import te

import adjoint
from adjoint.ir.expr import is_float


def training_step(
    inputs: Sequence[te.Tensor], outputs: Any
) -> tuple[list[te.Tensor], list[te.Tensor]]:
    """The arguments of `tune` or `compile` for the outputs and every float input's gradient.

    The inputs are followed by one head for each float output, and the outputs by the gradients.
    """
    outputs = listed_outputs(outputs)
    floats = floats_of(outputs)
    heads = [
        te.placeholder(y.shape, y.dtype, "head" + str(n) * (len(floats) > 1))
        for n, y in enumerate(floats)
    ]
    return [*inputs, *heads], [*outputs, *adjoint.differentiate(floats, floats_of(inputs), heads)]


def floats_of(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    if not (floats := [tensor for tensor in tensors if is_float(str(tensor.dtype))]):
        raise ValueError("a gradient needs a float input and a float output")
    return floats


def listed_outputs(outputs: Any) -> list[te.Tensor]:
    listed = [outputs] if isinstance(outputs, te.Tensor) else outputs
    if not hasattr(listed, "__len__") or not all(isinstance(t, te.Tensor) for t in listed):
        raise TypeError(f"an operator returns a te.Tensor or several, not {type(outputs).__name__}")
    return list(listed)
