"""A chain's kernel. A block owns some rows, and walks along the columns a tile at a time.

for each step:
    wait for this step's tiles, and start the copies for a later step
    products = left tiles * right tiles
    weights, totals = the work at each point
    sums += weights * value tiles
"""

import functools
from collections.abc import Collection, Iterator

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const
from schedules.code.statements import Assign, If, Loop, Statement, with_cells
from schedules.cuda.emit.statements import BARRIER, DYNAMIC, Ptx, counter, launch
from schedules.cuda.gpu import Gpu, round_up
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.tensor.chain import Product
from schedules.cuda.tensor.layout import FRAGMENT, Layout
from schedules.cuda.tensor.lowering.epilogue import Epilogue
from schedules.cuda.tensor.lowering.points import Points
from schedules.cuda.tensor.lowering.products import Mma, Sums, View
from schedules.cuda.tensor.lowering.shared import Shared
from schedules.cuda.tensor.ranges import Ranges, lengthens
from schedules.nests.nest import Nest


class ChainKernel:
    def __init__(self, layout: Layout, gpu: Gpu) -> None:
        self._layout, self._copies_ahead = layout, gpu.arch >= 80
        chain, blocking = self._chain, self._blocking = layout.chain, layout.blocking
        self._thread = thread = axis("thread", blocking.threads)
        self._rows = counter("row_block", pieces(chain.row.extent, blocking.rows))
        self._part, self._widths = counter("part", blocking.splits), const(0)
        self._origins = {chain.row: self._rows * blocking.rows}
        if chain.width is not None:
            self._widths = counter("width_block", pieces(chain.width.extent, blocking.width))
            self._origins[chain.width] = self._widths * blocking.width
        self._step = step = axis("step", pieces(chain.column.extent, blocking.columns))
        self._stage, self._origin = step % blocking.stages, step * blocking.columns
        self._first, self._stop = (axis(name, step.extent + 1) for name in ("first", "stop"))
        self._shared = shared = Shared(layout, thread, self._copies_ahead)
        self._mma = Mma(layout, shared, thread, gpu.arch)
        self._ranges = Ranges(chain, self._rows, blocking.rows)
        origin = self._origins[chain.row], self._origin
        self._points = Points(layout, shared, thread, origin, self._stage)
        shape, mixes = (blocking.fragments, blocking.width), layout.recipe.mixes
        self._sums = [Sums("sums", *shape) for _ in mixes]
        self._parts = [Sums("part", *shape) for _ in mixes] if layout.starts_anew else []

    def launch(self, needed: Collection[Tensor], results: Results, resident: int) -> Statement:
        chain, blocking, shared = self._chain, self._blocking, self._shared
        for write in self._layout.recipe.scatters:
            results.fill(write)
        start = self._first * blocking.columns
        end = build.minimum(self._stop * blocking.columns, chain.column.extent)
        columns = start, build.maximum(end, start)
        stores = self._stores(needed, results)
        epilogue = Epilogue(self._layout, shared, self._thread, self._origins, columns, stores)
        body = [
            *self._prologue(results),
            Loop(self._step, list(self._one_step()), self._first, self._stop),
            *self._copying("wait_group", 0),
            *epilogue.statements(self._points, self._sums),
        ]
        local = [*self._points.scratch, *self._mma.scratch, *epilogue.scratch]
        local += [sums.tensor for sums in self._sums + self._parts]
        rows = self._rows
        if rows.is_axis and lengthens(chain):  # the longest start first, so that none ends late
            rows = axis("from_last", rows.extent)
            body.insert(0, Assign([(self._rows, rows.extent - 1 - rows)]))
        # Blocks that run together then share the larger operand's tiles in L2.
        tiles = sorted([self._widths, rows], key=lambda block: block.hi)
        blocks = [*tiles, self._part, *reversed(chain.batch)]
        storage = {"local": local, DYNAMIC: [shared.tensor]}
        return launch(blocks, self._thread, storage, body, resident)

    def _stores(self, needed: Collection[Tensor], results: Results) -> list[tuple[Expr, Expr]]:
        chain, splits = self._chain, self._blocking.splits
        writes = [result.write for result in self._layout.recipe.results]
        if splits > 1:
            results.scratch += [t for t in chain.outputs if t not in needed]
            results.followers += [Nest(chain.kept(write), (write,)) for write in chain.followers]
            parts = ((w, results.split(w, chain.kept(w), self._part, splits)) for w in writes)
            return [pair for w, own in parts for pair in zip(own, w.targets, strict=True)]
        values: dict[Expr, Expr] = {t: t for write in writes for t in write.targets}
        for write in chain.followers:
            values[write.targets[0]] = build.substitute(write.values[0], values)
        return [(target, value) for target, value in values.items() if target.value in needed]

    def _prologue(self, results: Results) -> Iterator[Statement]:
        blocking = self._blocking
        start, stop = with_cells(self._ranges.columns(results))
        first, stop = start // blocking.columns, pieces(stop, blocking.columns)
        if blocking.splits > 1:
            share = pieces(build.maximum(stop - first, 0), blocking.splits)
            first = build.minimum(first + self._part * share, self._step.extent)
            stop = build.minimum(stop, first + share)
        yield Assign([(self._first, first), (self._stop, build.maximum(stop, first))])
        yield self._shared.prologue()
        rows = {self._chain.row: self._origins[self._chain.row]}
        for tile in self._layout.tiles.values():
            if not tile.is_streamed:
                yield from self._shared.filled(tile, const(0), rows)
        early = axis("early", blocking.ahead)
        yield Loop(early, list(self._fetched(self._first + early)))
        yield from self._points.prologue()
        yield from (sums.cleared() for sums in self._sums)

    def _copying(self, action: str, *operands: int) -> list[Statement]:
        return [Ptx.of(f"cp.async.{action}", *operands)] if self._copies_ahead else []

    def _fetched(self, number: Expr) -> Iterator[Statement]:
        """Starts the copies for a step, if there is such a step. They count as a group anyway."""
        step, chain = axis("fetched", self._step.extent), self._chain
        stage, origin = step % self._blocking.stages, step * self._blocking.columns
        body: list[Statement] = [Assign([(step, number)])]
        values = {self._layout.values(mix) for mix in self._layout.recipe.mixes}
        for tile in self._layout.tiles.values():
            if tile.is_streamed:
                origins = self._origins if tile in values or not chain.products else {}
                body += self._shared.filled(tile, stage, {**origins, chain.column: origin})
        yield If(number < self._stop, [*body, *self._shared.vectors_filled(stage, origin)])
        yield from self._copying("commit_group")

    def _one_step(self) -> Iterator[Statement]:
        ahead = self._blocking.ahead
        yield from (*self._copying("wait_group", ahead - 1), BARRIER)
        yield from self._fetched(self._step + ahead)
        if self._chain.products:
            yield from self._multiplied()
            yield from self._between()
        yield from self._mixed()
        yield from self._corrected() if self._parts else ()

    def _multiplied(self) -> Iterator[Statement]:
        for product, sums in self._points.products.items():
            tiles = self._layout.operands(product)
            left, right = (View(tile, self._stage, product.depth) for tile in tiles)
            depth = round_up(product.depth.extent.value, FRAGMENT)
            yield from self._mma.multiply(sums, left, right, depth, fresh=True)

    def _mixed(self) -> Iterator[Statement]:
        layout, depth = self._layout, self._blocking.columns
        view = functools.partial(View, stage=self._stage, along=self._chain.column)
        for n, mix in enumerate(layout.recipe.mixes):
            left = self._points.weights[n] if self._chain.products else view(layout.weights(mix))
            right, sums = view(layout.values(mix)), (self._parts or self._sums)[n]
            yield from self._mma.multiply(sums, left, right, depth, fresh=bool(self._parts))

    def _between(self) -> Iterator[Statement]:
        points, columns = self._points, self._blocking.columns
        for product in self._chain.products:
            yield from points.mended(product, self._is_suspect(product))
        plain = self._ranges.holds_throughout(self._layout.recipe.mask, self._origin, columns)
        plain &= self._origin + columns <= self._chain.column.extent
        if plain.is_const:
            yield from points.worked(is_masked=plain is not TRUE)
        else:
            yield If(plain, list(points.worked(False)), list(points.worked(True)))
        if self._layout.recipe.scatters:
            yield If(build.eq(self._widths, 0), list(points.scattered()))
        yield from () if self._parts else self._corrected()

    def _is_suspect(self, product: Product) -> bool:
        """Whether its tile may hold a NaN that the formula does not give."""
        is_split = any(tile.pieces > 1 for tile in self._layout.operands(product))
        return is_split or product.may_spoil

    def _corrected(self) -> Iterator[Statement]:
        """Rescales the sums to the new maximum, and adds any that started anew."""
        for n, (mix, sums) in enumerate(zip(self._layout.recipe.mixes, self._sums, strict=True)):
            for row in self._points.rows if mix.rescaled or self._parts else ():
                factor = self._points.corrections[row] if mix.rescaled else 1
                stores = []
                for column in range(sums.columns // 4):
                    added = self._parts[n].at(row, column) if self._parts else 0
                    stores.append((sums.at(row, column), sums.at(row, column) * factor + added))
                yield Assign(stores)
