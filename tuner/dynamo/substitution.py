"""The call that takes the place of a region's nodes in torch.compile's graph."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from tvm import te

from tuner.autograd.passes import Pass, positions, read_by
from tuner.dynamo.tracer import Tracer, example_of
from tuner.dynamo.values import Value
from tuner.host import private_torch


@dataclass
class Region:
    """It takes its tensors, and then an empty one for each size that is no dimension of theirs."""

    nodes: list[str]
    forward: Pass
    wanted: tuple[int, ...]
    device: torch.device
    run: Callable[..., Sequence[torch.Tensor]] = field(init=False)


class Substitution:
    """`results` are the region's nodes that others read, and `written` the buffers that it sets."""

    def __init__(
        self, graph: fx.Graph, tracer: Tracer, results: list[fx.Node], written: list[fx.Node]
    ) -> None:
        self._graph, self._tracer, self._results, self._written = graph, tracer, results, written
        sizes = ((example_of(node), node) for node in graph.find_nodes(op="placeholder"))
        self._sizes = {n.node.expr: node for n, node in sizes if isinstance(n, torch.SymInt)}

    def region(self, names: list[str]) -> Region:
        builder, inputs = self._tracer.graph, self._tracer.inputs
        nodes = self._results + self._written
        outputs, learning = list(map(self._output, nodes)), self._learning()
        read = read_by([*outputs, *(b for _, b in builder.stand_ins)], inputs.values())
        sources = [x for x in inputs if x in learning or positions([inputs[x]], read)]
        carriers, empties = self._carriers([inputs[x] for x in sources])
        hints = {
            var.name: private_torch.hint_of(example_of(self._sizes[symbol]))
            for symbol, var in builder.symbols.items()
        }
        forward = Pass(
            [*map(inputs.__getitem__, sources), *carriers], outputs, (), hints, builder.stand_ins
        )
        wanted = tuple(n for n, x in enumerate(sources) if x in learning)
        region = Region(names, forward, wanted, self._tracer.device)

        def te_adjoint_region(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            return region.run(*tensors)

        arguments = *(self._argument(x, x in learning) for x in sources), *empties
        call = self._graph.call_function(te_adjoint_region, arguments)
        for n, node in enumerate(nodes):
            self._hand_on(self._graph.call_function(operator.getitem, (call, n)), node)
        return region

    def _output(self, node: fx.Node) -> te.Tensor:
        tracer, order = self._tracer, _memory_order(example_of(node))
        value, places = tracer.recorder.value(tracer.fakes[node]), _inverse(order)
        shape, tracer.graph.name = tuple(value.shape[d] for d in order), node.name
        return tracer.graph.tensor(
            Value(shape, value.dtype, lambda i: value.at(tuple(i[p] for p in places)))
        )

    def _learning(self) -> set[fx.Node]:
        """The inputs that get a gradient in eager. The others must keep `grad` at None."""
        examples = {x: example_of(x) for x in self._tracer.inputs if example_of(x).requires_grad}
        results = [y for y in map(example_of, self._results) if y.requires_grad]
        ends = {x: _gradient_node(example) for x, example in examples.items()}
        pending, seen = list(map(_gradient_node, results)), set(ends.values())
        reached = set(pending)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (earlier := [each for each, _ in node.next_functions if each])
                reached.update(earlier)
        written = {x for x in examples if results and private_torch.was_written(examples[x])}
        return written | {x for x, end in ends.items() if end in reached}

    def _carriers(self, tensors: list[te.Tensor]) -> tuple[list[te.Tensor], list[fx.Node]]:
        dims, symbols = [n for x in tensors for n in x.shape], self._tracer.graph.symbols
        lacking: list[tuple[Any, Any]] = [
            (var, self._sizes[s]) for s, var in symbols.items() if not any(map(var.same_as, dims))
        ]
        lacking = lacking if lacking or tensors else [(1, 1)]  # a tensor must name the device
        options: dict[str, Any] = {"dtype": torch.int8, "device": self._tracer.device}
        return (
            [te.placeholder((var, 0), "int8", "size") for var, _ in lacking],
            [self._graph.call_function(torch.empty, (size, 0), options) for _, size in lacking],
        )

    def _argument(self, node: fx.Node, learns: bool) -> fx.Node:
        """Our backward pass may read a tensor that eager's would not, so that has to last."""
        changes = node in self._written or private_torch.was_written(example_of(node))
        if example_of(node).requires_grad and not learns:
            node = self._graph.call_method("detach", (node,))
        return self._graph.call_method("clone", (node,)) if changes else node

    def _hand_on(self, result: fx.Node, node: fx.Node) -> None:
        graph, example = self._graph, example_of(node)
        if (order := _memory_order(example)) != sorted(order):
            result = graph.call_method("permute", (result, _inverse(order)))
        if not example.requires_grad and example.is_floating_point():
            result = graph.call_method("detach", (result,))
        if node in self._written:
            graph.call_method("copy_", (node, result))
        else:
            result.meta = node.meta | {"source": node.name}
            node.replace_all_uses_with(result)


def _gradient_node(example: torch.Tensor) -> Any:
    with torch.enable_grad():
        return example.grad_fn or torch.autograd.graph.get_gradient_edge(example).node


def _memory_order(example: torch.Tensor) -> list[int]:
    """Results lie as eager's do, since a `view` that follows depends on that."""
    strides = [private_torch.hint_of(stride) for stride in example.stride()]
    moving = [d for d, n in enumerate(example.shape) if private_torch.hint_of(n) > 1]
    ordered = iter(sorted(moving, key=lambda d: -strides[d]))
    return [next(ordered) if d in moving else d for d in range(example.ndim)]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(d) for d in range(len(order))]
