"""Exchanges two sums where that lets a row sum use what another chain has already mixed.

    y[i, k] = sum(w[i, j] * v[j, k] for j)
    t[i] = sum(w[i, j] * sum(g[i, k] * v[j, k] for k) for j)   ->   sum(g[i, k] * y[i, k] for k)

In the gradient of a softmax between two products, this saves a pass over the plane.
"""

from collections.abc import Mapping

from adjoint.ir import build
from adjoint.ir.expr import FALSE, Tensor, axis
from adjoint.ir.scan import axes_over
from adjoint.ir.stage import Node, Nodes, Stage, map_of
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.factors import factors_of, product_of, without
from schedules.fusion.greedy import in_order


def with_sums_exchanged(graph: Nodes) -> Nodes:
    """For a graph whose chains have one write each."""
    mixes = [node for node in graph if isinstance(node, Chain) and node.width is not None]
    rounded = {
        stage.inputs[0]: stage.outputs[0]
        for stage in filter(None, map(map_of, graph))
        if len(stage.inputs) == 1 and stage.inputs[0].shape == stage.outputs[0].shape
        if stage.values[0] is build.cast(stage.inputs[0][stage.axes], stage.outputs[0].dtype)
        if stage.outputs[0].dtype in {mix.dtype for mix in mixes if mix.pieces == 1}
    }

    def exchanged(node: Node) -> Node:
        if not isinstance(node, Chain) or node.width is not None or node.writes[0].cover:
            return node
        return next(filter(None, (_from_mix(node, mix, rounded) for mix in mixes)), node)

    return in_order(list(map(exchanged, graph)))


def _from_mix(chain: Chain, mix: Chain, rounded: Mapping[Tensor, Tensor]) -> Stage | None:
    (write,), (mixed,) = chain.writes, mix.writes
    frames = [(c.batch, c.row, c.column, set(build.conjuncts(c.where))) for c in (chain, mix)]
    if frames[0] != frames[1] or write.reducer != mixed.reducer:
        return None
    for product in chain.products:
        weights = without(factors_of(mixed.values[0]), factors_of(product.right))
        if weights is None or product.depth is not mix.width:
            continue
        scale = without(factors_of(write.values[0]), [product.tile, *weights])
        if scale is None or product.value is not product.tile:
            continue
        if any(chain.column in factor.vars for factor in scale):
            continue
        (tensor,), (source,) = write.tensors, mixed.tensors
        result = build.cast(rounded.get(source, source)[mixed.index], "float32")
        # An empty row has no terms, whatever its scale is.
        vanishes = build.eq(result, 0) | (build.eq(product.left, 0) if product.may_spoil else FALSE)
        term = product.left * result * product_of(scale)
        # As written, an infinite left operand meets terms of both signs, which gives NaN.
        term = build.select(vanishes, 0, term) + product.left * 0
        axes, summed = axes_over(tensor.shape), axis("k0", product.depth.extent)
        names = {at: a for at, a in zip(write.index, axes, strict=True) if at.is_axis}
        term = build.substitute(term, names | {product.depth: summed})
        return Stage(write.tensors, axes, (term,), (summed,), write.reducer)
    return None
