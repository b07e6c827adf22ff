"""A scan on a GPU: one launch whose blocks each take some slices through all the steps, or else
a launch for each nest of each step. A thread computes one result at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, axis, const
from schedules.code.statements import Allocate, Assign, Loop, Statement, cell, loops, with_cells
from schedules.code.stepping import Turn, stepped
from schedules.cuda.config import Stepping
from schedules.cuda.emit.statements import BARRIER, count, counter, digits, launch
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.lowering.thread import only_if
from schedules.fusion.scans.sweep import Sweep
from schedules.nests.nest import Nest, Write
from schedules.nests.timing import Rings, Timing
from schedules.work import Sizes

_SLICE = "slice"


class Job(NamedTuple):
    """The writes of one nest that keep the same axes. Threads share out those in `kept`."""

    nest: Nest
    timing: Timing
    kept: tuple[Expr, ...]  # other than the shared axes, the fastest last
    reduced: tuple[Expr, ...]
    over_time: bool  # whether every step adds to the same results


def jobs_of(sweep: Sweep) -> list[Job]:
    jobs = []
    for nest, timing in zip(sweep.nests, sweep.timings, strict=True):
        own = [a for a in nest.axes[1:] if a not in sweep.shared]
        alike: dict[tuple[tuple[Expr, ...], bool], list[Write]] = {}
        for write in nest.writes:
            kept = tuple(a for a in own if a in write.owned)
            over_time = write.reducer is not None and nest.axes[0] not in write.owned
            alike.setdefault((kept, over_time), []).append(write)
        for (kept, over_time), writes in alike.items():
            reduced = tuple(a for a in own if a not in kept)
            jobs.append(Job(replace(nest, writes=tuple(writes)), timing, kept, reduced, over_time))
    return jobs


def ring_bytes(sweep: Sweep, sizes: Sizes) -> int | None:
    """Of one slice. None if that is not known until the call."""
    slices = [
        replace(ring, shape=tuple(ring.shape[dim] for dim in _own_dims(sweep, tensor)))
        for tensor, ring in _rings(sweep).names.items()
    ]
    known = all(extent.is_const for tensor in slices for extent in tensor.shape)
    return sum(map(sizes.bytes, slices)) if known else None


def _rings(sweep: Sweep) -> Rings:
    return Rings(sweep.nests, {tensor: (0, length) for tensor, length in sweep.rings})


def _own_dims(sweep: Sweep, tensor: Tensor) -> list[int]:
    """The dimensions of a tensor that are not shared axes."""
    target = next(t for nest in sweep.nests for t in nest.targets if t.value is tensor)
    return [dim for dim, position in enumerate(target.args) if position not in sweep.shared]


class SweepKernel:
    def __init__(self, sweep: Sweep, stepping: Stepping, on_chip: bool) -> None:
        """With `on_chip`, a block keeps its rings in shared memory."""
        self._sweep, self._stepping, self._on_chip = sweep, stepping, on_chip
        self._thread, self._slice = (
            axis("thread", stepping.threads),
            counter(_SLICE, max(stepping.slices, 1)),
        )
        self._rings, self._locals = _rings(sweep), list[Tensor]()
        self._tiles: dict[Tensor, tuple[Tensor, list[int]]] = {}
        for tensor, ring in self._rings.names.items() if on_chip else ():
            dims = _own_dims(sweep, tensor)
            shape = ring.shape[0], const(stepping.slices), *(ring.shape[d] for d in dims[1:])
            self._tiles[ring] = replace(ring, shape=shape), dims

    def statement(self, needed: Sequence[Tensor]) -> Statement:
        sweep, names = self._sweep, self._rings.names
        jobs = [job._replace(nest=self._placed(job.nest)) for job in jobs_of(sweep)]
        private = [names.get(t, t) for t in sweep.outputs if t not in needed]
        body = self._in_one_launch(jobs) if self._stepping.slices else self._by_launches(jobs)
        return Allocate([tensor for tensor in private if tensor not in self._tiles], body)

    def _placed(self, nest: Nest) -> Nest:
        def on_chip(expr: Expr) -> Expr | None:
            if expr.op != "load" or expr.value not in self._tiles:
                return None
            tile, (_, *dims) = self._tiles[expr.value]
            return tile[expr.args[0], self._slice, *(expr.args[dim] for dim in dims)]

        return self._rings.folded(nest).rewritten(lambda exprs: build.transform(exprs, on_chip))

    def _in_one_launch(self, jobs: Sequence[Job]) -> list[Statement]:
        sweep, slices = self._sweep, self._stepping.slices
        block = counter("group", pieces(count(sweep.shared), slices))
        number = block * slices + self._slice
        # Where a thread keeps to its own slice, it waits for no other.
        waits = [BARRIER] if any(job.kept for job in jobs) else []

        def spread(kept: Sequence[Expr], body: list[Statement]) -> list[Statement]:
            axes = [self._slice, *kept]
            inside = only_if(
                number < count(sweep.shared), [digits(number, sweep.shared[::-1]), *body]
            )
            turn = axis("turn", pieces(count(axes), self._thread.extent.value))
            item = turn * self._thread.extent + self._thread
            return [
                Loop(turn, only_if(item < count(axes), [digits(item, axes[::-1]), *inside])),
                *waits,
            ]

        body = self._steps(jobs, spread)
        storage = {"local": self._locals, "shared": [tile for tile, _ in self._tiles.values()]}
        return [launch([block], self._thread, storage, body)]

    def _by_launches(self, jobs: Sequence[Job]) -> list[Statement]:
        def spread(kept: Sequence[Expr], body: list[Statement]) -> list[Statement]:
            axes, threads = [*self._sweep.shared, *kept], self._stepping.threads
            block = counter("group", pieces(count(axes), threads))
            item, own = block * threads + self._thread, self._locals
            self._locals = []
            inside = only_if(item < count(axes), [digits(item, axes[::-1]), *body])
            # The scope parts the grid's loops from the host's.
            return [Allocate([], [launch([block], self._thread, {"local": own}, inside)])]

        return self._steps(jobs, spread)

    def _steps(
        self,
        jobs: Sequence[Job],
        spread: Callable[[Sequence[Expr], list[Statement]], list[Statement]],
    ) -> list[Statement]:
        fills: list[Statement] = []
        turns: list[Turn] = []
        for job in jobs:
            row = job.nest.axes[0]
            for write in job.nest.writes if job.over_time else ():
                fills += spread(job.kept, _filled(write, job))
            turns.append((job.timing, row, spread(job.kept, self._results(job))))
        return [*fills, stepped(self._sweep.step, turns)]

    def _results(self, job: Job) -> list[Statement]:
        """What a thread does for one point of the kept axes."""
        before: list[Statement] = []
        updates: list[tuple[Expr, Expr]] = []
        stores: list[tuple[Expr, Expr]] = []
        for write in job.nest.writes:
            targets, values = with_cells(write.targets), with_cells(write.values)
            if write.reducer is None:
                stores += zip(targets, values, strict=True)
                continue
            over_time, state = job.over_time, targets
            if write.cover:  # only this thread adds to these elements
                before += [] if over_time else _filled(write, job)
            else:
                sums = [Tensor("acc", (const(1),), dtype) for dtype in write.reducer.dtypes]
                self._locals += sums
                state = [cell(tensor, const(0)) for tensor in sums]
                before.append(Assign(list(zip(state, write.reducer.identity, strict=True))))
                results = write.reducer.combine(targets, state) if over_time else state
                stores += zip(targets, results, strict=True)
            updates += zip(state, write.reducer.combine(state, values), strict=True)
        (where,) = with_cells([job.nest.where])
        adding = loops(job.reduced, only_if(where, [Assign(updates)])) if updates else []
        return [*before, *adding, Assign(stores)]


def _filled(write: Write, job: Job) -> list[Statement]:
    assert write.reducer
    places = [tensor[write.cover or write.index] for tensor in write.tensors]
    spare = [
        a for a in write.cover or () if a.is_axis and a not in job.nest.axes and a.name != _SLICE
    ]
    return loops(
        spare, [Assign(list(zip(with_cells(places), write.reducer.identity, strict=True)))]
    )
