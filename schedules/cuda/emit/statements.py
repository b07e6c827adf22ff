"""The statements that only a GPU has.

Here the left side of an `Assign` may also be a variable, which holds until its block ends.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, const, node, scalar
from schedules.code.statements import Allocate, Assign, Block, Grid, Perform
from schedules.cuda.emit.toolchain import MARKER
from schedules.cuda.gpu import vector_width
from schedules.nests.nest import element_count

BARRIER = Perform(node("barrier", (), "int32"))
DYNAMIC = "shared.dyn"
"""The scope of a kernel's one array that may take all the shared memory that a block can have."""
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class AtomicAdd(Assign):
    """Adds each value to its cell, whatever other threads add there."""


class Address(NamedTuple):
    """Of a cell in global memory, whatever its mask."""

    cell: Expr


@dataclass(frozen=True)
class Ptx(Assign):
    """One instruction. An operand is a value, a cell in registers, an `Address` or a literal."""

    name: str
    operands: Sequence[Expr | Address | int]

    @staticmethod
    def of(name: str, *operands: Expr | Address | int) -> "Ptx":
        used = (x.cell if isinstance(x, Address) else x for x in operands if not isinstance(x, int))
        return Ptx([(x, x) for x in used], name, operands)


@dataclass(frozen=True)
class Resident(Allocate):
    """Limits the registers of its kernel, so that `blocks` of it fit one multiprocessor."""

    blocks: int = 1


@dataclass(frozen=True)
class Alias(Allocate):
    """In `body`, the second tensor of each pair is the first under another name."""

    pairs: Sequence[tuple[Tensor, Tensor]] = ()


@dataclass(frozen=True)
class Report(Assign):
    """Tells the caller of each flag that is set. The pairs are a flag and its check's number."""


def temporary(dtype: str) -> Expr:
    return scalar(f"v{next(_serial_numbers)}", dtype)


def pack(low: Expr, high: Expr, dtype: str) -> Expr:
    """Two float32 numbers, rounded to a 16-bit type, in one word."""
    return node(f"pack_{dtype}", (low, high), "uint32")


def unpack(word: Expr, dtype: str) -> list[Expr]:
    halves = word, build.call("shr", word, const(16, "uint32"))
    numbers = (build.call("reinterpret", build.cast(h, "uint16"), dtype=dtype) for h in halves)
    return [build.cast(number, "float32") for number in numbers]


def approximate(expr: Expr) -> Expr | None:
    """A rule for values that end in 16 bits. The hardware's own functions have at least 11."""
    match expr if expr.dtype == "float32" else None:
        case Expr("exp", (x,)):
            return node("rough_exp2", (x * math.log2(math.e),), x.dtype)
        case Expr("tanh", (x,)):
            return node("rough_tanh", (x,), x.dtype)
        case Expr("sigmoid", (x,)):
            rising = node("rough_exp2", (x * -math.log2(math.e),), x.dtype)
            return node("rough_reciprocal", (1 + rising,), x.dtype)
    return None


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
