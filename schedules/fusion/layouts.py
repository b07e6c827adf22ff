"""Lets a nest write straight into the tensor that only reshapes or transposes its result."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Tensor
from adjoint.ir.stage import Flow
from schedules.nests.nest import Nest, Write, element_count, offset


def fold_rearrangements(nests: Sequence[Flow], outputs: Collection[Tensor]) -> list[Flow]:
    readers = Counter(tensor for nest in nests for tensor in nest.inputs)
    kept: list[Flow] = []
    producers: dict[Tensor, int] = {}
    for nest in nests:
        position = len(kept)
        if isinstance(nest, Nest) and _is_copy(nest):
            source = nest.values[0].value
            if source in producers and readers[source] == 1 and source not in outputs:
                producer = kept[producers[source]]
                if isinstance(producer, Nest) and (write := _redirected(producer.writes[0], nest)):
                    position, nest = producers[source], replace(producer, writes=(write,))
        kept[position : position + 1] = [nest]
        producers.update(dict.fromkeys(nest.outputs, position))
    return kept


def _is_copy(nest: Nest) -> bool:
    return nest.values[0].op == "load" and not nest.writes[0].reducer and nest.where is TRUE


def _redirected(write: Write, copy: Nest) -> Write | None:
    (read,), (target,) = copy.values, copy.targets
    if len(write.tensors) > 1 or write.cover or not build.in_bounds(write.targets[0]).equals(True):
        return None
    moving = [position for position in read.args if not position.equals(0)]
    whole = all(
        (position.equals(0) and extent.equals(1))
        or (position.is_axis and position.extent is extent)
        for position, extent in zip(read.args, read.value.shape, strict=True)
    )
    if whole and len(moving) == len(copy.axes) and set(moving) == set(copy.axes):
        places = {a: at for a, at in zip(read.args, write.index, strict=True) if a.is_axis}
        indices = tuple(build.substitute_all(target.args, places))
    elif offset(read) is offset(target) and _same_size(read.value, target.value):
        indices = tuple(index.unravel(offset(write.targets[0]), target.value.shape))
    else:
        return None
    return replace(write, tensors=(target.value,), index=indices)


def _same_size(a: Tensor, b: Tensor) -> bool:
    return element_count(a.shape) is element_count(b.shape) and element_count(a.shape).is_const
