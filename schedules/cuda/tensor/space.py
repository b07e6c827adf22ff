"""The space of a tensor-core kernel's knobs."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator

from adjoint.ir.expr import Tensor
from schedules.code.statements import Statement
from schedules.cuda.gpu import MOST_BLOCKS, THREAD_REGISTERS, Gpu, ceil_div, round_up
from schedules.cuda.lowering.helper_nests import Results
from schedules.cuda.model.seconds import Costs
from schedules.cuda.spaces.seeded import SeededSpace
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.costs import costs_of
from schedules.cuda.tensor.layout import FRAGMENT, PANEL, Blocking, Layout
from schedules.cuda.tensor.lowering.kernel import ChainKernel
from schedules.cuda.tensor.recipe import Recipe
from schedules.task import Config, ConfigError
from schedules.work import Sizes

_CHOICES = {
    "warps": (2, 4, 8, 12, 16),
    "fragments": (1, 2),
    "columns": (32, 64, 128, 256),
    "stages": (2, 3, 4, 5, 6),
    "splits": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 44, 64, 88, 128, 192, 256),
    "crowded": (False, True),
    "cached": (False, True),
}
_WIDEST = 256
_WAVES = 4
_SQUEEZED = 0.8  # of the expected registers, which is the least that the compiler makes do with


class TensorSpace(SeededSpace[Blocking]):
    def __init__(self, recipe: Recipe, gpu: Gpu, sizes: Sizes) -> None:
        super().__init__(gpu)
        self._recipe, self._sizes, width = recipe, sizes, recipe.chain.width
        extent = 1 if width is None else max(sizes.of(width.extent), 1)
        self._width = round_up(extent, FRAGMENT)
        self._is_fixed = width is None or width.extent.is_const
        widest = min(self._width, _WIDEST)
        panels = () if width is None else range(PANEL, widest + PANEL, PANEL)
        self._choices = _CHOICES | {"width": tuple(sorted({*panels, widest}))}

    def seeds(self) -> Iterator[Blocking]:
        widths = self._choices["width"]
        sizes = (2, 4, 8), (1, 2), (32, 64), {*widths[:2], widths[-1]}, (2,), (1, 16)
        return map(Blocking._make, itertools.product(*sizes, (False,), (False,)))

    def family(self, point: Blocking) -> Hashable:
        return point.warps, point.fragments

    def moves(self) -> Iterator[Callable[[Blocking], Blocking]]:
        for knob, step in itertools.product(self._choices, (1, -1)):
            yield functools.partial(self._moved, {knob: step})
        for step in 1, -1:
            yield functools.partial(self._moved, {"warps": step, "fragments": -step})

    def _moved(self, steps: dict[str, int], point: Blocking) -> Blocking:
        changed = point._asdict()
        for knob, step in steps.items():
            beyond = [c for c in self._choices[knob][::step] if (c - changed[knob]) * step > 0]
            changed[knob] = beyond[0] if beyond else changed[knob]
        return Blocking(**changed)

    def _refusal(self, point: Blocking) -> str | None:
        recipe, gpu = self._recipe, self.gpu
        chain, is_whole = recipe.chain, self._is_fixed and point.width >= self._width
        if any(getattr(point, knob) not in choices for knob, choices in _CHOICES.items()):
            return f"the choices are {_CHOICES}"
        if point.threads > gpu.block_threads:
            return f"a block has at most {gpu.block_threads} threads"
        step = FRAGMENT if chain.width is None or is_whole else PANEL
        if point.width % step or point.width > _WIDEST:
            return f"the width is a multiple of {step}, up to {_WIDEST}"
        steps = ceil_div(self._sizes.of(chain.column.extent), point.columns)
        if point.splits > (max(steps, 1) if recipe.splits else 1):
            return f"{point.splits} blocks cannot share out these columns"
        return None

    def costs(self, point: Blocking) -> Costs:
        if refusal := self._refusal(point):
            raise ConfigError(refusal)
        layout, gpu = Layout(self._recipe, point), self.gpu
        if point.cached and not any(t.is_window and t.is_copied for t in layout.tiles.values()):
            raise ConfigError("no operand is a window")
        costs = costs_of(layout, gpu, self._sizes)
        if costs.shared_bytes > gpu.dynamic_shared_bytes or costs.blocks > MOST_BLOCKS:
            raise ConfigError(f"{costs.blocks} blocks of {costs.shared_bytes} bytes are too much")
        if point.splits > 1 and costs.blocks >= _WAVES * gpu.multiprocessors * point.splits:
            raise ConfigError("there are blocks enough, so partial sums would only take memory")
        if point.crowded:
            blocks = costs.resident(gpu) + 1
            allowed = gpu.registers_allowed(blocks * point.threads)
            room = gpu.resident_blocks(point.threads, allowed, costs.shared_bytes)
            if allowed < _SQUEEZED * costs.registers or room < blocks:
                raise ConfigError(f"{blocks} blocks do not fit a multiprocessor")
            costs.instructions *= costs.registers / allowed
            costs.registers = allowed
        if costs.registers > min(gpu.registers_allowed(point.threads), THREAD_REGISTERS):
            raise ConfigError("the sums do not fit the registers")
        return costs

    def predicted(self, point: Blocking) -> float:
        """The shipped trees have seen no kernel of this kind."""
        return self.estimate(point)

    def features(self, point: Blocking) -> dict[str, float]:
        knobs = {f"mma_{knob}": float(value) for knob, value in point._asdict().items()}
        return self.costs(point).features(self.gpu) | knobs

    def lowered(self, point: Blocking, needed: Collection[Tensor], results: Results) -> Statement:
        resident = self.costs(point).resident(self.gpu)
        return ChainKernel(Layout(self._recipe, point), self.gpu).launch(needed, results, resident)

    def parse(self, config: Config) -> Blocking:
        return Blocking.from_json(config)

    def to_json(self, point: Blocking) -> Config:
        return point.to_json()


def fits(chain: Chain, gpu: Gpu, sizes: Sizes) -> bool:
    if not (recipe := Recipe.of(chain)):
        return False
    space = TensorSpace(recipe, gpu, sizes)
    return any(space.seconds(seed) < math.inf for seed in space.seeds())
