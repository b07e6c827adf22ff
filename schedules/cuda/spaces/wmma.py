"""The space of tensor-core tilings, and what each one costs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from schedules.code.statements import Statement
from schedules.cuda.boxes import Box
from schedules.cuda.config import WarpTiling
from schedules.cuda.contraction import COLUMN, DEPTH, ROW, Contraction
from schedules.cuda.emit.statements import FRAGMENT
from schedules.cuda.geometry import MOST_COPIES
from schedules.cuda.gpu import MOST_BLOCKS, WARP, Gpu, ceil_div
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.wmma import PATCH, TensorKernel, operand_box, spans_of
from schedules.cuda.model.constants import FITTED
from schedules.cuda.model.counts import count_copy
from schedules.cuda.model.seconds import Costs
from schedules.cuda.spaces.seeded import SeededSpace
from schedules.cuda.tile_access import TileAccess
from schedules.task import Config, ConfigError
from schedules.work import Sizes

_MOST_FRAGMENTS = 16


class TensorSpace(SeededSpace[WarpTiling]):
    marker = "tensor_cores"

    def __init__(self, contraction: Contraction, gpu: Gpu, sizes: Sizes) -> None:
        super().__init__(gpu)
        self._contraction = contraction
        self._extents = [max(sizes.of(a.extent), 1) for a in contraction.axes]
        self._operands = [
            TileAccess(read, contraction.axes, sizes) for read in contraction.operands
        ]

    def seeds(self) -> Iterator[WarpTiling]:
        warps, fragments = [(1, 1), (2, 2), (2, 4), (4, 2)], [(1, 1), (2, 2), (4, 2), (4, 4)]
        for knobs in itertools.product(warps, fragments, (1, 2), (1, 64), (1, 2)):
            yield WarpTiling(*knobs)

    def moves(self) -> Iterator[Callable[[WarpTiling], WarpTiling]]:
        for factors in itertools.product((2, 1, 0.5), repeat=2):
            yield functools.partial(_scaled, "warps", factors)
            yield functools.partial(_scaled, "fragments", factors)
        for knob, factor in itertools.product(("depth", "blocks", "buffers"), (2, 0.5)):
            yield functools.partial(_scaled, knob, (factor,))

    def _boxes(self, point: WarpTiling) -> list[Box]:
        return [
            operand_box(access, self._contraction.axes, along, point)
            for access, along in zip(self._operands, (ROW, COLUMN), strict=True)
        ]

    def costs(self, point: WarpTiling) -> Costs:
        gpu, spans = self.gpu, spans_of(point)
        warps, fragments = math.prod(point.warps), math.prod(point.fragments)
        if warps * WARP > gpu.block_threads or point.buffers > 2:
            raise ConfigError(f"a block has at most {gpu.block_threads} threads and 2 buffers")
        if max(fragments, point.depth) > _MOST_FRAGMENTS:
            raise ConfigError(f"a warp has at most {_MOST_FRAGMENTS} fragments")
        boxes = self._boxes(point)
        shared = point.buffers * sum(box.bytes for box in boxes) + 4 * PATCH * warps
        if shared > gpu.block_shared_bytes or any(math.prod(b.turns) > MOST_COPIES for b in boxes):
            raise ConfigError(f"tiles of {shared} bytes are too large")
        *tiles, deep = map(ceil_div, self._extents, spans)
        if point.blocks > deep or math.prod(tiles) * point.blocks > MOST_BLOCKS:
            raise ConfigError(f"{point.blocks} blocks are too many for this reduction")

        steps = ceil_div(deep, point.blocks)
        costs = Costs(math.prod(tiles) * point.blocks, warps * WARP, shared)
        loads, products = (steps * point.depth * n for n in (sum(point.fragments), fragments))
        costs.tensor_products, costs.arithmetic = products * FRAGMENT**3, 2 * products
        costs.instructions = loads + 2 * products + 80 * fragments
        costs.memory_cycles = 4 * loads + 40 * fragments
        costs.registers = 32 + 8 * fragments + 6 * sum(point.fragments)
        for box in boxes:
            costs.registers += count_copy(costs, box, steps, box.access.may_overrun)
            if any(dim.others for dim in box.access.dims):
                costs.instructions += steps * math.prod(box.turns) * FITTED.division
                costs.registers += 2 * math.prod(box.turns)
            costs.l2_bytes += costs.blocks * steps * box.bytes
            costs.device_bytes += box.access.bytes
        hidden = 32 * products / steps if point.buffers == 2 else 0
        barriers = steps * (3 - point.buffers) + 2 * fragments
        costs.waits = (
            steps * max(FITTED.memory_latency - hidden, 0) + barriers * FITTED.barrier_latency
        )
        costs.waits += 16 * products
        written = 4 * math.prod(self._extents[:DEPTH]) * point.blocks
        costs.device_bytes += written
        if point.blocks > 1:
            costs.add_pass(written, gpu)
        return costs

    def features(self, point: WarpTiling) -> dict[str, float]:
        counts = {
            "fragments": math.prod(point.fragments),
            "depth": point.depth,
            "chunks": point.blocks,
            "buffers": point.buffers,
        }
        return self.costs(point).features(self.gpu) | {k: float(n) for k, n in counts.items()}

    def lower(self, point: WarpTiling, results: Results) -> Statement:
        self.costs(point)
        return TensorKernel(self._contraction, point, self._boxes(point)).launch(results)

    def parse(self, config: Config) -> WarpTiling:
        return WarpTiling.from_json(config)

    def to_json(self, point: WarpTiling) -> Config:
        return point.to_json()


def _scaled(knob: str, factors: tuple[float, ...], tiling: WarpTiling) -> WarpTiling:
    old = getattr(tiling, knob)
    counts = old if isinstance(old, tuple) else (old,)
    new = tuple(max(int(n * factor), 1) for n, factor in zip(counts, factors, strict=True))
    changed: dict[str, Any] = {knob: new if isinstance(old, tuple) else new[0]}
    return replace(tiling, **changed)
