"""Programs that read transposed, sliced and expanded tensors where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tvm import te, tirx

from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.to_te import Exporter
from adjoint.ir.tvm.walks import producers_first


@dataclass(frozen=True)
class Layout:
    """A strided tensor as a view of its base: a contiguous tensor over the same memory.

    x[:, :4].T, for x of shape (5, 12), is base[3 * j, i] for a base of shape (13, 4).
    """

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
        return Layout(tuple(indices))

    @property
    def suits_any_size(self) -> bool:
        """The step along an outer dimension of a slice would change with the inner sizes."""
        return all(len(index) == 1 for index in self.indices)

    def shape_for(self, sizes: Sequence[Any]) -> list[Any]:
        """That of the base."""
        spans = ([(sizes[dim], step) for dim, step in index] for index in self.indices)
        return [
            span[0][0]
            if len(span) == span[0][1] == 1
            else 1 + sum(step * (n - 1) for n, step in span)
            for span in spans
        ]

    def describes(self, tensor: torch.Tensor) -> bool:
        shape, strides = self.shape_for(tensor.shape), [0] * tensor.ndim
        for position, index in enumerate(self.indices):
            for dim, step in index:
                strides[dim] = step * math.prod(shape[position + 1 :])
        actual = zip(tensor.shape, tensor.stride(), strides, strict=True)
        return not tensor.numel() or all(n == 1 or a == b for n, a, b in actual)

    def base(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = [max(n, 0) for n in self.shape_for(tensor.shape)]
        if not tensor.numel():
            return tensor.new_zeros(shape)
        return tensor.as_strided(shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))])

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
        sizes = [n.value if isinstance(n, tirx.IntImm) else n for n in x.shape]
        arguments.append(te.placeholder(layout.shape_for(sizes), x.dtype, x.name) if layout else x)
        sources[importer.tensor(x)] = layout.view(arguments[-1], x) if layout else x
    stages = [stage for op in producers_first(outputs, inputs) for stage in importer.stages(op)]
    results, exporter = list(map(importer.tensor, outputs)), Exporter(importer, keeps_ranges=True)
    importer.te_tensors |= sources
    for stage in stages:
        exporter.stage(stage)
        importer.te_tensors |= sources  # a stage may also compute an input, which is still read
    return arguments, [importer.te_tensors[result] for result in results]
