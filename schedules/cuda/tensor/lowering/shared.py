"""The block's shared memory, as swizzled tiles.

A tile's line of 64 elements is 8 chunks. Chunk c of line n lies at place c ^ (n % 8), so that the
same chunk of 8 lines falls in 8 different banks.
"""

from collections.abc import Iterator, Mapping, Sequence

from adjoint.ir import build
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, axis, const, node
from schedules.code.statements import Assign, If, Statement, cell, with_cells
from schedules.cuda.emit.statements import Address, Ptx, pack, unpack
from schedules.cuda.emit.toolchain import SHARED_NAME
from schedules.cuda.tensor.layout import PANEL, Layout, Tile
from schedules.cuda.tensor.operands import CHUNK, as_copy

_CHUNKS = PANEL // CHUNK  # in a line
_LINE_WORDS, _CHUNK_WORDS = PANEL // 2, CHUNK // 2
_ADDRESSES = 2**14  # of 16 bytes each

Origins = Mapping[Expr, Expr]
"""Where the block's tile starts along each axis. An axis that is missing starts at zero."""


class Shared:
    def __init__(self, layout: Layout, thread: Expr, copies_ahead: bool) -> None:
        self._layout, self._thread, self._copies_ahead = layout, thread, copies_ahead
        self.tensor = Tensor(SHARED_NAME.format(4 * layout.words), (const(layout.words),), "uint32")
        self.base = axis("shared_base", _ADDRESSES)

    def prologue(self) -> Statement:
        return Assign([(self.base, node("base", (), INDEX, self.tensor, (0, _ADDRESSES - 1)))])

    def address(self, word: Expr) -> Expr:
        return build.cast(self.base * 16 + word * 4, "uint32")

    def read(self, word: Expr, dtype: str) -> Expr:
        return build.call("reinterpret", cell(self.tensor, word), dtype=dtype)

    def written(self, word: Expr, value: Expr) -> tuple[Expr, Expr]:
        return cell(self.tensor, word), build.call("reinterpret", value, dtype="uint32")

    def word(self, tile: Tile, stage: Expr, piece: int, line: Expr, chunk: Expr) -> Expr:
        start = (stage if tile.is_streamed else const(0)) * tile.words + tile.start
        panel = chunk // _CHUNKS * (tile.lines * _LINE_WORDS) + piece * tile.piece_words
        pair = tuple(build.cast(x % _CHUNKS, "int32") for x in (chunk, line))
        place = build.cast(node("bitxor", pair, "int32", None, (0, _CHUNKS - 1)), INDEX)
        return start + panel + line * _LINE_WORDS + place * _CHUNK_WORDS

    def vector_word(self, read: Expr, stage: Expr, column: Expr) -> Expr:
        return stage * self._layout.blocking.columns + column + self._layout.vectors[read]

    def filled(self, tile: Tile, stage: Expr, origins: Origins) -> Iterator[Statement]:
        """Each thread brings in one chunk of some lines of each panel."""
        stride = self._layout.blocking.threads // _CHUNKS
        for first in range(0, tile.lines, stride):
            line, body = self._thread // _CHUNKS + first, list[Statement]()
            for panel in range(tile.length // PANEL):
                chunk = self._thread % _CHUNKS + panel * _CHUNKS
                words = [self.word(tile, stage, n, line, chunk) for n in range(tile.pieces)]
                outer = origins.get(tile.outer, const(0)) + line
                inner = origins.get(tile.inner, const(0)) + chunk * CHUNK
                fill = self._copied if tile.is_copied and self._copies_ahead else self._computed
                body.append(fill(tile, words, outer, inner))
            yield from body if first + stride <= tile.lines else [If(line < tile.lines, body)]

    def _copied(self, tile: Tile, words: Sequence[Expr], outer: Expr, inner: Expr) -> Statement:
        copy, extent = as_copy(tile.operand), tile.inner.extent
        assert copy
        exprs = build.substitute_all(copy, {tile.outer: outer, tile.inner: inner})
        source, mask = with_cells(exprs)
        count = const(CHUNK) if (extent % CHUNK).equals(0) else build.minimum(extent - inner, CHUNK)
        size = build.select(mask & (outer < tile.outer.extent) & (inner < extent), 2 * count, 0)
        operands = self.address(words[0]), Address(source), 16, build.cast(size, "uint32")
        level = "ca" if self._layout.blocking.cached and tile.is_window else "cg"
        return Ptx.of(f"cp.async.{level}.shared.global", *operands)

    def _computed(self, tile: Tile, words: Sequence[Expr], outer: Expr, inner: Expr) -> Statement:
        whole = (tile.inner.extent % CHUNK).equals(0)
        values = []
        for lane in range(CHUNK):
            value = build.substitute(tile.operand, {tile.outer: outer, tile.inner: inner + lane})
            inside = (outer < tile.outer.extent) & (inner + lane * (not whole) < tile.inner.extent)
            values.append(build.select(inside, value, 0))
        values, stores = with_cells(values), []
        for n in range(_CHUNK_WORDS):
            parts = in_pieces(
                values[2 * n], values[2 * n + 1], self._layout.chain.dtype, tile.pieces
            )
            stores += [(cell(self.tensor, w + n), p) for w, p in zip(words, parts, strict=True)]
        return Assign(stores)

    def vectors_filled(self, stage: Expr, origin: Expr) -> Iterator[Statement]:
        column, blocking = self._layout.chain.column, self._layout.blocking
        for first in range(0, blocking.columns if self._layout.vectors else 0, blocking.threads):
            at, body = self._thread + first, list[Statement]()
            for read in self._layout.vectors:
                (source,) = with_cells([build.substitute(read, {column: origin + at})])
                word, size = (
                    self.vector_word(read, stage, at),
                    build.select(source.args[1], const(4), 0),
                )
                operands = self.address(word), Address(source), 4, build.cast(size, "uint32")
                copy = Ptx.of("cp.async.ca.shared.global", *operands)
                body.append(copy if self._copies_ahead else Assign([self.written(word, source)]))
            yield from (
                body if (at < blocking.columns) is TRUE else [If(at < blocking.columns, body)]
            )


def in_pieces(low: Expr, high: Expr, dtype: str, pieces: int) -> list[Expr]:
    """Words of two 16-bit numbers each. Each word holds what those before it rounded away."""
    words = [pack(low, high, dtype)]
    while len(words) < pieces:
        low, high = (
            x - part for x, part in zip((low, high), unpack(words[-1], dtype), strict=True)
        )
        words.append(pack(low, high, dtype))
    return words
