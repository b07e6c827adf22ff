"""A loop whose range is read from data, on a GPU. Each thread walks the range of one row."""

import functools

from adjoint.ir import build, index
from adjoint.ir.expr import Tensor, axis, const
from schedules.code.statements import Allocate, Assign, Loop, Statement, cell, loops, with_cells
from schedules.cuda.emit.statements import AtomicAdd, count, counter, digits, launch
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.lowering.thread import only_if
from schedules.cuda.ragged import Ragged, has_atomic_form
from schedules.nests.nest import Write


def lower_ragged(ragged: Ragged, threads: int, results: Results) -> Statement:
    return Allocate([], [_kernel(ragged, write, threads, results) for write in ragged.nest.writes])


def _kernel(ragged: Ragged, write: Write, threads: int, results: Results) -> Statement:
    assert write.reducer
    reducer, spread = write.reducer, ragged.spread(write)
    sums = [Tensor("acc", (const(1),), dtype) for dtype in reducer.dtypes]
    state, targets = [cell(t, const(0)) for t in sums], with_cells(write.targets)
    rest = build.all_of(c for c in build.conjuncts(ragged.nest.where) if c not in ragged.bounds)
    where, *values = with_cells([rest, *write.values])
    serial = [a for a in ragged.nest.axes if a not in spread and a is not ragged.along]
    outer = [a for a in serial if a in ragged.rows | write.indexed]
    reset = Assign(list(zip(state, reducer.identity, strict=True)))
    adding = only_if(where, [Assign(list(zip(state, reducer.combine(state, values), strict=True)))])
    adding = loops([a for a in serial if a not in outer], adding)
    if ragged.gathers(write):
        body = [reset, _range(ragged, adding), Assign(list(zip(targets, state, strict=True)))]
    else:
        results.fill(write)
        stored = Assign(list(zip(targets, reducer.combine(targets, state), strict=True)))
        if has_atomic_form(write):
            stored = AtomicAdd(list(zip(targets, state, strict=True)))
        body = loops(outer, [_range(ragged, [reset, *adding, stored])])
    block, thread = counter("group", pieces(count(spread), threads)), axis("thread", threads)
    item = block * threads + thread
    inside = only_if(item < count(spread), [digits(item, spread[::-1]), *body])
    return launch([block], thread, {"local": sums}, inside)


def _range(ragged: Ragged, body: list[Statement]) -> Statement:
    starts, stops = [const(0)], [ragged.along.extent]
    for difference in with_cells([bound.args[0] for bound in ragged.bounds]):
        if index.coefficient(difference, ragged.along) == 1:
            starts.append(ragged.along - difference)
        else:
            stops.append(ragged.along + difference + 1)
    stop = functools.reduce(build.minimum, stops)
    start = build.minimum(functools.reduce(build.maximum, starts), ragged.along.extent)
    return Loop(ragged.along, body, start, build.maximum(stop, 0))
