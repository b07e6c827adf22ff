"""One nest as loops around a register tile, whose points are unrolled and vectorised."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, const, scalar, walk
from schedules.code.statements import (
    REGISTER,
    Allocate,
    Assign,
    If,
    Loop,
    Prefetch,
    Statement,
    cell,
    lane,
    lane_of,
    with_cells,
)
from schedules.cpu.config import Tiling
from schedules.cpu.lowering.accumulators import Accumulators, TilePoint
from schedules.cpu.lowering.loops import Level, Span, peeling_cuts, pieces
from schedules.cpu.lowering.prefetching import lines_ahead
from schedules.cpu.lowering.reach import Bounds, Reach, can_bound, solved
from schedules.cpu.profile import Masking, lanes_for
from schedules.nests.extremes import meets_positions_in_order
from schedules.nests.nest import Nest, Write

LONGEST_CHAIN = 256
"""Terms that a long sum adds in float32 before it moves them to float64."""

_LARGEST_PEELED_TILE = 600
_SELDOM_BETTER = 100  # terms for each pair of lanes, from which an extreme seldom changes
_LIVE = scalar("live", "bool")  # stands for "this lane is not past the end"

Spans = Mapping[Expr, Span]
Open = Mapping[int, Accumulators]


class _Pending(NamedTuple):
    """The conditions that still apply. A loop or a branch may yet decide the `open` ones."""

    open: tuple[Expr, ...]
    pointwise: tuple[Expr, ...] = ()

    def without(self, conditions: Collection[Expr]) -> "_Pending":
        return self._replace(open=tuple(c for c in self.open if c not in conditions))

    def masking(self, conditions: Collection[Expr]) -> "_Pending":
        return _Pending(self.without(conditions).open, (*self.pointwise, *conditions))


def tiled(
    nest: Nest, tiling: Tiling, natural_lanes: int, facts: Expr, masking: Masking = Masking.NONE
) -> list[Statement]:
    """`facts` hold at every point of the nest."""
    tiler = _Tiler(nest, tiling, natural_lanes, facts, masking)
    spans = {a: Span(const(0), a.extent) for a in nest.axes}
    return tiler.level(0, spans, {}, _Pending(tiler.conditions))


class _Tiler:
    def __init__(
        self, nest: Nest, tiling: Tiling, natural_lanes: int, facts: Expr, masking: Masking
    ) -> None:
        self._masking = masking
        axes = {a.name: a for a in nest.axes}
        self.nest, self.vector = nest, axes.get(tiling.vector) if tiling.vector else None
        self.lanes = 1
        if self.vector is not None:
            extent = self.vector.extent
            self.lanes = lanes_for(extent.value if extent.is_const else None, natural_lanes)
        self.steps = {a: tiling.count(a.name) * self._unit(a) for a in nest.axes}
        order = [axes[name] for name in tiling.order if name in axes]
        looped = [a for a in order if not (a.extent.is_const and a.extent.value <= self.steps[a])]
        self.levels = [Level(a, self.steps[a]) for a in looped]
        if tiling.stretch and tiling.stretch[0] in axes:
            self.levels.insert(0, Level(axes[tiling.stretch[0]], tiling.stretch[1]))
        self._prefetched = lines_ahead(nest, self.levels, self.steps) if tiling.prefetch else []
        self.depths = self._accumulation_depths()
        self._lower_loads(facts)
        # Within the tile, the axis with the fewest points is innermost: its values stay live.
        reduced = {a for write in nest.writes for a in nest.reduced(write)}
        self.point_order = sorted(order, key=lambda a: (a not in reduced, -self._most_points(a)))

    def _unit(self, a: Expr) -> int:
        return self.lanes if a is self.vector else 1

    def _most_points(self, a: Expr) -> int:
        return -(-min(self.steps[a], a.extent.hi) // self._unit(a))

    def _accumulation_depths(self) -> list[int]:
        """For each write, how many loops lie outside its accumulators."""
        wide = [
            w for w in self.nest.writes if w.reducer and w.tensors[0].dtype != w.values[0].dtype
        ]
        shortest = 0
        if wide and self.levels:
            chain, shortest = 1, len(self.levels)
            while shortest:
                level = self.levels[shortest - 1]
                allowed = max(LONGEST_CHAIN // chain, 1)
                trips = -(-level.axis.extent.hi // level.step)
                if all(level.axis in w.indexed for w in wide) or (trips > allowed and allowed < 4):
                    break
                if trips > allowed:
                    self.levels.insert(shortest - 1, Level(level.axis, level.step * allowed))
                    break
                chain, shortest = chain * trips, shortest - 1
        depths = []
        for write in self.nest.writes:
            selecting = write.indexed | write.owned
            indexing = [n + 1 for n, level in enumerate(self.levels) if level.axis in selecting]
            depths.append(max([*indexing, shortest if write in wide else 0]))
        return depths

    def _lower_loads(self, facts: Expr) -> None:
        def lower(exprs: Sequence[Expr], known: Expr) -> list[Expr]:
            def mark(expr: Expr) -> Expr | None:
                if expr.op == "load" and self.vector in expr.vars:
                    return cell(expr.value, expr.args[0], expr.args[1] & _LIVE)
                return None

            return build.transform(with_cells(exprs, known), mark)

        parts = build.conjuncts(self.nest.where)
        self.conditions = tuple(lower(parts, facts))
        # A condition on untiled axes guards the whole tile, so the loads inside may rely on it.
        enforced = build.all_of([facts, *(part for part in parts if self._is_uniform(part))])
        self.values = [lower(write.values, enforced) for write in self.nest.writes]
        self.targets = [lower(write.targets, facts) for write in self.nest.writes]

    def _is_uniform(self, condition: Expr) -> bool:
        return all(self.steps.get(var, 1) == 1 for var in condition.vars)

    def level(self, depth: int, spans: Spans, live: Open, pending: _Pending) -> list[Statement]:
        """Everything from loop number `depth` inwards."""
        writes = self.nest.writes
        opened = {
            n: self._accumulators(write, spans)
            for n, write in enumerate(writes)
            if write.reducer and self.depths[n] == depth
        }
        ready = [c for c in pending.open if self._is_settled(c, depth) and self._can_skip(c, depth)]
        ready = [c for c in ready if self._masking or self._is_uniform(c)]
        mixed = [c for c in ready if self._needs_points(c)]
        inner = self._leaf if depth == len(self.levels) else self._loop
        reach, pending = Reach(spans), pending.without(ready)
        guard = reach.holds(_in_full(ready), everywhere=False)
        body = inner(depth, spans, {**live, **opened}, pending.masking(mixed))
        if mixed and not (clear := reach.holds(_in_full(mixed), everywhere=True)).equals(0):
            body = [If(clear, inner(depth, spans, {**live, **opened}, pending), body)]
        # A result that resumes is left untouched where the guard fails: another thread may own it.
        outside = all(self._may_leave(writes[n], c) for n in opened for c in ready)
        if ready and not outside:
            body = [If(guard, body)]
        if opened:
            before = [self._initialise(n, accs, spans) for n, accs in opened.items()]
            after = [step for n, accs in opened.items() for step in self._flush(n, accs, spans)]
            registers = [tensor for accs in opened.values() for tensor in accs.tensors]
            body = [Allocate(registers, [*before, *body, *after], REGISTER)]
        return reach.around([If(guard, body)] if ready and outside else body)

    def _is_settled(self, condition: Expr, depth: int) -> bool:
        """Whether no loop from number `depth` inwards changes it."""
        return not any(level.axis in condition.vars for level in self.levels[depth:])

    def _is_unread(self, write: Write, condition: Expr) -> bool:
        """Whether nothing reads the elements of a write at which `condition` fails."""
        own = all(a in write.indexed for a in self.nest.axes if a in condition.vars)
        return self._masking is Masking.PATCHY and own and not write.resumes

    def _may_leave(self, write: Write, condition: Expr) -> bool:
        return write.resumes or self._is_unread(write, condition)

    def _needs_points(self, condition: Expr) -> bool:
        """Whether a tile in which it holds only in part must test each point."""
        unread = all(self._is_unread(write, condition) for write in self.nest.writes)
        return not unread and not self._is_uniform(condition)

    def _can_skip(self, condition: Expr, depth: int) -> bool:
        """Whether the loops from number `depth` inwards may be skipped where `condition` fails.

        for i:                     for i:
          for k:             ->      if i < n:
            if i < n: ...              for k: ...

        No result may be waiting for its first value inside.
        """
        writes = zip(self.nest.writes, self.depths, strict=True)
        return all(d <= depth or self._may_leave(w, condition) for w, d in writes)

    def _loop(self, depth: int, spans: Spans, live: Open, pending: _Pending) -> list[Statement]:
        level = self.levels[depth]
        a = level.axis
        tail_step = self._unit(a) if level.step == self.steps[a] else None
        body: list[Statement] = []
        for piece in pieces(
            f"{a.name}_{depth}", spans[a], level.step, tail_step, self._cuts(level, spans)
        ):
            inside = {**spans, a: piece.span}
            if piece.var is None:
                body += self.level(depth + 1, inside, live, pending)
                continue
            reach = Reach(inside)
            body += reach.around(
                [
                    Loop(piece.var, self.level(depth + 1, inside, live, left), start, stop)
                    for start, stop, left in self._stretches(depth, piece.var, reach, pending)
                ]
            )
        return body

    def _stretches(
        self, depth: int, var: Expr, reach: Reach, pending: _Pending
    ) -> list[tuple[Expr, Expr, _Pending]]:
        """A condition becomes bounds. Only the steps at the edges of a mask test each point."""
        some = clear = Bounds(const(0), var.extent)
        edges, searched = list[Expr](), list[Expr]()
        for condition in pending.open:
            settled = self._is_settled(condition, depth + 1)
            plain = settled and (self._is_uniform(condition) or self._is_long(condition))
            usable = can_bound(condition, self.levels[depth].axis) and (self._masking or plain)
            if not usable or not self._can_skip(condition, depth):
                continue
            some &= (own := solved(reach.holds(_in_full([condition]), everywhere=False), var))
            if settled and own.exact and not self._needs_points(condition):
                pending = pending.without([condition])
            elif own.exact and self._masking and self._is_last_bound(condition, depth):
                throughout = solved(reach.holds(_in_full([condition]), everywhere=True), var)
                if throughout.exact:
                    clear &= throughout
                    (edges if settled else searched).append(condition)
        if not edges + searched:
            return [(some.start, some.stop, pending)]
        first = build.minimum(build.maximum(clear.start, some.start), some.stop)
        last = build.maximum(build.minimum(clear.stop, some.stop), first)
        before = [] if clear.start.equals(0) else [(some.start, first, pending.masking(edges))]
        after = [] if clear.stop is var.extent else [(last, some.stop, pending.masking(edges))]
        return [*before, (first, last, pending.without(edges + searched)), *after]

    def _is_last_bound(self, condition: Expr, depth: int) -> bool:
        return not any(can_bound(condition, level.axis) for level in self.levels[depth + 1 :])

    def _is_long(self, condition: Expr) -> bool:
        """Whether a condition such as j <= i rules out whole tiles, not just a window's edge."""
        axes = [a for a in self.nest.axes if a in condition.vars]
        return not condition.tensors and all(a.extent.hi > 2 * self.steps[a] + 8 for a in axes)

    def _cuts(self, level: Level, spans: Spans) -> list[int]:
        """Edges are peeled off the vector loop, so that its interior needs no masks."""
        a = level.axis
        if a is not self.vector or not a.extent.is_const or spans[a].size is not a.extent:
            return []
        nodes = walk(e for part in (*self.values, *self.targets, self.conditions) for e in part)
        if len(nodes) * math.prod(map(self._most_points, self.nest.axes)) > _LARGEST_PEELED_TILE:
            return []
        return peeling_cuts([e for e in nodes if e.op == "nonneg"], a, level.step)

    def _points(
        self, axes: Sequence[Expr], spans: Spans
    ) -> Iterator[tuple[dict[Expr, int], dict[Expr, Expr]]]:
        """Each point of the tile along `axes`: its numbers, and the values of the variables."""
        counts = [
            -(-spans[a].size.value // self._unit(a)) if spans[a].size.is_const else 1 for a in axes
        ]
        for point in itertools.product(*map(range, counts)):
            numbers, values = dict(zip(axes, point, strict=True)), {_LIVE: TRUE}
            for a, n in numbers.items():
                shift = lane(self.lanes) + n * self.lanes if a is self.vector else const(n)
                values[a] = spans[a].start + shift
                if a is self.vector:
                    values[_LIVE] = shift < spans[a].size
            yield numbers, values

    def _slot_axes(self, write: Write) -> list[Expr]:
        return [a for a in self.point_order if a in write.indexed or a is self.vector]

    def _accumulators(self, write: Write, spans: Spans) -> Accumulators:
        assert write.reducer
        counts = [
            len(list(self._points([a], spans))) if a in write.indexed else self._most_points(a)
            for a in self._slot_axes(write)
        ]
        slots = list(itertools.product(*map(range, counts)))
        in_order = self._sees_positions_in_order(write)
        terms = math.prod(a.extent.lo for a in self.nest.reduced(write)) // self.lanes**2
        return Accumulators(write.reducer, slots, self.lanes, in_order, terms >= _SELDOM_BETTER)

    def _sees_positions_in_order(self, write: Write) -> bool:
        digits = [(level.axis, level.step) for level in self.levels]
        digits += [(a, 1) for a in self.point_order if self.steps[a] > 1 and a is not self.vector]
        spans = [(a, n, self.steps[a] - 1 if n == 1 < self.steps[a] else a.hi) for a, n in digits]
        fresh = replace(write, resumes=self._continues_in_registers(write))
        return meets_positions_in_order(self.nest, fresh, spans)

    def _continues_in_registers(self, write: Write) -> bool:
        same_type = write.tensors[0].dtype == write.values[0].dtype
        return write.resumes and same_type and (self.vector is None or self.vector in write.indexed)

    def _initialise(self, n: int, accs: Accumulators, spans: Spans) -> Assign:
        write = self.nest.writes[n]
        if self._continues_in_registers(write):
            points = self._points(self._slot_axes(write), spans)
            return accs.set(
                {tuple(ns.values()): build.substitute_all(self.targets[n], at) for ns, at in points}
            )
        first = list(accs.reducer.identity)
        if self._sees_positions_in_order(write):
            # If nothing beats the identity, every value ties with it and the first one wins.
            first[1] = build.substitute(write.values[1], dict.fromkeys(self.nest.axes, const(0)))
        return accs.set(dict.fromkeys(accs.slots, first))

    def _flush(self, n: int, accs: Accumulators, spans: Spans) -> list[Assign]:
        write, slot_axes = self.nest.writes[n], self._slot_axes(self.nest.writes[n])
        across_lanes = self.vector is not None and self.vector not in write.indexed
        steps: list[Assign] = []
        stores: list[tuple[Expr, Expr]] = []
        for numbers, at in self._points([a for a in slot_axes if a in write.indexed], spans):
            slots: list[TilePoint] = [
                slot
                for slot in accs.slots
                if all(numbers.get(a, k) == k for a, k in zip(slot_axes, slot, strict=True))
            ]
            steps += accs.fold(slots) if across_lanes else []
            results = accs.state(slots[0], 1 if across_lanes else None)
            targets = build.substitute_all(self.targets[n], at)
            if targets[0].dtype != results[0].dtype:
                results = [targets[0] + build.cast(results[0], targets[0].dtype)]
            elif write.resumes and not self._continues_in_registers(write):
                results = accs.reducer.combine(targets, results)
            stores += zip(targets, results, strict=True)
        return [*steps, Assign(stores)]

    def _leaf(self, depth: int, spans: Spans, live: Open, pending: _Pending) -> list[Statement]:
        writes = self.nest.writes
        plain = [n for n in range(len(writes)) if n not in live]
        exprs = [build.all_of(pending.open + pending.pointwise)]
        exprs += [value for values in self.values for value in values]
        exprs += [self.targets[n][0] for n in plain]
        batches = _Batches()
        for numbers, at in self._points(self.point_order, spans):
            results = iter(build.substitute_all(exprs, at))
            mask = next(results)
            values = [[next(results) for _ in part] for part in self.values]
            updates = [(next(results), values[n][0]) for n in plain]
            # On a mask's edge, a branch around a row of a tile spares the registers of a select.
            branches = self._masking and not plain and lane_of(mask) is None
            guard, mask = (mask, TRUE) if branches else (TRUE, mask)
            for n, accs in live.items() if not mask.equals(0) else ():
                slot = tuple(numbers[a] for a in self._slot_axes(writes[n]))
                counted = mask if self.vector in writes[n].indexed else mask & at[_LIVE]
                if (gate := accs.gate(slot, values[n])) is None:
                    updates += accs.add(slot, values[n], counted)
                else:
                    batches.add(guard & gate, accs.add(slot, values[n], counted))
            batches.add(guard, updates)
        return [*self._prefetches(spans), *batches.statements()]

    def _prefetches(self, spans: Spans) -> list[Statement]:
        starts = {a: span.start for a, span in spans.items()}
        return [
            Prefetch(tensor, build.substitute(position, starts))
            for tensor, position in self._prefetched
        ]


class _Batches:
    """Updates to different accumulators go in one statement, where they share their operands."""

    def __init__(self) -> None:
        self._batches: list[dict[Expr, dict[Expr, Expr]]] = [{}]

    def add(self, guard: Expr, updates: Sequence[tuple[Expr, Expr]]) -> None:
        taken = self._batches[-1].values()
        if any(target in pairs for pairs in taken for target, _ in updates):
            self._batches.append({})
        if updates and not guard.equals(0):
            self._batches[-1].setdefault(guard, {}).update(updates)

    def statements(self) -> list[Statement]:
        parts = [(g, Assign(list(pairs.items()))) for b in self._batches for g, pairs in b.items()]
        return [assign if guard is TRUE else If(guard, [assign]) for guard, assign in parts]


def _in_full(conditions: Iterable[Expr]) -> Expr:
    """For points that are all inside their axes."""
    return build.substitute(build.all_of(conditions), {_LIVE: TRUE})
