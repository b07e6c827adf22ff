"""The nests around a reduction that passes through memory, or that several workers share.

    y[i] = sum(x[i, k] for k)  ->  partial[w, i] = sum(x[i, k] for k in the share of worker w)
                                   y[i] = sum(partial[w, i] for w)

This serves any reducer, and combines the parts in the same order on every run.
"""

from collections.abc import Sequence

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor
from schedules.nests.nest import Write


def partials_of(shape: tuple[Expr, ...], dtypes: Sequence[str]) -> tuple[Tensor, ...]:
    return tuple(Tensor("partial", shape, dtype) for dtype in dtypes)


def stores(tensors: Sequence[Tensor], at: Sequence[Expr], values: Sequence[Expr]) -> list[Write]:
    return [Write((t,), tuple(at), (value,)) for t, value in zip(tensors, values, strict=True)]


def collection(write: Write, partials: Sequence[Tensor], at: tuple[Expr, ...]) -> Write:
    """Reduces the `partials` into the tensors of `write`."""
    pairs = zip(partials, write.tensors, strict=True)
    values = tuple(build.cast(partial[at], tensor.dtype) for partial, tensor in pairs)
    return Write(write.tensors, write.cover or write.index, values, write.reducer)
