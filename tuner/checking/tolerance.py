"""What a candidate's output must be, and by how much each element may differ.

Rounding alone can move a result far: through cancellation, or by flipping a kink or an argmax.
So the reference also runs on inputs nudged up and down, and an element gets as much slack as
the nudge moved it. Everywhere else the check is tight enough to catch one wrong element.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from tvm import te, tirx

from adjoint.ir.evaluate import Array
from adjoint.ir.expr import is_float, numpy_dtype
from tuner.checking.place import Place, Placed, dtype_of, size_of

_NUDGES = 65521  # a prime, so that no stride of a tensor lines up with their period


def _epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)


def rounding_of(dtypes: Iterable[str]) -> float:
    """The relative error that reordering a long sum may cause. Halves accumulate in float32."""
    epsilon = max((_epsilon(dtype) for dtype in dtypes if is_float(dtype)), default=0.0)
    return epsilon * (4 if epsilon > 1e-4 else 512)


def nudged(place: Place, array: Placed, direction: int, seed: int) -> Placed:
    """`array` with each float moved by some dozens of ulps; the two directions mirror."""
    if not is_float(dtype := dtype_of(array)):
        return array
    epsilon = _epsilon(dtype)
    noise = np.random.default_rng(seed).uniform(-1, 1, min(size_of(array), _NUDGES))
    factors = 1 + direction * epsilon * (2 if epsilon > 1e-4 else 64) * noise
    return place.apply(
        _product, array, place.tiled(factors.astype(numpy_dtype(dtype)), array.shape)
    )


class Expected:
    """`neighbours` are the two results for nudged inputs. They are not kept."""

    def __init__(
        self, place: Place, values: Placed, neighbours: Sequence[Placed], rounding: float
    ) -> None:
        self._place, self.values = place, values
        floor = 0.0
        if is_float(dtype := dtype_of(values)):
            sample = place.thinned(values)
            with np.errstate(all="ignore"):
                moved = place.thinned(neighbours[0]) - sample
            floor = rounding * _typical(sample) + 4 * _typical(moved)
            floor += float(ml_dtypes.finfo(numpy_dtype(dtype)).smallest_normal)
        limits = np.array([rounding, floor], _wide(dtype))
        self._slack = place.apply(_slack, values, *neighbours, limits=limits)

    def poison(self) -> Placed:
        """A buffer in which no element would pass."""
        return self._place.apply(_poison, self.values)

    def mismatch(self, actual: Placed) -> str | None:
        """Describes the first wrong element, if there is one."""
        if (first := self._place.first(_wrong, actual, self.values, self._slack)) is None:
            return None
        index = [int(i) for i in np.unravel_index(first, tuple(actual.shape))]
        (found,), (wanted,) = (
            self._place.picked(a, np.array([first])) for a in (actual, self.values)
        )
        return f"element {index} is {found}, not {wanted}"

    def outside(self, actual: Array, positions: Array, leeway: int = 1) -> Array:
        """Which of the values given for the flat `positions` are wrong."""
        place = self._place
        values, slack = (place.picked(array, positions) for array in (self.values, self._slack))
        given = actual.astype(values.dtype), values, leeway * slack
        return place.get(place.apply(_wrong, *map(place.put, given)))


def _wide(dtype: Any) -> str:
    return "float64" if dtype == "float64" else "float32"


def _product(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda i: a[i] * b[i])


def _slack(values: te.Tensor, *neighbours: te.Tensor, limits: te.Tensor) -> te.Tensor:
    zero, infinity = (tirx.const(number, limits.dtype) for number in (0.0, np.inf))

    def of_integer(i: Any) -> Any:
        moved = tirx.any(*(neighbour[i] != values[i] for neighbour in neighbours))
        return tirx.Select(moved, infinity, zero)

    def of_float(i: Any) -> Any:
        exact, moved = values[i].astype(limits.dtype), zero
        for neighbour in neighbours:
            distance = te.abs(neighbour[i].astype(limits.dtype) - exact)
            moved = tirx.Select(distance > moved, distance, moved)  # which passes over a NaN
        slack = 2 * moved + limits[0] * te.abs(exact) + limits[1]
        return tirx.Select(te.abs(exact) < infinity, slack, zero)

    return te.compute(values.shape, of_float if is_float(str(values.dtype)) else of_integer)


def _poison(values: te.Tensor) -> te.Tensor:
    def element(i: Any) -> Any:
        if not is_float(str(values.dtype)):
            return tirx.Not(values[i]) if values.dtype == "bool" else ~values[i].asobject()
        is_nan = tirx.isnan(values[i].astype(_wide(values.dtype)))
        return tirx.Select(is_nan, *(tirx.const(x, "float32") for x in (0.0, np.nan))).astype(
            values.dtype
        )

    return te.compute(values.shape, element)


def _wrong(actual: te.Tensor, values: te.Tensor, slack: te.Tensor) -> te.Tensor:
    def element(i: Any) -> Any:
        if not is_float(str(values.dtype)):
            return tirx.all(actual[i] != values[i], slack[i] <= 0)
        a, b = (x[i].astype(slack.dtype) for x in (actual, values))
        both_nan = tirx.all(tirx.isnan(a), tirx.isnan(b))
        return tirx.Not(tirx.any(tirx.EQ(a, b), te.abs(a - b) <= slack[i], both_nan))

    return te.compute(values.shape, element)


def _typical(sample: Array) -> float:
    """A magnitude that neither outliers nor a sparse tensor's zeros distort."""
    magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    return float(np.median(magnitudes)) if magnitudes.size else 0.0
