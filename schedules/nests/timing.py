"""When the nests of a scan run, and the rings that hold their latest rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, const
from schedules.nests.nest import Nest


@dataclass(frozen=True)
class Timing:
    """At each step where `runs` holds, a nest computes the `row` of its axis TIME.

    A nest that replays a chunk does so inside a loop over `turn`, at the steps where `replays`.
    """

    row: Expr
    runs: Expr
    turn: Expr | None = None
    replays: Expr = TRUE


class Ring(NamedTuple):
    """Only the latest `length` rows of the tensor are ever read."""

    tensor: Tensor
    length: int


class Rings:
    """Small tensors in place of some large ones: s[t, i] -> ring[t % length, i]."""

    def __init__(self, nests: Sequence[Nest], lengths: Mapping[Tensor, tuple[int, int]]) -> None:
        """`lengths` are (dimension, rows to keep). The tensors of one write fold alike."""
        self._folds = dict(lengths)
        for write in (write for nest in nests for write in nest.writes):
            if all(tensor in lengths for tensor in write.tensors):
                self._folds |= dict.fromkeys(write.tensors, max(lengths[t] for t in write.tensors))
            else:
                self._folds = {t: f for t, f in self._folds.items() if t not in write.tensors}
        self.names = {
            tensor: replace(tensor, shape=_with(tensor.shape, dim, const(length)))
            for tensor, (dim, length) in self._folds.items()
        }

    def folded(self, nest: Nest) -> Nest:
        """An access beyond the tensor's rows stays out of bounds."""

        def rule(expr: Expr) -> Expr | None:
            if expr.op != "load" or expr.value not in self._folds:
                return None
            dim, length = self._folds[expr.value]
            row, ring = expr.args[dim], self.names[expr.value]
            inside = (row >= 0) & (row < expr.value.shape[dim])
            return ring[_with(expr.args, dim, build.select(inside, row % length, -1))]

        return nest.rewritten(lambda exprs: build.transform(exprs, rule))


def _with(items: Sequence[Expr], dim: int, item: Expr) -> tuple[Expr, ...]:
    return *items[:dim], item, *items[dim + 1 :]
