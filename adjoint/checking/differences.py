"""Compares gradients with finite differences."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from tvm import te

from adjoint.api import differentiate
from adjoint.arguments import as_list, tensor_list
from adjoint.checking.runner import Runner, runner_for
from adjoint.graph import Graph
from adjoint.ir.evaluate import Array, shape_at
from adjoint.ir.expr import INDEX, Tensor, is_float, numpy_dtype
from adjoint.ir.input_ranges import drawn, integer_ranges
from adjoint.ir.scan import flattened
from adjoint.ir.tvm.walks import producers_first
from adjoint.reverse.graph_pass import EdgeRule, Override

_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# Tried in turn until the output is finite, to stay inside the domains of log, asin and acosh.
_VALUE_RANGES = ((-2.0, 2.0), (0.1, 0.9), (1.1, 2.0))
_FIRST_SIZE = 3


@dataclass(frozen=True)
class GradientReport:
    """The worst disagreement that `check_gradients` found, and how many elements it checked."""

    order: int
    input: str
    index: tuple[int, ...]
    analytic: float
    numeric: float
    error: float
    tolerance: float
    checked: int

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"gradients {'match' if self.ok else 'do not match'} finite differences "
            f"({self.checked} elements checked). The worst, at order {self.order}, is "
            f"{self.input}{list(self.index)}: {self.analytic:.7g} against {self.numeric:.7g}, "
            f"a relative error of {self.error:.1e} where {self.tolerance:.0e} is allowed"
        )


class GradientMismatchError(AssertionError):
    """A gradient disagrees with finite differences; `report` says where."""

    def __init__(self, report: GradientReport) -> None:
        super().__init__(report)
        self.report = report


def check_gradients(
    output: te.Tensor | Sequence[te.Tensor],
    inputs: te.Tensor | Sequence[te.Tensor],
    values: Mapping[te.Tensor, Any] | Sequence[Any] | None = None,
    *,
    order: int = 1,
    tolerance: float | None = None,
    samples: int = 128,
    seed: int = 0,
    override: Mapping[te.Tensor, Override] | None = None,
    fdiff: EdgeRule | None = None,
) -> GradientReport:
    """Checks every order of derivative up to `order`, with random heads, on this CPU.

    `values` holds arrays for any of the placeholders, or one for each of `inputs`; the rest are
    random. Of an input with more than `samples` elements, that many are checked. Returns the
    worst disagreement, or raises `GradientMismatchError` if it is beyond `tolerance`.
    """
    outputs, inputs = tensor_list(output, "output"), tensor_list(inputs, "inputs")
    if order < 1 or samples < 1:
        raise ValueError(f"order and samples must be at least 1, not {order} and {samples}")
    if computed := [t.name for t in inputs if not isinstance(t.op, te.PlaceholderOp)]:
        raise ValueError(f"only placeholders can be varied, and {computed[0]!r} is computed")
    point = _Point(outputs, inputs, _by_tensor(values, inputs), np.random.default_rng(seed))
    inputs = [t for t in inputs if is_float(str(t.dtype))]
    outputs = [t for t in outputs if is_float(str(t.dtype))]

    reports: list[GradientReport] = []
    for level in range(1, order + 1 if inputs and outputs else 0):
        forward = point.runner(outputs, widen=True)
        if level == 1:
            point.draw_until_finite(forward)
        arrays = list(point.arrays)
        heads = [point.add_head(t) for t in outputs]
        outputs = differentiate(outputs, inputs, heads, override, fdiff).result
        gradients = point.runner(outputs)
        allowed = tolerance or _tolerance(forward, gradients)
        for tensor, analytic in zip(inputs, gradients(point.arrays), strict=True):
            indices = _sample(analytic.shape, samples, point.rng)
            slopes = _Slopes(forward, arrays, point.arrays[len(arrays) :], point.position(tensor))
            for index, numeric, error in slopes.compare(analytic, indices):
                value = float(analytic[index])
                reports.append(
                    GradientReport(level, tensor.name, index, value, numeric, error, allowed, 0)
                )
        if not all(report.ok for report in reports):
            break
    if not reports:
        raise ValueError("there is nothing to check: it takes a float output and a float input")
    worst = max(reports, key=lambda report: report.error / report.tolerance)
    worst = replace(worst, checked=len(reports))
    if not worst.ok:
        raise GradientMismatchError(worst)
    return worst


def _by_tensor(values: Any, inputs: Sequence[te.Tensor]) -> list[tuple[te.Tensor, Any]]:
    if values is None or isinstance(values, Mapping):
        pairs = list((values or {}).items())
        tensor_list([tensor for tensor, _ in pairs], "the keys of values")
        return pairs
    if len(arrays := as_list(values)) != len(inputs):
        raise ValueError(f"values needs one array per input: {len(inputs)}, not {len(arrays)}")
    return list(zip(inputs, arrays, strict=True))


def _tolerance(forward: Runner, gradients: Runner) -> float:
    coarse_differences = 10 if forward.float_types != {"float64"} else 1
    return coarse_differences * max(_TOLERANCES[dtype] for dtype in gradients.float_types)


def _sample(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
    size = int(np.prod(shape))
    chosen = np.sort(rng.choice(size, min(size, count), replace=False))
    return [tuple(int(i) for i in np.unravel_index(flat, shape)) for flat in chosen]


class _Point:
    """The placeholders behind some outputs, and a value for each."""

    def __init__(
        self,
        outputs: Sequence[te.Tensor],
        inputs: Sequence[te.Tensor],
        given: Sequence[tuple[te.Tensor, Any]],
        rng: np.random.Generator,
    ) -> None:
        self.rng, self._graph = rng, Graph()
        self._stages = flattened(self._graph.stages_behind(outputs))
        if scalars := [v.name for v, e in self._graph.importer.sizes.items() if e.dtype != INDEX]:
            raise ValueError(f"cannot give {scalars[0]!r} a value: make it a 0-d te.placeholder")
        ops = producers_first([*inputs, *outputs])
        self._arguments = [op.output(0) for op in ops if isinstance(op, te.PlaceholderOp)]
        self._tensors = [self._graph.tensor(argument) for argument in self._arguments]
        self._given = {self._graph.tensor(t): np.asarray(array) for t, array in given}
        self._sizes = dict(zip(self._graph.importer.sizes.values(), itertools.count(_FIRST_SIZE)))
        for tensor, array in self._given.items():
            dims = zip(tensor.shape, array.shape, strict=False)
            self._sizes |= {extent: n for extent, n in dims if extent in self._sizes}
        for tensor, array in self._given.items():
            if array.shape != (shape := shape_at(tensor, self._sizes)):
                raise ValueError(
                    f"the value of {tensor.name!r} has shape {array.shape}, not {shape}"
                )
        self.arrays: list[Array] = []

    def position(self, tensor: te.Tensor) -> int:
        return self._tensors.index(self._graph.tensor(tensor))

    def runner(self, outputs: Sequence[te.Tensor], widen: bool = False) -> Runner:
        return runner_for(self._graph, self._arguments, outputs, self._sizes, widen)

    def draw_until_finite(self, forward: Runner) -> None:
        for bounds in _VALUE_RANGES:
            self.arrays = [self._draw(tensor, bounds) for tensor in self._tensors]
            if all(np.isfinite(output).all() for output in forward(self.arrays)):
                return
        raise ValueError("the output is not finite at this point: pass values at which it is")

    def add_head(self, output: te.Tensor) -> te.Tensor:
        self._arguments.append(te.placeholder(output.shape, output.dtype, name="head"))
        self.arrays.append(self._draw(self._graph.tensor(self._arguments[-1]), _VALUE_RANGES[0]))
        return self._arguments[-1]

    def _draw(self, tensor: Tensor, bounds: tuple[float, float]) -> Array:
        if tensor in self._given:
            return np.asarray(self._given[tensor], numpy_dtype(tensor.dtype))
        interval = integer_ranges([tensor], self._stages, self._sizes).get(tensor, bounds)
        return drawn(self.rng, tensor.dtype, shape_at(tensor, self._sizes), interval)


@dataclass(frozen=True)
class _Slopes:
    """Central differences of sum(head * output) along one argument."""

    forward: Runner
    arrays: list[Array]
    heads: list[Array]
    position: int

    def compare(
        self, analytic: Array, indices: Sequence[tuple[int, ...]]
    ) -> Iterator[tuple[tuple[int, ...], float, float]]:
        """(index, slope, error), with errors relative to the larger of the slope and its peers'."""
        epsilon = max(float(ml_dtypes.finfo(numpy_dtype(t)).eps) for t in self.forward.float_types)
        measured = [self._slope(index, epsilon) for index in indices]
        typical = float(np.mean([abs(s) for s, _ in measured if np.isfinite(s)] or [0]))
        for index, (slope, noise) in zip(indices, measured, strict=True):
            excess = abs(float(analytic[index]) - slope) - noise
            error = 0.0 if excess <= 0 else excess / (max(abs(slope), typical) or 1.0)
            yield index, slope, float(error) if np.isfinite(error) else np.inf

    def _slope(self, index: tuple[int, ...], epsilon: float) -> tuple[float, float]:
        """The slope, and how much of it may be the outputs' rounding."""
        arrays = list(self.arrays)
        moved = arrays[self.position].astype(self.forward.argument_types[self.position])
        arrays[self.position], centre = moved, float(moved[index])
        step = epsilon ** (1 / 3) * max(abs(centre), 0.1)
        moved[index] = centre + step
        upper, above = float(moved[index]), self.forward(arrays)
        moved[index] = centre - step
        width, below = upper - float(moved[index]), self.forward(arrays)
        triples = [
            (h.astype(float), a, b) for h, a, b in zip(self.heads, above, below, strict=True)
        ]
        rise = sum(np.sum(head * (a - b)) for head, a, b in triples)
        rounding = sum(np.sum(np.abs(head * a), where=a != b) for head, a, b in triples)
        return float(rise / width), float(4 * epsilon * rounding / width)
