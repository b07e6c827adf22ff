"""What follows from a tiling, in plain numbers. The hardware model and the lowering share it."""

import itertools
import math
from typing import NamedTuple

from adjoint.ir.expr import numpy_dtype
from schedules.cuda.boxes import Box, box_of
from schedules.cuda.config import AS_STORED, Tiling
from schedules.cuda.gpu import MOST_BLOCKS, WARP, ceil_div, round_up
from schedules.cuda.profile import Output, Part, Profile, product
from schedules.cuda.tile_access import TileAccess
from schedules.nests.extremes import meets_positions_in_order
from schedules.task import ConfigError

MOST_POINTS = 1024
"""Unrolled in one thread."""
MOST_COPIES = 48
"""Unrolled in one thread, to fill one shared tile."""

_LONGEST_BODY = 6000
_MOST_RESIDENT = 32
_EXCHANGED_VALUES = 1024  # at once through shared memory


class Exchange(NamedTuple):
    """How the threads that hold parts of one result combine them."""

    shuffled: tuple[tuple[int, int], ...]  # (axis, neighbouring threads joined within a warp)
    ways: int  # parts that are left after that, and meet in shared memory
    others: int  # groups of threads that hold other results
    slots: int  # results of each thread that fit there at once


class Geometry:
    """Raises ConfigError for a tiling that the kernel or the GPU does not allow."""

    def __init__(self, profile: Profile, tiling: Tiling) -> None:
        self.profile, self.tiling = profile, tiling
        threads, registers, extents = tiling.threads, tiling.registers, profile.extents
        self.block_size = math.prod(threads)
        self._check_knobs()
        self.spans = [d * t * r for d, t, r in zip(tiling.depth, threads, registers, strict=True)]
        self.blocks = list(map(ceil_div, extents, self.spans))
        self.steps = [1] * len(extents)
        for a in profile.looped:
            self.steps[a] = ceil_div(self.blocks[a], tiling.blocks[a])
            fewest = ceil_div(self.blocks[a], self.steps[a])
            self.blocks[a] = fewest if profile.fixed[a] else tiling.blocks[a]
        if math.prod(self.blocks) > MOST_BLOCKS:
            raise ConfigError(f"a grid has at most {MOST_BLOCKS} blocks")
        self.thread_strides, stride = [0] * len(extents), 1
        for a in tiling.order:
            self.thread_strides[a], stride = stride, stride * threads[a]
        self.levels, self.row_levels = self._levels()
        self.boxes = {
            operand: self._box(operand, inner)
            for operand, inner in zip(profile.operands, tiling.shared, strict=True)
            if inner is not None
        }
        self.buffers = tiling.buffers if self.boxes and len(self.levels) > self.row_levels else 1
        self.runs = [self._run(a) for a in range(len(extents))]
        self.exchanges = {o: self._exchange(o) for o in profile.outputs if o.write.reducer}
        self.shared_bytes = self.buffers * sum(box.bytes for box in self.boxes.values())
        for (_, dtype), size in self.exchange_buffers().items():
            self.shared_bytes += ceil_div(size * numpy_dtype(dtype).itemsize, 32) * 32
        if self.shared_bytes > profile.gpu.block_shared_bytes:
            raise ConfigError(f"{self.shared_bytes} bytes of shared memory are too many")

    def _check_knobs(self) -> None:
        profile, tiling = self.profile, self.tiling
        if sorted(tiling.order) != list(range(len(profile.axes))):
            raise ConfigError("the order must name each axis once")
        if self.block_size > profile.gpu.block_threads:
            raise ConfigError(f"a block has at most {profile.gpu.block_threads} threads")
        threads = tiling.resident * round_up(self.block_size, WARP)
        if tiling.resident > _MOST_RESIDENT or threads > profile.gpu.resident_threads:
            raise ConfigError(f"{tiling.resident} such blocks do not fit one multiprocessor")
        if math.prod(tiling.registers) > MOST_POINTS or tiling.buffers > 2:
            raise ConfigError(f"at most {MOST_POINTS} points are unrolled, from at most 2 buffers")
        unrolled = sum(part.instructions(tiling.registers) for part in profile.parts)
        if unrolled > _LONGEST_BODY and math.prod(tiling.registers) > 1:
            raise ConfigError(f"{unrolled:.0f} unrolled instructions would compile too slowly")
        for a, name in enumerate(profile.names):
            if tiling.blocks[a] > 1 and a not in profile.splittable:
                raise ConfigError(f"blocks cannot share a reduction along {name}")
            if tiling.depth[a] > 1 and a not in profile.contracted:
                raise ConfigError(f"{name} is not contracted, so it has no depth")
            if a in profile.serial and tiling.threads[a] * tiling.registers[a] > 1:
                raise ConfigError(f"one thread must walk {name}, a point at a time")
        for operand, inner in zip(profile.operands, tiling.shared, strict=True):
            if inner not in (None, AS_STORED, *operand.axes):
                raise ConfigError("a shared tile's innermost axis must be one of its own")

    def _levels(self) -> tuple[list[list[int]], int]:
        """The loops of a block, outermost first, and how many of them all the nests share.

        Axes that the same writes reduce make one loop. The more writes, the further in it goes.
        """
        profile = self.profile

        def rank(a: int) -> tuple[bool, int, list[bool]]:
            reducers = [a in output.reduced for output in profile.outputs]
            return a not in profile.rows, sum(reducers), reducers

        walked = [a for a in sorted(profile.looped) if self.steps[a] > 1 or not profile.fixed[a]]
        levels = [list(axes) for _, axes in itertools.groupby(sorted(walked, key=rank), rank)]
        return levels, sum(level[0] in profile.rows for level in levels)

    def _box(self, operand: TileAccess, inner: int) -> Box:
        profile = self.profile
        spans = tuple(span if a in operand.axes else 1 for a, span in enumerate(self.spans))
        whole = tuple(
            a in operand.axes and profile.fixed[a] and span == profile.extents[a]
            for a, span in enumerate(spans)
        )
        box = box_of(operand, spans, whole, inner, self.block_size)
        if math.prod(box.turns) > MOST_COPIES:
            raise ConfigError(f"a thread copies at most {MOST_COPIES} times into a shared tile")
        return box

    def _run(self, a: int) -> int:
        """How many of a thread's points along an axis are neighbours."""
        registers = self.tiling.registers
        if registers[a] == 1 or self.tiling.threads[a] == 1:
            return registers[a]
        if self.profile.outputs[0].is_atomic:
            return 1  # atomics go one element at a time, so neighbours belong in different lanes
        run = 1
        for access in self.profile.accesses:
            if a in access.axes:
                for dim in access.dims:
                    if sum(registers[b] > 1 for b, _ in dim.slopes) > 1 and a in dict(dim.slopes):
                        return registers[a]  # a sliding window reuses what its neighbour loaded
                box = self.boxes.get(access)
                if abs((box.axis_strides if box else access.strides)[a]) == 1:
                    run = max(run, math.gcd(registers[a], access.width if box else access.aligned))
        return run

    def _exchange(self, output: Output) -> Exchange:
        shuffled, parts, ways = [], 1, 1
        for a in output.reduced:
            count, stride = self.tiling.threads[a], self.thread_strides[a]
            in_warp = self.block_size % WARP == 0 and WARP % stride == 0
            lanes = math.gcd(count, WARP // stride) if in_warp else 1
            shuffled.append((a, lanes))
            parts, ways = parts * count, ways * count // lanes
        others = self.block_size // parts
        slots = min(self.slots(output), max(_EXCHANGED_VALUES // (ways * others), 1))
        return Exchange(tuple(shuffled), ways, others, slots)

    def exchange_buffers(self) -> dict[tuple[int, str], int]:
        """{(component of a reducer's state, dtype): elements}. The writes take turns in them."""
        sizes: dict[tuple[int, str], int] = {}
        for output, exchange in self.exchanges.items():
            if exchange.ways > 1:
                for key in enumerate(tensor.dtype for tensor in output.write.tensors):
                    size = exchange.slots * exchange.ways * exchange.others
                    sizes[key] = max(sizes.get(key, 0), size)
        return sizes

    def slots(self, output: Output) -> int:
        return product(self.tiling.registers, output.kept)

    def chunks(self, output: Output) -> int:
        """The blocks that each hold a part of one result."""
        return product(self.blocks, output.reduced)

    def loops(self, part: Part) -> int:
        """How many of the levels a nest runs in."""
        return len(self.levels) if len(part.axes) == len(self.spans) else self.row_levels

    def home(self, part: Part, output: Output) -> int:
        """How many of the levels lie outside a write's accumulators."""
        depth = self.loops(part)
        while depth and self.levels[depth - 1][0] in output.reduced:
            depth -= 1
        return depth

    def is_in_order(self, part: Part, output: Output) -> bool:
        """Whether a write is an argmax or argmin, and each thread meets rising positions."""
        tiling, axes = self.tiling, self.profile.axes
        digits = [(axes[a], self.spans[a], axes[a].hi) for level in self.levels for a in level]
        turns = [(a, self.spans[a] // tiling.depth[a]) for a in part.axes]
        digits += [(axes[a], n, self.spans[a] - n) for a, n in turns if tiling.depth[a] > 1]
        digits += [(axes[a], 1, n - 1) for a, n in turns if tiling.registers[a] > 1]
        alone = len(part.outputs) == 1  # so that the points go in the order of its own axes
        return alone and meets_positions_in_order(part.shortcuts.nest, output.write, digits)

    def is_stored(self, output: Output) -> bool:
        """A value that stays in its thread's registers until its last use needs no memory."""
        walks_columns = len(self.levels) > self.row_levels
        by_rows = set(output.kept) <= set(self.profile.rows)
        return output.needed or not output.passed_on or (walks_columns and not by_rows)

    def is_ragged(self, a: int) -> bool:
        reach = self.blocks[a] * self.steps[a] * self.spans[a]
        return reach != self.profile.axes[a].extent.hi or not self.profile.fixed[a]
