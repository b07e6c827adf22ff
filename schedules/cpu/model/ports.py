"""The cycles that one core's ports need for a block of a nest, were all data in L1."""

import math
from collections.abc import Container
from dataclasses import dataclass

from adjoint.ir.reducers import RANKINGS
from schedules.cpu.emit.emitter import LONGEST_SHUFFLED_STRIDE, SHORTEST_TRANSPOSED_RUN
from schedules.cpu.lowering.tiles import LONGEST_CHAIN
from schedules.cpu.model.constants import FITTED
from schedules.cpu.placement import Placement
from schedules.cpu.profile import Masking
from schedules.nests.access import Access


@dataclass(slots=True)
class Ports:
    """Instructions by the unit that runs them."""

    arithmetic: float = 0.0
    loads: float = 0.0
    stores: float = 0.0
    waiting: float = 0.0  # cycles
    awkward: float = 0.0  # of the arithmetic, what only moves lanes
    masked: float = 0.0  # accesses

    def add(self, times: float, arithmetic: float = 0, loads: float = 0, stores: float = 0) -> None:
        self.arithmetic += times * arithmetic
        self.loads += times * loads
        self.stores += times * stores

    def cycles(self) -> float:
        bound = max(self.arithmetic / 2, self.loads / 2, self.stores)
        issue = (self.arithmetic + self.loads + self.stores) / FITTED.issue_width
        return max(bound, issue) + FITTED.load * self.loads + self.waiting


class CoreModel:
    def __init__(self, placement: Placement, registers: int) -> None:
        self._placement, self._profile = placement, placement.profile
        self._vector, self._lanes = placement.tiling.vector, placement.lanes
        self._loops, self._along_vector = placement.loops, placement.tiling.along_vector
        self.counts, trips = (
            dict.fromkeys(placement.extents, 1),
            dict[str, float](placement.extents),
        )
        for name in (name for name, step in placement.steps.items() if step > 1):
            extent = placement.extents[name]
            unit = self._lanes if name == self._vector else 1
            points = -(-extent // unit)
            self.counts[name] = count = min(placement.steps[name] // unit, points)
            # A smaller tile for the remainder takes more than its share of the time.
            trips[name] = points // count + (points % count / count) ** FITTED.remainder_power
        self._runs = [1.0]
        for name in self._loops:
            self._runs.append(self._runs[-1] * trips[name])
        self._searches = self._skip_masked_tiles() if self._profile.bands else 0.0
        self._unrolled = [(name, count) for name, count in self.counts.items() if count > 1]
        self.ports = [Ports() for _ in self._runs]
        self.points = math.prod(self.counts.values())

        # One long chain at a time leaves the ports waiting.
        overlap = {2: FITTED.two_chains, 4: FITTED.four_chains}.get(placement.interleaved, 1)
        for axes, cost in self._profile.operations.items():
            self._at(axes).add(self._instances(axes), cost * overlap)
        self._add_masks()
        self.registers = self._add_reads()
        self.accumulators, self.latency = self._add_writes()
        self.registers += self.accumulators
        self.spilled = max(self.registers - registers, 0)
        steps = self.points / max(self.accumulators, 1)
        self.ports[-1].add(self.spilled * max(steps, 1), 0.5, 2, 2)
        self.instructions = sum(p.arithmetic + p.loads + p.stores for p in self.ports)
        self._available = registers
        self.innermost_trips = trips[self._loops[-1]] if self._loops else 1.0
        self.cycles = self._cycles()

    def _skip_masked_tiles(self) -> float:
        """Leaves the runs that a mask allows, and gives the cycles spent in finding them."""
        placement, profile, cycles = self._placement, self._profile, 0.0
        box, share, writes = dict(placement.extents), 1.0, range(len(profile.writes))
        for depth, name in enumerate(self._loops, 1):
            rows, box[name] = dict(box), min(placement.steps[name], box[name])
            later = self._loops[depth - 1 :]
            waiting = (n for n in writes if profile.indexed[n].intersection(later))
            skips = profile.masking is Masking.PATCHY or all(map(placement.resumes, waiting))
            for band in (band for band in profile.bands if name in band.slopes and skips):
                if name in band.searched:
                    clear = band.slopes.keys() - band.searched <= set(self._loops[:depth])
                    each = FITTED.mask_test * band.on_edges(rows) if clear else FITTED.bounds / 2
                    cycles += each * self._runs[depth] * share
                else:
                    read = math.prod(rows[a] for a in band.searched)
                    cycles += self._runs[depth - 1] * share * (FITTED.bounds + read)
            share = profile.share(box) if skips else share
            self._runs[depth] *= share
        self._on_edges = max(band.on_edges(box) for band in profile.bands)
        return cycles

    def _cycles(self) -> float:
        times = [ports.cycles() for ports in self.ports]
        # One spilled accumulator tends to drag others with it.
        times[-1] = max(times[-1], self.latency) * (1 + FITTED.spill * min(self.spilled, 3))
        times[-1] += FITTED.loop_turn
        entry = FITTED.loop_entry + (FITTED.misprediction if self.innermost_trips > 32 else 0)
        entries = self._runs[-2] if self._loops else 1
        overhead = entry * entries + self._searches
        return sum(t * n for t, n in zip(times, self._runs, strict=True)) + overhead

    def features(self) -> dict[str, float]:
        inner = self.ports[-1]
        busy = max(inner.arithmetic + inner.loads + inner.stores, 1)
        return {
            "registers": self.registers / self._available,
            "accumulators": self.accumulators,
            "latency_share": self.latency / (inner.cycles() + FITTED.loop_turn),
            "inner_share": inner.cycles() * self._runs[-1] / self.cycles,
            "inner_loads": inner.loads / busy,
            "inner_stores": inner.stores / busy,
            "inner_size": math.log2(busy),
            "inner_trips": math.log2(self.innermost_trips),
            "tile_points": self.points,
            "inner_arithmetic": inner.arithmetic / (inner.cycles() + FITTED.loop_turn),
            "spilled": self.spilled,
            "awkward_share": sum(
                [p.awkward * n for p, n in zip(self.ports, self._runs, strict=True)]
            )
            / self.cycles,
            "masked_share": sum([p.masked * n for p, n in zip(self.ports, self._runs, strict=True)])
            / self.cycles,
            "entry_share": (self._runs[-2] if self._loops else 1) / self.cycles,
            "tile_vectors": self._along_vector(self.counts, 0),
        }

    def visits(self, axes: Container[str]) -> float:
        """How often a block loads or stores a value that changes along these axes."""
        return self._runs[self._depth(axes)] * self._instances(axes)

    def _depth(self, axes: Container[str]) -> int:
        depth = len(self._loops)
        while depth and self._loops[depth - 1] not in axes:
            depth -= 1
        return depth

    def _at(self, axes: Container[str]) -> Ports:
        return self.ports[self._depth(axes)]

    def _instances(self, axes: Container[str]) -> int:
        return math.prod([count for name, count in self._unrolled if name in axes])

    def _add_masks(self) -> None:
        conditions, self._guarded = (
            self._profile.unmasked(self._placement.tiling)[0],
            frozenset[str](),
        )
        if not conditions and not self._profile.bands:
            return
        tiled = self._profile.tiled_axes(self._placement.tiling)
        banded = {a for b in self._profile.bands if b.width < b.length for a in b.slopes}
        if banded & tiled:
            self.ports[-1].add(self._on_edges * self.points * len(self._profile.writes), 3)
        conditions = [c for c in conditions if not (c in self._profile.masks and banded)]
        kept = [self._profile.condition_axes[condition] for condition in conditions]
        changing = {self._vector, *self._loops, *self._placement.blocks}
        selects = [axes for axes in kept if axes & tiled and axes & changing]
        for condition, axes in zip(conditions, kept, strict=True):
            if axes not in selects:  # what a loop bound or a constant rules out is never run
                for depth in range(max(self._depth(axes), 1), len(self._runs)):
                    self._runs[depth] *= self._profile.densities.get(condition, 1)
        self._guarded = frozenset().union(*(axes for axes in kept if not axes & tiled))
        for axes in kept:
            self._at(axes).add(self._instances(axes), 2)
        if selects:
            self.ports[-1].add(self.points * len(self._profile.writes), 2)

    def _add_reads(self) -> float:
        """Adds the operands' loads, and returns the registers that they and temporaries need."""
        packs = self._placement.packs
        reduced = self._profile.reduced[0]
        spatial = [a for a, _ in self._unrolled if a not in reduced]
        streamed = max(spatial, key=self.counts.__getitem__, default=None)
        operations = self._profile.instructions
        registers = 0.0 if operations <= 1 else min(1 + operations / 6, 5)
        for n, read in enumerate(self._profile.reads):
            distinct, instances = self._distinct(read), self._instances(read.strides)
            ports = self._at(read.strides)
            if packs.get(n) == "panel" and abs(self._step_in_window(n)) == 1:
                ports.add(distinct, loads=1)
            else:
                self._add_access(ports, read, distinct, False, padded=n in packs)
            if n not in packs and self._profile.operands[n].is_widened:
                ports.add(distinct, FITTED.widening)
            held = streamed not in read.strides or distinct < instances
            live = instances / self._instances(reduced.intersection(read.strides))
            registers += distinct < instances and self._vector in read.strides
            if ports is self.ports[-1]:
                registers += live if held else 1
            elif operations > 1:  # hoisted out of the innermost loop, and live throughout it
                registers += live
            else:  # a lone multiply-add takes such values from the stack at no cost
                registers += min(live, 4) if held else 1
        return registers

    def _step_in_window(self, operand: int) -> int:
        return self._along_vector(self._profile.window_steps[operand], 1)

    def _distinct(self, access: Access) -> int:
        """Loads in a tile, given that h + r takes the same value at several points."""
        spans: dict[int, int] = {}
        for name, count in self._unrolled:
            if name in access.strides:
                key = abs(access.strides[name]) * (self._lanes if name == self._vector else 1)
                spans[key] = spans.get(key, 1) + count - 1
        return math.prod(spans.values())

    def _add_access(
        self, ports: Ports, access: Access, times: float, store: bool, padded: bool
    ) -> None:
        lanes, vector = self._lanes, self._vector
        stride = abs(self._along_vector(access.strides, 0)) if lanes > 1 else 0
        masked = frozenset() if padded else access.masked - self._guarded
        run = max([1, *map(self.counts.__getitem__, access.contiguous)])
        length = self._along_vector(self._placement.extents, 1)
        tail = 1 / -(-length // lanes) if stride and length % lanes else 0.0
        shuffles, moves = 0.0, 1.0
        if vector in access.irregular and lanes > 1:
            shuffles, moves = 2.0 * lanes, 1.5 * lanes
        elif stride == 1:
            moves += tail + (FITTED.unaligned_load if not store else 0.0)
        elif 1 < stride <= LONGEST_SHUFFLED_STRIDE and (not store or run == stride):
            shuffles, moves = 2.0 + tail * lanes, (1.0 if store else stride) + tail * lanes
        elif (
            stride
            and run >= SHORTEST_TRANSPOSED_RUN
            and (vector not in masked if store else not masked)
        ):
            moves = lanes / min(run, lanes) * min(run, lanes).bit_count()
            shuffles = 1.3 * math.log2(lanes) * math.sqrt(lanes / min(run, lanes))
        elif stride:
            shuffles = moves = float(lanes)
        if masked:
            shuffles += (3 if stride <= 1 else lanes / 2) if vector in masked else 2
        ports.awkward += times * shuffles
        ports.masked += times * (1 if masked else tail)
        ports.add(times, shuffles, 0 if store else moves, moves if store else 0)

    def _insertions(self, terms: float, k: int) -> float:
        """The cycles that one vector of lists spends on them. Term n enters a list k times in n."""
        often = k * self._lanes
        count = min(terms, often) + often * math.log(max(terms / often, 1))
        return count * (FITTED.misprediction + FITTED.insertion * k)

    def _add_writes(self) -> tuple[int, float]:
        """Adds the stores, and returns the accumulators and the cycles of their serial chain."""
        profile, placement = self._profile, self._placement
        accumulators, latency = 0, 0.0
        for n, (write, access) in enumerate(zip(profile.nest.writes, profile.writes, strict=True)):
            indexed, width = profile.indexed[n], len(write.tensors)
            ports, results = self._at(indexed), self._instances(indexed)
            resumes = write.reducer is not None and placement.resumes(n)
            if placement.is_turned(n):
                ports.add(results * width, stores=1)
            elif resumes and placement.is_staged(n) and not write.cover:
                halves, widening = (2, 4) if profile.long_sums[n] else (1, 0)
                ports.add(results * width * halves, widening, 1, 1)
            else:
                self._add_access(ports, access, results * width, True, padded=False)
                ports.add(results * width * resumes, loads=1.3)
            if write.reducer is None:
                continue
            slots = self._instances(indexed.union(filter(None, [self._vector])))
            across = self._lanes > 1 and self._vector not in indexed
            folding = (2 * math.log2(self._lanes) + 2 + slots / results) * width**2 if across else 0
            ports.add(results, folding + 0.5)
            if profile.long_sums[n]:
                self.ports[-1].add(results / LONGEST_CHAIN, folding + 4, 2, 2)
            if write.reducer.kind in RANKINGS:
                terms = self._runs[-1] / self._runs[self._depth(indexed)] * self.points / slots
                ports.waiting += slots * self._insertions(terms, width // 2)
                accumulators += slots * (1 if slots == self.points else width)
            elif ports is not self.ports[-1]:
                accumulators += slots * width
                # Nothing overlaps with fetching the tile's partial results.
                ports.waiting += resumes * (FITTED.resuming + results)
                chain = FITTED.latency * (1.5 if width > 1 else 1) * self.points / slots
                # The next short reduction starts while this one still runs.
                terms = self._runs[-1] / self._runs[self._depth(indexed)] * self.points / slots
                latency = max(latency, chain * min(1, terms / 24))
            else:
                accumulators = max(accumulators, slots * width if slots < self.points else 0)
                terms = self.points / slots
                latency = max(latency, FITTED.latency * terms * min(1, terms / 20))
        return accumulators, latency
