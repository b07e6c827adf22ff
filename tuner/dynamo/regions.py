"""Cuts a graph into the regions that we take, and puts one call in the place of each."""

import re

import torch
from torch import fx

from tuner.dynamo.recorder import tensors_in
from tuner.dynamo.substitution import Region, Substitution
from tuner.dynamo.tracer import Tracer, example_of, is_bookkeeping
from tuner.dynamo.values import NotTakenError
from tuner.host import private_torch

_MOST_NODES = 256  # in a region, as fusion looks at pairs of its stages
_NUMBERED = re.compile(r"\b\d+\W*$")
_ONE_OPERATOR = re.compile(r"torch\.nn\.modules\.(?!container|transformer)")


def take_regions(module: fx.GraphModule) -> tuple[list[Region], dict[str, str]]:
    """Rewrites `module`. Also gives the reason for each node that stays with PyTorch."""
    graph, left, regions = module.graph, {}, []
    nodes = list(graph.nodes)
    if any(map(private_torch.changes_a_shape, nodes)):
        reason = "the graph changes a tensor's shape in place"
        return [], {node.name: reason for node in nodes[:-1] if not is_bookkeeping(node)}
    run: _Run | None = None
    for node in nodes:
        if is_bookkeeping(node):
            if run and not run.nodes.keys().isdisjoint(node.all_input_nodes):
                run.nodes[node] = None
            continue
        if run and not run.goes_on_to(node):
            regions += run.replaced(node)
            run = None
        try:
            run = run or _Run(module, node)
            run.add(node)
        except NotTakenError as reason:
            regions += run.replaced(node) if run else []
            run = None
            if not private_torch.applied_mode_change(node) and node.op != "output":
                left[node.name] = str(reason)
    module.recompile()
    return regions, left


def _layer_of(node: fx.Node) -> list[str]:
    """The numbered modules around it, such as `blocks.3`, that are more than one operator."""
    stack = node.meta.get("nn_module_stack", {}).values()
    wholes = (path for path, kind in stack if not _ONE_OPERATOR.match(kind.__module__))
    return [path for path in wholes if _NUMBERED.search(path)]


class _Run:
    """Nodes that follow one another. Nothing moves past a node that is not ours."""

    def __init__(self, module: fx.GraphModule, first: fx.Node) -> None:
        devices = [y.device for y in tensors_in(example_of(first))]
        if not devices or devices[0].type not in ("cpu", "cuda"):
            raise NotTakenError("it gives no tensor on a CPU or CUDA device")
        self._graph, self._tracer, self._layer = (
            module.graph,
            Tracer(module, devices[0]),
            _layer_of(first),
        )
        self.nodes: dict[fx.Node, None] = {}

    def goes_on_to(self, node: fx.Node) -> bool:
        """A model's layers are mostly alike, so a region for each lets them share their kernels."""
        if any(isinstance(self._tracer.fakes.get(x), tuple | list) for x in node.all_input_nodes):
            return True
        return len(self.nodes) < _MOST_NODES and _layer_of(node) == self._layer

    def add(self, node: fx.Node) -> None:
        self._tracer.run(node)
        self.nodes[node] = None

    def replaced(self, following: fx.Node) -> list[Region]:
        """Views and sizes that are needed later are taken again, from the region's results."""
        tracer, graph, names = self._tracer, self._graph, [node.name for node in self.nodes]
        results, kept = self._needed()
        written = [
            x
            for x in tracer.inputs
            if any(t is tracer.fakes[x] for t, _ in tracer.recorder.written)
        ]
        regions = []
        with graph.inserting_before(following):
            if results or written:
                regions.append(Substitution(graph, tracer, results, written).region(names))
        for node in self.nodes:
            if node in kept:
                following.prepend(node)
        for node in reversed(self.nodes):
            if node not in kept:
                graph.erase_node(node)
        return regions

    def _needed(self) -> tuple[list[fx.Node], set[fx.Node]]:
        fakes, results, kept = self._tracer.fakes, list[fx.Node](), set[fx.Node]()
        for node in reversed(self.nodes):
            later = [user for user in node.users if user not in self.nodes or user in kept]
            if not later:
                continue
            own = fakes.get(node)
            sources = [x for x in node.all_input_nodes if isinstance(fakes.get(x), torch.Tensor)]
            if same := next((x for x in sources if fakes[x] is own), None):
                node.replace_all_uses_with(same, later.__contains__)  # as after add_ or contiguous
            elif not isinstance(own, torch.Tensor) or self._is_view(node):
                kept.add(node)
            else:
                results.insert(0, node)
        return results, kept

    def _is_view(self, node: fx.Node) -> bool:
        fakes = self._tracer.fakes
        sources = [fakes.get(x) for x in node.all_input_nodes]
        for x in node.all_input_nodes:  # one of the pieces of a split
            if isinstance(fakes.get(x), tuple | list):
                sources = [fakes.get(whole) for whole in x.all_input_nodes]
        return any(
            fakes[node].untyped_storage() is x.untyped_storage() for x in tensors_in(sources)
        )
