"""Combines the accumulators of a block's threads: by shuffles, and then through shared memory."""

from collections.abc import Mapping, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const, node
from schedules.code.statements import Assign, Loop, Statement, cell
from schedules.cuda.emit.statements import BARRIER, temporary
from schedules.cuda.lowering.positions import Positions
from schedules.cuda.lowering.thread import Accumulators, only_if

Buffers = Mapping[tuple[int, str], Tensor]


def combine_threads(layout: Positions, sums: Accumulators, buffers: Buffers) -> list[Statement]:
    """Leaves the totals with the leading threads, or with all if a later nest needs them."""
    geometry, body = layout.geometry, []
    exchange = geometry.exchanges[sums.output]
    for a, lanes in exchange.shuffled:
        for bit in range(lanes.bit_length() - 1):
            body += _shuffle(sums, geometry.thread_strides[a] << bit)
    if exchange.ways > 1:
        for first in range(0, len(sums.states), exchange.slots):
            body += _meet(layout, sums, sums.states[first : first + exchange.slots], buffers)
    return body


def _shuffle(sums: Accumulators, distance: int) -> list[Statement]:
    theirs = [[temporary(place.dtype) for place in state] for state in sums.states]
    # Every lane must take part, so a shuffle never stands inside a select.
    moves = [
        (var, node("shuffle", (place, const(distance, "int32")), place.dtype))
        for state, variables in zip(sums.states, theirs, strict=True)
        for place, var in zip(state, variables, strict=True)
    ]
    return [Assign(moves), _absorb(sums, sums.states, theirs)]


def _absorb(
    sums: Accumulators, states: Sequence[list[Expr]], others: Sequence[list[Expr]]
) -> Assign:
    return Assign(
        [
            pair
            for state, other in zip(states, others, strict=True)
            for pair in zip(state, sums.reducer.combine(state, other), strict=True)
        ]
    )


def _meet(
    layout: Positions, sums: Accumulators, states: Sequence[list[Expr]], buffers: Buffers
) -> list[Statement]:
    output, tiling, threads = sums.output, layout.geometry.tiling, layout.threads
    exchange = layout.geometry.exchanges[output]
    kept = [a for a in reversed(tiling.order) if a not in output.reduced]
    group = index.row_major([threads[a] for a in kept], [tiling.threads[a] for a in kept])
    own_way = index.row_major(
        [threads[a] // lanes for a, lanes in exchange.shuffled],
        [tiling.threads[a] // lanes for a, lanes in exchange.shuffled],
    )

    def places(way: Expr) -> list[list[Expr]]:
        return [
            [
                cell(buffers[key], (way + slot * exchange.ways) * exchange.others + group)
                for key in enumerate(sums.reducer.dtypes)
            ]
            for slot in range(len(states))
        ]

    def pairs(left: Sequence[list[Expr]], right: Sequence[list[Expr]]) -> Assign:
        return Assign([p for a, b in zip(left, right, strict=True) for p in zip(a, b, strict=True)])

    speaks = build.all_of(build.eq(threads[a] % lanes, 0) for a, lanes in exchange.shuffled)
    way = axis("way", exchange.ways - 1)
    gather: list[Statement] = [
        pairs(states, places(const(0))),
        Loop(way, [_absorb(sums, states, places(way + 1))]),
    ]
    listens = TRUE if output.passed_on else layout.leads(output.kept)
    told = only_if(speaks, [pairs(places(own_way), states)])
    return [*told, BARRIER, *only_if(listens, gather), BARRIER]
