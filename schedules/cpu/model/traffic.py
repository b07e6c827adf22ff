"""The cycles that a task spends on data beyond L2, on copies, and on partial results."""

import math
from collections.abc import Sequence

from adjoint.ir.expr import Tensor
from schedules.cpu.config import Blocking
from schedules.cpu.lowering.plain import WORTH_THREADS
from schedules.cpu.model.caches import MemoryModel, footprint
from schedules.cpu.model.constants import FITTED
from schedules.cpu.placement import Placement
from schedules.cpu.profile import Profile
from schedules.machine import Machine
from schedules.nests.nest import TIME
from schedules.nests.timing import Ring

_TYPICAL_L3 = 24 * 2**20
_FOLLOWED_STREAMS = 6

Levels = tuple[tuple[str, int], ...]


class TrafficModel:
    def __init__(
        self,
        profiles: Sequence[Profile],
        needed: Sequence[Tensor],
        machine: Machine,
        rings: Sequence[Ring],
    ) -> None:
        self._rings = dict(rings)
        self._profiles, self._machine = profiles, machine
        written = {tensor for profile in profiles for tensor in profile.nest.outputs}
        self._scratch = written.difference(needed)
        arguments = {t for p in profiles for t in p.nest.inputs + p.nest.outputs} - self._scratch
        self.argument_bytes = sum(map(profiles[0].sizes.bytes, arguments))
        cached = self.argument_bytes < _TYPICAL_L3
        self._bandwidth = FITTED.l3_bytes if cached else FITTED.memory_bytes
        self._warm = [
            self._scratch | {a.tensor for p in profiles[:n] for a in p.reads + p.writes}
            for n in range(len(profiles))
        ]
        self._working_sets: dict[Levels, float] = {}

    def working_set(self, levels: Levels) -> float:
        """The bytes that all the nests touch inside these block loops."""
        if levels not in self._working_sets:
            largest: dict[Tensor, float] = {}
            for profile in self._profiles:
                ranges = _ranges(profile, levels)
                for access in profile.reads + profile.writes:
                    rows = self._rings.get(access.tensor)
                    size = footprint(access, ranges | {TIME: rows} if rows else ranges).bytes
                    largest[access.tensor] = max(largest.get(access.tensor, 0), size)
            self._working_sets[levels] = sum(largest.values())
        return self._working_sets[levels]

    def _resident(self, blocking: Blocking) -> Levels:
        """The fewest block loops inside which everything fits in L2, else all of them."""
        for n in range(len(blocking.levels)):
            if self.working_set(blocking.levels[:n]) < FITTED.l2_usable * self._machine.l2_bytes:
                return blocking.levels[:n]
        return blocking.levels

    def first_touches(self, n: int, placement: Placement, memory: MemoryModel) -> float:
        """The cycles in which one block of nest `n` fetches what is not already in L2."""
        profile, resident = placement.profile, self._resident(placement.blocking)
        # What overflows L2 comes back from L3, and from memory once it is many times larger.
        fullness = self.working_set(resident) / self._machine.l2_bytes
        evicted = 0.5 * min(max(fullness - 0.7, 0), 1) + 0.5 * min(fullness / 32, 1)
        ranges = _ranges(profile, resident)
        block_points = math.prod(profile.narrowed(placement.extents).values())
        inner_blocks, warm = math.prod(ranges.values()) / block_points, set(self._warm[n])
        packs, largest = placement.packs, max(memory.whole).bytes
        size = runs = streams = 0.0
        for k, (access, block) in enumerate(zip(memory.accesses, memory.whole, strict=True)):
            copied = k in packs and placement.copy_depth(k) > 0
            repeated = not resident or resident[-1][0] not in profile.moving(access)
            cold = not (copied or repeated or access.tensor in warm)
            warm.add(access.tensor)
            touched = footprint(access, ranges, memory.dense[k])
            missed = (1.0 if cold else evicted) / inner_blocks
            size += (
                missed * touched.bytes * (FITTED.write_allocate if k >= len(profile.reads) else 1)
            )
            runs += missed * touched.runs
            streams += memory.streams[k] * (block.bytes > 0.2 * largest) * (1 if cold else 0.3)
        crowding = 1 + min(FITTED.stream_crowding * max(streams - _FOLLOWED_STREAMS, 0), 1.5)
        return size * crowding / self._bandwidth + runs * FITTED.far_run

    def false_sharing(self, placement: Placement, memory: MemoryModel) -> float:
        """The cycles a block loses where threads write to alternating pieces of a tensor."""
        if not placement.blocking.parallel:
            return 0.0
        profile, name, cycles = placement.profile, placement.blocking.levels[0][0], 0.0
        for write, block in zip(profile.writes, memory.whole[len(profile.reads) :], strict=True):
            if name in write.strides and write.tensor not in self._scratch:
                piece = 4 * abs(write.strides[name]) * profile.extents[name] / self._machine.cores
                cycles += FITTED.shared_line * block.bytes / max(piece, 32) * (piece < 1024)
        return cycles

    def copies(self, placement: Placement) -> tuple[float, int]:
        """The cycles of all packing and checking, and the parallel launches that it adds."""
        profile, cycles, launches = placement.profile, 0.0, 0
        for k in placement.packs:
            operand, read = profile.operands[k], profile.reads[k]
            elements = profile.used_elements(operand)
            depth = placement.copy_depth(k)
            ranges = _ranges(profile, placement.blocking.levels[:depth])
            source, times = footprint(read, ranges), math.prod(placement.trips[:depth])
            per_element = 0.6
            for a, step, within in placement.dimensions(k)[-1:]:
                straight = a is next(reversed(operand.coordinates))
                row = step if within else ranges.get(a.name) or max(profile.sizes.of(a.extent), 1)
                filled = row / (math.ceil(row / profile.lanes) * profile.lanes)
                moving = FITTED.copy_straight / profile.lanes if straight else FITTED.copy_turned
                per_element = moving / filled + 2 / row
            alone = profile.cores if placement.step_split and depth > 0 else 0  # on one thread
            cycles += elements * per_element * (1 + alone) + FITTED.block_entry * times
            if read.tensor not in placement.fresh:
                fetching = source.bytes / self._bandwidth + source.runs * FITTED.far_run
                cycles += FITTED.copy_exposed * times * fetching
            size = elements * read.itemsize
            if profile.runs_along_time(read):
                cycles += self._there_and_back(size, times)
            elif size / times > self._machine.l2_bytes / 2:
                cycles += size / self._bandwidth
            launches += depth == 0 and elements >= WORTH_THREADS
        for write in (w for n, w in enumerate(profile.writes) if placement.is_turned(n)):
            elements = math.prod(profile.extents[name] for name in write.strides)
            cycles += FITTED.copy_turned * elements
            cycles += self._there_and_back(
                elements * write.itemsize, math.prod(placement.trips[:-1])
            )
        checked = profile.unmasked(placement.tiling)[1]
        cycles += FITTED.finite_check * sum(map(profile.used_elements, checked))
        return cycles, launches

    def _there_and_back(self, size: float, blocks: float) -> float:
        """The cycles to write and read scratch that holds all the steps of a block."""
        machine = self._machine
        levels = [
            (machine.l1_bytes, FITTED.l2_bytes),
            (machine.l2_bytes / 4, FITTED.l3_bytes),
            (machine.l2_bytes * 2, FITTED.memory_bytes),
        ]
        return sum(2 * size / rate * min(size / blocks / limit, 1) for limit, rate in levels)

    def results(self, placement: Placement) -> float:
        """The cycles of filling and collecting results that pass through memory."""
        profile, cycles = placement.profile, 0.0
        for n, write in enumerate(profile.nest.writes):
            if write.reducer and placement.resumes(n):
                elements = sum(map(profile.sizes.elements, write.tensors))
                each = FITTED.result_staged if placement.is_staged(n) else FITTED.result_in_place
                if placement.is_shared(n):
                    copies = profile.sharing(placement.blocking)[1] / self._machine.cores
                    cycles += FITTED.result_shared * elements * copies + 300
                else:
                    cycles += each * elements / self._machine.cores
                if profile.is_frugal and placement.is_staged(n) and not placement.is_shared(n):
                    # Every block walks down its columns of the transposed copy.
                    ranges = _ranges(profile, placement.blocking.levels)
                    touched = math.prod(ranges[a] for a in profile.indexed[n] if a in ranges)
                    cycles += FITTED.result_in_place * touched * math.prod(placement.trips) * 4
        return cycles


def _ranges(profile: Profile, levels: Levels) -> dict[str, int]:
    return profile.narrowed(profile.extents | {a: min(n, profile.extents[a]) for a, n in levels})
