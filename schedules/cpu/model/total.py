"""The hardware model: the time of a config, and the terms that make it up."""

import math
from collections.abc import Sequence

from adjoint.ir.expr import Tensor
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.cpu.model.caches import LINE, MemoryModel
from schedules.cpu.model.constants import FITTED
from schedules.cpu.model.ports import CoreModel
from schedules.cpu.model.scratch import ScratchModel
from schedules.cpu.model.traffic import TrafficModel
from schedules.cpu.placement import Placement, fresh_tensors
from schedules.cpu.profile import Profile
from schedules.fusion.scans.sweep import Sweep
from schedules.machine import Machine

_HERTZ = 3e9
_MARGIN = 0.98  # for padding and small helpers


class HardwareModel:
    def __init__(
        self,
        profiles: Sequence[Profile],
        needed: Sequence[Tensor],
        machine: Machine,
        sweep: Sweep | None,
    ) -> None:
        self._profiles, self._machine = profiles, machine
        self._traffic = TrafficModel(profiles, needed, machine, sweep.rings if sweep else ())
        self._fresh = [fresh_tensors([p.nest for p in profiles], n) for n in range(len(profiles))]
        self._shares = [sweep.share(n) if sweep else 1.0 for n in range(len(profiles))]
        self._scratch = None if sweep else ScratchModel(profiles, needed)
        self._held: dict[tuple[int, Tiling, Blocking], float] = {}
        self._nests: dict[tuple[int, Tiling, Blocking], dict[str, float]] = {}

    def seconds(self, config: CpuConfig) -> float:
        cycles = sum(
            self.nest(n, t, config.blocking)["cycles"] for n, t in enumerate(config.tilings)
        )
        cycles *= self.extravagance(config)
        return (cycles + FITTED.launch * (config.blocking.parallel > 0) + 100) / _HERTZ

    def extravagance(self, config: CpuConfig) -> float:
        """A factor on the time, so that a config keeps to its allowance of memory if it can."""
        if self._scratch is None or self._scratch.allowance == math.inf:
            return 1.0
        keys = [(n, tiling, config.blocking) for n, tiling in enumerate(config.tilings)]
        for n, tiling, blocking in (key for key in keys if key not in self._held):
            placement = Placement(self._profiles[n], tiling, blocking, self._fresh[n])
            self._held[n, tiling, blocking] = self._scratch.held(placement)
        excess = sum(map(self._held.__getitem__, keys)) / (_MARGIN * self._scratch.allowance)
        return 1.0 if excess <= 1 else 0.25 + excess

    def features(self, config: CpuConfig) -> dict[str, float]:
        """Each nest's terms, weighted by its share of the time."""
        nests = [self.nest(n, tiling, config.blocking) for n, tiling in enumerate(config.tilings)]
        total = sum(terms["cycles"] for terms in nests)
        features = {name: sum(t[name] * t["cycles"] for t in nests) / total for name in nests[0]}
        return features | {
            "cycles": math.log2(total),
            "floor": sum(terms["floor"] for terms in nests) / total,
            "nests": len(nests),
            "vector_bytes": self._machine.vector_bytes,
            "cores": self._machine.cores,
        }

    def nest(self, n: int, tiling: Tiling, blocking: Blocking) -> dict[str, float]:
        key = n, tiling, blocking
        if key not in self._nests:
            self._nests[key] = self._terms(
                n, Placement(self._profiles[n], tiling, blocking, self._fresh[n])
            )
        return self._nests[key]

    def _terms(self, n: int, placement: Placement) -> dict[str, float]:
        machine, traffic, profile = self._machine, self._traffic, placement.profile
        core, memory = CoreModel(placement, machine.vector_registers), MemoryModel(placement)
        working_set = traffic.working_set(placement.blocking.levels)

        entry = FITTED.step_entry if profile.stepped else FITTED.block_entry
        compute, near = core.cycles() + entry, 0.0
        l1_bytes, l1_runs = memory.refetched(machine.l1_bytes)
        if working_set > FITTED.l1_usable * machine.l1_bytes:
            near = (l1_bytes + sum(f.bytes for f in memory.whole)) / FITTED.l2_bytes + l1_runs
        near += memory.lost_between_steps(machine.l1_bytes) * (LINE / FITTED.l2_bytes + 1)
        l2_bytes, l2_runs = memory.refetched(machine.l2_bytes)
        refetch = l2_bytes / FITTED.l3_bytes + l2_runs * FITTED.far_run / 2
        far = refetch + traffic.first_touches(n, placement, memory)
        if profile.bands:  # an empty block moves nothing
            whole, used = placement.extents, profile.narrowed(placement.extents)
            busy = min(profile.share(whole) * math.prod(whole[a] / used[a] for a in whole), 1)
            near, far = near * busy, far * busy
        overlapped, in_turn = max(compute, near, far), compute + near * FITTED.l2_exposed + far
        block = overlapped * FITTED.overlap + in_turn * (1 - FITTED.overlap)
        block = block / profile.parts + traffic.false_sharing(placement, memory)

        block, compute, near, far = (n * placement.stretches for n in (block, compute, near, far))

        parallel = placement.trips[: placement.blocking.parallel]
        units = math.prod(map(math.ceil, parallel))
        share = min(math.ceil(units / machine.cores) / math.prod(parallel), 1)
        threaded = dict(placement.blocking.levels[: placement.blocking.parallel])
        if any(threaded.keys() & (band.searched or band.slopes) for band in profile.bands):
            share = min(share * (1 + FITTED.unevenness * machine.cores / units), 1)
        (copies, launches), results = traffic.copies(placement), traffic.results(placement)
        if placement.step_split:
            uneven = any(placement.step_split[0] in band.slopes for band in profile.bands)
            share, launches = (
                (0.9 if uneven else 1 / machine.cores),
                launches + round(math.prod(placement.trips)),
            )
        code = core.instructions * FITTED.remainder_code**placement.remainders
        cycles = (block * math.prod(placement.trips) + copies) * share + results
        cycles = cycles * (1 + code / FITTED.doubling_code) + launches * FITTED.launch
        cycles *= self._shares[n]
        return (
            core.features()
            | placement.features()
            | {
                "cycles": cycles,
                "floor": (compute * math.prod(placement.trips) + copies) * share + results,
                "compute_share": compute / block,
                "l2_share": near / block,
                "memory_share": far / block,
                "l2_refetch_share": refetch / block,
                "l1_runs": l1_runs / block,
                "streams": math.log2(sum(memory.streams)),
                "copy_share": copies * share / cycles,
                "result_share": results / cycles,
                "imbalance": share * machine.cores,
                "blocks_per_core": math.log2(1 + units / machine.cores),
                "block_cycles": math.log2(block),
                "working_set": math.log2(1 + working_set / machine.l2_bytes),
            }
        )
