"""A recurrence in one normal form, which differentiation and scheduling share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const
from adjoint.ir.stage import Node, Nodes, Stage

LONGEST_LAG = 4096

Views = Mapping[Tensor, Callable[[tuple[Expr, ...]], Expr]]
"""For some tensors, what to read in their place at given indices."""


@dataclass(frozen=True, eq=False)
class Scan:
    """outputs[t] = inits[t] in the first rows, and updates[t - first] in the others.

    Each stage of the body has one row for each step, along its first axis. It reads earlier
    stages of the body in that same row, and the outputs a bounded number of rows back:

        u[t, i] = s[t - 1, i] * a[t, i], for 1 <= t < n   ->   u[r, i] = s[r, i] * a[r + 1, i]
    """

    outputs: tuple[Tensor, ...]
    inits: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    body: tuple[Stage, ...]
    tags: Mapping[Tensor, str] = field(default_factory=dict)
    origins: Mapping[Tensor, Tensor] = field(default_factory=dict)  # the user's own tensors
    equation = None

    @property
    def first(self) -> int:
        return int(self.inits[0].shape[0].value)

    @property
    def steps(self) -> Expr:
        return self.updates[0].shape[0]

    @property
    def is_loop(self) -> bool:
        return self.steps.hi > 1

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        own = {*self.outputs, *(tensor for stage in self.body for tensor in stage.outputs)}
        read = (tensor for stage in self.body for tensor in stage.inputs if tensor not in own)
        return tuple(dict.fromkeys([*self.inits, *read]))

    def renamed(self, names: Mapping[Tensor, Tensor]) -> Scan:
        outputs, inits = (tuple(names.get(t, t) for t in ts) for ts in (self.outputs, self.inits))
        body = tuple(stage.reading(names) for stage in self.body)
        return replace(self, outputs=outputs, inits=inits, body=body)

    def lag(self, stage: Stage, read: Expr) -> Expr:
        """How many rows back a stage of the body reads an output."""
        return row_of(stage) + self.first - read.args[0]

    def flattened(self) -> list[Stage]:
        """The body and then the outputs, which the body reads unless there is only one step."""
        starts = {} if self.is_loop else dict(zip(self.outputs, self.inits, strict=True))
        states = []
        for output, init, update in zip(self.outputs, self.inits, self.updates, strict=True):
            t, *rest = indices = indices_of(axes := axes_over(output.shape))
            value = build.select(t < self.first, init[indices], update[t - self.first, *rest])
            states.append(Stage((output,), axes, (value,)))
        return [*(stage.reading(starts) for stage in self.body), *states]


def flattened(nodes: Iterable[Node]) -> Nodes:
    """With each scan's stages in its place, so that some read a tensor that comes later."""
    return [part for n in nodes for part in (n.flattened() if isinstance(n, Scan) else [n])]


def axes_over(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(axis(f"i{n}", extent) for n, extent in enumerate(shape))


def indices_of(axes: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(const(0) if a.extent.equals(1) else a for a in axes)


def row_of(stage: Stage) -> Expr:
    return indices_of(stage.axes)[0]


def viewing(stage: Stage, views: Views) -> Stage:
    def rule(expr: Expr) -> Expr | None:
        return views[expr.value](expr.args) if expr.op == "load" and expr.value in views else None

    return stage.rewritten(lambda exprs: build.transform(exprs, rule))


def by_rows(stage: Stage, dim: int, rows: Expr, position: Callable[[Expr], Expr]) -> Stage:
    """`stage` with new outputs, whose row r is what it had at `position(r)` along `dim`."""
    old, rest = stage.axes[dim], stage.axes[:dim] + stage.axes[dim + 1 :]
    axes = axis(old.name, rows), *rest
    moved = {old: position(indices_of(axes)[0])}
    outputs = tuple(replace(t, shape=tuple(a.extent for a in axes)) for t in stage.outputs)
    stage = stage.rewritten(lambda exprs: build.substitute_all(exprs, moved))
    return replace(stage, outputs=outputs, axes=axes)


def without(indices: Sequence[Expr], dim: int) -> tuple[Expr, ...]:
    return *indices[:dim], *indices[dim + 1 :]


class Normaliser:
    """Makes a `Scan` of a te.scan's parts. `stages` are those that depend on a state.

    A stage that is read at two distances from the step gets a copy for each.
    """

    def __init__(
        self,
        states: Mapping[Tensor, Tensor],
        inits: Sequence[Tensor],
        stages: Sequence[Stage],
        name_of: Callable[[Tensor], str],
    ) -> None:
        """`states` maps each placeholder to its output."""
        self._states, self._inits, self._stages = states, tuple(inits), stages
        self._name_of, self._inner = name_of, {t: stage for stage in stages for t in stage.outputs}
        first, length = inits[0].shape[0], next(iter(states.values())).shape[0]
        if not first.is_const:
            raise ValueError(f"{name_of(inits[0])!r} must hold a fixed number of initial steps")
        self._first, self._length = first, length
        self._steps = const(0) if (length - first).hi < 0 else length - first
        self._copies: dict[tuple[Tensor, int, int], Tensor] = {}
        self._wanted: dict[Tensor, dict[tuple[int, int], None]] = {}

    def scan(self, updates: Sequence[Tensor]) -> Scan:
        last = []
        for update in updates:
            axes = axes_over(update.shape)
            copy = Stage(
                (replace(update, name=f"{update.name}'"),), axes, (update[indices_of(axes)],)
            )
            last.append(self._instance(copy, 0, 0))
        body: list[Stage] = []
        for stage in reversed(self._stages):
            places = dict.fromkeys(p for t in stage.outputs for p in self._wanted.get(t, ()))
            for place in places:
                outputs = tuple(self._copy(tensor, *place) for tensor in stage.outputs)
                body.insert(0, replace(self._instance(stage, *place), outputs=outputs))
        origins = {copy: tensor for (tensor, _, _), copy in self._copies.items()}
        results = tuple(stage.outputs[0] for stage in last)
        return Scan(tuple(self._states.values()), self._inits, results, (*body, *last), {}, origins)

    def _copy(self, tensor: Tensor, dim: int, offset: int) -> Tensor:
        """The rows of `tensor` that lie `offset` from each step, along `dim`."""
        if (tensor, dim, offset) not in self._copies:
            shape = self._steps, *without(tensor.shape, dim)
            self._copies[tensor, dim, offset] = replace(tensor, shape=shape)
            self._wanted.setdefault(tensor, {})[dim, offset] = None
        return self._copies[tensor, dim, offset]

    def _instance(self, stage: Stage, dim: int, offset: int) -> Stage:
        if self._steps.equals(0):
            empty = by_rows(stage, dim, self._steps, lambda row: row)
            return Stage(empty.outputs, empty.axes, (const(0, empty.outputs[0].dtype),))
        time, views = stage.axes[dim], {}
        for read in stage.reads:
            if read.value in self._states:
                self._check_lag(stage, read, time, offset)
                views[read] = self._states[read.value][read.args]
            elif read.value in self._inner:
                along, distance = self._place(stage, read, time, offset)
                row = time - offset - self._first
                views[read] = self._copy(read.value, along, distance)[
                    row, *without(read.args, along)
                ]
        stage = stage.rewritten(lambda exprs: _replaced(exprs, views))
        return by_rows(stage, dim, self._steps, lambda row: row + self._first + offset)

    def _check_lag(self, stage: Stage, read: Expr, time: Expr, offset: int) -> None:
        lag = time - offset - read.args[0]
        if time in lag.vars or lag.tensors or lag.hi > LONGEST_LAG:
            why = f"which is not a fixed number of steps back, of at most {LONGEST_LAG}"
            raise self._refusal(stage, read, time, f"{why}. Keep what it needs in a state")
        if lag.lo < 1:
            raise self._refusal(stage, read, time, "which is not computed yet. Read earlier steps")

    def _place(self, stage: Stage, read: Expr, time: Expr, offset: int) -> tuple[int, int]:
        dims = [n for n, position in enumerate(read.args) if (position - time).is_const]
        if not dims:
            why = "which depends on a state, so one index must be t plus a constant"
            raise self._refusal(stage, read, time, why)
        distance = offset + (read.args[dims[0]] - time).value
        spare = read.value.shape[dims[0]] - self._length - distance
        if self._first.value + distance < 0 or index.nonneg(spare) is not TRUE:
            why = "which depends on a state, and is out of range at some step. Make it a state"
            raise self._refusal(stage, read, time, why)
        return dims[0], distance

    def _refusal(self, stage: Stage, read: Expr, time: Expr, why: str) -> ValueError:
        indices = build.substitute_all(read.args, {time: axis("t", time.extent)})
        element = f"{self._name_of(read.value)}[{', '.join(map(repr, indices))}]"
        return ValueError(f"at step t, {self._name_of(stage.outputs[0])!r} reads {element}, {why}")


def _replaced(roots: Sequence[Expr], reads: Mapping[Expr, Expr]) -> list[Expr]:
    """Also inside the indices of a replacement. `reads` has the inner ones first."""
    done: dict[Expr, Expr] = {}
    for old, new in reads.items():
        done[old] = new.value[tuple(build.substitute_all(new.args, done))]
    return build.substitute_all(roots, done)
