"""Computes a program, or single elements of it, with NumPy and no generated code."""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjoint.ir.evaluate import Array, evaluate, shape_at
from adjoint.ir.expr import Expr, Tensor, numpy_dtype, walk
from adjoint.ir.reducers import Reducer, operands
from adjoint.ir.scan import Scan
from adjoint.ir.stage import Node, Stage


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


def run_whole(node: Stage | Scan, known: dict[Any, Any], floats: type[Any] | None = None) -> None:
    """Adds a node's outputs to the arrays and sizes in `known`. `floats` is as for `evaluate`."""
    if isinstance(node, Stage):
        known.update(zip(node.outputs, _values(node, known, floats), strict=True))
        return
    for output, init in zip(node.outputs, node.inits, strict=True):
        known[output] = np.zeros(shape_at(output, known), known[init].dtype)
        known[output][: node.first] = known[init][: len(known[output])]
    for row in range(shape_at(node.updates[0], known)[0]):
        for stage in node.body:
            for tensor, values in zip(
                stage.outputs, _values(stage, known, floats, row), strict=True
            ):
                known[tensor] = values  # a read of this row is clipped to the one that is there
        for output, update in zip(node.outputs, node.updates, strict=True):
            known[output][node.first + row] = known[update][0]


def _values(
    stage: Stage, known: dict[Any, Any], floats: type[Any] | None, row: int | None = None
) -> list[Array]:
    """The stage's outputs, or only one `row` of them."""
    every = stage.axes + stage.reduce_axes
    ranges = [np.arange(int(n)) for n in evaluate([a.extent for a in every], known)]
    ranges[:1] = ranges[:1] if row is None else [np.array([row])]
    box, rank = tuple(map(len, ranges)), len(stage.axes)
    scope = ChainMap(dict(zip(every, np.ix_(*ranges), strict=True)), known)
    flat = math.prod(box[:rank]), math.prod(box[rank:])
    results = evaluate(stage.exprs, scope, floats)
    where, *values = (np.broadcast_to(result, box).reshape(flat) for result in results)
    values = _reduce(stage.reducer, where, values, floats) if stage.reducer else values
    return [value.reshape(box[:rank]) for value in values]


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


def _reduce(
    reducer: Reducer, where: Array, values: list[Array], floats: type[Any] | None = None
) -> list[Array]:
    """Combines the columns pairwise, which serves any reducer and keeps sums accurate."""
    rows, columns = where.shape
    width = 1 << max(columns - 1, 0).bit_length()
    states = []
    for value, identity in zip(values, evaluate(reducer.identity, {}, floats), strict=True):
        states.append(np.full((rows, width), identity, numpy_dtype(identity.dtype.name)))
        np.copyto(states[-1][:, :columns], value, where=where)
    left, right = operands(reducer.dtypes)
    while (width := width // 2) > 0:
        halves = [s[:, 0::2] for s in states] + [s[:, 1::2] for s in states]
        results = evaluate(reducer.results, dict(zip(left + right, halves, strict=True)), floats)
        states = [np.broadcast_to(result, (rows, width)) for result in results]
    return states
