"""Which contractions may round their operands to 16 bits."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from adjoint.ir.expr import HALVES, Expr, Tensor, is_float
from adjoint.ir.stage import Flow
from schedules.cuda.gpu import Gpu
from schedules.cuda.tensor.operands import is_exact


class Precision(NamedTuple):
    dtype: str
    pieces: int


class Halves:
    """Follows 16-bit data through a program. Its gradients, for one, are float32 on the way."""

    def __init__(self, outputs: Collection[Tensor], gpu: Gpu) -> None:
        self._outputs, self._gpu = outputs, gpu
        self._from_halves, self._to_halves = set[Tensor](), set[Tensor]()

    def learn(self, flows: Sequence[Flow], read_later: Collection[Tensor] = ()) -> None:
        for flow in flows:
            if any(map(self._comes_from_halves, flow.inputs)):
                self._from_halves.update(flow.outputs)
        kept_wide = {*self._outputs, *(t for t in read_later if t not in self._to_halves)}
        for flow in reversed(flows):
            ends = (t for t in flow.outputs if t.dtype in HALVES or t not in kept_wide)
            self._to_halves.update(ends)
            if not self._to_halves.issuperset(flow.outputs):
                kept_wide.update(flow.inputs)

    def _comes_from_halves(self, tensor: Tensor) -> bool:
        return tensor.dtype in HALVES or tensor in self._from_halves

    def are_rough(self, tensors: Iterable[Tensor]) -> bool:
        return all(self._comes_from_halves(t) for t in tensors if is_float(t.dtype))

    def rounding(self, result: Tensor, operands: Sequence[Expr]) -> Precision | None:
        """If an operand is 16-bit, the other comes from such data, and the result ends as such."""
        tensors = {tensor for operand in operands for tensor in operand.tensors}
        dtypes = {tensor.dtype for tensor in tensors}.intersection(HALVES)
        if len(dtypes) == 1 and self.are_rough(tensors) and result in self._to_halves:
            return self._if_supported(Precision(dtypes.pop(), 1))
        return None

    def exact(self, operands: Sequence[Expr]) -> Precision | None:
        dtype = next((h for h in HALVES if all(is_exact(x, h) for x in operands)), None)
        return self._if_supported(Precision(dtype, 1)) if dtype else None

    @property
    def in_pieces(self) -> Precision | None:
        """Three bfloat16 numbers hold the 24 bits of a float32, and two hold more than TF32."""
        return self._if_supported(Precision("bfloat16", 2 if self._gpu.tf32 else 3))

    def _if_supported(self, precision: Precision) -> Precision | None:
        return precision if precision.dtype == "float16" or self._gpu.arch >= 80 else None
