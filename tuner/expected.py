"""What a candidate's output must be, and by how much each element may differ.

Rounding alone can move a result far: through cancellation, or by flipping a kink or an argmax.
So the reference also runs on inputs nudged up and down, and an element gets as much slack as
the nudge moved it. Everywhere else the check is tight enough to catch one wrong element.
"""

from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from adjoint.ir.evaluate import Array
from adjoint.ir.expr import is_float, numpy_dtype
from tuner import buffers
from tuner.samples import thinned

_CHUNK = 1 << 16


def _epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)


def rounding_of(dtypes: Iterable[str]) -> float:
    """The relative error that reordering a long sum may cause. Halves accumulate in float32."""
    epsilon = max((_epsilon(dtype) for dtype in dtypes if is_float(dtype)), default=0.0)
    return epsilon * (4 if epsilon > 1e-4 else 512)


def nudged(array: Array, direction: int, seed: int) -> Array:
    """`array` with each float moved by some dozens of ulps; the two directions mirror."""
    if not is_float(array.dtype.name):
        return array
    epsilon = _epsilon(array.dtype.name)
    noise = np.random.default_rng(seed).uniform(-1, 1, min(array.size, 65521))
    factor = 1 + direction * epsilon * (2 if epsilon > 1e-4 else 64) * noise
    result = np.resize(factor.astype(array.dtype), array.shape)
    result *= array
    return result


class Expected:
    def __init__(self, values: Array, neighbours: Sequence[Array], rounding: float) -> None:
        self.values = values
        self._is_float = is_float(values.dtype.name)
        self._wide = np.dtype("float32" if self._is_float and values.itemsize < 8 else "float64")
        flat = values.reshape(-1)
        self.slack = np.zeros(flat.size, self._wide)
        if not self._is_float:
            for neighbour in neighbours:
                self.slack[neighbour.reshape(-1) != flat] = np.inf
            return
        with np.errstate(all="ignore"):
            moved = thinned(neighbours[0]) - thinned(values)
            floor = rounding * _typical(thinned(values)) + 4 * _typical(moved)
            floor += float(ml_dtypes.finfo(values.dtype).smallest_normal)
            for part in _chunks(flat.size):
                exact, slack = flat[part].astype(self._wide), self.slack[part]
                for neighbour in neighbours:
                    np.fmax(slack, 2 * np.abs(neighbour.reshape(-1)[part] - exact), out=slack)
                slack += rounding * np.abs(exact) + floor
                slack[np.isinf(exact)] = 0

    def poison(self) -> Array:
        """A buffer in which no element would pass."""
        buffer = buffers.empty(self.values.shape, self.values.dtype)
        if not self._is_float:
            return np.invert(self.values, out=buffer)
        buffer.fill(np.nan)
        buffer[np.isnan(self.values)] = 0
        return buffer

    def mismatch(self, actual: Array) -> str | None:
        """Describes the first wrong element, if there is one."""
        flat, expected = actual.reshape(-1), self.values.reshape(-1)
        for part in _chunks(flat.size):
            wrong = self.outside(flat[part], part)
            if wrong.any():
                at = part.start + int(wrong.argmax())
                index = [int(i) for i in np.unravel_index(at, actual.shape)]
                return f"element {index} is {flat[at]}, not {expected[at]}"
        return None

    def outside(self, actual: Array, where: slice | Array, leeway: int = 1) -> Array:
        """Which of the values given for the flat positions `where` are wrong."""
        expected = self.values.reshape(-1)[where]
        wrong: Array = actual != expected
        if not wrong.any():
            return wrong
        if not self._is_float:
            return np.where(self.slack[where] == 0, wrong, False)
        with np.errstate(all="ignore"):
            error = np.abs(actual.astype(self._wide, copy=False) - expected)
            wrong &= ~(error <= leeway * self.slack[where])
        if wrong.any():
            wrong &= ~(np.isnan(actual) & np.isnan(expected))
        return wrong


def _chunks(size: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, size, _CHUNK)]


def _typical(sample: Array) -> float:
    """A magnitude that neither outliers nor a sparse tensor's zeros distort."""
    magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    return float(np.median(magnitudes)) if magnitudes.size else 0.0
