"""Reverse mode through a scan, which gives a scan in the other direction.

    s[t] = f(s[t - 1], x[t])    ->    total[t]  = head[t] + passed[t + 1]
                                      passed[t] = total[t] * df/ds
                                      d_x[t]    = total[t] * df/dx

Only `passed` is a state, with one for each distance at which the body reads back. The rest are
ordinary stages, so a weight's gradient is one contraction over all the steps.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import te

from adjoint.cotangent import accumulator, add_up
from adjoint.errors import NotDifferentiableError
from adjoint.graph import Graph
from adjoint.ir import build
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, axis, const, is_float, loads, walk
from adjoint.ir.scan import Scan, axes_over, by_rows, indices_of, row_of, viewing, without
from adjoint.ir.stage import Stage

Overrides = Mapping[Tensor, tuple[Sequence[te.Tensor], Any]]
Gradients = dict[Tensor, Tensor]
InnerPass = Callable[
    [Gradients, list[Tensor], Mapping[Tensor, Sequence[Tensor]], Overrides], Gradients
]
"""(heads, inputs, what each tensor reads, overrides) -> the gradients that are not zero."""

_GAP_DEPTH = 3

View = Callable[[tuple[Expr, ...]], Expr]


@dataclass(frozen=True)
class _Window:
    """For each step, the rows of `state` that lie `lags` back."""

    state: Tensor
    lags: range


class ScanPass:
    """Differentiates one step on stand-ins, and then puts the real tensors in their place."""

    def __init__(self, graph: Graph, scan: Scan, heads: Gradients, prefix: tuple[Expr, ...]):
        self._graph, self._scan, self._heads, self._prefix = graph, scan, heads, prefix
        self._windows: dict[_Window, Tensor] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._sources: dict[Tensor, Sequence[Tensor]] = dict.fromkeys(scan.inputs, ())
        self._clock = graph.placeholder(Tensor("step", (scan.steps,), INDEX))
        self._views: dict[Tensor, View] = {self._clock: lambda at: at[0]}
        self._passed: dict[_Window, View] = {}  # each window's gradient, by step from the end
        self._gates = len(heads) < len(scan.outputs) or any(map(self._has_gaps, heads.values()))

    def gradients(
        self, wanted: Sequence[Tensor], overrides: Overrides, inner: InnerPass
    ) -> list[tuple[Tensor, Tensor]]:
        """(input, a part of its gradient)."""
        scan = self._scan
        for stage in scan.body:
            self._copy(stage)
        totals = {
            state: self._stand_in(f"d_{state.name}", self._prefix + update.shape, state.dtype)
            for state, update in zip(scan.outputs, scan.updates, strict=True)
            if is_float(state.dtype)
        }
        updates = dict(zip(scan.outputs, scan.updates, strict=True))
        heads = {self._copies[updates[s]]: self._as_head(total) for s, total in totals.items()}
        inputs = [*self._windows.values(), *wanted]
        found = inner(heads, inputs, self._sources, self._inner_overrides(overrides))
        passing = {w: found[tensor] for w, tensor in self._windows.items() if tensor in found}
        results = {tensor: found[tensor] for tensor in wanted if tensor in found}
        real = self._instantiate(totals, passing, list(results.values()))
        parts = [(tensor, real(gradient)) for tensor, gradient in results.items()]
        starts = zip(scan.outputs, scan.inits, strict=True)
        return parts + [(init, self._initial(s, init)) for s, init in starts if init in wanted]

    def _has_gaps(self, head: Tensor) -> bool:
        """Whether a head may hold the zeros of unread elements, other than in the initial rows."""
        rank, scan = len(self._prefix), self._scan
        at = list(axes_over(head.shape))
        at[rank] = axis("row", scan.steps) + scan.first
        return self._may_be_gap(head[tuple(at)], _GAP_DEPTH)

    def _may_be_gap(self, read: Expr, depth: int) -> bool:
        if not self._graph.is_gate(read.value):
            return False
        if not depth or not (stage := self._graph.producer(read.value).equation):
            return True
        moved = dict(zip(stage.axes, read.args, strict=True))
        where, *values = build.substitute_all(stage.exprs, moved)
        chooses = any(e.op == "select" or e.equals(0) for e in walk(values) if is_float(e.dtype))
        return (
            chooses
            or where is not TRUE
            or any(self._may_be_gap(inner, depth - 1) for inner in loads(values))
        )

    def _stand_in(self, name: str, shape: tuple[Expr, ...], dtype: str) -> Tensor:
        return self._graph.placeholder(Tensor(name, shape, accumulator(dtype)))

    def _as_head(self, total: Tensor) -> Tensor:
        return self._graph.copy(total.name, total, total.dtype, is_gate=self._gates)

    def _copy(self, stage: Stage) -> None:
        """Adds a stage of the body to the graph, reading windows in place of the states."""
        scan, graph = self._scan, self._graph
        views = {state: functools.partial(self._window, stage, state) for state in scan.outputs}
        copy = self._with_clock(viewing(stage, views).reading(self._copies))
        copy = replace(copy, outputs=tuple(replace(tensor) for tensor in stage.outputs))
        for old, new in zip(stage.outputs, copy.outputs, strict=True):
            self._copies[old], self._sources[new] = new, copy.inputs
        graph.add_tagged(copy, scan.tags.get(stage.outputs[0], ""))

    def _with_clock(self, stage: Stage) -> Stage:
        """Reads the step from a tensor wherever it does not pick a row, as in s[t, i - t].

        The gathers of the gradient then leave time alone, as they would a batch.
        """
        row, now = stage.axes[0], self._clock[stage.axes[0]]

        def with_plain_row(expr: Expr) -> Expr | None:
            if expr.op != "load" or expr.value is self._clock:
                return None
            kept = len(expr.args) if expr.value in self._scan.inputs else 1
            tensor: Tensor = expr.value
            return tensor[*build.substitute_all(expr.args[:kept], {now: row}), *expr.args[kept:]]

        hidden = stage.rewritten(lambda exprs: build.substitute_all(exprs, {row: now}))
        return hidden.rewritten(lambda exprs: build.transform(exprs, with_plain_row))

    def _window(self, stage: Stage, state: Tensor, indices: tuple[Expr, ...]) -> Expr:
        scan = self._scan
        lag = scan.lag(stage, state[indices])
        window = _Window(state, range(lag.lo, lag.hi + 1))
        if window not in self._windows:
            shape = scan.steps, const(len(window.lags)), *state.shape[1:]
            tensor = self._graph.placeholder(replace(state, shape=shape))
            self._windows[window], self._sources[tensor] = tensor, ()
            self._views[tensor] = lambda at: state[at[0] + scan.first - lag.lo - at[1], *at[2:]]
        return self._windows[window][row_of(stage), lag - lag.lo, *indices[1:]]

    def _inner_overrides(self, overrides: Overrides) -> Overrides:
        origins = self._scan.origins
        return {
            self._copies[tensor]: ([self._dependency(d, origin) for d in deps], function)
            for tensor, origin in origins.items()
            if origin in overrides
            for deps, function in [overrides[origin]]
        }

    def _dependency(self, dep: te.Tensor, of: Tensor) -> te.Tensor:
        """What an override inside the body gets for `dep`: its rows for the steps that run."""
        graph, scan, tensor = self._graph, self._scan, self._graph.tensor(dep)
        copies = [self._copies[t] for t, origin in scan.origins.items() if origin is tensor]
        if len(copies) == 1:
            return graph.export(copies[0])
        if tensor not in scan.inputs:
            raise NotDifferentiableError(
                f"the override of {of.name!r} is inside a scan, so {tensor.name!r} must be a "
                "stage of its body, read at one step, or a tensor that the body reads"
            )
        if tensor.shape[:1] != scan.outputs[0].shape[:1]:
            return dep
        shape = scan.steps, *tensor.shape[1:]
        rows = graph.compute(tensor.name, shape, lambda i: tensor[i[0] + scan.first, *i[1:]])
        self._sources[rows] = [tensor]
        return graph.export(rows)

    def _total(self, state: Tensor, row: Expr, others: Sequence[Expr]) -> Expr:
        """The whole gradient of a state's row. `others` index the prefix and the elements."""
        scan, dtype, rank = self._scan, accumulator(state.dtype), len(self._prefix)
        leading, rest, terms = others[:rank], others[rank:], [const(0, dtype)]
        if state in self._heads:
            terms.append(build.cast(self._heads[state][*leading, row, *rest], dtype))
        for window, passed in self._passed.items():
            for n, lag in enumerate(window.lags) if window.state is state else ():
                step = row + lag - scan.first
                value = passed((scan.steps - 1 - step, *leading, const(n), *rest))
                terms.append(build.select(step >= 0, value, 0))
        return add_up(terms)

    def _initial(self, state: Tensor, init: Tensor) -> Tensor:
        rank = len(self._prefix)
        return self._graph.compute(
            f"d_{init.name}",
            self._prefix + init.shape,
            lambda i: self._total(state, i[rank], without(i, rank)),
            self._gates,
        )

    def _instantiate(
        self, totals: Gradients, passing: Mapping[_Window, Tensor], results: list[Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """Adds the reverse scan and what follows from it. Gives the real tensor for each result."""
        graph, scan = self._graph, self._scan
        stand_ins = [self._clock, *totals.values(), *self._windows.values()]
        stages = graph.stages_between(stand_ins, [*passing.values(), *results], scan.inputs)
        looped = graph.stages_between(list(totals.values()), list(passing.values()), scan.inputs)
        later = graph.stages_between(list(totals.values()), results, scan.inputs)
        real: dict[Tensor, Tensor] = {}

        def add(stage: Stage) -> None:
            outputs = tuple(replace(tensor) for tensor in stage.outputs)
            graph.add_like(replace(viewing(stage, self._views), outputs=outputs), stage, real)
            self._views |= {old: real[old].__getitem__ for old in stage.outputs}

        for stage in (stage for stage in stages if stage not in looped + later):
            add(stage)
        if scan.is_loop and passing:
            self._reverse_scan(totals, passing, looped)
        else:
            for state, total in totals.items():
                self._views[total] = functools.partial(self._single_total, state)
            for stage in looped:
                add(stage)
            self._passed = {w: self._single_step(real[d]) for w, d in passing.items()}
        for stage in (stage for stage in later if stage not in looped):
            add(stage)
        return lambda t: (
            real.get(t) or graph.compute(t.name, t.shape, self._views[t], graph.is_gate(t))
        )

    def _single_total(self, state: Tensor, at: tuple[Expr, ...]) -> Expr:
        """Where nothing is passed between steps."""
        rank, dtype = len(self._prefix), accumulator(state.dtype)
        if state not in self._heads:
            return const(0, dtype)
        row = at[rank] + self._scan.first
        return build.cast(self._heads[state][*at[:rank], row, *at[rank + 1 :]], dtype)

    def _single_step(self, gradient: Tensor) -> View:
        def view(at: tuple[Expr, ...]) -> Expr:
            rank = len(self._prefix)
            value = gradient[*at[1 : rank + 1], 0, *at[rank + 1 :]]
            return build.select(build.eq(at[0], 0), value, 0)

        return view

    def _reverse_scan(
        self, totals: Gradients, passing: Mapping[_Window, Tensor], stages: Sequence[Stage]
    ) -> None:
        graph, steps, rank = self._graph, self._scan.steps, len(self._prefix)
        first, states, inits = max(window.lags[-1] for window in passing), [], []
        for window, gradient in passing.items():
            shape = without(gradient.shape, rank)
            state = Tensor(f"d_{window.state.name}_passed", (steps + first, *shape), gradient.dtype)
            self._passed[window] = functools.partial(_after, state, first)
            states.append(state)
            inits.append(graph.zeros(f"{state.name}_init", (const(first), *shape), state.dtype))

        body, tags, dims = [], {}, dict.fromkeys(totals.values(), rank)
        templates = [self._total_stage(state, total) for state, total in totals.items()]
        rows: dict[Tensor, Tensor] = {}
        for stage in [*templates, *stages]:
            dim = rank if stage in templates else _time_dim(stage, dims)
            body.append(by_rows(viewing(stage, self._views), dim, steps, lambda r: steps - 1 - r))
            for old, new in zip(stage.outputs, body[-1].outputs, strict=True):
                dims[old], rows[old], tags[new] = dim, new, graph.tag(old)
                self._views[old] = functools.partial(_from_the_end, new, dim)
        updates = tuple(rows[gradient] for gradient in passing.values())
        graph.add_scan(Scan(tuple(states), tuple(inits), updates, tuple(body), tags), self._gates)
        for stage in body:  # for the stages outside. A schedule finds them to be the same again
            graph.add_tagged(stage, tags[stage.outputs[0]])

    def _total_stage(self, state: Tensor, total: Tensor) -> Stage:
        axes, rank = axes_over(total.shape), len(self._prefix)
        at = indices_of(axes)
        value = self._total(state, at[rank] + self._scan.first, without(at, rank))
        return Stage((total,), axes, (value,))


def _after(state: Tensor, first: int, at: tuple[Expr, ...]) -> Expr:
    return state[at[0] + first, *at[1:]]


def _from_the_end(rows: Tensor, dim: int, at: tuple[Expr, ...]) -> Expr:
    return rows[rows.shape[0] - 1 - at[dim], *without(at, dim)]


def _time_dim(stage: Stage, dims: Mapping[Tensor, int]) -> int:
    rows = {read.args[dims[read.value]] for read in stage.reads if read.value in dims}
    if len(rows) != 1 or (row := rows.pop()) not in stage.axes:
        raise NotDifferentiableError(
            f"cannot differentiate a scan: a rule for its body makes {stage.outputs[0].name!r} "
            "mix several steps. It must treat each row apart"
        )
    return stage.axes.index(row)
