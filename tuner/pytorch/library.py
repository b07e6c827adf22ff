"""One pass as a `torch.library` operator with kernels of its own."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from tvm import te

from schedules import Program
from tuner.autograd.passes import Pass, positions, read_by
from tuner.host import private_torch
from tuner.pytorch.kernels import Kernels, Logbook
from tuner.pytorch.sizes import shape_at
from tuner.pytorch.transforms import Transformable
from tuner.search.budget import split

Positions = tuple[int, ...]
Results = tuple[torch.Tensor, ...]
LIBRARY: Any = torch.library.Library("te_adjoint", "FRAGMENT")  # type: ignore[no-untyped-call]
hidden_from_dynamo: Callable[..., Any] = torch.compiler.disable
_serial_numbers = itertools.count()
_FORWARD_SHARE = 1 / 3  # of a tuning budget
_MOST_ARGUMENTS = 64  # in a schema; more go as one list


class Lease:
    """Held by an `Operator` and by its results' autograd nodes. Kernels are freed when it goes.

    PyTorch keeps a registered operator for ever. If a graph still calls one, it loads them again.
    """


class _Backward(NamedTuple):
    operator: LibraryOperator
    places: list[int]  # of the gradients, among its arguments and then its results


@dataclass
class _Derivative:
    """The backward pass for some wanted inputs."""

    kept: list[int]  # which of the forward call's arguments and results it takes
    inputs: int  # how many of those, after the carriers, come before the heads
    carriers: dict[tuple[int, int], te.Tensor]
    """For each symbolic size that those lack, by its place: an empty tensor that has it."""
    operators: dict[tuple[Positions, Positions], _Backward] = field(default_factory=dict)


class LibraryOperator:
    """Takes the pass's arguments. Gives its outputs, then what the gradients of `wanted` reuse."""

    def __init__(
        self,
        name: str,
        forward: Pass,
        wanted: Positions,
        device: torch.device,
        logbook: Logbook,
        lease: Lease | None,
        heads: Container[int] = (),
        call: Callable[..., Any] | None = None,
    ) -> None:
        """With `call`, that operator of PyTorch's stands for it, and none is registered."""
        self._name, self._forward, self._device, self._logbook = name, forward, device, logbook
        self.wanted = wanted if forward.float_outputs else ()
        self._differentiable = range(len(forward.inputs) if forward.float_outputs else 0)
        self.output_count = len(forward.outputs)
        self._derivatives: dict[Positions, _Derivative] = {}
        self._backwards: dict[tuple[Positions, Positions], Pass] = {}
        self._transformed: list[LibraryOperator] = []
        self._reusable: list[Any] = []
        if self.wanted:
            backward = self._backward(wanted, forward.float_outputs)
            self._reusable = forward.worth_saving(backward, on_gpu=device.type == "cuda")
        # A saved output is a copy, so that the caller may change the output in place.
        extra = [t for t in self._reusable if not positions([t], forward.given)]
        self._graph = forward.arguments, [*forward.outputs, *extra]
        self._program = Program.from_te(*self._graph)
        self.kernels = Kernels(self._graph, self._program, heads, device, logbook, forward.sizes)
        self._lease = weakref.ref(lease or Lease())
        if lease:
            weakref.finalize(lease, self.kernels.unload).atexit = False
        self.overload: Any = None if call else self._register()
        self._call = call or self._call_overload
        rules = {"forward": self._remember, "backward": hidden_from_dynamo(self._gradients)}
        self._node: Any = type(name, (torch.autograd.Function,), rules)
        rules["forward"] = self._remember_directly
        self._direct = private_torch.bare_apply(type(name, (torch.autograd.Function,), rules))

    def __call__(self, *tensors: torch.Tensor) -> Results:
        if private_torch.is_transforming():
            return self._transformable(*tensors)
        if not private_torch.needs_no_dispatch(tensors):
            return self._call_overload(*tensors)
        # Two rounds through the dispatcher would double the cost of a call.
        results: Results = (self._direct if _is_recorded(tensors) else self.kernels)(*tensors)
        return results

    def _call_overload(self, *tensors: torch.Tensor) -> Results:
        results = self.overload(*as_arguments(tensors))
        return results if isinstance(results, tuple) else (results,)

    @functools.cached_property
    def _transformable(self) -> Transformable:
        def runner_for(forward: Pass) -> Callable[..., Results]:
            if forward is self._forward:
                return lambda *tensors: self._call_overload(*tensors)[: self.output_count]
            self._transformed.append(self._related("transformed", forward))
            return self._transformed[-1]._call_overload

        return Transformable(self._forward, runner_for)

    def _related(
        self, suffix: str, forward: Pass, wanted: Positions = (), heads: Container[int] = ()
    ) -> LibraryOperator:
        context = self._device, self._logbook, self._lease()
        return LibraryOperator(f"{self._name}_{suffix}", forward, wanted, *context, heads)

    def family(self) -> Iterator[LibraryOperator]:
        """This operator, and those derived from it so far."""
        yield self
        backward = (o for each in self._derivatives.values() for o, _ in each.operators.values())
        for operator in (*backward, *self._transformed):
            yield from operator.family()

    def tune(
        self, tensors: Sequence[torch.Tensor], trials: int | None, seconds: float | None, seed: int
    ) -> None:
        share = _FORWARD_SHARE if self.wanted else 1
        first, rest = split(trials, seconds, [share, 1 - share])
        self.kernels.tune(tensors, seed=seed, **first)
        if not self.wanted:
            return
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            results = self(*tensors)
            heads = [torch.randn(y.shape, generator=generator).to(y) for y in results]
            kept = self.kept([*tensors, *results], self.wanted)
            (backward, _), given = self.backward_call(kept, heads, self.wanted)
        backward.kernels.tune(given, seed=seed, **rest)

    def backward_call(
        self, kept: Sequence[torch.Tensor], heads: Sequence[torch.Tensor | None], wanted: Positions
    ) -> tuple[_Backward, list[torch.Tensor]]:
        """The operator that gives the `wanted` gradients, and its arguments."""
        derivative, recording = self._derivative(wanted), torch.is_grad_enabled()
        seeded = {n: head for n in self._forward.float_outputs if (head := heads[n]) is not None}
        inputs = [*kept[: derivative.inputs], *seeded.values()]
        again = tuple(n for n, x in enumerate(inputs) if x.requires_grad) if recording else ()
        key = tuple(seeded), again
        if key not in derivative.operators:
            backward = self._backward(wanted, key[0])
            known = [[*self._graph[0], *self._graph[1]][n] for n in derivative.kept]
            known[:0] = derivative.carriers.values()
            backward = replace(
                backward,
                inputs=[*known[: derivative.inputs], *backward.inputs[-len(seeded) :]],
                given=known[derivative.inputs :],
            )
            backward, places = backward.without_copies()
            heads_at = range(derivative.inputs, len(inputs))
            operator = self._related("backward", backward, again, heads_at)
            derivative.operators[key] = _Backward(operator, places)
        return derivative.operators[key], [*inputs, *kept[derivative.inputs :]]

    def kept(self, call: Sequence[torch.Tensor], wanted: Positions) -> list[torch.Tensor]:
        """What the backward pass needs of a call's arguments and results."""
        derivative = self._derivative(wanted)
        carriers = [
            call[0].new_empty((call[n].shape[d], 0), dtype=torch.int8)
            for n, d in derivative.carriers
        ]
        return carriers + [call[n] for n in derivative.kept]

    def _backward(self, wanted: Positions, seeded: Positions) -> Pass:
        if (wanted, seeded) not in self._backwards:
            self._backwards[wanted, seeded] = self._forward.backward(wanted, seeded)
        return self._backwards[wanted, seeded]

    def _derivative(self, wanted: Positions) -> _Derivative:
        if wanted not in self._derivatives:
            backward = self._backward(wanted, self._forward.float_outputs)
            inputs = positions(backward.inputs, self._forward.inputs)
            reused = read_by(backward.outputs, self._reusable, self._reusable)
            saved = positions(reused, [*self._graph[0], *self._graph[1]])
            shapes = [tensor.shape for tensor in self._program.inputs]
            lacking = set(self._program.sizes.values()).difference(*(shapes[n] for n in inputs))
            places = {e: (n, d) for n, shape in enumerate(shapes) for d, e in enumerate(shape)}
            carriers = {
                (n, d): te.placeholder((self._graph[0][n].shape[d], 0), "int8", "size")
                for size, (n, d) in places.items()
                if size in lacking
            }
            self._derivatives[wanted] = _Derivative(
                inputs + saved, len(carriers) + len(inputs), carriers
            )
        return self._derivatives[wanted]

    def _register(self) -> Any:
        arguments, results = self._graph
        # torch.compile caches by name, so the name says which program this is.
        key = self._program.key[:12]
        name = f"op_{re.sub(r'[^A-Za-z0-9]+', '_', self._name)}_{key}_{next(_serial_numbers)}"
        parameters = ", ".join(f"Tensor x{n}" for n in range(len(arguments)))
        parameters = "Tensor[] xs" if len(arguments) > _MOST_ARGUMENTS else parameters
        returns = ", ".join(["Tensor"] * len(results))
        LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(
            name, hidden_from_dynamo(_as_kernel(self.computed)), "CompositeExplicitAutograd"
        )
        LIBRARY.impl(name, _as_kernel(self.recorded), "Autograd")
        torch.library.register_fake(f"te_adjoint::{name}", _as_kernel(self.faked), lib=LIBRARY)
        return getattr(torch.ops.te_adjoint, name).default

    def recorded(self, tensors: Sequence[torch.Tensor]) -> Results:
        """What `torch.library.register_autograd` would set up, at half the cost of a call."""
        if _is_recorded(tensors):
            results: Results = self._node.apply(*tensors)
            return results
        return self._unrecorded(tensors)

    def _unrecorded(self, tensors: Sequence[torch.Tensor]) -> Results:
        with private_torch.below_autograd():
            return tuple(self._call(*tensors))

    def computed(self, tensors: Sequence[torch.Tensor]) -> Results:
        return self.kernels(*tensors)

    def faked(self, tensors: Sequence[torch.Tensor]) -> Results:
        sizes = {self._program.sizes[name]: n for name, n in self.kernels.sizes_in(tensors).items()}
        return tuple(
            tensors[0].new_empty(shape_at(y.shape, sizes), dtype=getattr(torch, y.dtype))
            for y in self._program.outputs
        )

    def _remember(self, ctx: Any, *tensors: torch.Tensor) -> Results:
        return self._noted(ctx, tensors, self._unrecorded(tensors))

    def _remember_directly(self, ctx: Any, *tensors: torch.Tensor) -> Results:
        return self._noted(ctx, tensors, self.kernels(*tensors))

    def _noted(self, ctx: Any, tensors: Results, results: Results) -> Results:
        ctx.wanted = tuple(itertools.compress(self._differentiable, ctx.needs_input_grad))
        ctx.lease = self._lease()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[self.output_count :])
        if ctx.wanted:
            ctx.save_for_backward(*self.kept(tensors + results, ctx.wanted))
        return results

    def _gradients(self, ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        gradients: dict[int, torch.Tensor] = {}
        if ctx.wanted and any(heads[n] is not None for n in self._forward.float_outputs):
            (operator, places), arguments = self.backward_call(ctx.saved_tensors, heads, ctx.wanted)
            known = *arguments, *operator(*arguments)
            gradients = {n: known[place] for n, place in zip(ctx.wanted, places, strict=True)}
        return tuple(map(gradients.get, range(len(self._graph[0]))))


def _is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def as_arguments(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    return (list(tensors),) if len(tensors) > _MOST_ARGUMENTS else tuple(tensors)


def _as_kernel(method: Callable[[Sequence[torch.Tensor]], Results]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        results = method(arguments[0] if isinstance(arguments[0], list) else arguments)
        return results[0] if len(results) == 1 else results

    return kernel
