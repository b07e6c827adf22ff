"""Scratch whose rows or planes would fall in the same sets of the cache gets a gap after each."""

from collections.abc import Sequence

from adjoint.ir.expr import Tensor, numpy_dtype, walk
from schedules.nests.nest import Nest

_LINE = 64
_ALIASING_ROWS, _ALIASING_PLANES = 1024, 4096  # bytes apart
_FEWEST_ROWS = 8  # in a plane, so that one more takes little memory


def with_gaps(scratch: Tensor, held: Sequence[Tensor], nests: Sequence[Nest]) -> Tensor:
    """The tensors in `held` are to be stored in it."""
    reads = [read for nest in nests for read in nest.reads if read.value in held]
    targets = [target for nest in nests for target in nest.targets if target.value in held]
    shape, stride = list(scratch.shape), numpy_dtype(scratch.dtype).itemsize
    for dim in reversed(range(1, len(shape))):
        if not shape[dim].is_const:
            break
        extent, is_last = shape[dim].value, dim == len(shape) - 1
        crowds = stride * extent % (_ALIASING_ROWS if is_last else _ALIASING_PLANES) == 0
        passes_the_end = any(read.args[dim].hi >= extent for read in reads)  # and must find zero
        is_joined = any(e.op == "floormod" for e in walk(a.args[dim] for a in reads + targets))
        if crowds and not passes_the_end and not is_joined:
            shape[dim] += _LINE // stride if is_last else int(extent >= _FEWEST_ROWS)
        stride *= shape[dim].value
    return (
        Tensor(scratch.name, tuple(shape), scratch.dtype)
        if tuple(shape) != scratch.shape
        else scratch
    )
