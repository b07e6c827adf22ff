"""Which values a program's inputs may take, and random ones among them."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adjoint.ir import build, index
from adjoint.ir.evaluate import Array, evaluate, shape_at
from adjoint.ir.expr import (
    INDEX,
    Expr,
    Tensor,
    axis,
    const,
    dtype_range,
    is_float,
    numpy_dtype,
    walk,
)
from adjoint.ir.stage import Node, Stage, equations_in

_PLAIN_BOUND = 8


def integer_ranges(
    inputs: Sequence[Tensor], stages: Sequence[Node], sizes: Mapping[Expr, int]
) -> dict[Tensor, tuple[int, int]]:
    """For each integer input, a half-open range that keeps the reads it steers in bounds."""
    ranges = {}
    for tensor in inputs:
        if is_float(tensor.dtype):
            continue
        steered, extents, divides = _uses(tensor, stages, sizes)
        bound = min(min(extents, default=_PLAIN_BOUND), dtype_range(tensor.dtype)[1] + 1)
        strays = functools.partial(_strays, steered, tensor, sizes)
        # A read that may leave its tensor even at index 0 has a guard of its own.
        bound = bisect.bisect_right(range(1, bound + 1), strays(1), key=strays)
        ranges[tensor] = (int(divides and bound > 1), max(bound, 1))
    return ranges


def rising(inputs: Sequence[Tensor], stages: Sequence[Node]) -> set[Tensor]:
    """The integer inputs that are sorted in real use: offsets, and the numbers of documents."""
    sources = {tensor: {tensor} for tensor in inputs if not is_float(tensor.dtype)}
    found: set[Tensor] = set()
    for stage in equations_in(stages):
        for test in (e for e in walk(stage.exprs) if e.op in ("lt", "nonneg", "iszero")):
            atoms = [a for side in test.args if side.dtype == INDEX for a in index.terms(side)[0]]
            alike = len(atoms) == 2 and atoms[0].tensors == atoms[1].tensors
            if alike if test.op == "iszero" else any(atom.is_axis for atom in atoms):
                found.update(*(sources.get(t, ()) for t in test.tensors))
        for output in (output for output in stage.outputs if not is_float(output.dtype)):
            sources[output] = set().union(*(sources.get(t, ()) for t in stage.inputs))
    return found


def drawn(
    rng: np.random.Generator, dtype: str, shape: Sequence[int], interval: Sequence[Any] | None
) -> Array:
    """Uniform in `interval`, or else standard normal."""
    uniform: Any = rng.uniform if is_float(dtype) else rng.integers
    values = uniform(*interval, shape) if interval else rng.standard_normal(shape)
    return np.asarray(values, numpy_dtype(dtype))


def _uses(
    tensor: Tensor, stages: Sequence[Node], sizes: Mapping[Expr, int]
) -> tuple[list[Stage], list[int], bool]:
    """The stages that see its values, the extents those range over, and whether one divides."""
    derived, steered, extents, divides = {tensor}, [], [], False
    for node in stages:
        if derived.isdisjoint(node.inputs):
            continue
        if not (stage := node.equation):  # a scatter, say: any dimension may be the one indexed
            extents += [n for output in node.outputs for n in shape_at(output, sizes)]
            continue
        steered.append(stage)
        for expr in walk(stage.exprs):
            if expr.op == "load":
                pairs = zip(expr.args, shape_at(expr.value, sizes), strict=True)
                extents += [extent for at, extent in pairs if derived & at.tensors]
            elif expr.op in ("iszero", "nonneg", "eq", "lt") and derived & expr.tensors:
                sums = (part for part in expr.args if part.dtype == INDEX)
                inner = [atom for part in sums for atom in index.terms(part)[0] if atom.is_axis]
                extents += map(int, evaluate([a.extent for a in inner], sizes))
            elif expr.op in ("div", "floordiv", "floormod", "truncdiv", "truncmod"):
                divides |= bool(derived & expr.args[1].tensors)
        derived |= {output for output in stage.outputs if not is_float(output.dtype)}
    return steered, extents, divides


def _strays(stages: list[Stage], tensor: Tensor, sizes: Mapping[Expr, int], bound: int) -> int:
    """How many indices may be out of bounds, by intervals, if `tensor` lies in [0, bound)."""
    spans, count = {tensor: (0, bound - 1)}, 0

    def interval(expr: Expr) -> Expr:
        replacements = {size: const(value) for size, value in sizes.items()}
        for n, part in enumerate(walk([expr])):
            if part.is_axis:
                replacements[part] = axis(part.name, build.substitute(part.extent, replacements))
            elif part.op == "load" and part.value in spans:
                low, high = spans[part.value]
                replacements[part] = build.cast(axis(f"?{n}", high - low + 1) + low, part.dtype)
        return build.substitute(expr, replacements)

    for stage in stages:
        for read in stage.reads:
            for at, extent in zip(read.args, shape_at(read.value, sizes), strict=True):
                if spans.keys() & at.tensors:
                    reach = interval(at)
                    count += reach.lo < 0 or reach.hi >= extent
        if stage.reducer is None and not is_float(stage.outputs[0].dtype):
            value = interval(stage.values[0])
            if value.hi - value.lo < 2**31:
                spans[stage.outputs[0]] = value.lo, value.hi
    return count
