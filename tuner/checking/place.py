"""Where a worker's arrays live: in NumPy for a CPU, and on the GPU for a GPU.

Work on whole arrays is written as tensor expressions, so it runs wherever they are.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from adjoint.ir.evaluate import Array
from adjoint.ir.expr import numpy_dtype
from adjoint.ir.tvm import private
from schedules import Machine, Program
from tuner import buffers
from tuner.building.compiler import kernel_for
from tuner.log.history import Choice
from tuner.runtime.kernel import Kernel
from tuner.runtime.signature import MAX_SIZE

Placed = Any
"""An array in a `Place`."""
Formula = Callable[..., te.Tensor]

_TYPICAL_SIZE = 2**24


@dataclass(frozen=True)
class Place:
    machine: Machine

    @property
    def gpu(self) -> Any:
        return tvm.cuda(self.machine.gpu) if self.machine.kind == "cuda" else None

    def put(self, array: Array) -> Placed:
        return tvm.runtime.tensor(array, self.gpu) if self.gpu else array

    def get(self, array: Placed) -> Array:
        return np.asarray(array.numpy() if self.gpu else array)

    def empty(self, shape: Sequence[int], dtype: str) -> Placed:
        if self.gpu:
            return tvm.runtime.empty(shape, dtype, self.gpu)
        return buffers.empty(tuple(shape), numpy_dtype(dtype))

    def apply(self, formula: Formula, *arrays: Placed, **tables: Array) -> Placed:
        """An elementwise `formula(*arrays, **tables)`. The `tables` are small, and on the host."""
        return self._run(formula, arrays[0].shape, arrays[0].shape, arrays, tables)

    def first(self, formula: Formula, *arrays: Placed) -> int | None:
        """The first flat position at which an elementwise `formula` holds."""
        (found,) = self.get(self._run(_first_of(formula), arrays[0].shape, (1,), arrays, {}))
        return int(found) if found < size_of(arrays[0]) else None

    def tiled(self, pattern: Array, shape: Sequence[int]) -> Placed:
        """Like np.resize."""
        if not self.gpu or not pattern.size:
            return self.put(np.resize(pattern, shape))
        return self._run(_repeated, shape, shape, [], {"pattern": pattern})

    def picked(self, array: Placed, positions: Array) -> Array:
        """The elements at flat `positions`, on the host."""
        if not self.gpu:
            return np.asarray(array.reshape(-1)[positions])
        tables = {"positions": positions.astype("int64")}
        return self.get(self._run(_gathered, array.shape, positions.shape, [array], tables))

    def _run(
        self,
        formula: Formula,
        shape: Sequence[int],
        result_shape: Sequence[int],
        arrays: Sequence[Placed],
        tables: Mapping[str, Array],
    ) -> Placed:
        """A formula sees flat `arrays` of `shape`, or their length if there are none."""
        fixed = length if (length := math.prod(shape)) > MAX_SIZE else None
        named = tuple((name, table.dtype.name) for name, table in tables.items())
        kernel = _compiled(self.machine, formula, fixed, tuple(map(dtype_of, arrays)), named)
        result = self.empty(result_shape, kernel.signature.outputs[0].dtype)
        kernel(*map(_flat, arrays), *map(self.put, tables.values()), out=_flat(result))
        return result

    def thinned(self, array: Placed, count: int = 1 << 14) -> Array:
        """Enough of the elements to estimate a statistic, as float64."""
        if (size := size_of(array)) <= count:
            return self.get(array).reshape(-1).astype(np.float64)
        positions = np.random.default_rng(0).integers(0, size, count)
        return self.picked(array, positions).astype(np.float64)


def dtype_of(array: Placed) -> str:
    return str(array.dtype)


def size_of(array: Placed) -> int:
    return math.prod(array.shape)


def _flat(array: Placed) -> Placed:
    if isinstance(array, np.ndarray):
        return array.reshape(-1)
    return private.view(array, (size_of(array),), dtype_of(array))


@functools.cache
def _compiled(
    machine: Machine,
    formula: Formula,
    fixed: int | None,
    dtypes: tuple[str, ...],
    tables: tuple[tuple[str, str], ...],
) -> Kernel:
    """One kernel serves every length but those too large for a symbolic size, which are `fixed`."""
    length = tirx.const(fixed, "int64") if fixed else te.var("length")
    arrays = [te.placeholder((length,), dtype) for dtype in dtypes]
    named = {name: te.placeholder((te.var(name),), dtype) for name, dtype in tables}
    result = formula(*arrays or [length], **named)
    program = replace(Program.from_te([*arrays, *named.values()], [result]), raises=False)
    return kernel_for(program, machine, Choice((_TYPICAL_SIZE,) * len(program.sizes)))


def _repeated(length: Any, pattern: te.Tensor) -> te.Tensor:
    return te.compute((length,), lambda i: pattern[i % pattern.shape[0]])


def _gathered(array: te.Tensor, positions: te.Tensor) -> te.Tensor:
    return te.compute(positions.shape, lambda i: array[positions[i]])


@functools.cache
def _first_of(formula: Formula) -> Formula:
    def first(*arrays: te.Tensor) -> te.Tensor:
        holds = formula(*arrays)
        i = te.reduce_axis((0, end := holds.shape[0]))
        return te.compute((1,), lambda _: te.min(tirx.Select(holds[i], i, end), axis=i))

    return first
