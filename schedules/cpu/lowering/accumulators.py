"""The registers in which one reduction of a tile builds up."""

from collections.abc import Mapping, Sequence

from adjoint.ir import build, ranking
from adjoint.ir.expr import Expr, Tensor, const, is_float
from adjoint.ir.reducers import RANKINGS, Reducer
from schedules.code.statements import Assign, cell, lane
from schedules.nests.extremes import with_later

TilePoint = tuple[int, ...]


class Accumulators:
    """One vector for each slot and each component of the reducer's state."""

    def __init__(
        self, reducer: Reducer, slots: Sequence[TilePoint], lanes: int, in_order: bool, long: bool
    ) -> None:
        """`in_order` promises that an argmax sees increasing positions, which is cheaper."""
        self.reducer, self.slots, self._lanes, self._in_order = reducer, slots, lanes, in_order
        self._long = long
        self._registers = {
            slot: [Tensor("acc", (const(lanes),), dtype) for dtype in reducer.dtypes]
            for slot in slots
        }
        self.tensors = [tensor for state in self._registers.values() for tensor in state]

    def state(self, slot: TilePoint, lanes: int | None = None, first: int = 0) -> list[Expr]:
        return [cell(t, lane(lanes or self._lanes) + first) for t in self._registers[slot]]

    def set(self, values: Mapping[TilePoint, Sequence[Expr]]) -> Assign:
        return Assign([p for s, v in values.items() for p in zip(self.state(s), v, strict=True)])

    def add(self, slot: TilePoint, values: Sequence[Expr], mask: Expr) -> list[tuple[Expr, Expr]]:
        state = self.state(slot)
        combined = self._combine(state, values)
        return [
            (old, build.select(mask, new, old)) for old, new in zip(state, combined, strict=True)
        ]

    def gate(self, slot: TilePoint, values: Sequence[Expr]) -> Expr | None:
        """For a costly update that is seldom needed: whether any lane may need it."""
        if self._in_order and self._long:
            old, new = self.state(slot)[0], values[0]
            return build.call(
                "any_lane", ~(new <= old if self.reducer.kind == "argmax" else old <= new)
            )
        if self.reducer.kind not in RANKINGS:
            return None
        entries, largest = ranking.entries_of(self.state(slot)), self.reducer.kind == "largest"
        return build.call("any_lane", ranking.may_enter(entries, values[0], largest))

    def _combine(self, state: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
        kind, old, new = self.reducer.kind, state[0], values[0]
        if kind == "sum" and is_float(new.dtype):
            match new:
                case Expr("mul", (a, b)):
                    return [build.call("fma", a, b, old)]
                case Expr("neg", (Expr("mul", (a, b)),)):
                    return [build.call("fma", -a, b, old)]
        if kind in ("max", "min"):
            return self.reducer.combine(values, state)  # the NaN test stays off the serial chain
        if self._in_order:
            return with_later(kind, state, values)
        return self.reducer.combine(state, values)

    def fold(self, slots: Sequence[TilePoint]) -> list[Assign]:
        """Reduces all the lanes of `slots` into the first lane of the first."""
        target, steps = slots[0], []
        for slot in slots[1:]:
            steps.append(
                self.set({target: self.reducer.combine(self.state(target), self.state(slot))})
            )
        half = self._lanes // 2
        while half:
            low, high = self.state(target, half), self.state(target, half, half)
            steps.append(Assign(list(zip(low, self.reducer.combine(low, high), strict=True))))
            half //= 2
        return steps
