"""What a config implies for one nest: where its copies are made and its results gathered."""

import functools
import math
from collections.abc import Sequence

from adjoint.ir.expr import Expr, Tensor
from schedules.cpu.config import Blocking, Tiling
from schedules.cpu.profile import Profile, lanes_for
from schedules.nests.nest import TIME, Nest
from schedules.nests.operands import Operand

_WORTH_SPLITTING = 30_000  # instructions in one step


class Placement:
    """Depths count block loops. `fresh` tensors are written earlier in the same block."""

    def __init__(
        self, profile: Profile, tiling: Tiling, blocking: Blocking, fresh: frozenset[Tensor]
    ) -> None:
        blocking = blocking.by_steps() if profile.stepped else blocking
        self.profile, self.tiling, self.blocking, self.fresh = profile, tiling, blocking, fresh
        self.blocks = dict(blocking.levels)
        self.extents = {a: min(self.blocks.get(a, n), n) for a, n in profile.extents.items()}
        self.stretches = 1.0
        if tiling.stretch:
            name, length = tiling.stretch
            self.stretches = max(self.extents[name] / length, 1)
            self.extents[name] = min(self.extents[name], length)
        self.lanes = lanes_for(tiling.along_vector(self.extents, 1), profile.lanes)
        counts = dict(tiling.tile)
        self.steps = {
            a: counts.get(a, 1) * (self.lanes if a == tiling.vector else 1) for a in self.extents
        }
        self.loops = [a for a in tiling.order if self._has_loop(a)]
        self.trips = [profile.extents[a] / self.extents[a] for a, _ in blocking.levels]

    @property
    def remainders(self) -> int:
        """The loops that end on a shorter step, each of which repeats the code inside it."""
        tiles = sum(self.extents[a] % self.steps[a] > 0 for a in self.loops)
        return tiles + sum(not count.is_integer() for count in self.trips)

    @functools.cached_property
    def interleaved(self) -> int:
        """How many of the tile's vectors act as one, so that their long chains of steps overlap."""
        profile, vector, packs = self.profile, self.tiling.vector, dict(self.tiling.packs)
        count = self.tiling.along_vector(dict(self.tiling.tile), 1)
        if count not in (2, 4) or vector not in profile.transcendental:
            return 1
        reads = [read for n, read in enumerate(profile.reads) if packs.get(n) != "panel"]
        writes = [
            w for n, w in enumerate(profile.writes) if not (self.resumes(n) and self.is_staged(n))
        ]
        contiguous = all(a.is_contiguous(vector) for a in reads + writes if vector in a.strides)
        return count if contiguous else 1

    def features(self) -> dict[str, float]:
        profile, vector, packs = self.profile, self.tiling.vector, dict(self.tiling.packs)
        return {
            "lane_use": self.lanes / profile.lanes,
            "operations": math.log2(1 + sum(profile.operations.values())),
            "vector_is_reduced": vector in profile.reduced[0],
            "vector_is_innermost": self.loops[-1:] == [vector],
            "contiguous_store": profile.writes[0].is_contiguous(vector),
            "interleaved": self.interleaved,
            "panels": sum(pack == "panel" for pack in packs.values()),
            "copies": sum(pack == "copy" for pack in packs.values()),
            "remainders": self.remainders,
        }

    def _has_loop(self, name: str) -> bool:
        symbolic = not self.profile.axes[name].extent.is_const and self.blocks.get(name) != 1
        return symbolic or self.extents[name] > self.steps[name]

    def copy_depth(self, operand: Operand) -> int:
        """Block by block if no block would repeat another's copy, else once beforehand."""
        names = [name for name, _ in self.blocking.levels]
        if operand.read.tensors & self.fresh:
            return len(names)
        own = {a.name for a in operand.coordinates}
        if self.profile.runs_along_time(self.profile.reads[self.profile.operands.index(operand)]):
            own.remove(TIME)  # all the steps at once, so that squares are turned in registers
        depth = next((n for n, name in enumerate(names) if name not in own), len(names))
        return depth if depth >= self.blocking.parallel else 0

    def dimensions(self, operand: Operand, pack: str) -> list[tuple[Expr, int, bool]]:
        """The dimensions of an operand's copy: (coordinate, step, is the part within a step).

        A coordinate that is not cut into steps has a step of 1.
        """
        if pack == "copy":
            return [(a, 1, False) for a in operand.coordinates]
        order, vector = self.tiling.order, self.tiling.vector
        copied_by_block = [name for name, _ in self.blocking.levels[: self.copy_depth(operand)]]
        ranked = []
        for a, position in operand.coordinates.items():
            names = sorted(self.profile.names(position.vars))
            name = max(names, key=self.extents.__getitem__)
            outer, step = order.index(name), self.steps[name]
            inner = 2 * len(order) if vector in names else len(order) + outer
            aligned = name in copied_by_block or self.blocks.get(name, step) % step == 0
            if a is position and step > 1 and name in self.loops and aligned:
                ranked += [(outer, a, step, False), (inner, a, step, True)]
            else:
                in_tile = vector in names or (a is position and step > 1)
                ranked.append((inner if in_tile else outer, a, 1, False))
        return [dim[1:] for dim in sorted(ranked, key=lambda dim: dim[0])]

    def is_turned(self, write: int) -> bool:
        """Whether a scan stores its rows side by side first, and transposes them afterwards."""
        profile, own = self.profile, self.profile.nest.writes[write]
        scattered = profile.runs_along_time(profile.writes[write]) and self.lanes > 1
        return scattered and not self.resumes(write) and self.fresh.isdisjoint(own.tensors)

    @functools.cached_property
    def step_split(self) -> tuple[str, int] | None:
        """Threads with no blocks of their own may share each one: (axis, length of a part)."""
        profile, cores = self.profile, self.profile.cores
        instructions = (2 + sum(profile.operations.values())) / self.lanes
        large = math.prod(self.extents.values()) * self.stretches * instructions >= _WORTH_SPLITTING
        whole_steps = profile.stepped and not self.blocking.levels[1:]
        whole_blocks = profile.is_frugal and self.blocking.levels and not self.blocking.parallel
        if not (whole_steps or whole_blocks) or cores == 1 or not large:
            return None
        undivided = [
            profile.reduced[n] for n, w in enumerate(profile.nest.writes) if w.cover or whole_blocks
        ]
        for name in (name for name in self.loops if name not in profile.sequential):
            steps = -(-self.extents[name] // self.steps[name])
            owned = not any(name in reduced for reduced in undivided)
            if owned and steps >= 2 * cores and profile.axes[name].extent.is_const:
                return name, -(-steps // cores) * self.steps[name]
        return None

    def _first_reduced_block(self, write: int) -> int:
        names = [name for name, _ in self.blocking.levels]
        return next(
            (n for n, a in enumerate(names) if a in self.profile.reduced[write]), len(names)
        )

    def is_shared(self, write: int) -> bool:
        """Whether several threads add to the same elements, so that each needs its own copy."""
        return self._first_reduced_block(write) < self.blocking.parallel

    def result_depth(self, write: int) -> int:
        return 0 if self.is_shared(write) else self._first_reduced_block(write)

    def resumes(self, write: int) -> bool:
        """Whether the reduction passes through memory instead of finishing in registers."""
        profile = self.profile
        if profile.nest.writes[write].cover or profile.long_sums[write]:
            return True
        indexing = [n for n, a in enumerate(self.loops) if a in profile.indexed[write]]
        outside = self.loops[: max(indexing, default=0)] + [*(self.tiling.stretch or ())][:1]
        across_blocks = self._first_reduced_block(write) < len(self.blocking.levels)
        return across_blocks or any(a in profile.reduced[write] for a in outside)

    def is_staged(self, write: int) -> bool:
        """Whether it resumes in a buffer of its own: private, wider, or contiguous in lanes."""
        profile, vector = self.profile, self.tiling.vector
        strided = vector in profile.indexed[write] and not profile.writes[write].is_contiguous(
            vector
        )
        scatters = profile.nest.writes[write].cover is not None
        return self.is_shared(write) or profile.long_sums[write] or (strided and not scatters)


def fresh_tensors(nests: Sequence[Nest], n: int) -> frozenset[Tensor]:
    """What nest `n` may find already written in its block. In a scan, later nests count too."""
    if not any(a.name == TIME for a in nests[n].axes):
        return frozenset(tensor for nest in nests[:n] for tensor in nest.outputs)
    written = frozenset(tensor for nest in nests for tensor in nest.outputs)
    return written.intersection(tensor for nest in nests for tensor in nest.inputs)
