"""Collects a set of operators, and holds what they have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm import te, tirx, topi
from workloads import Shapes, Workload

Function = TypeVar("Function", bound=Callable[..., Any])

FORMS: dict[str, list[Callable[..., Any]]] = {}
"""The first form of each operator, in float64, is the reference."""


class Suite:
    def __init__(self, group: str) -> None:
        self.group, self.workloads = group, dict[str, Workload]()

    def operator(self, *shapes: Any) -> Callable[[Function], Function]:
        def register(forward: Function) -> Function:
            self._add(forward, shapes)
            return forward

        return register

    def form(self, function: Function) -> Function:
        """A form of the latest operator."""
        FORMS.setdefault(list(self.workloads)[-1], []).append(function)
        return function

    def _add(self, forward: Callable[..., te.Tensor], shapes: Shapes) -> None:
        @functools.wraps(forward)
        def typed(*inputs: te.Tensor) -> te.Tensor:
            """A Python float turns bfloat16 into float32 in TVM, but not in the peers."""
            result, dtype = forward(*inputs), inputs[0].dtype
            return result if result.dtype == dtype else topi.cast(result, dtype)

        self.workloads[forward.__name__] = Workload(self.group, typed, shapes)


def summed(
    shape: Sequence[Any], extents: Sequence[Any], term: Callable[..., Any], reducer: Any = te.sum
) -> te.Tensor:
    """`term` takes the result's indices, and then the reduced ones."""
    axes = [te.reduce_axis((0, extent), f"k{n}") for n, extent in enumerate(extents)]
    return te.compute(tuple(shape), lambda *at: reducer(term(*at, *axes), axes))


def square(x: Any) -> Any:
    return x * x


def mean(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    count = 1
    for axis in axes:
        count *= int(x.shape[axis])
    return topi.sum(x, tuple(axes), keepdims=True) * (1 / count)


def normalised(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    centred = x - mean(x, axes)
    return centred * topi.rsqrt(mean(square(centred), axes) + 1e-5)


def logsumexp(x: te.Tensor) -> te.Tensor:
    """Along the last axis."""
    top = topi.max(x, -1, keepdims=True)
    return topi.log(topi.sum(topi.exp(x - top), -1)) + topi.squeeze(top, -1)


def softplus(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *at: tirx.log1p(te.exp(x[at])))


def linear(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    shape = *x.shape[:-1], w.shape[0]
    return summed(shape, w.shape[1:], lambda *at: x[(*at[:-2], at[-1])] * w[at[-2:]])


def squared_distances(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    shape = x.shape[0], y.shape[0]
    return summed(shape, x.shape[1:], lambda i, j, d: square(x[i, d] - y[j, d]))


def shifted(xp: Any, x: Any, reach: int, trailing: int = 0) -> list[Any]:
    """For a form: an image under each shift of a window. `trailing` axes follow its sides."""
    padded = xp.pad(x, (reach, reach), (reach, reach), *[(0, 0)] * trailing)
    height, width = x.shape[x.ndim - trailing - 2 :][:2]
    rest, shifts = (slice(None),) * trailing, range(2 * reach + 1)
    return [
        padded[(..., slice(r, r + height), slice(s, s + width), *rest)]
        for r in shifts
        for s in shifts
    ]
