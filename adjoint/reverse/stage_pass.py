"""The default rule for one operation: from the gradient of its output to those of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.cotangent import Cotangent, accumulator, add_up
from adjoint.errors import NotDifferentiableError
from adjoint.gather import Gather, Names, gathers
from adjoint.gather.coverage import never_empty
from adjoint.graph import Graph
from adjoint.ir import build, index, reducers
from adjoint.ir.expr import TRUE, Expr, Tensor, const, is_float
from adjoint.ir.stage import Stage
from adjoint.reverse.expr_pass import pull_back
from adjoint.rules import registry
from adjoint.rules.reductions import local_result


@dataclass(frozen=True)
class _Scatter:
    """gradient[indices] += cotangent, at each point of `axes`."""

    indices: tuple[Expr, ...]
    axes: tuple[Expr, ...]
    cotangent: Cotangent


def backward(
    graph: Graph,
    output: Tensor,
    head: Tensor | None,
    names: dict[Tensor, str],
    optimize: bool = True,
) -> dict[Tensor, Tensor]:
    """The gradients of those direct inputs of `output` that `names` lists and that get any.

    No `head` stands for the identity, which is never built. Gradients come in their
    accumulator's type, under the given names.
    """
    prefix = output.shape if head is None else head.shape[: len(head.shape) - len(output.shape)]
    try:
        scatters = _scatters(graph, output, head, prefix, frozenset(names))
    except NotDifferentiableError as error:
        raise NotDifferentiableError(f"cannot differentiate {output.name!r}: {error}") from None
    gradients = {
        tensor: _assemble(graph, names[tensor], prefix, tensor, own, optimize)
        for tensor, own in scatters.items()
    }
    return {tensor: gradient for tensor, gradient in gradients.items() if gradient}


def _scatters(
    graph: Graph,
    output: Tensor,
    head: Tensor | None,
    prefix: tuple[Expr, ...],
    wanted: frozenset[Tensor],
) -> dict[Tensor, list[_Scatter]]:
    stage = graph.equation(output)
    axes = stage.axes + stage.reduce_axes
    dtype = accumulator(output.dtype)
    if head is None:
        leading, seed = stage.axes, Cotangent(const(1, dtype))
    else:
        names = Names(axes)
        leading = tuple(names.axis(f"p{n}", extent) for n, extent in enumerate(prefix))
        axes = leading + axes
        g = build.cast(head[leading + stage.axes], dtype)
        seed = Cotangent(const(1, dtype), TRUE, (g,)) if graph.is_gate(head) else Cotangent(g)

    if stage.reducer is None:
        root, stored = stage.values[0], {stage.values[0]: output[stage.axes]}
    else:
        (root, seed), stored = local_result(graph, stage, stage.outputs.index(output), seed), {}
    # An operation with init= imports as a reduction and a stage that reads it.
    inner = frozenset(t for t in stage.inputs if graph.is_state(t) and is_float(t.dtype))
    reads = pull_back([(root, seed)], wanted | inner, stored, registry.scalar_rule(graph))

    scatters: dict[Tensor, list[_Scatter]] = {}
    for read, cotangent in reads.items():
        scatters.setdefault(read.value, []).append(_Scatter(leading + read.args, axes, cotangent))
    for state in [tensor for tensor in scatters if tensor in inner]:
        if gradient := _assemble(graph, f"d_{state.name}", prefix, state, scatters.pop(state)):
            for tensor, more in _scatters(graph, state, gradient, prefix, wanted).items():
                scatters.setdefault(tensor, []).extend(more)
    return scatters


def _assemble(
    graph: Graph,
    name: str,
    prefix: tuple[Expr, ...],
    tensor: Tensor,
    scatters: Sequence[_Scatter],
    optimize: bool = True,
) -> Tensor | None:
    """One tensor that adds up all the scatters into `tensor`, or None if they are empty."""
    shape = prefix + tensor.shape
    names = Names(a for scatter in scatters for a in scatter.axes)
    targets = tuple(
        names.axis(_axis_name(position), extent)
        for position, extent in zip(scatters[0].indices, shape, strict=True)
    )
    parts: list[Gather] = []
    is_gate = True
    for s in scatters:
        value = s.cotangent.product()
        for part in gathers(targets, s.indices, s.axes, s.cotangent.mask, value, names, optimize):
            parts.append(part)
            is_gate = is_gate and (bool(s.cotangent.gates) or _leaves_gaps(part))
    if not parts:
        return None

    gradient = Tensor(name, shape, accumulator(tensor.dtype))
    if len(parts) == 1 and parts[0].summed and _is_in_place(parts[0], targets):
        mask, value = _at_targets(parts[0])
        reducer = reducers.simple("sum", gradient.dtype)
        stage = Stage((gradient,), targets, (value,), parts[0].summed, reducer, mask)
    else:
        terms = [_term(graph, f"{name}_part{n}", part) for n, part in enumerate(parts)]
        stage = Stage((gradient,), targets, (add_up(terms),))
    return graph.add(stage, is_gate)


def _leaves_gaps(part: Gather) -> bool:
    axes = tuple(part.coordinates)
    return part.reached is not TRUE or not never_empty(part.mask, axes, part.summed)


def _axis_name(position: Expr) -> str:
    axes = [atom for atom in index.terms(position)[0] if atom.is_axis]
    return max(axes, key=lambda axis: axis.hi).name if axes else "t"


def _is_in_place(part: Gather, targets: Sequence[Expr]) -> bool:
    """Whether the sum runs over the gradient's own axes, with no gaps and no phases."""
    long_targets = [target for target in targets if not target.extent.equals(1)]
    positions = part.coordinates.values()
    plain = all(atom.is_axis for position in positions for atom in index.terms(position)[0])
    return plain and part.reached is TRUE and len(positions) == len(long_targets)


def _at_targets(part: Gather) -> list[Expr]:
    return build.substitute_all([part.mask, part.value], part.coordinates)


def _term(graph: Graph, name: str, part: Gather) -> Expr:
    if not part.summed:
        mask, value = _at_targets(part)
        return build.select(part.reached & mask, value, 0)
    axes = tuple(part.coordinates)
    sums = Tensor(name, tuple(a.extent for a in axes), part.value.dtype)
    reducer = reducers.simple("sum", sums.dtype)
    graph.add(Stage((sums,), axes, (part.value,), part.summed, reducer, part.mask))
    return build.select(part.reached, sums[tuple(part.coordinates.values())], 0)
