"""The memory that a config holds, where a group exists to keep a huge tensor out of it."""

import math
from collections.abc import Container, Sequence

from adjoint.ir.expr import Tensor, numpy_dtype
from schedules.cpu.overwriting import overwrites
from schedules.cpu.placement import Placement
from schedules.cpu.profile import Profile
from schedules.nests.nest import Nest
from schedules.work import Sizes

_SMALLEST_AVOIDED, _ALWAYS_AFFORDABLE = 2**22, 2**24  # bytes


def allowance(nests: Sequence[Nest], needed: Sequence[Tensor], sizes: Sizes) -> float:
    """A quarter of the largest tensor that a group avoids, within limits set by its arguments."""
    scratch = {tensor for nest in nests for tensor in nest.outputs}.difference(needed)
    arguments = sum(map(sizes.bytes, {t for n in nests for t in n.inputs + n.outputs} - scratch))
    avoided = max(map(sizes.bytes, scratch), default=0)
    if avoided <= max(2 * arguments, _SMALLEST_AVOIDED):
        return math.inf
    return max(min(avoided / 4, 2 * arguments), arguments, _ALWAYS_AFFORDABLE)


class ScratchModel:
    def __init__(self, profiles: Sequence[Profile], needed: Sequence[Tensor]) -> None:
        nests = [profile.nest for profile in profiles]
        written = {tensor for nest in nests for tensor in nest.outputs}
        self._own = written.difference(needed, overwrites(nests, needed))
        self.allowance = allowance(nests, needed, profiles[0].sizes)

    def held(self, placement: Placement) -> float:
        """The bytes of one nest's results and copies, for all the threads."""
        profile, levels = placement.profile, placement.blocking.levels
        threads = profile.cores if placement.blocking.parallel else 1

        def share(names: Container[str], depth: int) -> float:
            cut = (n / profile.extents[a] for a, n in levels[:depth] if a in names)
            return math.prod(cut) * (threads if depth else 1)

        total = 0.0
        for n, write in enumerate(profile.nest.writes):
            part = share(profile.indexed[n], placement.result_depth(n))
            staged = write.reducer is not None and placement.resumes(n) and placement.is_staged(n)
            copies = staged * (
                profile.sharing(placement.blocking)[1] if placement.is_shared(n) else 1
            )
            copies *= 2 if profile.long_sums[n] else 1  # they are float64
            total += sum(
                profile.sizes.bytes(t) * part * (copies + (t in self._own)) for t in write.tensors
            )
        for n, _ in placement.tiling.packs:
            read, depth = profile.reads[n], placement.copy_depth(n)
            itemsize = numpy_dtype(profile.operands[n].expr.dtype).itemsize
            total += profile.elements[n] * itemsize * share(read.strides, depth)
        return total
