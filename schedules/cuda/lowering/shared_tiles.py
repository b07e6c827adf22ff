"""Tiles in shared memory: filling them, reading them, and overlapping the two."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, const
from schedules.code.statements import Assign, Loop, Statement, cell, with_cells
from schedules.cuda.boxes import Box, Side
from schedules.cuda.emit.statements import BARRIER, count, counter, digits, temporary


class SharedTile:
    """One operand's tile, which starts at `origins` along the kernel's `axes`.

    Points of the axes that fail `valid` hold zero; its axes must be sides of the box.
    """

    def __init__(
        self,
        box: Box,
        number: int,
        origins: Mapping[Expr, Expr],
        thread: Expr,
        buffers: int,
        valid: Callable[[Mapping[Expr, Expr]], Expr] | None = None,
    ) -> None:
        self.box, self._origins, self._axes = box, origins, list(origins)
        self._thread, self._valid = thread, valid
        self.tensor = Tensor("tile", (const(buffers * box.elements),), box.access.tensor.dtype)
        self._copiers = [counter(f"copier{number}_{n}", c) for n, c in enumerate(box.threads)]
        self._starts = [self._start(side) for side in box.sides]

    def _start(self, side: Side) -> Expr:
        if side.dim is None:
            return sum((self._origins[self._axes[a]] for a, _ in side.slopes), const(0))
        dim, inside = self.box.access.dims[side.dim], dict(side.slopes)
        moving = [(self._axes[a], c) for a, c in dim.terms]
        moving += [(atom, c) for atom, c, axes in dim.others if inside.keys().isdisjoint(axes)]
        return build.substitute(index.linear(moving, side.low), self._origins)

    def prologue(self) -> Assign:
        return digits(self._thread % math.prod(self.box.threads), self._copiers[::-1])

    def at(self, positions: Mapping[Expr, Expr], buffer: Expr) -> Expr:
        """The cell that holds the operand's value at a point of the tile."""
        place = buffer * self.box.elements
        for side, start, stride in zip(self.box.sides, self._starts, self.box.strides, strict=True):
            if side.slopes:
                along = self._axes[side.slopes[0][0]]
                along = along if side.dim is None else self.box.access.view.args[side.dim]
                place += (build.substitute(along, positions) - start) * stride
        return cell(self.tensor, place)

    def copy(self, steps: Mapping[Expr, Expr], buffer: Expr) -> tuple[Assign, Assign]:
        """A thread's loads, and then its stores, for the tile of the given steps."""
        box, loads, stores = self.box, [], []
        starts = build.substitute_all(self._starts, steps)
        moved = build.substitute_all(list(self._origins.values()), steps)
        origins = dict(zip(self._axes, moved, strict=True))
        takes_part = self._thread < math.prod(box.threads)
        for *turns, lane in itertools.product(*map(range, (*box.turns, box.width))):
            spots = [
                c + turn * n for c, turn, n in zip(self._copiers, turns, box.threads, strict=True)
            ]
            spots[-1] = spots[-1] * box.width + lane
            sides = list(zip(box.sides, spots, starts, strict=True))
            mask = build.all_of([takes_part, *(spot < side.size for side, spot, _ in sides)])
            point = origins | {
                self._axes[side.slopes[0][0]]: start + spot
                for side, spot, start in sides
                if side.dim is None and side.slopes
            }
            indices = build.substitute_all(box.access.view.args, point)
            for side, spot, start in sides:
                if side.dim is not None:
                    indices[side.dim] = start + spot
            position, in_bounds = with_cells([box.access.view.value[tuple(indices)]])[0].args
            wanted = mask & self._valid(point) if self._valid else mask
            value = temporary(self.tensor.dtype)
            loads.append((value, cell(box.access.tensor, position, wanted & in_bounds)))
            place = index.linear(zip(spots, box.strides, strict=True)) + buffer * box.elements
            stores.append((cell(self.tensor, place, mask), value))
        return Assign(loads), Assign(stores)


def filled(tiles: Sequence[SharedTile], again: bool) -> list[Statement]:
    """Fills single buffers. If it happens `again`, the last readers must be waited for."""
    if not tiles:
        return []
    loads, stores = zip(*(tile.copy({}, const(0)) for tile in tiles), strict=True)
    return [*loads, *[BARRIER] * again, *stores, BARRIER]


def walk_steps(name: str, steps: Sequence[Expr], body: Sequence[Statement]) -> Statement:
    """One loop over all the counters `steps`, the slowest first."""
    step = axis(name, count(steps))
    return Loop(step, [digits(step, steps[::-1]), *body])


def double_buffered(
    tiles: Sequence[SharedTile], steps: Sequence[Expr], use: Callable[[Expr], list[Statement]]
) -> list[Statement]:
    """Walks `steps`, loading each one's tiles while `use(buffer)` works on those before."""
    step = axis("step", count(steps))
    ahead = {var: axis(f"{var.name}_ahead", var.extent) for var in steps}
    first = [tile.copy(dict.fromkeys(steps, const(0)), const(0)) for tile in tiles]
    later = [tile.copy(ahead, (step + 1) % 2) for tile in tiles]
    # The last step loads its own tiles again, which is cheaper than a mask on every load.
    following = digits(build.minimum(step + 1, step.extent - 1), list(ahead.values())[::-1])
    body: list[Statement] = [following, *(loads for loads, _ in later)]
    body += [digits(step, steps[::-1]), *use(step % 2), *(stores for _, stores in later), BARRIER]
    start = [*(loads for loads, _ in first), *(stores for _, stores in first)]
    return [*start, BARRIER, Loop(step, body)]
