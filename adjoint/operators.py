"""Small operators for use in formulas and in gradient rules."""

from typing import Any

from tvm import ir, te, topi

from adjoint.arguments import one_tensor
from adjoint.cotangent import accumulator
from adjoint.graph import Graph
from adjoint.ir.expr import is_float
from adjoint.ir.tvm.from_te import Importer

STOP_TAG = "adjoint.stop_gradient"


def stop_gradient(tensor: te.Tensor) -> te.Tensor:
    """The same values, through which no gradient flows."""
    graph = Graph(given=[one_tensor(tensor, "stop_gradient")])
    source = graph.tensor(tensor)
    copy = graph.equation(graph.copy(f"{source.name}_stopped", source, source.dtype))
    return graph.exporter.stage(copy, STOP_TAG)[0]


def or_zero(element: Any) -> Any:
    """`or_zero(x[i, j])` is that element, or zero where an index is out of range."""
    read = element.asobject() if isinstance(element, te.tensor.TensorSlice) else element
    if not (isinstance(read, ir.Call) and read.op.name == "te.tensor_load"):
        raise TypeError("or_zero takes one element of a tensor, as in or_zero(x[ids[i]])")
    tensor, *indices = read.args
    pairs = zip(indices, tensor.shape, strict=True)
    bounds = [b for i, n in pairs for b in (i.astype("int64") >= 0, i.astype("int64") < n)]
    return te.if_then_else(te.all(*bounds), read, te.const(0, tensor.dtype)) if bounds else read


def collapse_sum_like(tensor: te.Tensor, like: te.Tensor) -> te.Tensor:
    """Sums `tensor` down to the shape of `like`: the gradient of broadcasting `like` up to it."""
    importer = Importer()
    large, small = (importer.tensor(one_tensor(t, "collapse_sum_like")) for t in (tensor, like))
    extra = len(large.shape) - len(small.shape)
    aligned = zip(large.shape[extra:], small.shape, strict=True)
    if extra < 0 or not all(extent is full or extent.equals(1) for full, extent in aligned):
        raise ValueError(
            f"{like.name!r} has shape {small.shape}, which does not broadcast to {large.shape}, "
            f"the shape of {tensor.name!r}"
        )
    summed = {
        n: te.reduce_axis((0, tensor.shape[n]), f"k{n}")
        for n, full in enumerate(large.shape)
        if n < extra or small.shape[n - extra] is not full
    }
    if not summed:
        return tensor
    dtype = accumulator(large.dtype) if is_float(large.dtype) else large.dtype

    def element(*axes: object) -> object:
        indices = [summed[n] if n in summed else axes[n - extra] for n in range(len(large.shape))]
        return te.sum(tensor(*indices).astype(dtype), axis=list(summed.values()))

    sums = te.compute(like.shape, element, name=f"{tensor.name}_collapsed")
    return sums if dtype == large.dtype else topi.cast(sums, large.dtype)
