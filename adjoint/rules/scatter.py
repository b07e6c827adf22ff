"""scatter_nd and scatter_elements, in every mode and with repeated indices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, topi

from adjoint.graph import QUADRATIC_TAG
from adjoint.ir.expr import is_float
from adjoint.rules.options import recover_options
from adjoint.rules.reductions import PRODUCT_TYPE, factor_summaries, product_of_others
from adjoint.rules.registry import register_gradient

_MODES = ("update", "add", "mul", "min", "max")

Element = Callable[..., Any]


def mode_of_nd(output: te.Tensor) -> str:
    return str(recover_options(output, topi.scatter_nd, mode=_MODES)[0])


def options_of_elements(output: te.Tensor) -> tuple[Any, ...]:
    """The axis and the mode."""
    modes = (*_MODES, "mean") if is_float(str(output.dtype)) else _MODES
    return recover_options(output, topi.scatter_elements, axis=range(output.ndim), reduction=modes)


@register_gradient("scatter_nd.generic")
def _scatter_nd(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[Any]:
    data, indices, updates = inputs
    mode, rank = mode_of_nd(output), indices.ndim - 1

    def target(*u: Any) -> list[Any]:
        return [*(indices(n, *u[:rank]) for n in range(int(indices.shape[0]))), *u[rank:]]

    scatter = _Scatter(data, updates, target, lambda d, u, m: topi.scatter_nd(d, indices, u, m))
    d_data, d_updates = scatter.gradients(mode, output, head)
    return [d_data, None, d_updates]


@register_gradient("scatter_elements.generic")
def _scatter_elements(output: te.Tensor, inputs: list[te.Tensor], head: te.Tensor) -> list[Any]:
    data, indices, updates = inputs
    axis, mode = options_of_elements(output)
    small, large = list(indices.shape), list(data.shape)

    def target(*u: Any) -> list[Any]:
        # topi wraps negative indices, and matches the other dimensions by their flat offsets.
        along = indices(*u) + (indices(*u) < 0) * large[axis].astype(indices.dtype)
        before = _unravel(_ravel(u[:axis], small[:axis]), large[:axis])
        after = _unravel(_ravel(u[axis + 1 :], small[axis + 1 :]), large[axis + 1 :])
        return [*before, along, *after]

    def run(d: te.Tensor, u: te.Tensor, reduction: str) -> te.Tensor:
        return topi.scatter_elements(d, indices, u, axis, reduction)

    scatter = _Scatter(data, updates, target, run)
    if mode == "mean":
        d_data, d_updates = scatter.running_mean_gradients(axis, head)
    else:
        d_data, d_updates = scatter.gradients(mode, output, head)
    return [d_data, None, d_updates]


@dataclass(frozen=True, eq=False)
class _Scatter:
    """`target` gives the element of `data` that an update lands on; `run` scatters other values."""

    data: te.Tensor
    updates: te.Tensor
    target: Callable[..., list[Any]]
    run: Callable[[te.Tensor, te.Tensor, str], te.Tensor]

    def gradients(self, mode: str, output: te.Tensor, head: te.Tensor) -> tuple[Any, Any]:
        if mode == "add":
            return self._each("gradient", lambda value, at, order: head(*at))
        if mode == "mul":
            return self._product_gradients(head)
        winner = self._winners(mode, output)
        zero = te.const(0, head.dtype)
        return self._each(
            "gradient", lambda _, at, order: te.if_then_else(winner(*at) == order, head(*at), zero)
        )

    def running_mean_gradients(self, axis: int, head: te.Tensor) -> tuple[Any, Any]:
        """Each update halves the weight of itself and of everything before it on its target."""
        k = te.reduce_axis((0, self.updates.shape[axis]), "k")

        def halvings(*u: Any) -> Any:
            same = self.target(*u[:axis], k, *u[axis + 1 :])[axis] == self.target(*u)[axis]
            return te.sum(te.all(k >= u[axis], same).astype(head.dtype), axis=k)

        later = te.compute(self.updates.shape, halvings, name="later_updates", tag=QUADRATIC_TAG)
        half = te.const(0.5, head.dtype)
        d_updates = te.compute(
            later.shape, lambda *u: head(*self.target(*u)) * te.power(half, later(*u)), "gradient"
        )
        return head * self.run(
            topi.full_like(head, 1), topi.full_like(later, half), "mul"
        ), d_updates

    def _winners(self, mode: str, output: te.Tensor) -> te.Tensor:
        """The order of the value that each element kept. Ties go as in max(x, y) and min(x, y)."""
        if mode == "update":
            return self._fold("max", lambda value, at, order: order)
        never = te.max_value("int64") if mode == "max" else te.min_value("int64")
        return self._fold(
            "min" if mode == "max" else "max",
            lambda value, at, order: te.if_then_else(value == output(*at), order, never),
        )

    def _product_gradients(self, head: te.Tensor) -> tuple[Any, Any]:
        def choose(x: Any, number: int, then: Any, otherwise: Any) -> Any:
            typed = (te.const(v, x.ty) if isinstance(v, int) else v for v in (then, otherwise))
            return te.if_then_else(x == number, *typed)

        def summarised(n: int, kind: str) -> te.Tensor:
            mode = "mul" if kind == "prod" else "add"
            return self._fold(mode, lambda x, *_: factor_summaries(wide(x), choose)[n][1])

        def wide(x: Any) -> Any:
            return x.astype(PRODUCT_TYPE)

        kinds = [kind for kind, _ in factor_summaries(te.const(1, PRODUCT_TYPE), choose)]
        summaries = [summarised(n, kind) for n, kind in enumerate(kinds)]

        def gradient(x: Any, at: Sequence[Any], order: Any) -> Any:
            others = product_of_others(wide(x), [t(*at) for t in summaries], choose)
            return head(*at) * others.astype(head.dtype)

        return self._each("gradient", gradient)

    def _fold(self, mode: str, element: Element) -> te.Tensor:
        return self.run(*self._each("scattered", element), mode)

    def _each(self, name: str, element: Element) -> tuple[te.Tensor, te.Tensor]:
        """element(value, its target, its place in the order of writes), for data and updates."""
        data, updates = self.data, self.updates

        def of_update(*u: Any) -> Any:
            return element(updates(*u), self.target(*u), _ravel(u, updates.shape).astype("int64"))

        of_data = te.compute(
            data.shape, lambda *d: element(data(*d), d, te.const(-1, "int64")), name
        )
        return of_data, te.compute(updates.shape, of_update, name)


def _ravel(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    steps = zip(indices, shape, strict=True)
    return functools.reduce(lambda offset, step: offset * step[1] + step[0], steps, te.const(0))


def _unravel(offset: Any, shape: Sequence[Any]) -> list[Any]:
    return list(topi.utils.unravel_index(offset, shape))
