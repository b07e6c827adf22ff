"""The entry points of differentiation."""

from collections.abc import Mapping, Sequence

from tvm import te

from adjoint.arguments import as_list, common_prefix, one_tensor, tensor_list
from adjoint.graph import Graph
from adjoint.ir.expr import is_float
from adjoint.result import DifferentiationResult
from adjoint.reverse.graph_pass import EdgeRule, Override, ReversePass


def differentiate(
    output: te.Tensor | Sequence[te.Tensor],
    inputs: te.Tensor | Sequence[te.Tensor] | None = None,
    head: te.Tensor | Sequence[te.Tensor | None] | None = None,
    override: Mapping[te.Tensor, Override] | None = None,
    fdiff: EdgeRule | None = None,
) -> DifferentiationResult:
    """The gradients of `output` with respect to `inputs`, by reverse mode.

    output:    a tensor, or several whose contributions add up.
    inputs:    the tensors to differentiate by. With none, `.adjoints` covers every float tensor.
    head:      the gradient of each output, of shape `prefix + output.shape`. Each adjoint then
               has shape `prefix + tensor.shape`. None is the identity, which gives Jacobians.
    override:  `{t: (deps, fn)}` treats `deps` as the inputs of `t`, and has
               `fn(t, deps, adjoint_of_t)` give one adjoint for each of them.
    fdiff:     `fdiff(out, inp, head)` replaces `DiffBuildingBlock` on every other edge.
    """
    outputs = tensor_list(output, "output")
    inputs = tensor_list([] if inputs is None else inputs, "inputs")
    heads = [None] * len(outputs) if head is None else as_list(head)
    if not outputs:
        raise ValueError("output is empty: there is nothing to differentiate")
    if len(heads) != len(outputs):
        raise ValueError(f"head needs one tensor per output: {len(outputs)}, not {len(heads)}")

    graph = Graph(given=inputs)
    results = [graph.tensor(t) for t in outputs]
    seeds = [None if h is None else graph.tensor(one_tensor(h, "head")) for h in heads]
    overrides = {
        graph.tensor(one_tensor(t, "the keys of override")): (tensor_list(deps, "override"), fn)
        for t, (deps, fn) in (override or {}).items()
    }
    reverse = ReversePass(graph, common_prefix(results, seeds), overrides, fdiff)
    return reverse.run(list(zip(results, seeds, strict=True)), [graph.tensor(t) for t in inputs])


def DiffBuildingBlock(output: te.Tensor, input: te.Tensor, head: te.Tensor) -> te.Tensor:
    """`head` times `Jacobian(output, input)`, without building the Jacobian."""
    return _along_one_edge(output, input, one_tensor(head, "head"), optimize=True)


def Jacobian(output: te.Tensor, input: te.Tensor, optimize: bool = True) -> te.Tensor:
    """The derivative of each element of `output` by each of `input`: output.shape + input.shape.

    For a tensor that `output` reads directly, the others that it reads are held fixed. For one
    further back, every path counts. Without `optimize`, index equations stay unsolved.
    """
    return _along_one_edge(output, input, None, optimize)


def _along_one_edge(
    output: te.Tensor, input: te.Tensor, head: te.Tensor | None, optimize: bool
) -> te.Tensor:
    graph = Graph(given=[one_tensor(input, "input")])
    result, source = graph.tensor(one_tensor(output, "output")), graph.tensor(input)
    seed = None if head is None else graph.tensor(head)
    reverse = ReversePass(graph, common_prefix([result], [seed]), optimize=optimize)
    if is_float(result.dtype) and source in reverse.float_sources(result):
        return reverse.edge(result, seed, source)
    return reverse.run([(result, seed)], [source]).result[0]
