"""The work at each point of a step's tile: from the products to the weights and the totals."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, axis, const
from schedules.code.statements import Assign, If, Loop, Statement, cell
from schedules.cuda.emit.statements import AtomicAdd, approximate, temporary
from schedules.cuda.gpu import WARP
from schedules.cuda.tensor.chain import Product
from schedules.cuda.tensor.layout import FRAGMENT, Layout
from schedules.cuda.tensor.lowering.as_written import evaluated, summed
from schedules.cuda.tensor.lowering.products import Sums, Weights, registers
from schedules.cuda.tensor.lowering.shared import Shared, in_pieces
from schedules.cuda.tensor.recipe import Total, parts_where

_EXACT_INTEGERS = 2**24  # in a float32


def own_row(layout: Layout, thread: Expr, row: Expr | int) -> Expr:
    """Which of the block's rows is the thread's row of this number."""
    row = const(0) + row
    return (
        (row // 2 * layout.blocking.warps + thread // WARP) * FRAGMENT
        + row % 2 * 8
        + thread // 4 % 8
    )


def own_column(thread: Expr, column: Expr | int) -> Expr:
    column = const(0) + column
    return column // 2 * 8 + thread % 4 * 2 + column % 2


class Points:
    """`origin` is the row and the column at which the tile starts."""

    def __init__(
        self, layout: Layout, shared: Shared, thread: Expr, origin: tuple[Expr, Expr], stage: Expr
    ) -> None:
        self._layout, self._shared, self._thread = layout, shared, thread
        self._origin, self._stage = origin, stage
        self._recipe, self._chain, blocking = layout.recipe, layout.chain, layout.blocking
        recipe, chain, shape = self._recipe, self._chain, (blocking.fragments, blocking.columns)
        self.rows, self._columns = range(2 * blocking.fragments), range(blocking.columns // 4)
        self.products = {product: Sums("products", *shape) for product in chain.products}
        self.weights = [Weights(*shape, chain.pieces) for _ in recipe.mixes]
        self._scores = Sums("scores", *shape)
        self.scratch = [sums.tensor for sums in (*self.products.values(), self._scores)]
        self.scratch += [weights.tensor for weights in self.weights]
        self.totals = {n: self._per_row(n.dtype) for total in recipe.totals for n in total.names}
        self._shifts, self.corrections = self._per_row("float32"), self._per_row("float32")
        by_row = parts_where(recipe.point_values, self._is_fixed_in_a_row)
        self._fixed = {part: self._per_row(part.dtype) for part in by_row}

    def _per_row(self, dtype: str) -> list[Expr]:
        return self._registers(len(self.rows), dtype)

    def _registers(self, count: int, dtype: str) -> list[Expr]:
        tensor: Tensor = registers("held", count, dtype)
        self.scratch.append(tensor)
        return [cell(tensor, const(n)) for n in range(count)]

    def _is_fixed_in_a_row(self, part: Expr) -> bool:
        is_own = not part.tensors.isdisjoint(self._chain.outputs)
        is_stored = bool(part.tensors) and part.dtype != INDEX
        return is_stored and not is_own and self._chain.column not in part.vars

    def _place(self, row: Expr | int, column: Expr | int) -> dict[Expr, Expr]:
        return {
            self._chain.row: self._origin[0] + own_row(self._layout, self._thread, row),
            self._chain.column: self._origin[1] + own_column(self._thread, column),
        }

    def _at(self, exprs: Sequence[Expr], row: int, column: int, scored: bool = False) -> list[Expr]:
        held = {part: cells[row] for part, cells in self._fixed.items()}
        held |= {product.tile: sums.at(row, column) for product, sums in self.products.items()}
        for read in self._layout.vectors:
            word = self._shared.vector_word(read, self._stage, own_column(self._thread, column))
            held[read] = self._shared.read(word, read.dtype)
        if scored and (peak := self._recipe.peak):
            held |= {peak.score: self._scores.at(row, column), peak.read: self._shifts[row]}
        return self._cheaper(evaluated(exprs, self._place(row, column), held))

    def _cheaper(self, exprs: Sequence[Expr]) -> list[Expr]:
        exprs = build.transform(exprs, _converted_once)
        return build.transform(exprs, approximate) if self._chain.pieces == 1 else exprs

    def prologue(self) -> Iterator[Statement]:
        for row in self.rows:
            values = evaluated(list(self._fixed), self._place(row, 0), {})
            yield Assign([(c[row], v) for c, v in zip(self._fixed.values(), values, strict=True)])
            for total in self._recipe.totals:
                yield Assign(list(zip(self.state(total, row), total.reducer.identity, strict=True)))

    def state(self, total: Total, row: int) -> list[Expr]:
        return [self.totals[name][row] for name in total.names]

    def mended(self, product: Product, is_suspect: bool) -> Iterator[Statement]:
        """Gives the product its true values. The loop picks a register by comparing numbers."""
        sums, points = self.products[product], list(itertools.product(self.rows, self._columns))
        cells = [sums.at(*point) for point in points]
        if product.value is not product.tile:
            yield Assign([(sums.at(*p), self._at([product.value], *p)[0]) for p in points])
        if not is_suspect:
            return
        number, (value,) = axis("point", len(cells)), self._registers(1, "float32")
        picked = (build.select(build.eq(number, n), c, 0) for n, c in enumerate(cells))
        put = [(c, build.select(build.eq(number, n), value, c)) for n, c in enumerate(cells)]
        place = self._place(number // len(self._columns), number % len(self._columns))
        again = If(build.call("isnan", value), [*summed(product, place, value), Assign(put)])
        search = Loop(number, [Assign([(value, _tree(build.add, list(picked)))]), again])
        yield If(build.call("isnan", _tree(build.add, cells)), [search])

    def worked(self, is_masked: bool) -> Iterator[Statement]:
        """Updates the totals, and sets the weights and the corrections."""
        chain, recipe = self._chain, self._recipe
        totals = list(recipe.totals)
        if peak := recipe.peak:
            maximum = next(
                t for t in totals if t.values == (peak.score,) and t.reducer.kind == "max"
            )
            totals.remove(maximum)
            yield from self._followed(maximum, is_masked)
        for pair in range(0, len(self._columns), 2):
            stores: list[tuple[Expr, Expr]] = []
            for row in self.rows:
                for total in totals:
                    state = new = self.state(total, row)
                    for column in pair, pair + 1:
                        values = self._masked(
                            total.values, total.reducer.identity, row, column, is_masked
                        )
                        new = total.reducer.combine(new, values)
                    stores += zip(state, new, strict=True)
                for mix, weights in zip(recipe.mixes, self.weights, strict=True):
                    low, high = (
                        self._masked([mix.weight], [const(0, "float32")], row, column, is_masked)[0]
                        for column in (pair, pair + 1)
                    )
                    words = in_pieces(low, high, chain.dtype, chain.pieces)
                    stores += [
                        (weights.at(n, row, pair // 2), word) for n, word in enumerate(words)
                    ]
            yield Assign(stores)

    def _masked(
        self,
        values: Sequence[Expr],
        fills: Sequence[Expr],
        row: int,
        column: int,
        is_masked: bool,
        scored: bool = True,
    ) -> list[Expr]:
        values = self._at(values, row, column, scored)
        live = self._live(self._recipe.mask, row, column) if is_masked else TRUE
        return [build.select(live, value, fill) for value, fill in zip(values, fills, strict=True)]

    def _live(self, mask: Expr, row: int, column: int) -> Expr:
        inside = self._place(row, column)[self._chain.column] < self._chain.column.extent
        return inside & self._at([mask], row, column)[0]

    def _followed(self, maximum: Total, is_masked: bool) -> Iterator[Statement]:
        """The four lanes that share a row agree on its maximum so far."""
        peak, (highest,) = self._recipe.peak, self._registers(1, "float32")
        assert peak
        for column in range(0, len(self._columns), 2):
            points = itertools.product(self.rows, (column, column + 1))
            score = functools.partial(self._masked, maximum.values, maximum.reducer.identity)
            yield Assign([(self._scores.at(*p), score(*p, is_masked, False)[0]) for p in points])
        for row in self.rows:
            (old,), scores = (
                self.state(maximum, row),
                [self._scores.at(row, c) for c in self._columns],
            )
            yield Assign([(highest, _tree(build.maximum, [old, *scores]))])
            yield from across_lanes(maximum, [highest])
            shift = build.select(build.eq(highest, -math.inf), 0, highest)
            (correction,) = self._cheaper([build.call("exp", (old - shift) * peak.rate)])
            sums = [self.state(total, row)[0] for total in self._recipe.totals if total.rescaled]
            stores = [
                (old, highest),
                (self._shifts[row], shift),
                (self.corrections[row], correction),
            ]
            yield Assign(stores + [(total, total * correction) for total in sums])

    def scattered(self) -> Iterator[Statement]:
        chain = self._chain
        for write, point in itertools.product(
            self._recipe.scatters, itertools.product(self.rows, self._columns)
        ):
            target, value = self._at([write.targets[0], write.values[0]], *point)
            live = self._live(chain.where, *point) & (
                self._place(*point)[chain.row] < chain.row.extent
            )
            yield AtomicAdd([(cell(target.value, target.args[0], live & target.args[1]), value)])


def across_lanes(total: Total, state: Sequence[Expr]) -> Iterator[Statement]:
    """Combines the states of the four lanes that share a row."""
    for distance in 1, 2:
        theirs = [temporary(value.dtype) for value in state]
        moved = (build.call("shuffle", value, const(distance, "int32")) for value in state)
        yield Assign(list(zip(theirs, moved, strict=True)))
        yield Assign(list(zip(state, total.reducer.combine(state, theirs), strict=True)))


def _tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return (
        combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]
    )


def _converted_once(expr: Expr) -> Expr | None:
    """float(n + 3)  ->  float(n) + 3.0, as a conversion costs as much as eight additions."""
    if (expr.op, expr.dtype) != ("cast", "float32") or expr.args[0].dtype not in (INDEX, "int32"):
        return None
    whole = build.cast(expr.args[0], INDEX)
    offset = index.terms(whole)[1]
    if not offset or max(-whole.lo, whole.hi) + abs(offset) > _EXACT_INTEGERS:
        return None
    return build.cast(whole - offset, expr.dtype) + offset
