"""Loop programs over expressions.

Here a load is a *cell*: its arguments are a flat offset and the mask under which it exists.
A masked-off cell reads as zero and ignores stores. An expression that holds a `lane` is a vector.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const, node, walk
from adjoint.ir.stage import Opaque
from schedules.nests.nest import offset

LANE = "lane"
REGISTER = "register"
"""The scope of a tensor that is one vector. A narrower store to it spoils the other lanes."""


@dataclass(frozen=True)
class Assign:
    """Evaluates every value, then stores each in its cell."""

    pairs: Sequence[tuple[Expr, Expr]]


@dataclass(frozen=True)
class Loop:
    """`var` runs from `start` to before `stop`, by default over its own extent."""

    var: Expr
    body: Block
    start: Expr | None = None
    stop: Expr | None = None


@dataclass(frozen=True)
class Grid:
    """Loops with independent iterations, around a block that `s_tir.Schedule` gives to threads.

    Without `threads` they share out the CPU's cores; else each is bound to its CUDA thread axis.
    """

    vars: Sequence[Expr]
    body: Block
    threads: Sequence[str] = ()


@dataclass(frozen=True)
class Let:
    var: Expr
    value: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Allocate:
    """Storage for `tensors` during `body`. Those with disjoint lifetimes there may share it."""

    tensors: Sequence[Tensor]
    body: Block
    scope: str = "global"


@dataclass(frozen=True)
class Perform:
    """Evaluates a call for its effect."""

    call: Expr


@dataclass(frozen=True)
class Prefetch:
    """A hint that this element will be read. It may lie outside the tensor."""

    tensor: Tensor
    position: Expr


@dataclass(frozen=True)
class Require:
    """On the host: unless `condition` holds, the call ends with the Python exception `error`."""

    condition: Expr
    error: str
    message: str


@dataclass(frozen=True)
class Call:
    """Runs another function of the program, and fails if that does."""

    symbol: str
    tensors: Sequence[Tensor]
    sizes: Sequence[Expr]


Statement = (
    Assign | Loop | Grid | Let | If | Allocate | Perform | Prefetch | Require | Call | Opaque
)
Block = Sequence[Statement]


@functools.cache
def lane(count: int) -> Expr:
    return axis(LANE, count) if count > 1 else const(0)


def lane_of(expr: Expr) -> Expr | None:
    for var in expr.vars:
        if var.value[0] == LANE:
            return var
    return None


def cell(tensor: Tensor, position: Expr, mask: Expr = TRUE) -> Expr:
    return node("load", (position, mask), tensor.dtype, tensor)


def with_cells(roots: Sequence[Expr], facts: Expr = TRUE) -> list[Expr]:
    """Turns loads into cells, each masked by those of its bounds that `facts` do not prove."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots):
        if expr.op == "load":
            bounds = build.conjuncts(build.in_bounds(expr))
            unproved = build.all_of(b for b in bounds if not build.implies(facts, b))
            inner = {part: done[part] for part in walk(expr.args) if part.op == "load"}
            done[expr] = cell(expr.value, *build.substitute_all([offset(expr), unproved], inner))
        else:
            done[expr] = build.rebuild(expr, [done[arg] for arg in expr.args])
    return [done[root] for root in roots]


def touched(statement: Statement) -> Iterator[Tensor]:
    """Every tensor that `statement` reads or writes."""
    exprs: list[Expr | None] = []
    match statement:
        case Opaque():
            yield from statement.inputs + statement.outputs
            return
        case Call(tensors=tensors):
            yield from tensors
        case Assign(pairs):
            exprs += [expr for pair in pairs for expr in pair]
        case Perform(call):
            exprs += [call]
        case Loop(start=start, stop=stop):
            exprs += [start, stop]
        case Let(value=value) | If(condition=value) | Require(condition=value):
            exprs += [value]
    for expr in exprs:
        yield from () if expr is None else expr.tensors
    for inner in nested_in(statement):
        yield from touched(inner)


def nested_in(statement: Statement) -> Block:
    return *getattr(statement, "body", ()), *getattr(statement, "otherwise", ())


def assignments_in(statement: Statement) -> int:
    own = len(statement.pairs) if isinstance(statement, Assign) else 0
    return own + sum(map(assignments_in, nested_in(statement)))


def loops(axes: Sequence[Expr], body: list[Statement]) -> list[Statement]:
    for a in reversed(axes):
        body = [Loop(a, body)]
    return body
