"""The block sizes of a ragged loop on a GPU, and what each one costs."""

from collections.abc import Callable, Iterator

from schedules.code.statements import Statement
from schedules.cuda.gpu import MOST_BLOCKS, WARP, Gpu, ceil_div
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.lowering.ragged import lower_ragged
from schedules.cuda.model.constants import FITTED
from schedules.cuda.model.seconds import Costs
from schedules.cuda.ragged import Ragged
from schedules.cuda.spaces.seeded import SeededSpace
from schedules.nests.masks import live_points
from schedules.task import Config, ConfigError, positive
from schedules.work import Sizes, arithmetic


class RaggedSpace(SeededSpace[int]):
    """A point is the number of threads in a block."""

    def __init__(self, ragged: Ragged, gpu: Gpu, sizes: Sizes) -> None:
        super().__init__(gpu)
        self._ragged, self._sizes = ragged, sizes

    def seeds(self) -> list[int]:
        return [32, 64, 128, 256, 512]

    def moves(self) -> Iterator[Callable[[int], int]]:
        yield lambda threads: 2 * threads
        yield lambda threads: max(threads // 2, WARP)

    def costs(self, point: int) -> Costs:
        ragged, nest, sizes = self._ragged, self._ragged.nest, self._sizes
        items = max(1, *(sizes.points(ragged.spread(write)) for write in nest.writes))
        if point % WARP or point > self.gpu.block_threads or items > point * MOST_BLOCKS:
            raise ConfigError(
                f"a block has whole warps, and at most {self.gpu.block_threads} threads"
            )
        terms = len(nest.writes) * live_points(nest.axes, ragged.bounds, sizes) / items
        costs = Costs(ceil_div(items, point), point, 0, 2 * FITTED.base_registers)
        costs.instructions = FITTED.prologue + terms * (
            arithmetic(nest.values) + 2 * len(nest.reads)
        )
        costs.memory_cycles, costs.waits = terms * len(nest.reads), terms * FITTED.memory_latency
        costs.device_bytes = sum(map(sizes.bytes, nest.inputs + nest.outputs))
        return costs

    def features(self, point: int) -> dict[str, float]:
        return self.costs(point).features(self.gpu)

    def lower(self, point: int, results: Results) -> Statement:
        self.costs(point)
        return lower_ragged(self._ragged, point, results)

    def parse(self, config: Config) -> int:
        try:
            return positive(config["threads"])
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"not a config of a ragged loop: {error!r}") from None

    def to_json(self, point: int) -> Config:
        return {"threads": point}
