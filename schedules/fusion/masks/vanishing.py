"""Finds the reductions whose terms vanish outside a mask, however far back it was applied.

    s[i, j] = x[i, j] if j <= i else -inf         where j > i:    s is -inf
    p[i, j] = exp(s[i, j] - m[i]) / z[i]                          p is 0, if m is finite, z not 0
    y[i, d] = sum(p[i, j] * v[j, d] for j)                        each term is 0, if v is finite

The sum then gets `where j <= i`. The ifs are an assumption, which the kernel checks afterwards
from the least and the greatest element of m, z and v.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from adjoint.ir import build, reducers
from adjoint.ir.expr import FALSE, TRUE, Expr, Tensor, axis, const, is_float, loads, walk
from adjoint.ir.scan import axes_over, indices_of
from adjoint.ir.stage import Nodes, Stage
from schedules.fusion.masks.forms import candidates_in
from schedules.fusion.masks.intervals import Interval, applied
from schedules.nests.masks import assuming, masks_in
from schedules.work import Sizes

_DEEPEST = 40  # stages that are followed back
_FAR = 1000.0  # a maximum is expected to lie above -_FAR


class Vanishing:
    """Without `speculates`, it makes no assumptions. Stages in `fixed` stay as they are."""

    def __init__(self, sizes: Sizes, speculates: bool, fixed: Collection[Tensor]) -> None:
        self._sizes, self._speculates, self._fixed = sizes, speculates, fixed
        self._producers: dict[Tensor, Stage] = {}
        self._carried: dict[Tensor, dict[Expr, int]] = {}  # masks, and the points they were put on
        self._known: dict[tuple[Expr, Expr], Interval] = {}
        self._typical: dict[Expr, Expr] = {}
        self.extremes: dict[Tensor, list[Stage]] = {}
        self.assumptions: list[Expr] = []

    def applied_to(self, graph: Nodes) -> Nodes:
        return [
            self._masked(node.equation)
            if node.equation and node.outputs[0] not in self._fixed
            else node
            for node in graph
        ]

    def _masked(self, stage: Stage) -> Stage:
        masks = self._masks_reaching(stage)
        for mask, points in (
            masks.items() if stage.reducer and is_float(stage.values[0].dtype) else ()
        ):
            if build.implies(stage.where, mask):
                continue
            holds = self._vanishes(stage, self._outside(stage.values[0], mask, points, 0))
            if holds is TRUE or (
                self._speculates and build.substitute(holds, self._typical) is TRUE
            ):
                stage = replace(stage, where=stage.where & mask)
                self.assumptions += [] if holds is TRUE else [holds]
        stage = replace(stage, values=tuple(assuming(masks_in(stage.where), stage.values)))
        for tensor in stage.outputs:
            self._producers[tensor] = stage
            self._carried[tensor] = {
                m: n for m, n in masks.items() if m.vars.isdisjoint(stage.reduce_axes)
            }
        return stage

    def _masks_reaching(self, stage: Stage) -> dict[Expr, int]:
        own = [*masks_in(stage.where), *candidates_in(stage.values)]
        masks = {m: self._sizes.points(m.vars.union(*self._planes(stage, m))) for m in own}
        for read in stage.reads:
            for mask, points in self._carried.get(read.value, {}).items():
                here = dict(zip(self._producers[read.value].axes, read.args, strict=True))
                masks |= dict.fromkeys(masks_in(build.substitute(mask, here)), points)
        return masks

    def _planes(self, stage: Stage, mask: Expr) -> list[frozenset[Expr]]:
        """The axes of the reads that a mask selects among."""
        axes = {var for var in mask.vars if var.is_axis}
        return [read.vars for read in stage.reads if axes <= read.vars]

    def _vanishes(self, stage: Stage, term: Interval) -> Expr:
        """The condition under which terms in this interval change nothing."""
        assert stage.reducer
        kind, identity = stage.reducer.kind, stage.reducer.identity[0]
        if kind == "custom":
            return FALSE
        if kind in ("sum", "prod") or (term.is_only(identity) is TRUE and len(stage.values) == 1):
            return term.is_only(identity)
        results = self._of_tensor(stage.outputs[0])
        if kind.endswith("max"):
            return (term.high < -_FAR) & (term.high < results.low)
        return (term.low > _FAR) & (term.low > results.high)

    def _outside(self, root: Expr, mask: Expr, points: int, depth: int) -> Interval:
        """The values that a float takes where `mask` fails."""
        (root,) = build.transform([root], lambda test: _decided(test, mask))
        for expr in walk([root]):
            if is_float(expr.dtype) and (expr, mask) not in self._known:
                self._known[expr, mask] = self._of_node(expr, mask, points, depth)
        return self._known[root, mask]

    def _of_node(self, expr: Expr, mask: Expr, points: int, depth: int) -> Interval:
        match expr:
            case Expr("const"):
                return Interval(expr, expr)
            case Expr("load"):
                return self._of_read(expr, mask, points, depth)
            case Expr("cast", (whole,)) if not is_float(whole.dtype):
                return Interval(const(whole.lo, expr.dtype), const(whole.hi, expr.dtype))
            case Expr("select", (Expr("eq", (gate, zero)), a, _)) if (
                is_float(gate.dtype)
                and zero.is_const
                and self._known[gate, mask].is_only(zero) is TRUE
            ):
                return self._known[a, mask]
            case Expr("select", (_, a, b)):
                return Interval.around([*self._known[a, mask], *self._known[b, mask]])
        if not expr.args or not all(is_float(arg.dtype) for arg in expr.args):
            return Interval.unknown(expr.dtype)
        return applied(expr, [self._known[arg, mask] for arg in expr.args])

    def _of_read(self, read: Expr, mask: Expr, points: int, depth: int) -> Interval:
        """A tensor as large as the masked one is not stored, so its equation is followed."""
        stage, dtype = self._producers.get(read.value), read.dtype
        spans = all(var in read.vars for var in mask.vars if var.is_axis)
        if stage is None or not spans or self._sizes.elements(read.value) < points:
            inside = self._of_tensor(read.value)
        elif depth > _DEEPEST or len(stage.values) > 1:
            return Interval.unknown(dtype)
        else:
            inside = self._of_stage(stage, read, mask, points, depth + 1)
        return (
            inside if build.in_bounds(read) is TRUE else Interval.around([*inside, const(0, dtype)])
        )

    def _of_stage(self, stage: Stage, read: Expr, mask: Expr, points: int, depth: int) -> Interval:
        renamed = {k: axis(f"summed{depth}_{n}", k.extent) for n, k in enumerate(stage.reduce_axes)}
        here = dict(zip(stage.axes, read.args, strict=True)) | renamed
        where, value = build.substitute_all(stage.exprs, here)
        if stage.reducer and build.implies(where, mask):
            return Interval.around(stage.reducer.identity)
        term = self._outside(value, mask, points, depth)
        if stage.reducer is None:
            return term
        if stage.reducer.kind != "sum":
            return Interval.unknown(read.dtype)
        # Twice the count leaves room for rounding.
        count = math.prod(
            (build.cast(k.extent, read.dtype) for k in renamed), start=const(2, read.dtype)
        )
        return Interval.around([*(end * count for end in term), const(0, read.dtype)])

    def _of_tensor(self, tensor: Tensor) -> Interval:
        """From its least and greatest element, both NaN unless all are finite."""
        if tensor not in self.extremes:
            axes = axes_over(tensor.shape)
            self.extremes[tensor] = [
                Stage(
                    (Tensor(kind, (), tensor.dtype),),
                    (),
                    (tensor[indices_of(axes)],),
                    axes,
                    reducers.simple(kind, tensor.dtype) if axes else None,
                )
                for kind in ("min", "max")
            ]
            for n, stage in enumerate(self.extremes[tensor]):
                small = 0.01 + 0.001 * n + 0.0001 * math.sqrt(len(self.extremes))
                self._typical[stage.outputs[0][()]] = const(small, tensor.dtype)
        low, high = (stage.outputs[0][()] for stage in self.extremes[tensor])
        spoilt = low * 0 + high * 0
        return Interval(low + spoilt, high + spoilt)

    def checking(self, failed: Tensor) -> list[Stage]:
        """Stages that set `failed` unless every assumption holds."""
        holds = build.all_of(self.assumptions)
        read = {part.value for part in loads([holds])}
        stages = [s for own in self.extremes.values() for s in own if s.outputs[0] in read]
        return [*stages, Stage((failed,), (), (build.cast(~holds, failed.dtype),))]


def _decided(test: Expr, mask: Expr) -> Expr | None:
    """What a test gives where `mask` fails, if that is certain."""
    if test.dtype != "bool" or test.is_const:
        return None
    return FALSE if build.implies(test, mask) else TRUE if build.implies(~test, mask) else None
