"""The knobs of a tensor-core kernel, and where they put its operands in shared memory."""

from __future__ import annotations

import functools
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, loads, walk
from schedules.cuda.gpu import WARP, round_up
from schedules.cuda.tensor.chain import Product
from schedules.cuda.tensor.operands import inner_axis, is_exact, runs_along
from schedules.cuda.tensor.recipe import Mix, Recipe
from schedules.task import Config, ConfigError, positive

MARKER = "mma"
FRAGMENT = 16
"""The rows that a warp multiplies at once, and the terms of each sum that it adds."""
PANEL = 64
"""The elements in a line of 128 bytes, within which chunks are swizzled."""
PADDING = 8
"""Words after each row of results, so that the rows of a fragment fall in different banks."""

_COUNTS = 6  # the other knobs are switches


class Blocking(NamedTuple):
    warps: int
    fragments: int  # of rows, in each warp
    columns: int  # in one step
    width: int  # of one block's results
    stages: int  # steps whose operands are in shared memory at once
    splits: int  # blocks that share out the columns
    crowded: bool  # the registers are capped, so that one more block fits a multiprocessor
    cached: bool  # a window's copies pass through L1, where the next tap may find them

    @property
    def rows(self) -> int:
        return self.warps * self.fragments * FRAGMENT

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def ahead(self) -> int:
        """The steps by which copies lead."""
        return self.stages - 1

    def to_json(self) -> Config:
        return {MARKER: self._asdict()}

    @staticmethod
    def from_json(config: Config) -> Blocking:
        try:
            knobs = [config[MARKER][knob] for knob in Blocking._fields]
            return Blocking._make([*map(positive, knobs[:_COUNTS]), *map(bool, knobs[_COUNTS:])])
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"not a tensor-core config: {error!r}") from None


class Tile(NamedTuple):
    """`lines` points along `outer` by `length` along `inner`. It is kept panel by panel."""

    operand: Expr
    outer: Expr
    inner: Expr
    lines: int
    length: int
    pieces: int
    is_streamed: bool  # anew for each step
    is_copied: bool  # and not computed on its way in
    start: int  # in words, for stage 0

    @property
    def is_window(self) -> bool:
        both = {self.outer, self.inner}
        return any(both <= at.vars for read in loads([self.operand]) for at in read.args)

    @property
    def piece_words(self) -> int:
        return self.lines * self.length // 2

    @property
    def words(self) -> int:
        return self.pieces * self.piece_words


class Layout:
    """Shared memory holds the tiles, then the column vectors. At the end it holds the results."""

    def __init__(self, recipe: Recipe, blocking: Blocking) -> None:
        self.recipe, self.chain, self.blocking = recipe, recipe.chain, blocking
        self.tiles: dict[tuple[object, ...], Tile] = {}
        self._end = 0
        for product in self.chain.products:
            self.operands(product)
        for mix in recipe.mixes:
            self.values(mix)
            if not self.chain.products:
                self.weights(mix)
        self.vectors: dict[Expr, int] = {}
        for read in column_vectors(recipe):
            self.vectors[read] = self._end
            self._end += blocking.stages * blocking.columns

    def operands(self, product: Product) -> tuple[Tile, Tile]:
        chain, blocking, depth = self.chain, self.blocking, product.depth
        span = round_up(depth.extent.value, PANEL)
        return (
            self._tile(product.left, {depth: span, chain.row: blocking.rows}),
            self._tile(product.right, {depth: span, chain.column: blocking.columns}),
        )

    def values(self, mix: Mix) -> Tile:
        assert self.chain.width is not None
        width = round_up(self.blocking.width, PANEL)
        return self._tile(
            mix.operand, {self.chain.width: width, self.chain.column: self.blocking.columns}
        )

    def weights(self, mix: Mix) -> Tile:
        spans = {self.chain.column: self.blocking.columns, self.chain.row: self.blocking.rows}
        return self._tile(mix.weight, spans)

    def _tile(self, operand: Expr, spans: dict[Expr, int]) -> Tile:
        if (key := (operand, *spans.items())) not in self.tiles:
            first, second = spans
            dtype, is_streamed = self.chain.dtype, self.chain.column in spans
            inner, is_copied = _orientation(operand, (first, second), dtype)
            outer = second if inner is first else first
            pieces = 1 if is_exact(operand, dtype) else self.chain.pieces
            sides = outer, inner, spans[outer], round_up(spans[inner], PANEL)
            self.tiles[key] = tile = Tile(
                operand, *sides, pieces, is_streamed, is_copied, self._end
            )
            self._end += tile.words * (self.blocking.stages if is_streamed else 1)
        return self.tiles[key]

    @property
    def starts_anew(self) -> bool:
        """Tensor cores cut off what they add, so a 24-bit sum starts again at each step."""
        return self.chain.pieces > 2

    @property
    def row_slots(self) -> int:
        """Words for each row: its totals, then its narrow results."""
        narrow = (r for r in self.recipe.results if not self.chain.is_wide(r.write))
        return sum(len(t.names) for t in self.recipe.totals) + sum(len(r.estimates) for r in narrow)

    @property
    def words(self) -> int:
        blocking = self.blocking
        wide = len(self.recipe.mixes) * (blocking.width + PADDING)
        return max(self._end, blocking.rows * (wide + self.row_slots))


@functools.lru_cache(maxsize=1024)
def _orientation(operand: Expr, axes: tuple[Expr, Expr], dtype: str) -> tuple[Expr, bool]:
    copied = [a for a in axes if runs_along(operand, a, dtype)]
    return (copied[0], True) if copied else (inner_axis(operand, axes), False)


def column_vectors(recipe: Recipe) -> list[Expr]:
    """The reads of one word for each column, which travel with the tiles."""
    chain = recipe.chain
    return [
        read
        for read in walk(recipe.point_values)
        if read.op == "load" and read.dtype in ("float32", "int32")
        if chain.column in read.vars and chain.row not in read.vars
        if build.in_bounds(read) is TRUE and not any(at.tensors for at in read.args)
    ]
