"""The kernels around a reduction that blocks share: fills before it, and collections after."""

from collections import defaultdict
from collections.abc import Sequence

from adjoint.ir.expr import Expr, Tensor, axis
from schedules.nests.nest import Nest, Write
from schedules.nests.partials import collection, partials_of, stores


class Results:
    def __init__(self) -> None:
        self.scratch: list[Tensor] = []
        self.fills: list[Nest] = []
        self.followers: list[Nest] = []  # of the collections
        self._collected: dict[tuple[Expr, ...], list[Write]] = defaultdict(list)

    def fill(self, write: Write) -> None:
        """Starts a scatter's tensors at the identity."""
        assert write.reducer
        axes = tuple(axis(f"i{n}", extent) for n, extent in enumerate(write.tensors[0].shape))
        self.fills.append(Nest(axes, tuple(stores(write.tensors, axes, write.reducer.identity))))

    def split(self, write: Write, kept: Sequence[Expr], chunk: Expr, chunks: int) -> list[Expr]:
        """Where block number `chunk` puts its part of a result."""
        at = axis("part", chunks), *kept
        partials = partials_of(tuple(a.extent for a in at), [t.dtype for t in write.tensors])
        self.scratch += partials
        self._collected[at].append(collection(write, partials, at))
        return [partial[(chunk, *kept)] for partial in partials]

    @property
    def collections(self) -> list[Nest]:
        return [Nest(axes, tuple(writes)) for axes, writes in self._collected.items()]
