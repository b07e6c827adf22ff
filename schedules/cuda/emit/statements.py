"""The statements that only a GPU has.

Here the left side of an `Assign` may also be a variable, which holds until its block ends.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.ir import index
from adjoint.ir.expr import Expr, Tensor, axis, const, node, scalar
from schedules.code.statements import Allocate, Assign, Block, Grid, Perform
from schedules.cuda.emit.toolchain import MARKER
from schedules.cuda.gpu import vector_width
from schedules.nests.nest import element_count

BARRIER = Perform(node("barrier", (), "int32"))
FRAGMENT = 16
"""The side of the square that a warp gives to the tensor cores."""

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class AtomicAdd(Assign):
    """Adds each value to its cell, whatever other threads add there."""


@dataclass(frozen=True)
class Matrix(Assign):
    """A warp's operation on fragments: fill, load, mma or store.

    `fragments` are (tensor, number). A load or a store has one pair, whose cell is the corner of
    a matrix in shared memory, and whose value is the distance between its rows.
    """

    operation: str
    fragments: Sequence[tuple[Tensor, int]]
    layout: str = "row_major"


@dataclass(frozen=True)
class Resident(Allocate):
    """Limits the registers of its kernel, so that `blocks` of it fit one multiprocessor."""

    blocks: int = 1


@dataclass(frozen=True)
class Report(Assign):
    """Tells the caller of each flag that is set. The pairs are a flag and its check's number."""


def temporary(dtype: str) -> Expr:
    return scalar(f"v{next(_serial_numbers)}", dtype)


def counter(name: str, extent: Expr | int) -> Expr:
    """A loop variable, or 0 if it has no other value."""
    var = axis(name, extent)
    return const(0) if var.extent.equals(1) else var


def digits(number: Expr, counters: Sequence[Expr]) -> Assign:
    """Defines `counters`, the fastest first, as the digits of `number`."""
    variables = [var for var in counters if var.is_axis]
    values = index.unravel(number, [var.extent for var in reversed(variables)])
    return Assign(list(zip(variables, reversed(values), strict=True)))


def count(counters: Sequence[Expr]) -> Expr:
    return element_count([var.extent for var in counters if var.is_axis])


def launch(
    blocks: Sequence[Expr],
    thread: Expr,
    storage: dict[str, list[Tensor]],
    body: Block,
    resident: int = 1,
) -> Grid:
    """A kernel with a block for each value of the counters `blocks`, and storage by scope."""
    block, marked = (axis(name, count(blocks)) for name in ("block", MARKER))
    for scope, tensors in storage.items():
        body = [Allocate(tensors, body, scope)]
    body = [Assign([(marked, block)]), digits(marked, blocks), *body]
    # Told nothing, the assembler would spill a few registers to fit in one more block.
    body = [Resident([], body, blocks=resident)]
    return Grid([block, thread], body, ("blockIdx.x", "threadIdx.x"))


def vector_of(cell: Expr) -> tuple[tuple[Tensor, Expr, Expr, int], int]:
    """((tensor, start, mask, width), lane) for the widest aligned vector that holds a cell."""
    position, mask = cell.args
    atoms, offset = index.terms(position)
    width = vector_width(cell.dtype)
    while any(factor % width for factor in atoms.values()):
        width //= 2
    return (cell.value, position - offset % width, mask, width), offset % width
