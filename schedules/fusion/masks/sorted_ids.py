"""A mask that compares sorted numbers is a range.

doc[i] == doc[j]     ->     first[i] <= j < stop[i], each found by a binary search in doc
"""

import functools

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import INDEX, Expr, Tensor, axis, const, loads
from adjoint.ir.stage import Nodes, Stage
from schedules.fusion.recompute import stored

_SHORTEST = 128  # below it, a search costs more than it saves


class SortedIds:
    """The `assumptions` are that the numbers are sorted. If not, the ranges are empty."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[Expr, ...], list[Stage]] = {}
        self._waiting: list[Stage] = []
        self.assumptions: list[Expr] = []

    def applied_to(self, graph: Nodes) -> Nodes:
        result: Nodes = []
        for node in graph:
            if stage := node.equation:
                rule = functools.partial(self._as_range, stage)
                node = stage.rewritten(functools.partial(build.transform, rule=rule))
            result += [*self._waiting, node]
            self._waiting = []
        return result

    def _as_range(self, stage: Stage, test: Expr) -> Expr | None:
        atoms, offset = index.terms(test.args[0]) if test.op == "iszero" else ({}, 0)
        if offset or sorted(atoms.values()) != [-1, 1] or not all(a.tensors for a in atoms):
            return None
        a, b = atoms
        alone = {side: list(side.vars - other.vars) for side, other in ((a, b), (b, a))}
        if any(
            len(own) != 1 or not own[0].is_axis or own[0].hi < _SHORTEST for own in alone.values()
        ):
            return None
        order = _rows_first(stage, {own[0] for own in alone.values()})
        wanted, ids = sorted(atoms, key=lambda side: order.index(alone[side][0]))
        j = alone[ids][0]
        *_, first, stop = self._searches(wanted, ids, j)
        at = stored(wanted, "")[1]
        first_j, stop_j = (build.cast(search.outputs[0][at], INDEX) for search in (first, stop))
        return (first_j <= j) & (j < stop_j)

    def _searches(self, wanted: Expr, ids: Expr, j: Expr) -> list[Stage]:
        used = stored(wanted, "")[1]
        axes = tuple(axis(f"i{n}", a.extent) for n, a in enumerate(used))
        column = axis("k0", j.extent)
        key = tuple(
            build.substitute_all([wanted, ids], dict(zip((*used, j), (*axes, column), strict=True)))
        )
        if key not in self._ranges:
            wanted, ids = key
            falls = (column > 0) & (ids < build.substitute(ids, {column: column - 1}))
            every = tuple(a for a in (*axes, column) if a in falls.vars)
            unsorted = Tensor("unsorted", (), "int32")
            largest = reducers.simple("max", "int32")
            stages = [Stage((unsorted,), (), (build.cast(falls, "int32"),), every, largest)]
            self.assumptions.append(is_sorted := unsorted[()] < 1)
            for name, before in ("first", build.lt), ("stop", build.le):
                count = const(0)
                for bit in reversed(range(j.extent.hi.bit_length())):
                    there = build.substitute(ids, {column: count + (2**bit - 1)})
                    passes = (count + 2**bit <= j.extent) & before(there, wanted)
                    count += build.select(passes, const(2**bit), 0)
                result = Tensor(name, tuple(a.extent for a in axes), "int32")
                stages.append(
                    Stage(
                        (result,), axes, (build.cast(build.select(is_sorted, count, 0), "int32"),)
                    )
                )
            self._ranges[key] = stages
            self._waiting += stages
        return self._ranges[key]


def _rows_first(stage: Stage, pair: set[Expr]) -> list[Expr]:
    """The two axes, in the order in which they index a matrix, or else in the stage's."""
    matrices = (read.args for read in loads(stage.values) if pair.issubset(read.args))
    return [a for a in next(matrices, stage.axes + stage.reduce_axes) if a in pair]
