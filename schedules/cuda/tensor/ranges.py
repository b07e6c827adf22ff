"""Which steps a block takes along the columns, and which of them need no mask.

A mask that is linear in the row and the column gives both from a tile's corners. For any other,
a small kernel first finds each block's first and last live column.
"""

import functools
from collections.abc import Iterator, Sequence

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import FALSE, INDEX, Expr, Tensor, axis, const
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.tensor.chain import Chain
from schedules.nests.masks import is_mask
from schedules.nests.nest import Nest, Write


class Ranges:
    """For the `rows` rows of number `block`."""

    def __init__(self, chain: Chain, block: Expr, rows: int) -> None:
        self._chain, self._block, self._rows = chain, block, rows
        masks = skipping_masks(chain)
        self._linear = [mask for mask in masks if _slopes(self._chain, mask)]
        self._others = [mask for mask in masks if mask not in self._linear]

    def _end_row(self, last: bool) -> Expr:
        return self._block * self._rows + (self._rows - 1) * last

    def columns(self, results: Results) -> tuple[Expr, Expr]:
        """The first column that may be live, and the one after the last. Neither is negative."""
        column = self._chain.column
        starts, stops = [const(0)], [column.extent]
        for mask in self._linear:
            down, across = _slopes(self._chain, mask) or (0, 0)
            corner = {self._chain.row: self._end_row(down > 0), column: const(0)}
            slack = build.substitute(mask.args[0], corner) // abs(across)
            starts.append(-slack) if across > 0 else stops.append(slack + 1)
        if self._others:
            start, stop = self._searched(results)
            starts, stops = [*starts, start], [*stops, stop]
        start, stop = (
            functools.reduce(build.maximum, starts),
            functools.reduce(build.minimum, stops),
        )
        return build.minimum(start, column.extent), build.maximum(stop, 0)

    def holds_throughout(self, mask: Expr, first: Expr, count: int) -> Expr:
        """A test that `mask` holds in all of the block's rows, for `count` columns from `first`."""

        def at_worst_corner(part: Expr) -> Expr:
            if not (slopes := _slopes(self._chain, part)):
                return FALSE
            down, across = slopes
            last = first + (count - 1) * (across < 0)
            return build.substitute(
                part, {self._chain.row: self._end_row(down < 0), self._chain.column: last}
            )

        return build.all_of(map(at_worst_corner, build.conjuncts(mask)))

    def _searched(self, results: Results) -> Iterator[Expr]:
        chain, within = self._chain, axis("within", self._rows)
        used = build.all_of(self._others).vars
        outer = [a for a in chain.batch if a in used]
        outer += [self._block] if chain.row in used and self._block.is_axis else []
        row = build.minimum(self._end_row(False) + within, chain.row.extent - 1)

        def reduced(parts: Sequence[tuple[str, Expr]]) -> list[Expr]:
            writes = []
            for kind, value in parts:
                table = Tensor(f"live_{kind}", tuple(a.extent for a in outer), value.dtype)
                writes.append(
                    Write((table,), tuple(outer), (value,), reducers.simple(kind, value.dtype))
                )
            inner = (a for a in (within, chain.column) if any(a in v.vars for _, v in parts))
            results.fills.append(nest := Nest((*outer, *inner), tuple(writes)))
            results.scratch += nest.outputs
            return [build.cast(target, INDEX) for target in nest.targets]

        def loosened(mask: Expr) -> Expr:
            """f(row) + g(column) >= 0 holds in some row if it does where f is greatest."""
            atoms = index.terms(mask.args[0])[0] if mask.op == "nonneg" else {}
            by_row = index.linear((a, n) for a, n in atoms.items() if chain.row in a.vars)
            if by_row.is_const or chain.column in by_row.vars:
                return build.substitute(mask, {chain.row: row})
            (greatest,) = reduced([("max", build.substitute(by_row, {chain.row: row}))])
            return mask.args[0] - by_row + greatest >= 0

        live, column = build.all_of(map(loosened, self._others)), chain.column
        ends = (
            ("min", build.select(live, column, column.extent)),
            ("max", build.select(live, column + 1, 0)),
        )
        yield from reduced([(kind, build.cast(end, "int32")) for kind, end in ends])


def skipping_masks(chain: Chain) -> list[Expr]:
    """The conditions that may rule out whole tiles."""
    return [
        mask
        for mask in build.conjuncts(chain.where)
        if chain.width not in mask.vars and (mask.tensors or is_mask(mask))
    ]


def lengthens(chain: Chain) -> bool:
    """Whether later rows have more columns, as under a causal mask."""
    slopes = [found for mask in skipping_masks(chain) if (found := _slopes(chain, mask))]
    return bool(slopes) and all(down > 0 for down, _ in slopes)


def _slopes(chain: Chain, mask: Expr) -> tuple[int, int] | None:
    """Of a linear mask, down the rows and across the columns."""
    if mask.op != "nonneg" or mask.tensors:
        return None
    down, across = (index.coefficient(mask.args[0], a) for a in (chain.row, chain.column))
    return None if down is None or not across else (down, across)
