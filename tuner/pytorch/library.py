"""One pass, at fixed shapes and dtypes, as a `torch.library` operator with kernels of its own."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from schedules import Program
from tuner.autograd.passes import Pass, positions, read_by
from tuner.files import PathLike
from tuner.host import private_torch
from tuner.pytorch.kernels import Kernels

Positions = tuple[int, ...]
_LIBRARY: Any = torch.library.Library("te_adjoint", "FRAGMENT")  # type: ignore[no-untyped-call]
_hidden_from_dynamo: Callable[[Any], Any] = torch.compiler.disable
_serial_numbers = itertools.count()
_MOST_ARGUMENTS = 64  # in a schema; more go as one list


class Lease:
    """Held by an `Operator` and by its results' autograd nodes. Kernels are freed when it goes.

    PyTorch keeps a registered operator for ever. If a graph still calls one, it loads them again.
    """


@dataclass
class _Derivative:
    """The backward pass for some wanted inputs."""

    kept: list[int]  # which of the forward call's arguments and results it takes
    inputs: int  # how many of those come before the heads
    operators: dict[tuple[Positions, Positions], LibraryOperator] = field(default_factory=dict)


class LibraryOperator:
    """Takes the pass's arguments. Gives its outputs, then what the gradients of `wanted` reuse."""

    def __init__(
        self,
        name: str,
        forward: Pass,
        wanted: Positions,
        target: str,
        log: PathLike | None,
        lease: Lease | None,
        heads: Container[int] = (),
    ) -> None:
        self._name, self._forward, self._target, self._log = name, forward, target, log
        self.wanted = wanted if forward.float_outputs else ()
        self._differentiable = range(len(forward.inputs) if forward.float_outputs else 0)
        self.output_count = len(forward.outputs)
        self._derivatives: dict[Positions, _Derivative] = {}
        self._backwards: dict[tuple[Positions, Positions], Pass] = {}
        self._reusable: list[Any] = []
        if self.wanted:
            self._reusable = forward.worth_saving(self._backward(wanted, forward.float_outputs))
        # A saved output is a copy, so that the caller may change the output in place.
        extra = [t for t in self._reusable if not positions([t], forward.given)]
        self.program = forward.arguments, [*forward.outputs, *extra]
        self.kernels = Kernels(self.program, heads, target, log)
        self._lease = weakref.ref(lease or Lease())
        weakref.finalize(lease or Lease(), self.kernels.unload).atexit = False
        self.overload = self._register()
        rules = {"forward": self._remember, "backward": _hidden_from_dynamo(self._gradients)}
        self._node: Any = type(name, (torch.autograd.Function,), rules)

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.overload(*as_arguments(tensors))
        return results if isinstance(results, tuple) else (results,)

    def family(self) -> Iterator[LibraryOperator]:
        """This operator, and the backward operators that have been needed so far."""
        yield self
        for derivative in self._derivatives.values():
            for operator in derivative.operators.values():
                yield from operator.family()

    def backward_call(
        self, kept: Sequence[torch.Tensor], heads: Sequence[torch.Tensor | None], wanted: Positions
    ) -> tuple[LibraryOperator, list[torch.Tensor]]:
        """The operator that gives the `wanted` gradients, and its arguments."""
        derivative, recording = self._derivative(wanted), torch.is_grad_enabled()
        seeded = {n: head for n in self._forward.float_outputs if (head := heads[n]) is not None}
        inputs = [*kept[: derivative.inputs], *seeded.values()]
        again = tuple(n for n, x in enumerate(inputs) if x.requires_grad) if recording else ()
        key = tuple(seeded), again
        if key not in derivative.operators:
            backward = self._backward(wanted, key[0])
            known = [[*self.program[0], *self.program[1]][n] for n in derivative.kept]
            backward = replace(
                backward,
                inputs=[*known[: derivative.inputs], *backward.inputs[-len(seeded) :]],
                given=known[derivative.inputs :],
            )
            places = range(derivative.inputs, len(inputs))
            name, lease = f"{self._name}_backward", self._lease()
            derivative.operators[key] = LibraryOperator(
                name, backward, again, self._target, self._log, lease, places
            )
        return derivative.operators[key], [*inputs, *kept[derivative.inputs :]]

    def kept(self, call: Sequence[torch.Tensor], wanted: Positions) -> list[torch.Tensor]:
        """What the backward pass needs of a call's arguments and results."""
        return [call[n] for n in self._derivative(wanted).kept]

    def _backward(self, wanted: Positions, seeded: Positions) -> Pass:
        if (wanted, seeded) not in self._backwards:
            self._backwards[wanted, seeded] = self._forward.backward(wanted, seeded)
        return self._backwards[wanted, seeded]

    def _derivative(self, wanted: Positions) -> _Derivative:
        if wanted not in self._derivatives:
            backward = self._backward(wanted, self._forward.float_outputs)
            inputs = positions(backward.inputs, self._forward.inputs)
            reused = read_by(backward.outputs, self._reusable, self._reusable)
            saved = positions(reused, [*self.program[0], *self.program[1]])
            self._derivatives[wanted] = _Derivative(inputs + saved, len(inputs))
        return self._derivatives[wanted]

    def _register(self) -> Any:
        arguments, results = self.program
        # torch.compile caches by name, so the name says which program this is.
        key = Program.from_te(arguments, results).key[:12]
        name = f"op_{re.sub(r'[^A-Za-z0-9]+', '_', self._name)}_{key}_{next(_serial_numbers)}"
        parameters = ", ".join(f"Tensor x{n}" for n in range(len(arguments)))
        parameters = "Tensor[] xs" if len(arguments) > _MOST_ARGUMENTS else parameters
        returns = ", ".join(["Tensor"] * len(results))
        _LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, _hidden_from_dynamo(self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._record, "Autograd")
        torch.library.register_fake(f"te_adjoint::{name}", self._fake, lib=_LIBRARY)
        return getattr(torch.ops.te_adjoint, name).default

    def _record(self, *arguments: Any) -> Any:
        """What `torch.library.register_autograd` would set up, at half the cost of a call."""
        tensors = _as_tensors(arguments)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._node.apply(*tensors)
        return self._unrecorded(tensors)

    def _unrecorded(self, tensors: Sequence[torch.Tensor]) -> Any:
        with private_torch.below_autograd():
            return self.overload(*as_arguments(tensors))

    def _run(self, *arguments: Any) -> Any:
        return _as_returned(self.kernels(*_as_tensors(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        tensors = _as_tensors(arguments)
        described = (([int(n) for n in y.shape], str(y.dtype)) for y in self.program[1])
        return _as_returned(
            [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in described]
        )

    def _remember(self, ctx: Any, *tensors: torch.Tensor) -> Any:
        output = self._unrecorded(tensors)
        results = output if isinstance(output, tuple) else (output,)
        ctx.wanted = tuple(itertools.compress(self._differentiable, ctx.needs_input_grad))
        ctx.lease = self._lease()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[self.output_count :])
        if ctx.wanted:
            ctx.save_for_backward(*self.kept(tensors + results, ctx.wanted))
        return output

    def _gradients(self, ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        gradients: dict[int, torch.Tensor] = {}
        if ctx.wanted and any(heads[n] is not None for n in self._forward.float_outputs):
            operator, arguments = self.backward_call(ctx.saved_tensors, heads, ctx.wanted)
            gradients = dict(zip(ctx.wanted, operator(*arguments), strict=False))
        return tuple(map(gradients.get, range(len(self.program[0]))))


def as_arguments(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    return (list(tensors),) if len(tensors) > _MOST_ARGUMENTS else tuple(tensors)


def _as_tensors(arguments: tuple[Any, ...]) -> Sequence[torch.Tensor]:
    return arguments[0] if isinstance(arguments[0], list) else arguments


def _as_returned(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
