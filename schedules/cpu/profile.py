"""What the search, the cost model and the lowering all need to know about one nest."""

import enum
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np

from adjoint.ir import build, index
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import INDEX, TRUE, Expr, const, is_float, numpy_dtype, walk
from schedules.cpu.config import Blocking, Tiling
from schedules.machine import Machine
from schedules.nests.access import SCATTERED, Access
from schedules.nests.masks import bands_of, bounded_axes, density, masks_in
from schedules.nests.nest import TIME, Nest, Write
from schedules.nests.operands import Operand, operands_of
from schedules.nests.shortcuts import droppable, without_zero_guard
from schedules.work import LIBRARY_CALL, POLYNOMIAL, Sizes, op_cost

_LONG_SUM = 2**15
_NEAR_BYTES = 2**20


class Masking(enum.IntEnum):
    """How a nest treats its conditions."""

    NONE = 0  # they rule out little
    TILES = 1  # each tile is skipped, run in full, or run point by point
    PATCHY = 2  # and as nothing reads the results that they rule out, those may hold anything


def _sample(var: Expr, sizes: Sizes) -> np.ndarray:
    if not var.is_axis:
        return np.array([sizes.of(var)])
    extent = max(sizes.of(var.extent), 1)
    return np.arange(extent // 32, extent, extent // 16 | 1)


def natural_lanes(nest: Nest, machine: Machine) -> int:
    types = {e.dtype for e in walk(nest.values) if is_float(e.dtype)} or {nest.outputs[0].dtype}
    return machine.vector_bytes // max(4, *(numpy_dtype(dtype).itemsize for dtype in types))


def lanes_for(extent: int | None, natural: int) -> int:
    """No more lanes than an axis of `extent` can fill, in a power of two."""
    return natural if extent is None else min(natural, 1 << max(extent - 1, 0).bit_length())


def is_long_sum(nest: Nest, write: Write) -> bool:
    """Whether float32 rounding could add up, so that partial sums are gathered in float64."""
    if write.reducer is None or write.reducer.kind != "sum" or write.cover:
        return False
    # A sum over the ranges that hold an element is a scatter, whose terms are few.
    ranged = [m for m in masks_in(nest.where) if m.tensors and write.owned & set(bounded_axes(m))]
    summed = [a for a in nest.reduced(write) if not any(a in mask.vars for mask in ranged)]
    extents = [a.extent for a in summed]
    long = not all(n.is_const for n in extents) or Sizes().points(summed) > _LONG_SUM
    return long and write.tensors[0].dtype == "float32"


@functools.cache
def _team_size(groups: int, blocks: int, cores: int) -> int:
    """The smallest that keeps the cores nearly as busy as any."""
    turns = {
        size: -(-groups * size // cores) * -(-blocks // size)
        for size in range(1, min(blocks, cores) + 1)
    }
    return next(size for size, count in turns.items() if count <= 1.08 * min(turns.values()))


class Profile:
    def __init__(self, nest: Nest, machine: Machine, sizes: Sizes, patchy: bool = False) -> None:
        self.is_frugal = False
        """Whether memory is so short that threads may share one block, nest by nest."""
        self.masks = masks_in(nest.where)
        self.bands = bands_of(self.masks, sizes)
        self.masking = Masking.PATCHY if patchy else Masking(bool(self.masks))
        self.exact, self.sizes, self.cores = nest, sizes, machine.cores
        self.nest, self._always_checked = without_zero_guard(nest, sizes, widened=True)
        self.axes = {a.name: a for a in nest.axes}
        self.extents = {a.name: max(sizes.of(a.extent), 1) for a in nest.axes}
        self.symbolic = [a.name for a in nest.axes if not a.extent.is_const]
        self.lanes = natural_lanes(nest, machine)
        self.operands = operands_of(self.nest, widened=True)
        self.elements = [operand.elements(sizes) for operand in self.operands]
        self.reads = [Access(operand.read, nest.axes, sizes) for operand in self.operands]
        self.writes = [Access(write.targets[0], nest.axes, sizes) for write in nest.writes]
        self.reduced = [self.names(nest.reduced(write)) for write in nest.writes]
        self.independent = frozenset(self.axes).difference(
            *self.reduced, *(b.slopes for b in self.bands)
        )
        """Axes whose blocks have equal work and results of their own. A group narrows them."""
        self.indexed = [self.names(write.indexed) for write in nest.writes]
        self.long_sums = [is_long_sum(nest, write) for write in nest.writes]
        # Points along these may hit one element, so they run one at a time.
        self.sequential = frozenset().union(*(self.names(w.owned ^ w.indexed) for w in nest.writes))
        self.sequential &= frozenset(self.axes)
        self.stepped = frozenset({TIME}.intersection(self.axes))
        # The parts of a partitioned scatter each skip the others' points.
        self.parts = sizes.points(
            a for w in nest.writes for a in w.owned - w.indexed if a in nest.axes
        )
        self._finite_without = functools.cache(
            lambda mask, zeros: droppable(self.nest, {mask: zeros}, sizes, widened=True).get(mask)
        )
        self._used: dict[Expr, float] = {}
        self._unmasked: dict[object, tuple[list[Expr], list[Operand]]] = {}

    def sharing(self, blocking: Blocking) -> tuple[int, int]:
        """How many outermost parallel axes are independent, and the threads for each block.

        Only those threads add to the same results, so that many private copies are enough.
        """
        levels = blocking.levels[: blocking.parallel]
        fixed = self.independent.difference(self.symbolic)
        apart = list(itertools.takewhile(fixed.__contains__, (name for name, _ in levels)))
        blocks = {name: -(-self.extents[name] // size) for name, size in levels}
        groups = math.prod(blocks.pop(name) for name in apart)
        is_open = any(name in self.symbolic for name in blocks)
        shared = self.cores if is_open else math.prod(blocks.values())
        return len(apart), _team_size(groups, shared, self.cores)

    def names(self, variables: Iterable[Expr]) -> frozenset[str]:
        return frozenset([var.name for var in variables if var.is_axis])

    @functools.cached_property
    def operations(self) -> dict[frozenset[str], float]:
        """Vector instructions a point, by the axes that they depend on."""
        costs: dict[frozenset[str], float] = defaultdict(float)
        opaque = {operand.expr: const(1.5, operand.expr.dtype) for operand in self.operands}
        inside = set(walk(opaque))
        for expr in walk(self.nest.values):
            if expr not in inside:
                mask = expr.dtype == "bool" and expr.args[0].dtype == INDEX if expr.args else False
                costs[self.names(expr.vars)] += op_cost(expr) or float(mask)
        for write in self.nest.writes:
            if write.reducer:
                value = write.values[0].args[0] if write.values[0].op == "neg" else write.values[0]
                fused = write.reducer.kind == "sum" and value.op == "mul"
                steps = {"sum": 1.0, "prod": 1.0, "max": 3.0, "min": 3.0}.get(
                    write.reducer.kind, 6.0
                )
                costs[frozenset(self.axes)] += steps
                costs[self.names(value.vars)] -= fused
        return {axes: cost for axes, cost in costs.items() if cost > 0}

    @functools.cached_property
    def transcendental(self) -> frozenset[str]:
        """The axes along which a polynomial such as exp has to be evaluated."""
        costly = [e for e in walk(self.nest.values) if POLYNOMIAL <= op_cost(e) < LIBRARY_CALL]
        return self.names(var for expr in costly for var in expr.vars)

    @functools.cached_property
    def window_steps(self) -> list[dict[str, int]]:
        """For each operand, how far each axis moves it within a copy's sliding window."""
        return [
            {
                name: index.coefficient(position, self.axes[name]) or SCATTERED
                for position in operand.coordinates.values()
                for name in self.names(position.vars)
            }
            for operand in self.operands
        ]

    @functools.cached_property
    def densities(self) -> dict[Expr, float]:
        """For each condition on indices, the share of points at which it holds."""
        densities = {}
        for condition in build.conjuncts(self.nest.where):
            if not condition.tensors and len(condition.vars) <= 4:
                variables = sorted(condition.vars, key=lambda var: var.name)
                ranges = [_sample(var, self.sizes) for var in variables]
                (holds,) = evaluate([condition], dict(zip(variables, np.ix_(*ranges), strict=True)))
                densities[condition] = max(float(holds.mean()), 0.01)
        return densities

    @functools.cached_property
    def condition_axes(self) -> dict[Expr, frozenset[str]]:
        return {c: self.names(c.vars) for c in build.conjuncts(self.nest.where)}

    def share(self, ranges: Mapping[str, float]) -> float:
        """Of the boxes with these sides, the share in which the masks leave any point."""
        return math.prod(min(band.reach(ranges) / band.length, 1) for band in self.bands)

    def narrowed(self, ranges: dict[str, int]) -> dict[str, int]:
        """The part of such a box that its points span."""
        if not self.bands:
            return ranges
        reaches = {
            a: min(ranges[a], math.ceil(band.reach(ranges, without=a) / slope))
            for band in self.bands
            for a, slope in band.slopes.items()
        }
        return ranges | reaches

    def moving(self, access: Access) -> Container[str]:
        """The axes that take it to other elements, if only by moving the range of another."""
        if not self.bands:
            return access.strides
        bands = (
            band for band in self.bands if band.searched and access.strides.keys() & band.slopes
        )
        return set(access.strides).union(*(band.searched for band in bands))

    @functools.cached_property
    def gathers_rows(self) -> bool:
        """Whether data picks long rows, one after another, from a table that is not in cache."""
        tables = (a for a in self.reads + self.writes if SCATTERED in a.strides.values())
        far = [a for a in tables if self.sizes.bytes(a.tensor) > _NEAR_BYTES]
        return any(a.is_contiguous(name) for a in far for name in self.axes)

    def masks_on(self, operand: Operand) -> list[Expr]:
        """Those that say which elements of an operand are used."""
        own = (m for m in self.masks if all(v in operand.coordinates for v in m.vars if v.is_axis))
        return [mask for mask in own if mask not in operand.bounds]

    def used_elements(self, operand: Operand) -> float:
        if operand.expr not in self._used:
            share = density(tuple(self.masks_on(operand)), self.sizes)
            self._used[operand.expr] = operand.elements(self.sizes) * share
        return self._used[operand.expr]

    @functools.cached_property
    def coordinates(self) -> list[list[tuple[Expr, bool, list[str]]]]:
        """For each operand's copy: (coordinate, is an axis of the nest, the axes that move it)."""
        return [
            [(a, a is at, sorted(self.names(at.vars))) for a, at in operand.coordinates.items()]
            for operand in self.operands
        ]

    @functools.cached_property
    def copied_along(self) -> list[set[str]]:
        """For each operand, the axes along which a block may copy its own part.

        A scan along rows copies all its steps at once, so that squares are turned in registers.
        """
        return [
            {a.name for a in operand.coordinates}
            - ({TIME} if self.runs_along_time(read) else set())
            for operand, read in zip(self.operands, self.reads, strict=True)
        ]

    @functools.cached_property
    def features(self) -> dict[str, float]:
        """Those that no config changes."""
        kinds = [write.reducer.kind for write in self.nest.writes if write.reducer]
        return {
            "operations": self.instructions,
            "transcendental": bool(self.transcendental),
            "divisions": sum(e.op in ("div", "sqrt", "rsqrt") for e in walk(self.nest.values)),
            "reads": len(self.reads),
            "writes": len(self.writes),
            "sums": kinds.count("sum"),
            "other_reductions": len(kinds) - kinds.count("sum"),
            "is_double": any(operand.expr.dtype == "float64" for operand in self.operands),
            "is_widened": any(operand.is_widened for operand in self.operands),
            "has_bands": bool(self.bands),
            "conditions": len(self.condition_axes),
            "is_stepped": bool(self.stepped),
            "scatters": bool(self.sequential),
        }

    @functools.cached_property
    def instructions(self) -> float:
        return sum(self.operations.values())

    def runs_along_time(self, access: Access) -> bool:
        """Whether each step of a scan takes one element from every row of the tensor."""
        if not self.stepped:
            return False
        is_next = abs(access.strides.get(TIME, 0)) == 1 and TIME not in access.irregular
        return is_next and len(access.strides) > 1

    def tiled_axes(self, tiling: Tiling) -> frozenset[str]:
        return frozenset(filter(None, [tiling.vector, *dict(tiling.tile)]))

    def unmasked(self, tiling: Tiling) -> tuple[list[Expr], list[Operand]]:
        """The conditions left once packed operands hold zeros, and what must then be finite.

        A condition on loop variables alone is kept: it becomes a loop bound, and saves work.
        """
        if self.nest.where is TRUE:
            return [], self._always_checked
        key = self.tiled_axes(tiling), tuple([n for n, _ in tiling.packs])
        if key not in self._unmasked:
            packed = [self.operands[n] for n in key[1] if self.operands[n].pads_with_zero]
            conditions = build.conjuncts(self.nest.where)
            tiled = (c for c in conditions if self.condition_axes[c] & key[0])
            zeros = {c: [operand.expr for operand in packed if c in operand.bounds] for c in tiled}
            dropped = {
                mask: needs
                for mask, reads in zeros.items()
                if (needs := self._finite_without(mask, tuple(reads))) is not None
            }
            kept = [condition for condition in conditions if condition not in dropped]
            checked = itertools.chain(self._always_checked, *dropped.values())
            self._unmasked[key] = kept, list(dict.fromkeys(checked))
        return self._unmasked[key]
