"""Masks: the conditions that rule out enough of a nest to be worth a loop's bounds.

`j <= i` and `k < offsets[i + 1]` are masks. The edge of a padded image, `y + r >= 1`, is not.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoint.ir import build, index
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import FALSE, TRUE, Expr, walk
from adjoint.ir.stage import Stage
from schedules.work import Sizes

SHORTEST = 12
"""An axis that is shorter gains nothing from a mask."""

_DENSEST = 0.8
_LONG = Sizes(assumed=2**14)
_ROWS_SAMPLED = 64
_LONGEST_SAMPLED = 2**16


@functools.lru_cache(maxsize=4096)
def is_mask(condition: Expr) -> bool:
    if condition.tensors:
        return bool(bounded_axes(condition))
    long = [var for var in condition.vars if var.is_axis and var.extent.hi >= SHORTEST]
    if len(long) < 2 or any(part.op == "foreign" for part in walk([condition])):
        return False
    return bool(_sampled(condition, _longest(long), _LONG, 2**9).mean() <= _DENSEST)


def masks_in(condition: Expr) -> list[Expr]:
    return [part for part in build.conjuncts(condition) if is_mask(part)]


def masks_of(stage: Stage) -> list[Expr]:
    """Those of a reduction, or those outside which a map is zero."""
    match stage.values[0]:
        case Expr("select", (condition, _, zero)) if not stage.reducer and zero.equals(0):
            return masks_in(condition)
    return masks_in(stage.where)


def bounded_axes(condition: Expr) -> list[Expr]:
    """The long axes that a comparison sets a bound on, whatever else it reads."""
    if condition.op != "nonneg":
        return []
    atoms = index.terms(difference := condition.args[0])[0]
    long = (a for a in atoms if a.is_axis and a.extent.hi >= SHORTEST)
    return [a for a in long if index.coefficient(difference, a) in (1, -1)]


def assuming(masks: Sequence[Expr], exprs: Sequence[Expr]) -> list[Expr]:
    """`exprs` without the tests that `masks` decide."""
    facts = build.all_of(masks)

    def decided(expr: Expr) -> Expr | None:
        if expr.dtype != "bool" or expr.is_const:
            return None
        return (
            TRUE if build.implies(facts, expr) else FALSE if build.implies(facts, ~expr) else None
        )

    return build.transform(exprs, decided) if masks else list(exprs)


@dataclass(frozen=True)
class Band:
    """The expected shape of some masks: `width` of the `length` points along one axis.

    A step along any of their axes moves the band by that axis's slope. Axes go by name.
    """

    length: int
    width: float
    slopes: Mapping[str, float]
    searched: frozenset[str]  # the axes along which no loop bound follows from it

    def reach(self, ranges: Mapping[str, float], without: str | None = None) -> float:
        """The length that it sweeps while the axes cover their ranges."""
        return self.width + sum(s * (ranges[a] - 1) for a, s in self.slopes.items() if a != without)

    def on_edges(self, ranges: Mapping[str, float]) -> float:
        """Of the boxes that meet it, the share that are partly outside."""
        return min(2 - 2 * self.width / self.reach(ranges), 1)


def bands_of(masks: Iterable[Expr], sizes: Sizes) -> list[Band]:
    by_axes: dict[frozenset[Expr], list[Expr]] = defaultdict(list)
    for mask in masks:
        axes = frozenset(var for var in mask.vars if var.is_axis)
        by_axes[next((known for known in by_axes if axes <= known), axes)].append(mask)
    return [_band(own, axes, sizes) for axes, own in by_axes.items()]


def density(masks: Iterable[Expr], sizes: Sizes) -> float:
    """The share of points that the masks are expected to leave."""
    return math.prod(min(band.width / band.length, 1) for band in bands_of(masks, sizes))


def live_points(axes: Iterable[Expr], masks: Iterable[Expr], sizes: Sizes) -> float:
    return sizes.points(axes) * density(masks, sizes)


def _band(masks: Sequence[Expr], axes: frozenset[Expr], sizes: Sizes) -> Band:
    on_data = [mask for mask in masks if mask.tensors]
    along = _longest(bounded_axes((on_data or masks)[0]) or axes)
    length, rows = max(sizes.of(along.extent), 1), max(sizes.points(axes - {along}), 1)
    slopes = {a.name: length / max(sizes.of(a.extent), 1) for a in axes}
    if on_data:
        sides = {index.coefficient(mask.args[0], along) for mask in masks if mask.op == "nonneg"}
        # Few ranges are taken to share out the axis. With one for each point, they overlap.
        parts = 2 if sides != {1, -1} else rows if 2 * rows <= length else 16
        return Band(length, max(length / parts, 1), slopes, _names(axes - {along}))
    holds = _sampled(build.all_of(masks), along, sizes, _LONGEST_SAMPLED)
    if masks[0].op in ("nonneg", "iszero"):
        steps = {a: index.coefficient(masks[0].args[0], a) for a in axes}
        slopes |= {a.name: abs(n / unit) for a, n in steps.items() if n and (unit := steps[along])}
    bounding = any(mask.op != "or" and not _repeats(mask) for mask in masks)
    width = max(float(holds.mean()) * length, 1)
    return Band(length, width if bounding else length, slopes, _names(() if bounding else axes))


def _repeats(mask: Expr) -> bool:
    return any(part.op == "floormod" for part in walk([mask]))


def _names(axes: Iterable[Expr]) -> frozenset[str]:
    return frozenset(a.name for a in axes)


def _longest(axes: Iterable[Expr]) -> Expr:
    return max(axes, key=lambda a: (a.hi, a.name))


def _sampled(condition: Expr, along: Expr, sizes: Sizes, columns: int) -> Any:
    """Its value in some rows, each along one axis."""
    known: dict[Expr, Any] = {}
    for n, var in enumerate(sorted(condition.vars, key=lambda var: var.name)):
        if not var.is_axis:
            known[var] = sizes.of(var)
            continue
        extent = max(sizes.of(var.extent), 1)
        count = min(extent, columns) if var is along else _ROWS_SAMPLED
        spread = (np.arange(count) + 0.5) * math.sqrt(2 + 3 * n + n * n) % 1 * extent
        known[var] = spread.astype(np.int64)[:, None]
        if var is along:
            known[var] = np.arange(extent) if count == extent else known[var].T
    return evaluate([condition], known)[0]
