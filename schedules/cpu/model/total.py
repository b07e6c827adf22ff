"""The hardware model: the time of a config, and the terms that make it up."""

import math
from collections import defaultdict
from collections.abc import Sequence

from adjoint.ir.expr import Tensor
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.cpu.model.constants import FITTED
from schedules.cpu.model.nest import NestModel
from schedules.cpu.model.scratch import ScratchModel
from schedules.cpu.model.traffic import TrafficModel
from schedules.cpu.placement import Placement, fresh_tensors
from schedules.cpu.profile import Profile
from schedules.fusion.scans.sweep import Sweep
from schedules.learned import Term, trees_for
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
        self._fixed_factor = trees_for("cpu").factor({})
        self._held: dict[NestModel, float] = {}
        self._nests: dict[tuple[int, Tiling, Blocking], NestModel] = {}

    def nest(self, n: int, tiling: Tiling, blocking: Blocking) -> NestModel:
        if (known := self._nests.get(key := (n, tiling, blocking))) is None:
            placement = Placement(self._profiles[n], tiling, blocking, self._fresh[n])
            known = NestModel(placement, self._machine, self._traffic, n, self._shares[n])
            self._nests[key] = known
        return known

    def _nests_of(self, config: CpuConfig) -> list[NestModel]:
        return [self.nest(n, tiling, config.blocking) for n, tiling in enumerate(config.tilings)]

    def seconds(self, config: CpuConfig) -> float:
        cycles = sum([nest.cycles for nest in self._nests_of(config)]) * self.extravagance(config)
        return (cycles + _fixed(config)) / _HERTZ

    def predicted(self, config: CpuConfig) -> float:
        cycles = sum([nest.predicted for nest in self._nests_of(config)]) * self.extravagance(
            config
        )
        return (cycles + _fixed(config) * self._fixed_factor) / _HERTZ

    def terms(self, config: CpuConfig) -> list[Term]:
        nests = [Term(nest.cycles / _HERTZ, nest.features()) for nest in self._nests_of(config)]
        return [*nests, Term(_fixed(config) / _HERTZ, {})]

    def may_beat(self, config: CpuConfig, seconds: float) -> bool:
        return sum([nest.bound for nest in self._nests_of(config)]) < seconds * _HERTZ

    def extravagance(self, config: CpuConfig) -> float:
        """A factor on the time, so that a config keeps to its allowance of memory if it can."""
        if self._scratch is None or self._scratch.allowance == math.inf:
            return 1.0
        for nest in (nests := self._nests_of(config)):
            if nest not in self._held:
                self._held[nest] = self._scratch.held(nest.placement)
        excess = sum(map(self._held.__getitem__, nests)) / (_MARGIN * self._scratch.allowance)
        return 1.0 if excess <= 1 else 0.25 + excess

    def features(self, config: CpuConfig) -> dict[str, float]:
        """Each nest's terms, weighted by its share of the time."""
        nests, features = self._nests_of(config), defaultdict[str, float](float)
        total = sum(nest.cycles for nest in nests)
        for nest in nests:
            for name, value in nest.features().items():
                features[name] += value * nest.cycles / total
        return features | {
            "cycles": math.log2(total),
            "nests": len(nests),
        }


def _fixed(config: CpuConfig) -> float:
    return FITTED.launch * (config.blocking.parallel > 0) + 100
