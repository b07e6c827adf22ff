"""Computes single elements of a program with NumPy, sharing nothing with the code generator."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoint.ir.evaluate import Array, evaluate, shape_at
from adjoint.ir.expr import Expr, Tensor, numpy_dtype, walk
from adjoint.ir.reducers import Reducer, operands
from adjoint.ir.stage import Node


class TooCostly(Exception):
    """The elements asked for need too much work, or an operator that is no equation."""


class Interpreter:
    """Evaluates only the elements that are needed, within a budget of scalar operations."""

    def __init__(
        self, stages: Sequence[Node], inputs: Mapping[Tensor, Any], sizes: Mapping[Expr, int]
    ) -> None:
        self._sizes, self._budget = sizes, 0
        self._stages = {output: stage for stage in stages for output in stage.outputs}
        self._known: dict[Any, Any] = {
            t: Lazy(functools.partial(self.elements, t), shape_at(t, sizes)) for t in self._stages
        }
        self._known.update([*inputs.items(), *sizes.items()])

    def sample(self, tensor: Tensor, positions: Array, budget: int) -> Array:
        self._budget = budget
        try:
            return self.elements(tensor, positions)
        except RecursionError:
            raise TooCostly from None

    def elements(self, tensor: Tensor, positions: Array) -> Array:
        if not (stage := self._stages[tensor].equation):
            raise TooCostly
        nodes = walk(stage.exprs)
        box = [int(n) for n in evaluate([k.extent for k in stage.reduce_axes], self._known)]
        grid = (positions.size, math.prod(box))
        self._budget -= (math.prod(grid) + 1000) * len(nodes)
        if self._budget < 0 or any(node.op == "foreign" for node in nodes):
            raise TooCostly
        spatial = _unravel(positions[:, None], shape_at(tensor, self._sizes))
        reduced = _unravel(np.arange(grid[1])[None], box)
        scope = dict(zip(stage.axes + stage.reduce_axes, spatial + reduced, strict=True))
        where, *values = (
            np.broadcast_to(v, grid) for v in evaluate(stage.exprs, self._known | scope)
        )
        if stage.reducer:
            values = _reduce(stage.reducer, where, values)
        return values[stage.outputs.index(tensor)][:, 0]


@dataclass
class Lazy:
    """Stands in for an array, of which `fetch` gives the elements at flat positions."""

    fetch: Callable[[Array], Array]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, indices: tuple[Array, ...]) -> Array:
        flat = np.asarray(np.ravel_multi_index(indices, self.shape) if indices else 0)
        positions, inverse = np.unique(flat, return_inverse=True)
        return self.fetch(positions)[inverse].reshape(flat.shape)


def _unravel(positions: Array, shape: Sequence[int]) -> list[Array]:
    return [
        positions // max(math.prod(shape[n + 1 :]), 1) % max(extent, 1)
        for n, extent in enumerate(shape)
    ]


def _reduce(reducer: Reducer, where: Array, values: list[Array]) -> list[Array]:
    """Combines the columns pairwise, which serves any reducer and keeps sums accurate."""
    rows, columns = where.shape
    width = 1 << max(columns - 1, 0).bit_length()
    states = []
    for value, identity in zip(values, evaluate(reducer.identity, {}), strict=True):
        states.append(np.full((rows, width), identity, numpy_dtype(identity.dtype.name)))
        np.copyto(states[-1][:, :columns], value, where=where)
    left, right = operands(reducer.dtypes)
    while (width := width // 2) > 0:
        halves = [s[:, 0::2] for s in states] + [s[:, 1::2] for s in states]
        results = evaluate(reducer.results, dict(zip(left + right, halves, strict=True)))
        states = [np.broadcast_to(result, (rows, width)) for result in results]
    return states
