"""A map may store its result over an operand that nothing reads afterwards."""

from collections.abc import Collection, Sequence

from adjoint.ir.expr import Tensor
from schedules.nests.nest import Nest


def overwrites(nests: Sequence[Nest], needed: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """{scratch tensor: the earlier one whose memory it can take}, in the order of the nests."""
    last_read = {tensor: n for n, nest in enumerate(nests) for tensor in nest.inputs}
    scratch = {t for nest in nests for w in nest.writes for t in w.tensors if len(w.tensors) == 1}
    scratch.difference_update(needed)
    taken: dict[Tensor, Tensor] = {}
    for n, nest in enumerate(nests):
        for write in (w for w in nest.writes if not w.reducer and w.tensors[0] in scratch):
            (new,) = write.tensors
            for old in nest.inputs:
                free = old in scratch and last_read[old] == n and old not in taken.values()
                alike = (old.shape, old.dtype) == (new.shape, new.dtype)
                in_step = all(read.args == write.index for read in nest.reads if read.value is old)
                if free and alike and in_step and write.indexed.issuperset(nest.axes):
                    taken.setdefault(new, old)
    return taken
