"""torch.func's transforms and dual tensors. Each makes a new pass, with one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tvm import te

import adjoint
from tuner.autograd.batching import NotBatchableError, batched
from tuner.autograd.passes import Pass

Tensors = tuple[torch.Tensor, ...]
Runner = Callable[..., Tensors]


class Transformable:
    """A pass under any stack of transforms. `runner_for` gives what runs one on plain tensors."""

    def __init__(self, forward: Pass, runner_for: Callable[[Pass], Runner]) -> None:
        self._forward, self._runner_for = forward, runner_for
        self._run = runner_for(forward)
        self._derived: dict[object, Transformable | None] = {}
        self._batch_sizes: dict[object, int] = {}

    def __call__(self, *tensors: torch.Tensor) -> Tensors:
        results: Tensors = _Function.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return results

    def _made(self, key: object, make: Callable[[], Pass]) -> Transformable:
        if (known := self._derived.get(key)) is None:
            known = self._derived[key] = Transformable(make(), self._runner_for)
        return known

    def _with(self, tensors: Tensors, more: Sequence[torch.Tensor]) -> Tensors:
        """A derivative takes all the inputs, and none of what an earlier pass had computed."""
        return *tensors[: len(self._forward.inputs)], *more

    def pull(self, tensors: Tensors, heads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        forward = self._forward
        wanted = tuple(itertools.compress(range(len(forward.inputs)), needed))
        seeded = tuple(n for n in forward.float_outputs if heads[n] is not None)
        if not wanted or not seeded:
            return [None] * len(tensors)

        def make() -> Pass:
            backward = forward.backward(wanted, seeded)
            return replace(backward, inputs=[*forward.inputs, *backward.inputs[-len(seeded) :]])

        backward = self._made(("pull", wanted, seeded), make)
        gradients = backward(*self._with(tensors, [heads[n] for n in seeded]))
        return list(map(dict(zip(wanted, gradients, strict=True)).get, range(len(tensors))))

    def push(self, tensors: Tensors, tangents: Sequence[Any]) -> list[Any]:
        forward, floats = self._forward, self._forward.float_outputs
        moved = tuple(n for n in range(len(forward.inputs)) if tangents[n] is not None)
        if not moved or not floats:
            return [None] * len(forward.outputs)

        def make() -> Pass:
            inputs = [forward.inputs[n] for n in moved]
            changes = [te.placeholder(x.shape, x.dtype, f"{x.name}_tangent") for x in inputs]
            results = adjoint.jvp([forward.outputs[n] for n in floats], inputs, changes)
            return Pass([*forward.inputs, *changes], results, sizes=forward.sizes)

        results = self._made(("push", moved), make)(
            *self._with(tensors, [tangents[n] for n in moved])
        )
        return list(map(dict(zip(floats, results, strict=True)).get, range(len(forward.outputs))))

    def map(self, tensors: Tensors, dims: Sequence[int | None], size: int) -> Tensors:
        """As with any other dimension, a batch size becomes symbolic once it has changed."""
        forward, pairs = self._forward, list(zip(tensors, dims, strict=True))
        tensors = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in pairs)
        mapped = tuple(n for n in range(len(forward.inputs)) if dims[n] is not None)
        is_fixed = isinstance(size, int) and self._batch_sizes.setdefault(mapped, size) == size

        def make() -> Pass:
            extent: Any = size if is_fixed else te.var(f"batch{len(forward.sizes)}")
            sizes = {} if is_fixed else {extent.name: max(self._batch_sizes.get(mapped, 0), 16)}
            return Pass(
                *batched(forward.inputs, forward.outputs, mapped, extent),
                sizes={**forward.sizes, **sizes},
            )

        key = "map", mapped, is_fixed
        if mapped and (key not in self._derived or self._derived[key]):
            try:
                return self._made(key, make)(*self._with(tensors, []))
            except NotBatchableError:
                self._derived[key] = None
        rows = [self(*(x if d is None else x.select(d, n) for x, d in pairs)) for n in range(size)]
        return tuple(map(torch.stack, zip(*rows, strict=True)))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(owner: Transformable, *tensors: torch.Tensor) -> Tensors:
        return owner._run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.owner, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> tuple[Any, ...]:
        return None, *ctx.owner.pull(ctx.saved_tensors, heads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return tuple(ctx.owner.push(ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, dims: Any, owner: Transformable, *tensors: Any) -> tuple[Tensors, int]:
        return owner.map(tensors, dims[1:], info.batch_size), 0
