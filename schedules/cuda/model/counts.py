"""Counts what a tiled kernel does: instructions, memory traffic, waits and registers."""

import math
from collections.abc import Sequence

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor
from schedules.cuda.boxes import Box
from schedules.cuda.geometry import Geometry
from schedules.cuda.gpu import WARP, ceil_div, round_up
from schedules.cuda.model.banks import SECTOR, Footprint, footprint
from schedules.cuda.model.constants import FITTED
from schedules.cuda.model.seconds import Costs
from schedules.cuda.profile import Output, Part, product
from schedules.cuda.tile_access import TileAccess

_IN_FLIGHT = 32  # elements that a thread loads before it waits for the first
_BURST = 64  # bytes that device memory moves at once


def costs_of(geometry: Geometry) -> Costs:
    return _Counter(geometry).costs


class _Counter:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._profile, self._tiling = geometry, geometry.profile, geometry.tiling
        self.costs = Costs(math.prod(geometry.blocks), geometry.block_size, geometry.shared_bytes)
        self._warps = self.costs.blocks * ceil_div(geometry.block_size, WARP)
        self._walks_columns = len(geometry.levels) > geometry.row_levels
        self._threaded = [a for a in self._tiling.order if self._tiling.threads[a] > 1]
        self._loaded: set[Expr] = set()
        self._reused: set[Expr] = set()
        self._fetched: dict[Tensor, float] = {}
        self._again = 0.0  # bytes of a row that a later nest fetches once more
        self._kept = 0.0  # registers that outlive a nest
        busiest = max(map(self._count_part, self._profile.parts))
        costs, gpu = self.costs, self._profile.gpu
        costs.asked = self._tiling.resident
        costs.registers = FITTED.base_registers + self._kept + busiest
        costs.instructions += FITTED.prologue + 4 * sum(n > 1 for n in geometry.blocks)
        costs.device_bytes += sum(self._fetched.values())
        at_once = min(costs.resident(gpu) * gpu.multiprocessors / costs.blocks, 1)
        at_once /= self._trips(geometry.row_levels)
        if sum(self._fetched.values()) * at_once > gpu.cache_bytes:
            costs.device_bytes += self._again

    def _trips(self, depth: int) -> int:
        return math.prod(
            product(self._geometry.steps, axes) for axes in self._geometry.levels[:depth]
        )

    def _count_part(self, part: Part) -> float:
        """Adds up one nest, and returns the registers that it needs while it runs."""
        geometry, tiling, costs = self._geometry, self._tiling, self.costs
        tiles = self._trips(geometry.loops(part))
        turns = tiles * product(tiling.depth, part.axes)
        work = part.instructions(tiling.registers)
        points = product(tiling.registers, part.axes)
        live = math.prod(share for axes, share in part.phases.items() if self._skips(axes))
        costs.arithmetic += turns * work * live
        costs.logic += turns * (
            part.instructions(tiling.registers, logic=True) * live + self._masks(part) * points
        )
        # Long bodies miss the instruction cache, and compile slowly.
        body = (work * live + self._masks(part) * points) * (1 + points / 16384)
        costs.instructions += turns * (body + FITTED.loop_turn * (turns > 1))

        registers, loaded = 0.0, 0
        for read in part.reads:
            if read in geometry.boxes:
                registers += self._read_shared(part, geometry.boxes[read], tiles, turns)
            elif not self._is_held(read):
                registers += self._read_global(part, read, tiles, turns)
                loaded += read.elements(tiling.registers)
        if loaded:  # the first loads of a tile go to memory, and later ones mostly to a cache
            rounds = turns * ceil_div(loaded, _IN_FLIGHT)
            costs.waits += (tiles + (rounds - tiles) / 3) * FITTED.memory_latency
        if part is self._profile.parts[0] and geometry.boxes:
            hidden = 3 * body * turns / tiles if geometry.buffers == 2 else 0
            exposed = FITTED.memory_latency + (tiles - 1) * max(FITTED.memory_latency - hidden, 0)
            costs.waits += exposed + turns * FITTED.shared_latency
            costs.waits += tiles * FITTED.barrier_latency * (3 - geometry.buffers)
        return registers + sum(self._write(part, output, turns) for output in part.outputs)

    def _skips(self, axes: Sequence[int]) -> bool:
        """Whether a condition on `axes` is settled in the source, or by one branch for all."""
        threads, registers = self._tiling.threads, self._tiling.registers
        unrolled = all(registers[a] == self._profile.extents[a] for a in axes)
        return product(threads, axes) == 1 and (unrolled or product(registers, axes) == 1)

    def _masks(self, part: Part) -> float:
        """Selects at each point."""
        shortcuts, axes = part.shortcuts, self._profile.axes
        masks = [c for c in build.conjuncts(shortcuts.nest.where) if c not in shortcuts.skipped]
        ragged = (a for o in part.outputs for a in o.reduced if self._geometry.is_ragged(a))
        return float(bool(masks) or any(axes[a] not in shortcuts.skipped for a in ragged))

    def _is_held(self, read: TileAccess) -> bool:
        known = read.expr in self._loaded or read.tensor in self._profile.internal
        if known and (not self._walks_columns or set(read.axes) <= set(self._profile.rows)):
            if read.expr not in self._reused:
                self._reused.add(read.expr)
                self._kept += read.elements(self._tiling.registers) * _words(read)
            return True
        self._again += read.bytes * known
        self._loaded.add(read.expr)
        return False

    def _accesses(
        self,
        access: TileAccess,
        strides: Sequence[int],
        length: int,
        width: int,
        moving: Sequence[int],
    ) -> tuple[float, Footprint]:
        """A thread's instructions for `length` neighbours at a time, and what each one costs."""
        runs = self._geometry.runs
        width = math.gcd(width, *(strides[a] * runs[a] for a in moving))
        while width > 1 and length <= width // 2:
            width //= 2
        skew = access.dims[-1].offset % width if access.dims else 0
        count = access.elements(self._tiling.registers) / length * ceil_div(length + skew, width)
        size = access.itemsize
        lanes = tuple(
            (self._tiling.threads[a], strides[a] * runs[a] * size) for a in self._threaded
        )
        return count, footprint(lanes, width * size)

    def _global_accesses(self, access: TileAccess, width: int) -> tuple[float, Footprint]:
        extents, registers = self._profile.extents, self._tiling.registers
        moving = [a for a in access.axes if registers[a] < extents[a]]
        length = access.contiguous(self._geometry.runs)
        return self._accesses(access, access.strides, length, width, moving)

    def _read_global(self, part: Part, read: TileAccess, tiles: int, turns: int) -> float:
        count, cost = self._global_accesses(read, read.aligned)
        changes = any(self._geometry.steps[a] * self._tiling.depth[a] > 1 for a in read.axes)
        times = turns if changes else 1
        self.costs.instructions += times * (
            count * (FITTED.global_access + self._is_masked(read)) + 3
        )
        self.costs.memory_cycles += times * count * cost.global_cycles
        self._fetch(read, tiles if changes else 1)
        # The compiler loads ahead as far as it has room, and once only what no loop changes.
        elements = read.elements(self._tiling.registers)
        early = elements if turns > times else min(elements, _IN_FLIGHT)
        return max(self._live(part, read, read.strides), early) * _words(read) + 2

    def _read_shared(self, part: Part, box: Box, tiles: int, turns: int) -> float:
        geometry, tiling, costs, read = self._geometry, self._tiling, self.costs, box.access
        side = box.sides[box.strides.index(1)]
        length = min(
            1 + sum(abs(c) * (geometry.runs[a] - 1) for a, c in side.slopes),
            math.prod(geometry.runs[a] for a, _ in side.slopes),
        )
        moving = [a for a in read.axes if tiling.threads[a] * tiling.depth[a] > 1]
        width = math.gcd(read.width, *(stride for stride in box.strides if stride > 1))
        count, cost = self._accesses(read, box.axis_strides, length, width, moving)
        costs.instructions += turns * count
        costs.memory_cycles += turns * count * cost.shared_cycles
        self._fetch(read, tiles)
        held = count_copy(costs, box, tiles, self._is_masked(read))
        return (
            self._live(part, read, box.axis_strides) * 1.25 * _words(read)
            + held * geometry.buffers / 2
        )

    def _live(self, part: Part, read: TileAccess, strides: Sequence[int]) -> int:
        """Elements in use at once: along a reduced axis, only one vector or window of them."""
        counts = list(self._tiling.registers)
        windows = {a for dim in read.dims if len(dim.slopes) > 1 for a, _ in dim.slopes}
        for a in part.outputs[0].reduced:
            if a not in windows:
                counts[a] = min(counts[a], read.width) if abs(strides[a]) == 1 else 1
        # Crossed reductions take a tile in two orders, and ptxas then holds about half of it.
        crossed = len({output.reduced for output in part.outputs if output.reduced}) > 1
        return max(read.elements(counts), crossed * read.elements(self._tiling.registers) // 2)

    def _is_masked(self, access: TileAccess) -> bool:
        return access.may_overrun or any(map(self._geometry.is_ragged, access.axes))

    def _fetch(self, read: TileAccess, tiles: int) -> None:
        """L1 serves a block's repeated reads, and L2 those that blocks have in common."""
        spans = list(map(min, self._geometry.spans, self._profile.extents))
        run = read.contiguous(spans) * read.itemsize
        useful = self.costs.blocks * tiles * read.elements(spans) * read.itemsize
        self.costs.l2_bytes += useful * round_up(run, SECTOR) / run
        waste = 1 + (round_up(run, _BURST) / run - 1) / 8
        if read.tensor not in self._profile.internal:
            distinct = min(read.elements(self._profile.extents) * read.itemsize, read.bytes)
            fetched = (distinct + self._misses(read)) * waste
            self._fetched[read.tensor] = max(self._fetched.get(read.tensor, 0), fetched)

    def _misses(self, access: TileAccess) -> float:
        """Bytes fetched again, as rows that are looked up have left L2 since their last use."""
        if not access.looked_up:
            return 0.0
        extents, spans = self._profile.extents, self._geometry.spans
        across = [a for a in access.axes if a not in access.looked_up]
        share = math.prod(min(spans[a] / extents[a], 1) for a in across)
        missing = max(1 - self._profile.gpu.cache_bytes / max(share * access.bytes, 1), 0)
        return missing * max(product(extents, access.axes) * access.itemsize - access.bytes, 0)

    def _write(self, part: Part, output: Output, turns: int) -> float:
        geometry, costs, access = self._geometry, self.costs, output.access
        slots, components = geometry.slots(output), len(output.write.tensors)
        values, times, chunks, writers = slots * components, turns, 1, self._warps
        registers = values * _words(access)
        if output.write.reducer:
            home, exchange = geometry.home(part, output), geometry.exchanges[output]
            times, chunks = self._trips(home), geometry.chunks(output)
            rounds = sum(lanes.bit_length() - 1 for _, lanes in exchange.shuffled)
            costs.instructions += times * (slots + 2 * values * rounds)
            costs.memory_cycles += times * values * rounds
            costs.waits += times * FITTED.shuffle_latency * rounds
            if exchange.ways > 1:
                share = (
                    1 if output.passed_on else 1 / min(exchange.ways, self._warps / costs.blocks)
                )
                costs.instructions += times * values * (1 + 2 * exchange.ways * share)
                costs.memory_cycles += times * values * (1 + exchange.ways * share)
                meetings = ceil_div(slots, exchange.slots)
                costs.waits += times * (
                    2 * FITTED.barrier_latency * meetings + 6 * values * exchange.ways
                )
            writers = costs.blocks * ceil_div(exchange.others, WARP)
            if home < geometry.row_levels:
                self._kept, registers = self._kept + registers, 0
        if geometry.is_stored(output):
            count, cost = self._global_accesses(access, 1 if output.is_atomic else access.aligned)
            count *= times * components
            costs.instructions += (
                count * (FITTED.global_access + self._is_masked(access)) + 3 * times
            )
            costs.memory_cycles += count * cost.global_cycles * writers / self._warps
            costs.l2_bytes += (
                count * cost.sectors * SECTOR * writers * (1 + bool(output.write.cover))
            )
            size = access.elements(self._profile.extents) * access.itemsize * components
            if output.write.cover:  # it is read as well
                costs.device_bytes += 2 * (min(size, access.bytes) + self._misses(access))
            else:
                costs.device_bytes += size * chunks
            if output.write.cover or chunks > 1:
                moved = access.bytes if output.write.cover else size * (chunks + 1)
                costs.add_pass(moved, self._profile.gpu)
        return registers if output.write.reducer else registers / 2


def count_copy(costs: Costs, box: Box, tiles: int, masked: bool) -> float:
    """Adds the filling of a shared tile, and returns the registers in which it travels."""
    access, copies = box.access, math.prod(box.turns)
    source, target = [], []
    for side, stride, threads in zip(box.sides, box.strides, box.threads, strict=True):
        step = access.itemsize * (box.width if side is box.sides[-1] else 1)
        if side.dim is not None:
            along = math.prod(dim.extent for dim in access.dims[side.dim + 1 :])
        else:
            along = sum(access.strides[a] for a, _ in side.slopes)
        source.append((threads, along * step))
        target.append((threads, stride * step))
    stored = box.width if box.strides[-1] == 1 else 1
    stores = box.width // stored
    loading = footprint(tuple(source[::-1]), box.width * access.itemsize).global_cycles
    storing = footprint(tuple(target[::-1]), stored * access.itemsize).shared_cycles
    costs.instructions += tiles * (copies * (1.3 + stores + masked * (1 + box.width / 2)) + 6)
    costs.memory_cycles += tiles * copies * (loading + stores * storing)
    return copies * (box.width * access.itemsize / 4 + 0.5) + 6


def _words(access: TileAccess) -> int:
    return ceil_div(access.itemsize, 4)
