"""A tiled kernel as a loop program."""

from collections.abc import Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import FALSE, Expr, Tensor, axis, const
from schedules.code.statements import Assign, If, Loop, Statement, cell, with_cells
from schedules.cuda.emit.statements import AtomicAdd, count, digits, launch, temporary
from schedules.cuda.geometry import Geometry
from schedules.cuda.lowering.block_reduce import combine_threads
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.positions import Positions
from schedules.cuda.lowering.shared_tiles import SharedTile, double_buffered, filled, walk_steps
from schedules.cuda.lowering.thread import Accumulators, Registers, in_order, only_if, visit_points
from schedules.cuda.profile import Output, Part


def lower_tiles(geometry: Geometry, results: Results, resident: int) -> Statement:
    return _Kernel(geometry, results).launch(resident)


class _Kernel:
    def __init__(self, geometry: Geometry, results: Results) -> None:
        self._geometry, self._profile, self._results = geometry, geometry.profile, results
        self._layout = layout = Positions(geometry)
        origins = {var: layout.origin(a) for a, var in enumerate(self._profile.axes)}
        self._tiles = [
            SharedTile(box, n, origins, layout.thread, geometry.buffers)
            for n, box in enumerate(geometry.boxes.values())
        ]
        self._sums = {
            output: Accumulators(layout, part, output)
            for part in self._profile.parts
            for output in part.outputs
            if output.write.reducer
        }
        self._exchanged = {
            key: Tensor("exchange", (const(size),), key[1])
            for key, size in geometry.exchange_buffers().items()
        }
        self._locals = [tensor for sums in self._sums.values() for tensor in sums.tensors]

    def launch(self, resident: int) -> Statement:
        layout, profile = self._layout, self._profile
        body: list[Statement] = [
            digits(layout.thread, [layout.threads[a] for a in self._geometry.tiling.order]),
            *(tile.prologue() for tile in self._tiles),
            *self._level(0, profile.parts, Registers(layout)),
        ]
        shared = [*(tile.tensor for tile in self._tiles), *self._exchanged.values()]
        blocks = [layout.blocks[a] for a in profile.block_order]
        storage = {"local": self._locals, "shared": shared}
        return launch(blocks, layout.thread, storage, body, resident)

    def _level(self, depth: int, parts: Sequence[Part], registers: Registers) -> list[Statement]:
        """What runs inside `depth` loops."""
        geometry = self._geometry
        if depth == geometry.row_levels and len(parts) > 1:
            return [s for part in parts for s in self._level(depth, [part], registers)]
        here = [
            (part, output)
            for part in parts
            for output in part.outputs
            if output in self._sums and geometry.home(part, output) == depth
        ]
        body: list[Statement] = [self._sums[output].reset(depth) for _, output in here]
        tiles = self._tiles if parts[0] is self._profile.parts[0] else []
        registers.tiles = {tile.box.access.expr: tile for tile in tiles}
        if depth < max(map(geometry.loops, parts)):
            steps = [self._layout.steps[a] for a in geometry.levels[depth]]

            def inside(buffer: Expr) -> list[Statement]:
                return self._level(depth + 1, parts, registers.nested(buffer))

            if tiles and geometry.buffers == 2 and depth == len(geometry.levels) - 1:
                body += double_buffered(tiles, steps, inside)
            else:
                body.append(walk_steps(f"step{depth}", steps, inside(const(0))))
        else:
            if geometry.buffers == 1:
                body += filled(tiles, again=depth > 0)
            body += visit_points(self._layout, parts[0], self._sums, registers)
        registers.tiles = {}
        for part, output in here:
            body += self._redo(part, output) + self._finish(output, depth, registers)
        return body

    def _redo(self, part: Part, output: Output) -> list[Statement]:
        """If a shortcut may have made a sum NaN, adds up the thread's terms again, masked."""
        layout, shortcuts, sums = self._layout, part.shortcuts, self._sums[output]
        axes, exact = self._profile.axes, shortcuts.exact
        risky = [mask for mask, adds_zeros in shortcuts.skipped.items() if adds_zeros]
        unneeded = [
            var
            for a, var in enumerate(axes)
            if a not in output.reduced or not self._geometry.is_ragged(a)
        ]
        if exact is shortcuts.nest and set(risky) <= set(unneeded):
            return []
        registers = layout.counters("register", self._geometry.tiling.registers)
        positions = {axes[a]: layout.position(a, registers[a]) for a in part.axes}
        where, value = with_cells(build.substitute_all([exact.where, *exact.values], positions))
        inside = build.all_of(layout.inside(a, registers[a]) for a in output.reduced)
        self._locals.append(Tensor("exact", (const(1),), value.dtype))
        total = cell(self._locals[-1], const(0))
        terms = [c[a] for c in (layout.steps, layout.turns, registers) for a in output.reduced]
        kept = [registers[a] for a in output.kept]
        slot = axis("slot", count(kept))
        # Selects keep the accumulators in registers, which an index would not.
        placed = [
            (state, build.select(build.eq(slot, n), total, state))
            for n, (state,) in enumerate(sums.states)
        ]
        again: list[Statement] = [
            digits(slot, kept[::-1]),
            Assign([(total, const(0, value.dtype))]),
            walk_steps("term", terms, [If(inside & where, [Assign([(total, total + value)])])]),
            Assign(placed),
        ]
        spoilt = build.any_of(build.call("isnan", state) for (state,) in sums.states)
        return [If(spoilt, [Loop(slot, again)])]

    def _finish(self, output: Output, depth: int, registers: Registers) -> list[Statement]:
        sums = self._sums[output]
        body = combine_threads(self._layout, sums, self._exchanged)
        if output.passed_on:
            copies = []
            for point, state in zip(sums.points, sums.states, strict=True):
                for target, place in zip(output.write.targets, state, strict=True):
                    copies.append((temporary(place.dtype), place))
                    registers.hold(target, point, copies[-1][0])
            body.append(Assign(copies))
        if self._geometry.is_stored(output):
            stores = self._store(output, depth, registers.nested())
            body += only_if(self._layout.leads(output.kept), stores)
        return body

    def _store(self, output: Output, depth: int, registers: Registers) -> list[Statement]:
        geometry, layout = self._geometry, self._layout
        write, sums = output.write, self._sums[output]
        targets: Sequence[Expr] = write.targets
        chunk = axis("chunk", geometry.chunks(output))
        number = index.row_major(
            [layout.blocks[a] for a in output.reduced], [geometry.blocks[a] for a in output.reduced]
        )
        if write.cover:
            self._results.fill(write)
        elif geometry.chunks(output) > 1:
            kept = sorted(output.kept, key=lambda a: -abs(output.access.strides[a]))
            axes = [self._profile.axes[a] for a in kept]
            targets = self._results.split(write, axes, chunk, geometry.chunks(output))
            registers.hold(chunk, {}, number)
        places = [
            [registers.place(t, point, output.kept) for t in targets] for point in sums.points
        ]
        body = in_order(registers.take_loads())
        # An outer loop along a reduced axis brings the thread back to the same elements.
        outer = [a for level in geometry.levels[:depth] for a in level if a in output.reduced]
        is_first = build.all_of(build.eq(layout.steps[a], 0) for a in outer)
        pairs: list[tuple[Expr, Expr]] = []
        for cells, state in zip(places, sums.states, strict=True):
            if not output.is_atomic and (write.cover or outer):
                stale = FALSE if write.cover else is_first
                earlier = [
                    build.select(stale, identity, cell(c.value, c.args[0], c.args[1] & ~stale))
                    for c, identity in zip(cells, sums.reducer.identity, strict=True)
                ]
                state = sums.reducer.combine(earlier, state)
            pairs += zip(cells, state, strict=True)
        return [*body, AtomicAdd(pairs) if output.is_atomic else Assign(pairs)]
