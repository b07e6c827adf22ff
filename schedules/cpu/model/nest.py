"""The cycles of one nest under a config, and the terms that make them up."""

import functools
import math

from schedules.cpu.model.caches import LINE, MemoryModel
from schedules.cpu.model.constants import FITTED
from schedules.cpu.model.ports import CoreModel
from schedules.cpu.model.traffic import TrafficModel
from schedules.cpu.placement import Placement
from schedules.learned import trees_for
from schedules.machine import Machine

_MOST_POINTS_LEARNED = 2e8  # the trees trained on smaller nests, and mislead on large products
_CODE_WORTH_ITS_TIME = 40_000  # instructions whose compiling is as bad as running twice as long


class NestModel:
    """`bound` is quick to find, and rules out most configs. `cycles` also counts the caches.

    It is nest number `n` of its task, and runs in a share `steps` of a scan's steps.
    """

    def __init__(
        self, placement: Placement, machine: Machine, traffic: TrafficModel, n: int, steps: float
    ) -> None:
        self.placement, self._machine, self._traffic = placement, machine, traffic
        self._n, self._steps = n, steps
        self._core = core = CoreModel(placement, machine.vector_registers)
        entry = FITTED.step_entry if placement.profile.stepped else FITTED.block_entry
        self._compute = (core.cycles + entry) * placement.stretches
        self._blocks = math.prod(placement.trips)
        self._units = math.prod(map(math.ceil, placement.trips[: placement.blocking.parallel]))
        self._share = self._busiest_share()
        self._code = core.instructions * FITTED.remainder_code**placement.remainders
        self._growth = (1 + self._code / FITTED.doubling_code) * steps
        self.arithmetic = self._compute * self._blocks * self._share
        self.bound = self.arithmetic / placement.profile.parts * self._growth

    def _busiest_share(self) -> float:
        """Of the work, for the thread that has most."""
        placement, cores = self.placement, self._machine.cores
        bands, parallel = placement.profile.bands, placement.blocking.parallel
        if placement.step_split:
            return 0.9 if any(placement.step_split[0] in b.slopes for b in bands) else 1 / cores
        share = min(math.ceil(self._units / cores) / math.prod(placement.trips[:parallel]), 1)
        threaded = list(placement.blocks)[:parallel]
        if parallel > 1 and not placement.profile.independent.issuperset(threaded):
            apart, team = placement.profile.sharing(placement.blocking)
            groups = math.prod(map(math.ceil, placement.trips[:apart]))
            turns = math.ceil(groups * team / cores) * math.ceil(self._units / groups / team)
            share = min(turns / math.prod(placement.trips[:parallel]), 1)
        if any(name in (band.searched or band.slopes) for band in bands for name in threaded):
            return min(share * (1 + FITTED.unevenness * cores / self._units), 1)
        return share

    @functools.cached_property
    def _helpers(self) -> tuple[float, float, int]:
        """The cycles of copies and of partial results, and the launches that are added."""
        copies, launches = self._traffic.copies(self.placement)
        launches += round(self._blocks) if self.placement.step_split else 0
        return copies * self._share, self._traffic.results(self.placement), launches

    @property
    def floor(self) -> float:
        """The cycles, were all data in L1."""
        return self.arithmetic + sum(self._helpers[:2])

    @functools.cached_property
    def cycles(self) -> float:
        placement, machine, traffic = self.placement, self._machine, self._traffic
        profile, memory = placement.profile, MemoryModel(placement)
        working_set, near = traffic.working_set(placement.blocking.levels), 0.0
        l1_bytes, l1_runs = memory.refetched(machine.l1_bytes)
        if working_set > FITTED.l1_usable * machine.l1_bytes:
            near = (l1_bytes + sum([f.bytes for f in memory.whole])) / FITTED.l2_bytes + l1_runs
        if profile.stepped:
            near += memory.lost_between_steps(machine.l1_bytes) * (LINE / FITTED.l2_bytes + 1)
        l2_bytes, l2_runs = memory.refetched(machine.l2_bytes)
        refetch = l2_bytes / FITTED.l3_bytes + l2_runs * FITTED.far_run / 2
        far = refetch + traffic.first_touches(self._n, placement, memory)
        if profile.bands:  # an empty block moves nothing
            whole, used = placement.extents, profile.narrowed(placement.extents)
            busy = min(profile.share(whole) * math.prod(whole[a] / used[a] for a in whole), 1)
            near, far = near * busy, far * busy
        compute, near, far = self._compute, near * placement.stretches, far * placement.stretches
        overlapped, in_turn = max(compute, near, far), compute + near * FITTED.l2_exposed + far
        block = (overlapped * FITTED.overlap + in_turn * (1 - FITTED.overlap)) / profile.parts
        block += (
            traffic.false_sharing(placement, memory) + self._conflicts(memory)
        ) * placement.stretches
        self._transfers = block, near, far, refetch, l1_runs, working_set, memory
        copies, results, launches = self._helpers
        cycles = (block * self._blocks * self._share + copies + results) * self._growth
        return cycles + launches * FITTED.launch * self._steps

    def _conflicts(self, memory: MemoryModel) -> float:
        """Partial results that lie a multiple of 4 KB apart miss L1 at every update."""
        placement, profile = self.placement, self.placement.profile
        return FITTED.conflict * sum(
            [
                self._core.visits(write.strides)
                for n, write in enumerate(profile.writes)
                if placement.resumes(n) and memory.evicts_itself(len(profile.reads) + n)
            ]
        )

    @functools.cached_property
    def predicted(self) -> float:
        """The cycles as the learned model corrects them. Of equal times, less code wins."""
        profile = self.placement.profile
        is_familiar = profile.sizes.points(profile.nest.axes) <= _MOST_POINTS_LEARNED
        factor = trees_for("cpu").factor(self.features()) if is_familiar else 1.0
        return self.cycles * factor * (1 + self._code / _CODE_WORTH_ITS_TIME)

    def features(self) -> dict[str, float]:
        """Shares of the estimate, and sizes for one core, so that they carry over to other CPUs."""
        cycles, (copies, results, launches) = self.cycles, self._helpers
        block, near, far, refetch, l1_runs, working_set, memory = self._transfers
        cores, largest, written = self._machine.cores, max(memory.whole), memory.whole[-1]
        own = {
            "size": math.log2(cycles),
            "floor": self.floor / cycles,
            "compute_share": self._compute / block,
            "l2_share": near / block,
            "memory_share": far / block,
            "l2_refetch_share": refetch / block,
            "l1_runs": l1_runs / block,
            "streams": sum(memory.streams),
            "copy_share": copies / cycles,
            "result_share": results / cycles,
            "launch_share": launches * FITTED.launch / cycles,
            "imbalance": min(self._share * cores, 2),
            "blocks_per_core": self._units / cores,
            "block_cycles": math.log2(block),
            "working_set": math.log2(1 + working_set / self._machine.l2_bytes),
            "argument_bytes": math.log2(1 + self._traffic.argument_bytes),
            "longest_run": math.log2(largest.bytes / largest.runs),
            "written_run": math.log2(written.bytes / written.runs),
            "written_share": written.bytes / largest.bytes,
            "crowding": largest.crowding,
            "code": math.log2(1 + self._code),
            "growth": self._growth / self._steps,
            "follows": self._n > 0,
        }
        return self._core.features() | self.placement.features() | own
