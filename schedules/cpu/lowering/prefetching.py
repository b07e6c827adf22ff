"""The cache lines that a tile will soon need, and that no hardware prefetcher would guess."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, numpy_dtype
from schedules.code.statements import with_cells
from schedules.cpu.lowering.loops import Level
from schedules.nests.nest import Nest, offset

_LINE_BYTES = 64
_FAR = 32  # lines between rows
_ROWS_AHEAD = 8
_MOST_LINES = 8


def lines_ahead(
    nest: Nest, levels: Sequence[Level], steps: Mapping[Expr, int]
) -> list[tuple[Tensor, Expr]]:
    """As offsets, in terms of the first point of the tile."""
    ahead = []
    # The parts of a partitioned scatter must not fetch each other's rows.
    own = (
        w.targets[0]
        for w in nest.writes
        if w.cover and all(at.is_axis for at in w.cover if at.vars)
    )
    for access in (*nest.reads, *own) if levels else ():
        flat, line = offset(access), _LINE_BYTES // numpy_dtype(access.dtype).itemsize
        if flat.tensors:
            found = _picked_rows(flat, line, levels, steps)
        else:
            found = _next_columns(flat, line, levels)
        ahead += [(access.value, position) for position in itertools.islice(found, _MOST_LINES)]
    return ahead


def _next_columns(flat: Expr, line: int, levels: Sequence[Level]) -> Iterator[Expr]:
    """The innermost loop takes one line from each long row, and an outer one moves along them."""
    down, stride = levels[-1], index.coefficient(flat, levels[-1].axis)
    across = [level for level in levels[:-1] if index.coefficient(flat, level.axis) == 1]
    if across and (stride is None or stride >= _FAR * line):
        width = across[-1].step
        for row, column in itertools.product(range(down.step), range(0, width, line)):
            yield build.substitute(flat, {down.axis: down.axis + row}) + width + line + column


def _picked_rows(
    flat: Expr, line: int, levels: Sequence[Level], steps: Mapping[Expr, int]
) -> Iterator[Expr]:
    """table[ids[k], d]  ->  table[ids[k + 8], d]."""
    picking = [level for level in levels if index.coefficient(flat, level.axis) is None]
    widths = [step for a, step in steps.items() if index.coefficient(flat, a) == 1]
    if picking and widths:
        k = picking[-1].axis
        for row, column in itertools.product(range(picking[-1].step), range(0, widths[0], line)):
            yield with_cells([build.substitute(flat, {k: k + row + _ROWS_AHEAD})])[0] + column
