"""Multiplies tiles with mma, on fragments that each warp loads.

Of each 16 x 8 results, lane 4 g + t has rows g and g + 8, and columns 2 t and 2 t + 1. Two such
neighbours, in 16 bits, are the left operand of another product.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from adjoint.ir.expr import Expr, Tensor, const
from schedules.code.statements import Assign, Statement, cell
from schedules.cuda.emit.statements import PTX_TYPES, Ptx
from schedules.cuda.gpu import WARP
from schedules.cuda.tensor.layout import FRAGMENT, Layout, Tile
from schedules.cuda.tensor.lowering.shared import Shared
from schedules.cuda.tensor.operands import CHUNK


def registers(name: str, count: int, dtype: str) -> Tensor:
    return Tensor(name, (const(count),), dtype)


class Sums:
    """A thread's share of a block's rows by `columns` results."""

    def __init__(self, name: str, fragments: int, columns: int) -> None:
        self.columns, self.tensor = columns, registers(name, fragments * columns // 2, "float32")
        self.cells = [cell(self.tensor, const(n)) for n in range(fragments * columns // 2)]

    def at(self, row: int, column: int) -> Expr:
        """By the thread's own count: it has 2 rows of each fragment, and 2 of each 8 columns."""
        return self.of_fragment(row // 2)[column // 2 * 4 + row % 2 * 2 + column % 2]

    def of_fragment(self, fragment: int) -> list[Expr]:
        return self.cells[fragment * self.columns // 2 :][: self.columns // 2]

    def cleared(self) -> Statement:
        return Assign([(c, const(0, "float32")) for c in self.cells])


class Weights:
    """A left operand in registers, in pairs of columns."""

    def __init__(self, fragments: int, columns: int, pieces: int) -> None:
        self.pieces, self._fragments, self._pairs = pieces, fragments, columns // 8
        self.tensor = registers("weights", pieces * fragments * columns // 4, "uint32")

    def at(self, piece: int, row: int, pair: int) -> Expr:
        start = (piece * self._fragments + row // 2) * self._pairs
        return cell(self.tensor, const((start + pair) * 2 + row % 2))

    def fragment(self, piece: int, fragment: int, k: int) -> list[Expr]:
        return [self.at(piece, 2 * fragment + n % 2, 2 * k + n // 2) for n in range(4)]


class View(NamedTuple):
    """A tile as an operand that is summed `along` one of its axes."""

    tile: Tile
    stage: Expr
    along: Expr

    @property
    def pieces(self) -> int:
        return self.tile.pieces

    @property
    def is_transposed(self) -> bool:
        return self.tile.outer is self.along

    def place(self, side: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """The line and the chunk."""
        return (depth, side // CHUNK) if self.is_transposed else (side, depth // CHUNK)


def piece_pairs(left: int, right: int) -> list[tuple[int, int]]:
    """The pairs whose products are large enough to count, the smallest first."""
    pairs = itertools.product(range(left), range(right))
    return sorted((pair for pair in pairs if sum(pair) < max(left, right)), key=sum, reverse=True)


class Mma:
    def __init__(self, layout: Layout, shared: Shared, thread: Expr, arch: int) -> None:
        self._blocking, self._arch = layout.blocking, arch
        self._shared, self._thread = shared, thread
        self._type = PTX_TYPES[layout.chain.dtype]
        self.scratch: list[Tensor] = []

    def multiply(
        self, sums: Sums, left: View | Weights, right: View, depth: int, fresh: bool
    ) -> Iterator[Statement]:
        """Adds to `sums`, or replaces them if `fresh`."""
        blocking, pairs = self._blocking, piece_pairs(left.pieces, right.pieces)
        if fresh:
            yield sums.cleared()
        for k in range(depth // FRAGMENT):
            lefts = {}
            for piece, fragment in itertools.product(range(left.pieces), range(blocking.fragments)):
                if isinstance(left, Weights):
                    lefts[piece, fragment] = left.fragment(piece, fragment, k)
                    continue
                first = (self._thread // WARP + fragment * blocking.warps) * FRAGMENT
                lefts[piece, fragment] = cells = self._fragment()
                yield self._load(cells, left, piece, first, k, is_left=True)
            for n in range(sums.columns // FRAGMENT):
                rights = [self._fragment() for _ in range(right.pieces)]
                for piece, cells in enumerate(rights):
                    yield self._load(cells, right, piece, const(n * FRAGMENT), k, is_left=False)
                for (a, b), fragment, half in itertools.product(
                    pairs, range(blocking.fragments), (0, 1)
                ):
                    results = sums.of_fragment(fragment)[8 * n + 4 * half :][:4]
                    yield from self._mma(results, lefts[a, fragment], rights[b][2 * half :][:2])

    def _fragment(self) -> list[Expr]:
        self.scratch.append(registers("fragment", 4, "uint32"))
        return [cell(self.scratch[-1], const(n)) for n in range(4)]

    def _load(
        self, cells: list[Expr], view: View, piece: int, first: Expr, k: int, is_left: bool
    ) -> Statement:
        """Four matrices of 8 x 8. Each 8 lanes give the addresses of one matrix's lines."""
        fast, slow = self._thread // 8 % 2, self._thread // 16 % 2
        side, depth = (fast, slow) if is_left else (slow, fast)
        line, chunk = view.place(first + side * 8, depth * 8 + k * FRAGMENT)
        word = self._shared.word(view.tile, view.stage, piece, line + self._thread % 8, chunk)
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * view.is_transposed}.shared.b16"
        return Ptx.of(name, *cells, self._shared.address(word))

    def _mma(self, sums: list[Expr], left: list[Expr], right: list[Expr]) -> Iterator[Statement]:
        name = f"mma.sync.aligned.m16n8k{{}}.row.col.f32.{self._type}.{self._type}.f32"
        if self._arch >= 80:
            yield Ptx.of(name.format(16), *sums, *left, *right, *sums)
        else:
            for n in (0, 1):
                yield Ptx.of(name.format(8), *sums, *left[2 * n : 2 * n + 2], right[n], *sums)
