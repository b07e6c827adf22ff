"""Copies an operand's tensor, once, into a form that blocks can fetch 16 bytes at a time.

    x[n, c, h + r - 1, w + s - 1]   ->   packed[n, h + r - 1, w + s - 1, c]

The copy is rounded to 16 bits where that is allowed, and its rows are padded to whole chunks.
"""

from collections.abc import Sequence

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.scan import axes_over
from schedules.cuda.lowering.positions import pieces
from schedules.cuda.tensor.operands import CHUNK, as_copy, masked, runs_along
from schedules.cuda.tensor.planning.precision import Precision
from schedules.nests.nest import Nest, Write
from schedules.work import Sizes

_LEAST_REUSE = 32


class Packer:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._packed = sizes, dict[tuple[Tensor, int, str], Tensor]()
        self.nests: list[Nest] = []

    def arranged(
        self, operand: Expr, choices: Sequence[Expr], precision: Precision, points: int
    ) -> tuple[dict[Expr, Expr], Expr | None]:
        """Any read to replace, and the one of the axes in `choices` that the chunks then follow."""
        if not (copy := as_copy(operand)) or copy.read.dtype not in ("float32", precision.dtype):
            return {}, None
        read, tensor = copy.read, copy.read.value
        dtype = precision.dtype if precision.pieces == 1 else tensor.dtype
        running = next((a for a in choices if runs_along(operand, a, tensor.dtype)), None)
        dims = [n for n, at in enumerate(read.args) if at in choices and _is_alone(at, read)]
        is_ready = running is not None and dtype == tensor.dtype
        if is_ready or points < _LEAST_REUSE * self._sizes.elements(tensor):
            return {}, running
        if running is not None:
            return {read: self._reading(read, len(read.args) - 1, dtype)}, running
        return (
            ({read: self._reading(read, dims[-1], dtype)}, read.args[dims[-1]])
            if dims
            else ({}, None)
        )

    def _reading(self, read: Expr, last: int, dtype: str) -> Expr:
        tensor = read.value
        order = [*(n for n in range(len(read.args)) if n != last), last]
        if (tensor, last, dtype) not in self._packed:
            padded = [
                *tensor.shape[:last],
                pieces(tensor.shape[last], CHUNK) * CHUNK,
                *tensor.shape[last + 1 :],
            ]
            axes, packed = (
                axes_over(padded),
                Tensor("packed", tuple(padded[n] for n in order), dtype),
            )
            value = masked(build.cast(tensor[axes], dtype), axes[last] < tensor.shape[last])
            write = Write((packed,), tuple(axes[n] for n in order), (value,))
            self.nests.append(Nest(axes, (write,)).without_unit_axes())
            self._packed[tensor, last, dtype] = packed
        moved = self._packed[tensor, last, dtype][tuple(read.args[n] for n in order)]
        return masked(build.cast(moved, read.dtype), read.args[last] < tensor.shape[last])


def _is_alone(position: Expr, read: Expr) -> bool:
    return sum(position in at.vars for at in read.args) == 1


def chunkable(group: Sequence[Expr]) -> list[Expr]:
    """The axes that may come last in a joined one, with no chunk reaching across their end."""
    return [a for a in group if len(group) == 1 or (a.extent % CHUNK).equals(0)]
