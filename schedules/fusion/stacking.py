"""Joins scatters whose results are only added, such as the corners of an interpolation.

    p[v] = sum(f[i] for i where v == a[i]),  q[v] = sum(g[i] for i where v == b[i]),  p + q
    ->  sum((f, g)[n][i] for i, n where v == (a, b)[n][i])

The result is then filled once and never added up, and the terms share their loads.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis
from adjoint.ir.stage import Nodes, Stage, equations_in, map_of
from schedules.fusion.cleanup import prune
from schedules.fusion.recompute import stored
from schedules.fusion.simplify import operands_of_chain
from schedules.work import Sizes

_WORTH_STORING = 4  # uses of each element


def stack_scatters(graph: Nodes, outputs: Collection[Tensor], sizes: Sizes) -> Nodes:
    readers = Counter([*outputs, *(tensor for stage in graph for tensor in stage.inputs)])
    scatters = {
        stage.outputs[0]: stage
        for stage in equations_in(graph)
        if _positions(stage) and readers[stage.outputs[0]] == 1
    }
    result: Nodes = []
    for node in graph:
        if stage := map_of(node):
            alike: dict[object, list[Expr]] = defaultdict(list)
            for term in operands_of_chain("add", stage.values[0]):
                if term.op == "load" and (part := scatters.get(term.value)):
                    alike[term.args, part.axes, part.reduce_axes, *_positions(part)].append(term)
            for terms in (terms for terms in alike.values() if len(terms) > 1):
                result += _Stack([scatters[term.value] for term in terms], sizes).stages()
                total = result[-1].outputs[0][terms[0].args]
                node = stage = replace(stage, values=(_with_total(stage.values[0], terms, total),))
        result.append(node)
    return prune(result, outputs)


def _with_total(value: Expr, terms: Sequence[Expr], total: Expr) -> Expr:
    return sum((term for term in operands_of_chain("add", value) if term not in terms), total)


def _positions(stage: Stage) -> dict[Expr, Expr]:
    """For a one-hot sum, {axis of the result: the position read from data that it must equal}."""
    if stage.reducer is None or stage.reducer.kind != "sum":
        return {}
    differences = [c.args[0] for c in build.conjuncts(stage.where) if c.op == "iszero"]
    return {
        a: a - difference * sign
        for a in stage.axes
        for difference in differences
        if difference.tensors and (sign := index.coefficient(difference, a) or 0) in (1, -1)
    }


class _Stack:
    def __init__(self, parts: Sequence[Stage], sizes: Sizes) -> None:
        self._parts, self._sizes = parts, sizes
        self._term = axis(f"term{len(parts[0].reduce_axes)}", len(parts))
        self._hot = _positions(parts[0]).keys()
        self._points = sizes.points({*parts[0].axes, *parts[0].reduce_axes} - self._hot)
        self._tables: dict[Expr, Stage] = {}

    def stages(self) -> list[Stage]:
        first, parts = self._parts[0], self._parts
        hits = [build.eq(a, self._either([_positions(p)[a] for p in parts])) for a in self._hot]
        where = build.all_of([self._either(list(map(_other_conditions, parts))), *hits])
        value = self._either([part.values[0] for part in parts])
        summed, total = (*first.reduce_axes, self._term), replace(first.outputs[0])
        stacked = Stage((total,), first.axes, (value,), summed, first.reducer, where)
        return [*self._tables.values(), stacked]

    def _either(self, options: Sequence[Expr]) -> Expr:
        """The current term's option. What the options have in common is not repeated."""
        first, chosen = options[0], options[-1]
        for n in reversed(range(len(options) - 1)):
            chosen = build.select(self._term <= n, options[n], chosen)
        if chosen.op == "load" or not chosen.tensors:
            return chosen
        reused = _WORTH_STORING * self._sizes.points(chosen.vars - {self._term}) <= self._points
        if reused and chosen.dtype != "bool" and chosen.vars.isdisjoint(self._hot):
            table, axes = stored(chosen, "table", outermost=self._term)
            return self._tables.setdefault(chosen, table).outputs[0][axes]
        forms = {(e.op, e.value, *(arg.dtype for arg in e.args)) for e in options}
        if chosen is first or len(forms) > 1:
            return chosen
        columns = zip(*(option.args for option in options), strict=True)
        return build.rebuild(first, list(map(self._either, columns)))


def _other_conditions(part: Stage) -> Expr:
    """Those that hitting an element of the result does not imply."""
    hit = build.all_of(
        condition
        for a, position in _positions(part).items()
        for condition in (build.eq(a, position), position >= 0, position < a.extent)
    )
    return build.all_of(c for c in build.conjuncts(part.where) if not build.implies(hit, c))
