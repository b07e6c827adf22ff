"""Lets scratch tensors with disjoint lifetimes share memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, numpy_dtype
from schedules.code.statements import Allocate, Block, Grid, nested_in, touched
from schedules.nests.nest import element_count
from schedules.work import Sizes


@dataclass
class Slot:
    dtype: str
    elements: Expr
    tensors: list[Tensor]
    busy_until: int


def assign_slots(tensors: Sequence[Tensor], body: Block) -> list[Slot]:
    """Best fit over the statements of `body`. Tensors that it never touches get no slot."""
    uses: dict[Tensor, list[int]] = defaultdict(list)
    for n, statement in enumerate(body if tensors else ()):
        for tensor in set(touched(statement)):
            uses[tensor].append(n)
    spans = {tensor: uses[tensor] for tensor in tensors if tensor in uses}
    sizes = Sizes()
    slots: list[Slot] = []
    for tensor, steps in sorted(spans.items(), key=lambda item: item[1][0]):
        elements = element_count(tensor.shape)
        free = [s for s in slots if s.busy_until < steps[0] and s.dtype == tensor.dtype]
        if not free:
            slots.append(Slot(tensor.dtype, elements, [tensor], steps[-1]))
            continue
        slot = min(free, key=lambda s: abs(sizes.of(s.elements) - sizes.of(elements)))
        slot.elements = build.maximum(slot.elements, elements)
        slot.tensors.append(tensor)
        slot.busy_until = steps[-1]
    return slots


def peak_bytes(block: Block, sizes: Sizes, threads: int) -> int:
    """The most scratch memory that `block` holds at once, when grids run on `threads`."""
    peak = 0
    for statement in block:
        inner = nested_in(statement)
        held = peak_bytes(inner, sizes, threads) * (threads if isinstance(statement, Grid) else 1)
        if isinstance(statement, Allocate) and statement.scope == "global":
            slots = assign_slots(statement.tensors, statement.body)
            held += sum(sizes.of(s.elements) * numpy_dtype(s.dtype).itemsize for s in slots)
        peak = max(peak, held)
    return peak
