"""Programs that read transposed, sliced and expanded tensors where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tvm import te

from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.to_te import Exporter
from adjoint.ir.tvm.walks import producers_first


@dataclass(frozen=True)
class Layout:
    """A strided tensor as a view of its base: a contiguous tensor over the same memory.

    x[:, :4].T, for x of shape (5, 12), is base[3 * j, i] for a base of shape (13, 4).
    """

    shape: tuple[int, ...]
    indices: tuple[tuple[tuple[int, int], ...], ...]  # each a sum of (dimension of the view, step)

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout | None:
        """None for a tensor that is contiguous itself."""
        if tensor.is_contiguous():
            return None
        sizes, strides = tensor.shape, tensor.stride()
        outer = [dim for dim in range(tensor.ndim) if sizes[dim] > 1 and strides[dim]]
        outer.sort(key=lambda dim: -strides[dim])
        # Dimensions without gaps stay apart, so that the schedules still see their rows and edges.
        indices: list[tuple[tuple[int, int], ...]] = []
        block = 1
        while outer and strides[outer[-1]] == block:
            if any(strides[dim] % (block * sizes[outer[-1]]) for dim in outer[:-1]):
                break
            block *= sizes[outer[-1]]
            indices.insert(0, ((outer.pop(), 1),))
        if outer:
            indices.insert(0, tuple((dim, strides[dim] // block) for dim in outer))
        shape = (1 + sum(step * (sizes[dim] - 1) for dim, step in index) for index in indices)
        return Layout(tuple(shape), tuple(indices))

    def base(self, tensor: torch.Tensor) -> torch.Tensor:
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        return tensor.as_strided(self.shape, strides)

    def view(self, base: te.Tensor, like: te.Tensor) -> te.Tensor:
        def element(*axes: Any) -> Any:
            wide = [axis.astype("int64") for axis in axes]
            return base(*(sum(wide[dim] * step for dim, step in index) for index in self.indices))

        return te.compute(like.shape, element, like.name)


Layouts = tuple[Layout | None, ...]


def bases(tensors: Sequence[torch.Tensor], layouts: Layouts) -> list[torch.Tensor]:
    return [layout.base(x) if layout else x for x, layout in zip(tensors, layouts, strict=True)]


def over_bases(
    inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], layouts: Layouts
) -> tuple[Sequence[te.Tensor], Sequence[te.Tensor]]:
    """The same program, with the base of each strided input in its place."""
    if not any(layouts):
        return inputs, outputs
    importer, arguments, sources = Importer(keep_guards=True), [], {}
    for x, layout in zip(inputs, layouts, strict=True):
        arguments.append(te.placeholder(layout.shape, x.dtype, x.name) if layout else x)
        sources[importer.tensor(x)] = layout.view(arguments[-1], x) if layout else x
    stages = [stage for op in producers_first(outputs, inputs) for stage in importer.stages(op)]
    results, exporter = list(map(importer.tensor, outputs)), Exporter(importer)
    importer.te_tensors |= sources
    for stage in stages:
        exporter.stage(stage)
        importer.te_tensors |= sources  # a stage may also compute an input, which is still read
    return arguments, [importer.te_tensors[result] for result in results]
