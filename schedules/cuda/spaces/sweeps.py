"""The ways to run a scan on a GPU, and what each one costs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from adjoint.ir.expr import Tensor
from schedules.code.statements import Statement
from schedules.cuda.config import Stepping
from schedules.cuda.gpu import MOST_BLOCKS, WARP, Gpu, ceil_div
from schedules.cuda.lowering.sweep import SweepKernel, jobs_of, ring_bytes
from schedules.cuda.model.constants import FITTED
from schedules.cuda.model.seconds import Costs
from schedules.cuda.spaces.seeded import SeededSpace
from schedules.fusion.scans.sweep import Sweep
from schedules.task import Config, ConfigError
from schedules.work import Sizes, arithmetic

_THREADS = (32, 64, 128, 256, 512)
_PADDING = 32  # bytes that aligning one shared ring may take


class SweepSpace(SeededSpace[Stepping]):
    def __init__(self, sweep: Sweep, gpu: Gpu, sizes: Sizes) -> None:
        super().__init__(gpu)
        self._sweep, self._sizes, self._jobs = sweep, sizes, jobs_of(sweep)
        self._slices, self._ring_bytes = (
            max(sizes.points(sweep.shared), 1),
            ring_bytes(sweep, sizes),
        )

    def seeds(self) -> Iterator[Stepping]:
        for threads, slices in itertools.product(_THREADS, (0, 1, 2, 4, 8, 16, *_THREADS)):
            if slices < 2 * self._slices:
                yield Stepping(threads, slices)

    def moves(self) -> Iterator[Callable[[Stepping], Stepping]]:
        for threads, slices in itertools.product((2, 1, 0.5), repeat=2):
            yield functools.partial(_scaled, threads, slices)

    def _shared_bytes(self, point: Stepping) -> int:
        """Zero where the rings stay in global memory."""
        size = point.slices * (self._ring_bytes or 0)
        fits = size + _PADDING * len(self._sweep.rings) <= self.gpu.block_shared_bytes
        return size if fits else 0

    def costs(self, point: Stepping) -> Costs:
        gpu, sizes, sweep = self.gpu, self._sizes, self._sweep
        blocks = ceil_div(self._slices, point.slices) if point.slices else gpu.multiprocessors * 4
        if point.threads % WARP or point.threads > gpu.block_threads or blocks > MOST_BLOCKS:
            raise ConfigError(f"a block has whole warps, and at most {gpu.block_threads} threads")
        if point.slices >= 2 * self._slices:
            raise ConfigError(f"there are only {self._slices} slices")
        costs = Costs(blocks, point.threads, self._shared_bytes(point), 2 * FITTED.base_registers)
        waits = FITTED.barrier_latency * any(job.kept for job in self._jobs)
        for job in self._jobs:
            rows = sizes.of(job.nest.axes[0].extent) * sweep.share(sweep.timings.index(job.timing))
            items = (point.slices or self._slices / blocks) * sizes.points(job.kept)
            turns = rows * ceil_div(int(items) or 1, point.threads)
            terms, reads = turns * sizes.points(job.reduced), len(job.nest.reads)
            costs.instructions += terms * (arithmetic(job.nest.values) / 2 + 2 * reads + 1)
            costs.instructions += turns * FITTED.prologue
            costs.memory_cycles += terms * reads
            costs.waits += turns * FITTED.memory_latency / (2 if costs.shared_bytes else 1)
            costs.waits += rows * waits
            costs.other_seconds += rows * FITTED.launch_seconds * (not point.slices)
        kept = {tensor for tensor, _ in sweep.rings}
        costs.device_bytes = sum(
            sizes.bytes(t) for t in sweep.inputs + sweep.outputs if t not in kept
        )
        return costs

    def features(self, point: Stepping) -> dict[str, float]:
        return self.costs(point).features(self.gpu) | {"slices": float(point.slices)}

    def lowered(self, point: Stepping, needed: Sequence[Tensor]) -> Statement:
        kernel = SweepKernel(self._sweep, point, on_chip=self.costs(point).shared_bytes > 0)
        return kernel.statement(needed)

    def parse(self, config: Config) -> Stepping:
        return Stepping.from_json(config)

    def to_json(self, point: Stepping) -> Config:
        return point.to_json()


def _scaled(threads: float, slices: float, point: Stepping) -> Stepping:
    return Stepping(max(int(point.threads * threads), WARP), int(point.slices * slices))
