"""The unrolled work of one thread, which loads each element once and keeps it in a register."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from adjoint.ir import build
from adjoint.ir.expr import FALSE, Expr, Tensor, const
from adjoint.ir.reducers import COMBINE
from schedules.code.statements import Assign, If, Statement, cell, with_cells
from schedules.cuda.emit.statements import temporary, vector_of
from schedules.cuda.lowering.positions import Point, Positions
from schedules.cuda.lowering.shared_tiles import SharedTile, walk_steps
from schedules.cuda.profile import Output, Part
from schedules.nests.extremes import with_later

_SHORTEST_BATCH = 32  # points whose loads are issued together

Pairs = list[tuple[Expr, Expr]]


class Registers:
    """The values that a thread holds at one place in the program."""

    def __init__(self, layout: Positions) -> None:
        self._layout, self._axes = layout, layout.geometry.profile.axes
        self._known: dict[Any, Expr] = {}
        self.tiles: Mapping[Expr, SharedTile] = {}
        self._buffer = const(0)
        self._wanted: Pairs = []
        self._varying = functools.cache(
            lambda expr: [n for n, a in enumerate(self._axes) if a in expr.vars]
        )

    def nested(self, buffer: Expr | None = None) -> Registers:
        """For an inner block, whose values end with it, and which may read another buffer."""
        inner = copy.copy(self)
        inner._known, inner._wanted = dict(self._known), []
        inner._buffer = self._buffer if buffer is None else buffer
        return inner

    def hold(self, target: Expr, point: Point, value: Expr) -> None:
        self._known[self._key(target, point)] = value

    def _key(self, expr: Expr, point: Point) -> Any:
        return expr, *(point[a] for a in self._varying(expr))

    def at(self, expr: Expr, point: Point) -> Expr:
        """`expr` at a point. The loads that it needs wait in `take_loads`."""
        key = self._key(expr, point)
        if key not in self._known:
            if expr.is_axis:
                value = self._layout.position(self._axes.index(expr), key[1])
            elif expr in self.tiles:
                positions = {a: self.at(a, point) for a in self._axes if a in expr.vars}
                value = self._loaded(self.tiles[expr].at(positions, self._buffer))
            elif expr.op == "load":
                value = self._loaded(self.place(expr, point))
            else:
                value = build.rebuild(expr, [self.at(arg, point) for arg in expr.args])
            self._known[key] = value
        return self._known[key]

    def place(self, access: Expr, point: Point, axes: Sequence[int] = ()) -> Expr:
        """The cell of `access`, which exists only before the ends of `axes`."""
        moved = access.value[tuple(self.at(position, point) for position in access.args)]
        position, in_bounds = with_cells([moved])[0].args
        inside = build.all_of(self._layout.inside(a, point[a]) for a in axes)
        return cell(access.value, position, in_bounds & inside)

    def _loaded(self, source: Expr) -> Expr:
        if source.args[1] is FALSE:
            return const(0, source.dtype)
        if source not in self._known:
            self._known[source] = temporary(source.dtype)
            self._wanted.append((self._known[source], source))
        return self._known[source]

    def take_loads(self) -> Pairs:
        wanted, self._wanted = self._wanted, []
        return wanted


def in_order(loads: Pairs) -> list[Statement]:
    """The loads, each after those that its address needs."""
    ranks: dict[Expr, int] = {}
    by_rank: dict[int, Pairs] = defaultdict(list)
    for var, source in loads:
        ranks[var] = max((ranks[v] + 1 for v in source.vars if v in ranks), default=0)
        by_rank[ranks[var]].append((var, source))
    return [Assign(by_rank[rank]) for rank in sorted(by_rank)]


class Accumulators:
    """A thread's state for each of its results of one reduction."""

    def __init__(self, layout: Positions, part: Part, output: Output) -> None:
        assert output.write.reducer
        self._layout, self._in_order = layout, layout.geometry.is_in_order(part, output)
        self.output, self.reducer = output, output.write.reducer
        self.points = layout.points(output.kept)
        size = const(len(self.points))
        self.tensors = [Tensor("acc", (size,), dtype) for dtype in self.reducer.dtypes]
        self.states = [[cell(t, const(n)) for t in self.tensors] for n in range(size.value)]
        self._numbers = {tuple(point.values()): n for n, point in enumerate(self.points)}

    def state(self, point: Point) -> list[Expr]:
        return self.states[self._numbers[tuple(point[a] for a in self.output.kept)]]

    def reset(self, depth: int) -> Assign:
        """Inside `depth` loops."""
        start = list(self.reducer.identity)
        if self._in_order:
            start[1] = self._first_position(depth)
        return Assign([pair for state in self.states for pair in zip(state, start, strict=True)])

    def _first_position(self, depth: int) -> Expr:
        layout, geometry, reduced = self._layout, self._layout.geometry, self.output.reduced
        first = {geometry.profile.axes[a]: layout.position(a, 0) for a in reduced}
        position = build.substitute(self.output.write.values[1], first)
        inside = build.all_of(layout.inside(a, 0) for a in reduced)
        later = [
            *layout.turns,
            *(layout.steps[a] for axes in geometry.levels[depth:] for a in axes),
        ]
        zeros = {var: const(0) for var in later if var.is_axis}
        return build.substitute(build.select(inside, position, self.reducer.identity[1]), zeros)

    def updated(self, state: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
        if self._in_order:
            # The compiler would turn two selects on one condition into a branch.
            extreme = COMBINE[self.reducer.kind.removeprefix("arg")](values[0], state[0])
            return [extreme, with_later(self.reducer.kind, state, values)[1]]
        # With the new value on the left, a maximum's test for NaN stays off the serial chain.
        swapped = self.reducer.kind in ("max", "min")
        return self.reducer.combine(*((values, state) if swapped else (state, values)))


def visit_points(
    layout: Positions, part: Part, sums: Mapping[Output, Accumulators], registers: Registers
) -> list[Statement]:
    """One step of a nest: every point of the thread in the block's current tile."""
    tiling, axes = layout.geometry.tiling, layout.geometry.profile.axes
    varying = {axes[a] for a in part.axes if tiling.threads[a] * tiling.registers[a] > 1}
    conditions = build.conjuncts(part.shortcuts.nest.where)
    uniform = [c for c in conditions if not c.tensors and varying.isdisjoint(c.vars)]
    turns = [layout.turns[a] for a in part.axes if layout.turns[a].is_axis]
    registers = registers.nested() if uniform or turns else registers
    others = [c for c in conditions if c not in uniform]
    body = _Tile(layout, part, sums, registers, others).statements()
    if uniform:
        body = [If(registers.at(build.all_of(uniform), dict.fromkeys(part.axes, 0)), body)]
    return [walk_steps("turn", turns, body)] if turns else body


class _Tile:
    def __init__(
        self,
        layout: Positions,
        part: Part,
        sums: Mapping[Output, Accumulators],
        registers: Registers,
        conditions: Sequence[Expr],
    ) -> None:
        self._layout, self._part, self._sums, self._registers = layout, part, sums, registers
        self._conditions, self._inside = conditions, functools.cache(layout.inside)

    def statements(self) -> list[Statement]:
        """Batches of points, each after the loads that it is the first to need."""
        first = self._part.outputs[0]
        points = self._layout.points(
            [*first.reduced, *(a for a in self._part.axes if a not in first.reduced)]
        )
        size = max(self._layout.geometry.slots(first), _SHORTEST_BATCH)
        batches: list[tuple[Pairs, list[Statement]]] = []
        first_use: dict[object, int] = {}
        for start in range(0, len(points), size):
            batches.append(([], self._batch(points[start : start + size])))
            for var, source in self._registers.take_loads():
                batch = first_use.setdefault(vector_of(source)[0], len(batches) - 1)
                batches[batch][0].append((var, source))
        return [statement for loads, work in batches for statement in (*in_order(loads), *work)]

    def _batch(self, points: Sequence[Point]) -> list[Statement]:
        updates: dict[Expr, Expr] = {}
        stores: dict[Expr, Pairs] = defaultdict(list)
        for output in self._part.outputs:
            leads = self._layout.leads(output.kept)
            for point in points:
                if output.write.reducer:
                    self._accumulate(output, point, updates)
                    continue
                (target,), value = output.write.targets, temporary(output.write.tensors[0].dtype)
                updates[value] = self._registers.at(output.write.values[0], point)
                self._registers.hold(target, point, value)
                if self._layout.geometry.is_stored(output):
                    place = self._registers.place(target, point, self._part.axes)
                    stores[leads].append((place, value))
        written = [only_if(leads, [Assign(pairs)]) for leads, pairs in stores.items()]
        return [Assign(list(updates.items())), *(s for block in written for s in block)]

    def _accumulate(self, output: Output, point: Point, updates: dict[Expr, Expr]) -> None:
        axes, skipped = self._layout.geometry.profile.axes, self._part.shortcuts.skipped
        masks = {c: self._registers.at(c, point) for c in self._conditions}
        masks |= {axes[a]: self._inside(a, point[a]) for a in output.reduced}
        mask = build.all_of(m for origin, m in masks.items() if m is FALSE or origin not in skipped)
        if mask is FALSE:
            return
        sums = self._sums[output]
        cells = sums.state(point)
        state = [updates.get(place, place) for place in cells]
        values = [self._registers.at(value, point) for value in output.write.values]
        for place, old, new in zip(cells, state, sums.updated(state, values), strict=True):
            updates[place] = build.select(mask, new, old)


def only_if(condition: Expr, body: list[Statement]) -> list[Statement]:
    return body if condition.equals(True) else [If(condition, body)]
