"""Which points of a kernel a thread visits, as expressions in its block, its steps and itself."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, axis, const
from schedules.cuda.emit.statements import counter
from schedules.cuda.geometry import Geometry

Point = Mapping[int, int]
"""{axis: which of the thread's registers along it}."""


class Positions:
    """Each list has a counter for each axis."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        profile, tiling = geometry.profile, geometry.tiling
        self.thread = axis("thread", geometry.block_size)
        self.blocks, self.steps = [], []
        for a, var in enumerate(profile.axes):
            blocks, steps = const(geometry.blocks[a]), const(geometry.steps[a])
            if not profile.fixed[a] and a in profile.looped:
                steps = pieces(var.extent, geometry.spans[a] * geometry.blocks[a])
            elif not profile.fixed[a]:
                blocks = pieces(var.extent, geometry.spans[a])
            self.blocks.append(counter(f"{var.name}_block", blocks))
            self.steps.append(counter(f"{var.name}_step", steps))
        self.turns = self.counters("turn", tiling.depth)
        self.threads = self.counters("thread", tiling.threads)

    def counters(self, role: str, extents: Sequence[int]) -> list[Expr]:
        names = self.geometry.profile.names
        return [counter(f"{name}_{role}", n) for name, n in zip(names, extents, strict=True)]

    def origin(self, a: int) -> Expr:
        """Where the block's tile starts."""
        step = self.steps[a]
        tile = self.blocks[a] * step.extent + step if step.is_axis else self.blocks[a]
        return tile * self.geometry.spans[a]

    def position(self, a: int, register: Expr | int) -> Expr:
        run, tiling = self.geometry.runs[a], self.geometry.tiling
        runs = self.turns[a] * (tiling.registers[a] // run) + register // run
        return self.origin(a) + (runs * tiling.threads[a] + self.threads[a]) * run + register % run

    def inside(self, a: int, register: Expr | int) -> Expr:
        """Whether a point comes before the end of its axis."""
        if not self.geometry.is_ragged(a):
            return TRUE
        return self.position(a, register) < self.geometry.profile.axes[a].extent

    def points(self, axes: Sequence[int]) -> list[Point]:
        ranges = (range(self.geometry.tiling.registers[a]) for a in axes)
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*ranges)]

    def leads(self, kept: Iterable[int]) -> Expr:
        """Whether this is the first of the threads that differ in none of the `kept` axes."""
        others = set(range(len(self.threads))).difference(kept)
        return build.all_of(build.eq(self.threads[a], 0) for a in sorted(others))


def pieces(extent: Expr, size: int) -> Expr:
    """At least one, so that no grid is empty and an empty reduction still writes its identity."""
    return build.maximum((extent + (size - 1)) // size, 1)
