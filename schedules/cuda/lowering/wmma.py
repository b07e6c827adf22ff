"""A float16 contraction on tensor cores, accumulated in float32."""

import itertools
import math
from collections.abc import Mapping

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, const
from schedules.code.statements import Assign, If, Loop, Statement, cell, with_cells
from schedules.cuda.boxes import Box, Side, padded_box
from schedules.cuda.config import WarpTiling
from schedules.cuda.contraction import BATCH, COLUMN, DEPTH, ROW, Contraction
from schedules.cuda.emit.statements import BARRIER, FRAGMENT, Matrix, counter, digits, launch
from schedules.cuda.gpu import WARP
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.lowering.shared_tiles import SharedTile, double_buffered, filled, walk_steps
from schedules.cuda.tile_access import TileAccess
from schedules.nests.nest import offset

PATCH = FRAGMENT * FRAGMENT
"""Results that one warp passes through shared memory at once."""


def spans_of(tiling: WarpTiling) -> tuple[int, ...]:
    sides = (w * f for w, f in zip(tiling.warps, tiling.fragments, strict=True))
    return 1, *(FRAGMENT * side for side in sides), FRAGMENT * tiling.depth


def operand_box(access: TileAccess, axes: tuple[Expr, ...], along: int, tiling: WarpTiling) -> Box:
    """A matrix with sides `along` and DEPTH, which lies as its tensor does."""
    spans = spans_of(tiling)
    order = sorted((along, DEPTH), key=lambda a: -abs(access.strides[a]))
    in_vectors = index.coefficient(offset(access.expr), axes[order[-1]]) == 1
    sides = [Side(spans[a], ((a, 1),)) for a in order]
    width = access.width if in_vectors and access.aligned == access.width else 1
    return padded_box(access, sides, 1, access.width, width, WARP * math.prod(tiling.warps))


class TensorKernel:
    def __init__(self, contraction: Contraction, tiling: WarpTiling, boxes: list[Box]) -> None:
        self._contraction, self._tiling = contraction, tiling
        self._axes, spans = contraction.axes, spans_of(tiling)
        counts = [pieces(a.extent, span) for a, span in zip(self._axes, spans, strict=True)]
        self._blocks = [
            counter(f"{a.name}_block", n)
            for a, n in zip(self._axes, [*counts[:DEPTH], const(tiling.blocks)], strict=True)
        ]
        steps = pieces(self._axes[DEPTH].extent, spans[DEPTH] * tiling.blocks)
        self._step = axis("depth_step", steps)
        tiles = [*self._blocks[:DEPTH], self._blocks[DEPTH] * steps + self._step]
        self._origins = [tile * span for tile, span in zip(tiles, spans, strict=True)]
        self._thread = axis("thread", WARP * math.prod(tiling.warps))
        self._lane = axis("warp_lane", WARP)
        self._warps = [counter(f"warp{n}", count) for n, count in enumerate(tiling.warps)]
        self._tiles = [self._tile(n, box) for n, box in enumerate(boxes)]
        self._pairs = list(itertools.product(*map(range, tiling.fragments)))
        self._inputs = [Tensor("operand", (const(PATCH * n),), "float16") for n in tiling.fragments]
        self._sums = Tensor("sums", (const(PATCH * len(self._pairs)),), "float32")
        self._patches = Tensor("patches", (const(PATCH * math.prod(tiling.warps)),), "float32")
        self._total = Tensor("total", (const(1),), "float32")

    def _tile(self, n: int, box: Box) -> SharedTile:
        def valid(point: Mapping[Expr, Expr]) -> Expr:
            depth = self._axes[DEPTH]
            return (point[depth] < depth.extent) & build.substitute(
                self._contraction.masks[n], point
            )

        origins = dict(zip(self._axes, self._origins, strict=True))
        return SharedTile(box, n, origins, self._thread, self._tiling.buffers, valid)

    def launch(self, results: Results) -> Statement:
        body: list[Statement] = [
            digits(self._thread, [self._lane, *self._warps[::-1]]),
            *(tile.prologue() for tile in self._tiles),
            *(Matrix([], "fill", [(self._sums, n)]) for n in range(len(self._pairs))),
        ]
        if self._tiling.buffers == 2:
            body += double_buffered(self._tiles, [self._step], self._multiply)
        else:
            step = [*filled(self._tiles, again=True), *self._multiply(const(0))]
            body.append(walk_steps("step", [self._step], step))
        storage = {
            "local": [self._total],
            "wmma.matrix_a": self._inputs[:1],
            "wmma.matrix_b": self._inputs[1:],
            "wmma.accumulator": [self._sums],
            "shared": [*(tile.tensor for tile in self._tiles), self._patches],
        }
        blocks = [self._blocks[a] for a in (COLUMN, ROW, BATCH, DEPTH)]
        return launch(blocks, self._thread, storage, [*body, *self._store(results)])

    def _corner(self, side: int, fragment: int) -> Expr:
        """The first row (side 0) or column (side 1) of one of the warp's fragments."""
        within = self._warps[side] * self._tiling.fragments[side] + fragment
        return self._origins[ROW + side] + within * FRAGMENT

    def _multiply(self, buffer: Expr) -> list[Statement]:
        body: list[Statement] = []
        for k in range(self._tiling.depth):
            for side, (tile, fragments) in enumerate(zip(self._tiles, self._inputs, strict=True)):
                depth_last = tile.box.sides[1].slopes[0][0] == DEPTH
                layout = "row_major" if depth_last == (side == 0) else "col_major"
                for n in range(self._tiling.fragments[side]):
                    corner = {
                        self._axes[ROW + side]: self._corner(side, n),
                        self._axes[DEPTH]: self._origins[DEPTH] + k * FRAGMENT,
                    }
                    source = tile.at(corner, buffer), const(tile.box.strides[0])
                    body.append(Matrix([source], "load", [(fragments, n)], layout))
            for n, pair in enumerate(self._pairs):
                operands = zip(self._inputs, pair, strict=True)
                body.append(Matrix([], "mma", [(self._sums, n), *operands]))
        return body

    def _store(self, results: Results) -> list[Statement]:
        """CUDA hides which lane holds which result, so each fragment goes by shared memory."""
        (write,), kept = self._contraction.nest.writes, self._axes[:DEPTH]
        (target,) = write.targets
        if self._tiling.blocks > 1:
            (target,) = results.split(write, kept, self._blocks[DEPTH], self._tiling.blocks)
        patch, turn = self._thread // WARP * PATCH, axis("turn", PATCH // WARP)
        element, total = turn * WARP + self._lane, cell(self._total, const(0))
        body: list[Statement] = []
        for n, (row, column) in enumerate(self._pairs):
            at = (
                self._corner(0, row) + element // FRAGMENT,
                self._corner(1, column) + element % FRAGMENT,
            )
            point = dict(zip(kept, (self._origins[BATCH], *at), strict=True))
            inside = build.all_of(position < a.extent for a, position in point.items())
            (place,) = with_cells([build.substitute(target, point)], inside)
            steps: list[Statement] = [Assign([(total, cell(self._patches, patch + element))])]
            if self._contraction.adds_zeros:
                steps.append(If(build.call("isnan", total), self._redo(point, total)))
            spill = Matrix(
                [(cell(self._patches, patch), const(FRAGMENT))], "store", [(self._sums, n)]
            )
            copy = Loop(turn, [If(inside, [*steps, Assign([(place, total)])])])
            body += [spill, BARRIER, copy, BARRIER]
        return body

    def _redo(self, point: Mapping[Expr, Expr], total: Expr) -> list[Statement]:
        """This block's part of one sum again, with all its masks."""
        nest, depth = self._contraction.nest, self._axes[DEPTH]
        term = axis("term", self._step.extent * spans_of(self._tiling)[DEPTH])
        position = self._blocks[DEPTH] * term.extent + term
        exprs = build.substitute_all([nest.where, *nest.values], {**point, depth: position})
        where, value = with_cells(exprs)
        add = If((position < depth.extent) & where, [Assign([(total, total + value)])])
        return [Assign([(total, const(0, "float32"))]), Loop(term, [add])]
