"""From a block's registers to its results in memory.

The sums pass through shared memory. That gives each thread neighbouring results, which it stores
16 bytes at a time, and keeps the code that follows them out of the unrolled part of the kernel.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const
from schedules.code.statements import Assign, If, Loop, Statement, cell
from schedules.cuda.emit.statements import BARRIER, counter
from schedules.cuda.gpu import ceil_div
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.tensor.layout import PADDING, Layout
from schedules.cuda.tensor.lowering.as_written import Point, evaluated, reduced
from schedules.cuda.tensor.lowering.points import Points, across_lanes, own_column, own_row
from schedules.cuda.tensor.lowering.products import Sums, registers
from schedules.cuda.tensor.lowering.shared import Origins, Shared
from schedules.cuda.tensor.operands import CHUNK
from schedules.cuda.tensor.recipe import Result


class Epilogue:
    """`stores` are the elements to write, with their values. The block has summed `columns`."""

    def __init__(
        self,
        layout: Layout,
        shared: Shared,
        thread: Expr,
        origins: Origins,
        columns: tuple[Expr, Expr],
        stores: Sequence[tuple[Expr, Expr]],
    ) -> None:
        self._layout, self._shared, self._thread = layout, shared, thread
        self._origins, self._columns, self._stores = origins, columns, stores
        self._chain, recipe = layout.chain, layout.recipe
        self._narrow = [r for r in recipe.results if not self._chain.is_wide(r.write)]
        self._wide = [r for r in recipe.results if self._chain.is_wide(r.write)]
        self._totals = [name for total in recipe.totals for name in total.names]
        self._slots = [*self._totals, *(t for result in self._narrow for t in result.write.targets)]
        self.scratch: list[Tensor] = []

    def _slot(self, value: Expr, row: Expr) -> Expr:
        return row + self._slots.index(value) * self._layout.blocking.rows

    def _wide_word(self, mix: int, row: Expr, column: Expr) -> Expr:
        rows, stride = self._layout.blocking.rows, self._layout.blocking.width + PADDING
        return (row + mix * rows) * stride + column + len(self._slots) * rows

    def statements(self, points: Points, sums: Sequence[Sums]) -> Iterator[Statement]:
        yield BARRIER
        yield from self._spilled(points, sums)
        yield BARRIER
        if self._narrow:
            yield from (self._finished_rows(), BARRIER)
        if self._wide:
            yield self._finished_vectors()

    def _spilled(self, points: Points, sums: Sequence[Sums]) -> Iterator[Statement]:
        thread, written = self._thread, self._shared.written
        for row in points.rows:
            at = own_row(self._layout, thread, row)
            for total in self._layout.recipe.totals:
                yield from across_lanes(total, points.state(total, row))
            if totals := [written(self._slot(n, at), points.totals[n][row]) for n in self._totals]:
                yield If(build.eq(thread % 4, 0), [Assign(totals)])
            for n, own in enumerate(sums):
                words = (
                    self._wide_word(n, at, own_column(thread, c)) for c in range(own.columns // 4)
                )
                yield Assign([written(word, own.at(row, c)) for c, word in enumerate(words)])

    def _in_slots(self, values: Sequence[Expr], row: Expr) -> dict[Expr, Expr]:
        return {value: self._shared.read(self._slot(value, row), value.dtype) for value in values}

    def _finished_rows(self) -> Statement:
        """One thread for each row."""
        chain, thread = self._chain, self._thread
        row, held = self._origins[chain.row] + thread, self._in_slots(self._totals, thread)
        body = [Assign([(chain.row, row)]), *self._settled(self._narrow, [({}, held)])]
        results = self._slots[len(self._totals) :]
        body.append(Assign([self._shared.written(self._slot(t, thread), held[t]) for t in results]))
        stores = self._stored([({}, held)], wide=False)
        is_first = TRUE if chain.width is None else build.eq(self._origins[chain.width], 0)
        body.append(If(is_first, [stores]))
        return If((thread < self._layout.blocking.rows) & (row < chain.row.extent), body)

    def _finished_vectors(self) -> Statement:
        chain, blocking, width = self._chain, self._layout.blocking, self._chain.width
        assert width is not None
        lanes = math.gcd(width.extent.value, CHUNK) if width.extent.is_const else 1
        vectors = blocking.width // lanes
        turn = counter("turn", ceil_div(blocking.rows * vectors, blocking.threads))
        item, vector = (
            turn * blocking.threads + self._thread,
            axis("vector", pieces(width.extent, lanes)),
        )
        at, within = item // vectors, item % vectors
        row, number = self._origins[chain.row] + at, self._origins[width] // lanes + within
        points = []
        for lane in range(lanes):
            held = self._in_slots(self._slots, at)
            for n, mix in enumerate(self._layout.recipe.mixes):
                word = self._wide_word(n, at, within * lanes + lane)
                held[mix.name] = self._shared.read(word, "float32")
            points.append(({width: vector * lanes + lane}, held))
        body = [Assign([(chain.row, row), (vector, number)]), *self._settled(self._wide, points)]
        inside = (at < blocking.rows) & (row < chain.row.extent) & (number < vector.extent)
        step = If(inside, [*body, self._stored(points, wide=True)])
        return Loop(turn, [step]) if turn.is_axis else step

    def _settled(
        self, results: Sequence[Result], points: Sequence[tuple[Point, dict[Expr, Expr]]]
    ) -> Iterator[Statement]:
        """Puts each result in registers, and adds those to what each point holds."""
        for write, estimates, is_certain in results:
            tensors = [registers("result", len(points), t.dtype) for t in write.tensors]
            self.scratch += tensors
            states = [[cell(t, const(n)) for t in tensors] for n in range(len(points))]
            values = (evaluated(estimates, *point) for point in points)
            yield Assign(list(zip(itertools.chain(*states), itertools.chain(*values), strict=True)))
            if not is_certain:
                spoilt = build.call("isnan", sum((s[0] * 0 for s in states), const(0, "float32")))
                pairs = [(point, state) for (point, _), state in zip(points, states, strict=True)]
                yield If(spoilt, reduced(self._chain, write, pairs, self._columns, points[0][1]))
            for (_, held), state in zip(points, states, strict=True):
                held.update(zip(write.targets, state, strict=True))

    def _stored(self, points: Sequence[tuple[Point, Mapping[Expr, Expr]]], wide: bool) -> Statement:
        own = [pair for pair in self._stores if (self._chain.width in pair[0].vars) == wide]
        return Assign(
            [
                (evaluated([target], point, {})[0], evaluated([value], point, held)[0])
                for target, value in own
                for point, held in points
            ]
        )
