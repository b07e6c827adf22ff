"""What a config implies for one nest: where its copies are made and its results gathered."""

import functools
import math
import operator
from collections.abc import Container, Sequence

from adjoint.ir.expr import Expr, Tensor
from schedules.cpu.config import Blocking, Tiling
from schedules.cpu.profile import Profile, lanes_for
from schedules.nests.nest import TIME, Nest

_WORTH_SPLITTING = 30_000  # instructions in one step


class Placement:
    """Depths count block loops. `fresh` tensors are written earlier in the same block."""

    def __init__(
        self, profile: Profile, tiling: Tiling, blocking: Blocking, fresh: frozenset[Tensor]
    ) -> None:
        blocking = blocking.by_steps() if profile.stepped else blocking
        self.profile, self.tiling, self.blocking, self.fresh = profile, tiling, blocking, fresh
        self.blocks, self.packs = dict(blocking.levels), dict(tiling.packs)
        self.extents = profile.extents | {a: min(n, profile.extents[a]) for a, n in blocking.levels}
        self.stretches = 1.0
        if tiling.stretch:
            name, length = tiling.stretch
            self.stretches = max(self.extents[name] / length, 1)
            self.extents[name] = min(self.extents[name], length)
        self.lanes = lanes_for(tiling.along_vector(self.extents, 1), profile.lanes)
        self.steps = dict.fromkeys(self.extents, 1) | dict(tiling.tile)
        if tiling.vector:
            self.steps[tiling.vector] *= self.lanes
        extents, steps = self.extents, self.steps
        symbolic = [a for a in profile.symbolic if self.blocks.get(a) != 1]
        self.loops = [a for a in tiling.order if extents[a] > steps[a] or a in symbolic]
        self.trips = [profile.extents[a] / extents[a] for a in self.blocks]
        self._first_reduced_blocks = [self._first_block(axes) for axes in profile.reduced]
        self._resuming = list(map(self._passes_through_memory, range(len(profile.writes))))

    def _first_block(self, axes: Container[str], among: bool = True) -> int:
        """The number of the first block loop over one of `axes`, or else over none of them."""
        for n, name in enumerate(self.blocks):
            if (name in axes) == among:
                return n
        return len(self.blocks)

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
        profile, vector, packs = self.profile, self.tiling.vector, list(self.packs.values())
        along, writes = self.tiling.along_vector, range(len(profile.writes))
        length, step = along(self.extents, 1), along(self.steps, 1)
        resumed = [n for n in writes if profile.nest.writes[n].reducer and self._resuming[n]]
        innermost = self.loops[-1] if self.loops else None
        unpacked = [read for n, read in enumerate(profile.reads) if n not in self.packs]
        return profile.features | {
            "lane_use": length / (-(-length // self.lanes) * profile.lanes),
            "tile_use": length / (-(-length // step) * step),
            "vector_length": math.log2(length),
            "vector_is_reduced": any(vector in reduced for reduced in profile.reduced),
            "vector_is_innermost": innermost == vector,
            "innermost_is_reduced": innermost in profile.reduced[0],
            "inner_stride": math.log2(
                1 + max([0, *[abs(a.strides.get(innermost or "", 0)) for a in unpacked]])
            ),
            "contiguous_store": profile.writes[0].is_contiguous(vector),
            "strided_reads": sum(
                [vector in a.strides and vector not in a.contiguous for a in unpacked]
            ),
            "interleaved": self.interleaved,
            "panels": packs.count("panel"),
            "copies": packs.count("copy"),
            "turned_packs": sum(
                [
                    vector in profile.reads[n].strides.keys() - profile.reads[n].contiguous
                    for n in self.packs
                ]
            ),
            "remainders": self.remainders,
            "loops": len(self.loops),
            "serial_blocks": len(self.blocks) - self.blocking.parallel,
            "resumed": len(resumed),
            "staged": sum(map(self.is_staged, resumed)),
            "shared": sum(map(self.is_shared, resumed)),
            "prefetch": self.tiling.prefetch,
        }

    def copy_depth(self, operand: int) -> int:
        """Block by block if no block would repeat another's copy, else once beforehand."""
        if not self.fresh.isdisjoint(self.profile.operands[operand].read.tensors):
            return len(self.blocks)
        depth = self._first_block(self.profile.copied_along[operand], among=False)
        return depth if depth >= self.blocking.parallel else 0

    def dimensions(self, operand: int) -> list[tuple[Expr, int, bool]]:
        """The dimensions of an operand's copy: (coordinate, step, is the part within a step).

        A coordinate that is not cut into steps has a step of 1.
        """
        coordinates = self.profile.coordinates[operand]
        if self.packs[operand] == "copy":
            return [(a, 1, False) for a, _, _ in coordinates]
        order, vector = self.tiling.order, self.tiling.vector
        copied_by_block = list(self.blocks)[: self.copy_depth(operand)]
        ranked = []
        for a, is_axis, names in coordinates:
            name = names[0] if is_axis else max(names, key=self.extents.__getitem__)
            outer, step = order.index(name), self.steps[name]
            inner = 2 * len(order) if vector in names else len(order) + outer
            aligned = name in copied_by_block or self.blocks.get(name, step) % step == 0
            if is_axis and step > 1 and name in self.loops and aligned:
                ranked += [(outer, a, step, False), (inner, a, step, True)]
            else:
                in_tile = vector in names or (is_axis and step > 1)
                ranked.append((inner if in_tile else outer, a, 1, False))
        return [dim[1:] for dim in sorted(ranked, key=operator.itemgetter(0))]

    def is_turned(self, write: int) -> bool:
        """Whether a scan stores its rows side by side first, and transposes them afterwards."""
        profile, own = self.profile, self.profile.nest.writes[write]
        scattered = profile.runs_along_time(profile.writes[write]) and self.lanes > 1
        return scattered and not self.resumes(write) and self.fresh.isdisjoint(own.tensors)

    @functools.cached_property
    def step_split(self) -> tuple[str, int] | None:
        """Threads with no blocks of their own may share each one: (axis, length of a part)."""
        profile, cores = self.profile, self.profile.cores
        if not profile.stepped and not profile.is_frugal:
            return None
        instructions = (2 + profile.instructions) / self.lanes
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

    def is_shared(self, write: int) -> bool:
        """Whether several threads add to the same elements, so that each needs its own copy."""
        return self._first_reduced_blocks[write] < self.blocking.parallel

    def result_depth(self, write: int) -> int:
        return 0 if self.is_shared(write) else self._first_reduced_blocks[write]

    def resumes(self, write: int) -> bool:
        """Whether the reduction passes through memory instead of finishing in registers."""
        return self._resuming[write]

    def _passes_through_memory(self, write: int) -> bool:
        profile = self.profile
        if profile.nest.writes[write].cover or profile.long_sums[write]:
            return True
        indexing = [n for n, a in enumerate(self.loops) if a in profile.indexed[write]]
        outside = self.loops[: max(indexing, default=0)] + [*(self.tiling.stretch or ())][:1]
        across_blocks = self._first_reduced_blocks[write] < len(self.blocking.levels)
        return across_blocks or not profile.reduced[write].isdisjoint(outside)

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
