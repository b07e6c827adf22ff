"""Prepares what a chain reads, so that all of it can be copied into shared memory as it is."""

from collections.abc import Iterator, Mapping

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.stage import Flow, Stage
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.operands import as_copy, runs_along
from schedules.cuda.tensor.planning.packing import Packer
from schedules.cuda.tensor.planning.precision import Precision
from schedules.cuda.tensor.recipe import Recipe, parts_where
from schedules.fusion.recompute import stored
from schedules.nests.nest import Nest
from schedules.work import Sizes


def operands_of(chain: Chain) -> Iterator[tuple[Expr, tuple[Expr, Expr]]]:
    """Each operand that is read from memory, with its two axes."""
    for product in chain.products:
        yield product.left, (product.depth, chain.row)
        yield product.right, (product.depth, chain.column)
    for mix in Recipe.valid(chain).mixes:
        assert chain.width is not None
        yield mix.operand, (chain.width, chain.column)


def _replaced(chain: Chain, parts: Mapping[Expr, Expr]) -> Chain:
    return chain.rewritten(lambda exprs: build.substitute_all(exprs, parts)) if parts else chain


def reading_through(chain: Chain, copies: Mapping[Tensor, Stage]) -> Chain:
    """An operand that only rearranges a tensor, as a split into heads does, is read from that."""
    while True:
        sources = {}
        for operand, axes in operands_of(chain):
            if (copy := as_copy(operand)) and (stage := copies.get(copy.read.value)):
                read = copy.read
                source = build.substitute(
                    stage.values[0], dict(zip(stage.axes, read.args, strict=True))
                )
                if copy.mask.equals(1) and any(runs_along(source, a, read.dtype) for a in axes):
                    sources[read] = source
        if not sources:
            return chain
        chain = _replaced(chain, sources)


def fed(chain: Chain, packer: Packer, sizes: Sizes) -> list[Flow]:
    """Nests for what depends only on the column, then the chain on those and on packed operands."""
    parts, nests = dict[Expr, Expr](), list[Flow]()
    points = sizes.points((*chain.batch, chain.row, chain.column))
    for operand, axes in operands_of(chain):
        work = points * sizes.of(axes[0].extent)
        parts |= packer.arranged(operand, axes, Precision(chain.dtype, chain.pieces), work)[0]

    def is_by_column(part: Expr) -> bool:
        return part.dtype == "float32" and bool(part.tensors) and chain.row not in part.vars

    for part in parts_where(Recipe.valid(chain).point_values, is_by_column):
        if chain.column in part.vars and part.op != "load":
            stage, at = stored(part, "by_column")
            nests.append(Nest.of(stage))
            parts[part] = stage.outputs[0][at]
    return [*nests, _replaced(chain, parts)]
