"""Cuts time into chunks that run side by side, where the step is associative.

    s[t] = a[t] * s[t - 1] + b[t]    ->    A[c], B[c] = what chunk c does to a state
                                           start[c]   = A[c - 1] * start[c - 1] + B[c - 1]
                                           rows[r, c] = the step as it was, from start[c]

A running max or min is cut likewise. Only the starts use the algebra, in float64.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const, is_float, loads, walk
from adjoint.ir.scan import indices_of, viewing
from adjoint.ir.stage import Nodes, Stage, map_of, mapped
from schedules.fusion.scans.cycles import States, cycle_of
from schedules.nests.nest import offset
from schedules.work import Sizes

_USUAL_LENGTH = 32  # so short that neighbouring chunks are one stream to a prefetcher
_FEWEST_CHUNKS = 64
_FILLS_A_VECTOR = 8


class _Step(NamedTuple):
    """new = `kind`(`factor` * old, `term`), where the kind is sum, max or min."""

    kind: str
    factor: Expr
    term: Expr


def cut_into_chunks(
    graph: Nodes, states: States, outputs: Collection[Tensor], sizes: Sizes, enough: int
) -> tuple[Nodes, dict[Tensor, int]]:
    """For long scans that have fewer than `enough` points in a step, or run along rows."""
    states, pending = dict(states), list(states)
    while pending:
        state = pending.pop()
        cycle = cycle_of(state, graph)
        stage = map_of(cycle[0]) if len(cycle) == 1 and states[state] == 1 else None
        if not stage or sizes.of(state.shape[0]) <= _FEWEST_CHUNKS * _USUAL_LENGTH:
            continue
        chunks = _Chunks.of(stage, sizes)
        if chunks and (chunks.along_rows or sizes.points(stage.axes[1:]) < enough):
            position, made = graph.index(stage), chunks.stages()
            opaque = (node.inputs for node in graph if not node.equation)
            copy = replace(stage, values=(state[indices_of(stage.axes)],))
            whole = [copy] if state in set(outputs).union(*opaque) else []
            later = mapped([*whole, *graph[position + 1 :]], chunks.reading)
            graph = [*mapped(graph[:position], chunks.reading), *made, *later]
            del states[state]
            states |= {s.outputs[0]: 1 for s in made if s.outputs[0] in s.inputs}
            pending.append(chunks.starts)
    return graph, states


class _Chunks:
    def __init__(self, stage: Stage, row: Expr, update: Expr, step: _Step, sizes: Sizes) -> None:
        self._stage, self._row, self._update, self._step = stage, row, update, step
        (self._state,), self._others = stage.outputs, stage.axes[1:]
        self._length = _length_for(row.extent)
        self._chunk = axis("chunk", (row.extent + (self._length - 1)) // self._length)
        least = sizes.elements(self._state) // 2
        reads = [r for r in loads([update]) if sizes.elements(r.value) >= least]
        reads = [read for read in reads if read.value is not self._state]
        self.along_rows = any(index.coefficient(offset(read), row) in (1, -1) for read in reads)
        self._chunks_last = self.along_rows or sizes.points(self._others) < _FILLS_A_VECTOR
        dtype = self._state.dtype
        self._wide = "float64" if is_float(dtype) and step.kind == "sum" else dtype
        self.starts = Tensor("start", (self._chunk.extent, *self._state.shape[1:]), self._wide)
        self._rows = self._history("chunked", dtype)

    @classmethod
    def of(cls, stage: Stage, sizes: Sizes) -> "_Chunks | None":
        row = axis("row", stage.axes[0].extent - 1)
        update = build.substitute(stage.values[0], {stage.axes[0]: row + 1})
        old = stage.outputs[0][row, *indices_of(stage.axes[1:])]
        step = _as_step(update, old)
        return cls(stage, row, update, step, sizes) if step else None

    def _placed(self, chunk: Expr, others: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return (*others, chunk) if self._chunks_last else (chunk, *others)

    def _history(self, name: str, dtype: str) -> Tensor:
        shape = self._placed(self._chunk.extent, self._state.shape[1:])
        return Tensor(name, (const(self._length + 1), *shape), dtype)

    def _from(self, history: Tensor, start: Expr, step: Callable[[Expr], Expr]) -> Stage:
        """Every chunk, step by step. The last one may run past the end, on zeros."""
        turn = axis("turn", self._length + 1)
        value = step(history[turn - 1, *self._placed(self._chunk, indices_of(self._others))])
        value = build.substitute(value, {self._row: self._chunk * self._length + turn - 1})
        axes = turn, *self._placed(self._chunk, self._others)
        return Stage((history,), axes, (build.select(turn < 1, start, value),))

    def _updated(self, old: Expr) -> Expr:
        own = self._state[self._row, *indices_of(self._others)]
        return build.substitute(self._update, {own: old})

    def _total(self, kind: str, value: Expr) -> Stage:
        turn, axes = axis("turn", self._length), (self._chunk, *self._others)
        value = build.substitute(value, {self._row: self._chunk * self._length + turn})
        total = Tensor("total", self.starts.shape, self._wide)
        reducer = reducers.simple(kind, self._wide)
        return Stage((total,), axes, (build.cast(value, self._wide),), (turn,), reducer)

    def stages(self) -> list[Stage]:
        (kind, factor, term), chunk, others = self._step, self._chunk, indices_of(self._others)
        dtype, value = self._state.dtype, self.starts[chunk - 1, *others]
        if factor.equals(1):
            stages = [self._total(kind, term)]
            value = reducers.COMBINE[kind](value, self._of_last_chunk(stages[0]))
        else:
            scale = build.cast(factor, self._wide)
            stages = [
                self._from(self._history("A", self._wide), const(1, self._wide), scale.__mul__)
            ]
            if term.equals(0):  # a start of zero stays so, unless a factor is not finite
                stages.append(self._total("sum", factor * 0))
            else:
                stages.append(self._from(self._history("B", dtype), const(0, dtype), self._updated))
            a, b = map(self._of_last_chunk, stages)
            # Step by step, a start of zero would never meet an overflow of A.
            value = build.select(build.eq(value, 0), b, a * value + b)
        init = build.substitute(self._stage.values[0], {self._stage.axes[0]: const(0)})
        value = build.select(chunk < 1, build.cast(init, self._wide), value)
        stages.append(Stage((self.starts,), (chunk, *self._others), (value,)))
        start = build.cast(self.starts[chunk, *others], self._state.dtype)
        return [*stages, self._from(self._rows, start, self._updated)]

    def _of_last_chunk(self, stage: Stage) -> Expr:
        chunk, others = self._chunk - 1, indices_of(self._others)
        at = (
            (chunk, *others)
            if stage.reducer
            else (const(self._length), *self._placed(chunk, others))
        )
        return build.cast(stage.outputs[0][at], self._wide)

    def reading(self, stage: Stage) -> Stage:
        """A row between two chunks is in both. A read takes it from the side that it stays on."""

        def view(at: tuple[Expr, ...]) -> Expr:
            def from_chunk(shift: int) -> Expr:
                chunk, turn = (at[0] - shift) // self._length, (at[0] - shift) % self._length
                return self._rows[turn + shift, *self._placed(chunk, at[1:])]

            if (at[0] < self._row.extent) is TRUE:
                return from_chunk(0)
            return build.select(
                at[0] >= 1, from_chunk(1), self._rows[0, *self._placed(const(0), at[1:])]
            )

        return viewing(stage, {self._state: view}) if self._state in stage.inputs else stage


def _length_for(steps: Expr) -> int:
    """One that divides the steps if there is one, as then no chunk needs a mask."""
    lengths = range(_USUAL_LENGTH // 2, 2 * _USUAL_LENGTH)
    dividing = [n for n in lengths if steps.is_const and steps.value % n == 0]
    return min(dividing, key=lambda n: (n % 8 > 0, abs(n - _USUAL_LENGTH)), default=_USUAL_LENGTH)


def _as_step(update: Expr, old: Expr) -> _Step | None:
    one, zero = const(1, old.dtype), const(0, old.dtype)
    if update.op in ("max", "min") and old in update.args:
        (term, *_) = [arg for arg in update.args if arg is not old] or [old]
        return None if old.value in term.tensors else _Step(update.op, one, term)
    forms: dict[Expr, tuple[Expr, Expr]] = {old: (one, zero)}
    for expr in walk([update]):
        if old.value not in expr.tensors:
            forms[expr] = (const(0, expr.dtype), expr) if expr.dtype == old.dtype else (expr, expr)
        elif expr is not old and expr.dtype == old.dtype and (form := _affine(expr, forms, old)):
            forms[expr] = form
    return _Step("sum", *forms[update]) if update in forms else None


def _affine(
    expr: Expr, forms: dict[Expr, tuple[Expr, Expr]], old: Expr
) -> tuple[Expr, Expr] | None:
    """(a, b) with expr = a * old + b, given those of its operands."""
    match expr:
        case Expr("select", (Expr("eq", (gate, zero)), nothing, product)) if product in forms:
            # A gradient's guard, 0 if g == 0 else g * x.
            if zero is nothing and zero.equals(0) and product.op == "mul" and gate in product.args:
                return forms[product]
    if not all(arg in forms for arg in expr.args):
        return None
    carried = [old.value in arg.tensors for arg in expr.args]
    linear = expr.op in ("add", "sub", "neg") or (expr.op == "select" and not carried[0])
    scaled = (expr.op == "mul" and not all(carried)) or (expr.op == "div" and not carried[1])
    if not linear and not scaled:
        return None

    def part(n: int) -> Expr:
        args = [forms[a][n] if c or linear else a for a, c in zip(expr.args, carried, strict=True)]
        vanishes = scaled and args[carried.index(True)].equals(0)
        return const(0, expr.dtype) if vanishes else build.rebuild(expr, args)

    return part(0), part(1)
