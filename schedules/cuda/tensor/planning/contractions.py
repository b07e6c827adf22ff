"""A lone sum of products as a chain.

Each of its three axes joins several of the nest's, so a convolution needs no unfolded copy.
"""

from collections.abc import Sequence

from adjoint.ir import build
from adjoint.ir.expr import Expr
from schedules.cuda.gpu import Gpu
from schedules.cuda.masks import without_zero_padding
from schedules.cuda.tensor.chain import COLUMN, ROW, SIDE, Chain, batch_names, joined
from schedules.cuda.tensor.factors import Sides, sides_of
from schedules.cuda.tensor.operands import is_exact
from schedules.cuda.tensor.planning.packing import Packer, chunkable
from schedules.cuda.tensor.planning.precision import Halves, Precision
from schedules.cuda.tensor.space import fits
from schedules.nests.nest import Nest
from schedules.work import Sizes

_SHORTEST_SIDE = 8
_FEWEST_RESULTS = 256  # of one matrix


def as_chain(nest: Nest, halves: Halves, packer: Packer, gpu: Gpu, sizes: Sizes) -> Chain | None:
    nest = without_zero_padding(nest)
    write, *siblings = nest.writes
    if siblings or write.cover or write.resumes or not write.reducer or write.reducer.kind != "sum":
        return None
    kept, summed = [a for a in nest.axes if a in write.owned], nest.reduced(write)
    if not (sides := sides_of(write.values[0], kept, summed)):
        return None
    rows, width, depth = map(sizes.points, (*sides.own, summed))
    precision = _precision(nest, sides, halves, gpu)
    if not precision or min(rows, width, depth) < _SHORTEST_SIDE or rows * width < _FEWEST_RESULTS:
        return None
    if not write.index[-1].vars.isdisjoint(sides.own[0]):
        sides = sides.swapped()  # the width is what the result stores side by side
    reads, last = dict[Expr, Expr](), list[Expr | None]()
    for operand, own in (sides.right, sides.own[1]), (sides.left, sides.own[0]):
        along = [a for a in summed if a in last] or chunkable(summed)
        packed, inner = packer.arranged(
            operand, along + chunkable(own), precision, sizes.points(nest.axes)
        )
        reads, last = reads | packed, [*last, inner]
    chain = _joined(nest.substituted(reads, nest.axes), (*sides.own, summed), last, precision)
    return chain if fits(chain, gpu, sizes) else None


def _precision(nest: Nest, sides: Sides, halves: Halves, gpu: Gpu) -> Precision | None:
    operands = sides.left, sides.right
    if found := halves.exact(operands) or halves.rounding(nest.outputs[0], operands):
        return found
    return halves.in_pieces if gpu.tf32 or any(is_exact(x, "bfloat16") for x in operands) else None


def _joined(
    nest: Nest, groups: Sequence[Sequence[Expr]], last: Sequence[Expr | None], precision: Precision
) -> Chain:
    names = batch_names([a for a in nest.axes if not any(a in group for group in groups)])
    batch, axes = tuple(names.values()), list[Expr]()
    for name, group in zip((ROW, SIDE, COLUMN), groups, strict=True):
        whole, parts = joined(name, sorted(group, key=lambda a: a in last))
        names, axes = names | parts, [*axes, whole]
    nest = nest.rewritten(lambda exprs: build.substitute_all(exprs, names))
    return Chain(batch, axes[0], axes[2], axes[1], nest.writes, *precision, nest.where)
