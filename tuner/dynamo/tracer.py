"""Turns a run of neighbouring nodes of torch.compile's graph into one program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from tvm import te

import adjoint
from tuner.dynamo.recorder import Recorder, leaves, tensors_in
from tuner.dynamo.values import Builder, NotTakenError, Value, name_of
from tuner.host import private_torch

_NUMBERS = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool
_OTHER_KINKS = "multi_margin_loss", "multilabel_margin_loss"
_HOMES = "torch", "_operator", "math", "builtins"


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_bookkeeping(node: fx.Node) -> bool:
    """Sizes and the like, which PyTorch has already worked out."""
    numbers = list(leaves(example_of(node)))
    known = all(isinstance(n, _NUMBERS) and private_torch.has_hint(n) for n in numbers)
    return node.op in ("placeholder", "get_attr") or (known and _is_pytorchs(node))


def _is_pytorchs(node: fx.Node) -> bool:
    """Anything else may have a gradient of its own, or effects that no operator shows."""
    if node.op == "call_method":
        return node.target not in ("requires_grad_", "detach_", "retain_grad", "backward")
    home = str(getattr(node.target, "__module__", None) or "torch")
    is_public = home.partition(".")[0] in _HOMES and not private_torch.is_machinery(home)
    return node.op == "call_function" and is_public


class Tracer:
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self.graph, self._module, self.device = Builder(), module, device
        self.recorder = Recorder(self.graph, device)
        self.fakes: dict[fx.Node, Any] = {}
        self.inputs: dict[fx.Node, te.Tensor] = {}

    def run(self, node: fx.Node) -> None:
        """Raises NotTakenError, with nothing changed, if the node must stay with PyTorch."""
        writes = len(self.recorder.written)
        try:
            self.fakes[node] = self._result(node, self._module)
        except NotTakenError:
            self.recorder.undo(writes)
            raise

    def _result(self, node: fx.Node, module: fx.GraphModule) -> Any:
        is_scan = str(node.target) in ("scan", "associative_scan")
        if not (is_scan or _is_pytorchs(node)) or not (expected := tensors_in(example_of(node))):
            raise NotTakenError("it is not one of PyTorch's operators on tensors")
        if not all(private_torch.has_hint(n) for y in expected for n in y.shape):
            raise NotTakenError("it has a size that comes from data")
        if getattr(node.target, "__name__", None) in _OTHER_KINKS:
            raise NotTakenError("PyTorch's decomposition of it has other gradients at its kinks")
        if any(isinstance(n, int) and n == 0 for y in expected for n in y.shape):
            raise NotTakenError("it is empty")
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), functools.partial(self._argument, module)
        )
        self.graph.name = node.name
        if is_scan:
            scan: Any = self._scan if str(node.target) == "scan" else self._associative_scan
            return [
                self._fake(y, self.graph.value(x))
                for y, x in zip(expected, scan(*args), strict=True)
            ]
        target = (
            operator.methodcaller(node.target, *args[1:], **kwargs)
            if isinstance(node.target, str)
            else None
        )
        with self.recorder:
            result = target(args[0]) if target else node.target(*args, **kwargs)  # type: ignore[operator]
        for tensor in tensors_in(result):
            self.recorder.value(tensor)
        return result

    def _argument(self, module: fx.GraphModule, node: fx.Node) -> Any:
        if node in self.fakes:
            return self.fakes[node]
        if node.op == "get_attr" and isinstance(
            part := getattr(module, str(node.target), None), fx.GraphModule
        ):
            return part
        example = example_of(node)
        if not isinstance(example, torch.Tensor):
            if not all(
                isinstance(n, _NUMBERS) and private_torch.has_hint(n) for n in leaves(example)
            ):
                raise NotTakenError("it takes something that only PyTorch can work out")
            return example
        if not private_torch.is_plain_fake(example) or example.layout != torch.strided:
            raise NotTakenError("it takes a tensor that is sparse, a subclass, or transformed")
        if example.device != self.device:
            raise NotTakenError("it takes a tensor from another device")
        name = node.meta.get("source") or private_torch.source_name(node)
        self.inputs[node] = self.graph.placeholder(
            name, self.graph.shape(example), name_of(example.dtype)
        )
        value = self.graph.value(self.inputs[node])
        writable = private_torch.is_buffer(node) and not example.requires_grad
        self.fakes[node] = self._fake(example, value, writable)
        return self.fakes[node]

    def _fake(self, example: torch.Tensor, value: Value, writable: bool = False) -> torch.Tensor:
        fake = example.new_empty_strided(example.shape, example.stride())
        self.recorder.bind(fake, value, writable)
        return fake

    def _tensors(self, fakes: Sequence[torch.Tensor]) -> list[te.Tensor]:
        return [self.graph.tensor(self.recorder.value(fake)) for fake in fakes]

    def _step(
        self, body: fx.GraphModule, rows: Sequence[te.Tensor], rest: Sequence[Any]
    ) -> list[te.Tensor]:
        *nodes, output = body.graph.nodes
        for node, x in zip(nodes, [*rows, *rest], strict=False):
            is_row = isinstance(x, te.Tensor)
            self.fakes[node] = self._fake(example_of(node), self.graph.value(x)) if is_row else x
        for node in (node for node in nodes if not is_bookkeeping(node)):
            self.fakes[node] = self._result(node, body)
        return self._tensors([self.fakes[node] for node in leaves(output.args)])

    def _scan(self, body: fx.GraphModule, init: Any, xs: Any, rest: Any) -> list[te.Tensor]:
        def step(carry: list[te.Tensor], rows: list[te.Tensor]) -> tuple[Any, Any]:
            results = self._step(body, carry + rows, rest)
            return results[: len(init)], results[len(init) :]

        return list(leaves(self._scanned(step, self._tensors(init), self._tensors(xs))))

    def _associative_scan(self, body: fx.GraphModule, xs: Any, rest: Any) -> list[te.Tensor]:
        """The first row is its own total. Our schedules find for themselves what associates."""

        def step(carry: list[te.Tensor], rows: list[te.Tensor], t: Any) -> tuple[Any, Any]:
            totals = self._step(body, carry + rows, rest)
            new = list(map(functools.partial(_either, t == 0), rows, totals))
            return new, new

        sequences = self._tensors(xs)
        return list(self._scanned(step, list(map(_first_row, sequences)), sequences, index=True)[1])

    def _scanned(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        count = len(self.graph.stand_ins)
        try:
            results = adjoint.scan(*args, **options)
        except ValueError as error:
            raise NotTakenError(str(error)) from None
        if len(self.graph.stand_ins) > count:  # the scan has copied those stages
            raise NotTakenError("its step has a maximum whose ties share the gradient")
        return results


def _first_row(x: te.Tensor) -> te.Tensor:
    return te.compute(list(x.shape)[1:], lambda *i: x(0, *i), x.name)


def _either(condition: Any, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda *i: te.if_then_else(condition, a(*i), b(*i)), b.name)
