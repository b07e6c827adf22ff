"""Joins the chains that walk the same plane, and gives a chain the maps that follow it."""

from collections.abc import Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, const
from adjoint.ir.stage import Flow, Nodes
from schedules.cuda.gpu import Gpu
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.recipe import Recipe
from schedules.cuda.tensor.space import fits
from schedules.fusion.greedy import Offer, merge_greedily
from schedules.nests.nest import Nest
from schedules.work import Sizes

_MOST_PRODUCTS = 3
_WIDEST = 256  # results for each row, over all the wide writes
_BUSY_ROWS = 16  # for each multiprocessor
_LONGEST_LONE_ROW = 4096


def with_siblings_joined(graph: Nodes, gpu: Gpu, sizes: Sizes) -> Nodes:
    def merge(first: Chain, second: Chain) -> Offer[Chain] | None:
        shared = set(first.products) & set(second.products)
        if not shared or _frame(first) != _frame(second):
            return None
        width, *others = {c.width for c in (first, second) if c.width is not None} or [None]
        products = tuple(dict.fromkeys(first.products + second.products))
        chain = replace(first, width=width, writes=first.writes + second.writes, products=products)
        if others or len(products) > _MOST_PRODUCTS or not (recipe := Recipe.of(chain)):
            return None
        is_wide = width is not None and len(recipe.mixes) > max(
            _WIDEST // sizes.of(width.extent), 1
        )
        is_idle = sizes.points((*chain.batch, chain.row)) < _BUSY_ROWS * gpu.multiprocessors
        is_long = sizes.of(chain.column.extent) > _LONGEST_LONE_ROW
        if is_wide or (is_idle and is_long and not recipe.splits) or not fits(chain, gpu, sizes):
            return None
        return len(shared), lambda: chain

    return merge_greedily(graph, Chain, merge)


def _frame(chain: Chain) -> object:
    masks = frozenset(build.conjuncts(chain.where))
    return chain.batch, chain.row, chain.column, chain.dtype, chain.pieces, masks


def with_followers(flows: Sequence[Flow], sizes: Sizes) -> list[Flow]:
    def merge(first: Chain | Nest, second: Chain | Nest) -> Offer[Chain | Nest] | None:
        if (
            isinstance(first, Chain)
            and isinstance(second, Nest)
            and (chain := _followed(first, second))
        ):
            return sum(sizes.bytes(t) for t in second.inputs if t in first.outputs), lambda: chain
        return None

    return merge_greedily(flows, (Chain, Nest), merge)


def _followed(chain: Chain, nest: Nest) -> Chain | None:
    """If each point of the map reads the chain's results at one place, and each place is read."""
    (write, *siblings), reads = nest.writes, [r for r in nest.reads if r.value in chain.outputs]
    if siblings or write.reducer or write.cover or nest.where is not TRUE or not reads:
        return None
    read = max(reads, key=lambda read: len(read.vars))
    source = next(w for w in chain.nest.writes if read.value in w.tensors)
    dims = zip(read.args, read.value.shape, source.index, strict=True)
    point = {at: there for at, extent, there in dims if at.is_axis and at.extent is extent}
    if source.cover or point.keys() != set(nest.axes):
        return None
    moved = nest.substituted(point, ())
    (follower,), own = moved.writes, [r for r in moved.reads if r.value in chain.outputs]
    known = {t for w in chain.nest.writes if not w.cover for t in w.targets}
    is_transposed = _ends_in_width(chain, source.index) > _ends_in_width(chain, follower.index)
    if not known.issuperset(own) or is_transposed or follower.indexed != source.indexed:
        return None
    return replace(chain, followers=(*chain.followers, follower))


def _ends_in_width(chain: Chain, index: Sequence[Expr]) -> bool:
    return chain.width in (index or [const(0)])[-1].vars
