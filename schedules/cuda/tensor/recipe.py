"""How a chain's results follow from what a kernel can accumulate in one pass over the columns.

    m = max(s)                  total 0 = max(s)                      m = total 0
    z = sum(exp(s - m))     ->  total 1 = sum(exp(s - m))             z = total 1
    y = sum(exp(s - m) / z * v)   mix 0 = sum(exp(s - m) * v)         y = mix 0 / z

On the right, m is the maximum so far. When it grows by d, the sums so far shrink by exp(-d).
An estimate that is not finite may differ from the formula, so it is worked out again as written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from adjoint.ir import build, reducers
from adjoint.ir.expr import TRUE, Expr, loads, scalar, walk
from adjoint.ir.reducers import Reducer
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.factors import ONE, factors_along, factors_of, product_of, unguarded
from schedules.cuda.tensor.operands import is_exact, masked, rounded
from schedules.nests.nest import Write

_WORDS = "float32", "int32"
_MOST_STATES = 2


class Total(NamedTuple):
    """A reduction for each row, whose results are called `names`."""

    names: tuple[Expr, ...]
    reducer: Reducer
    values: tuple[Expr, ...]
    rescaled: bool = False


class Mix(NamedTuple):
    """name[row, width] = sum(weight[row, column] * operand[column, width] for column)."""

    name: Expr
    weight: Expr
    operand: Expr
    rescaled: bool


class Result(NamedTuple):
    write: Write
    estimates: tuple[Expr, ...]
    is_certain: bool = False


class Peak(NamedTuple):
    """The maximum `read`, of `score`, that rescaled sums have in exp(rate * (score - read))."""

    read: Expr
    score: Expr
    rate: Expr


class Unfit(Exception):
    """No tensor-core kernel computes this."""


@dataclass
class Recipe:
    chain: Chain
    totals: list[Total] = field(default_factory=list)
    mixes: list[Mix] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    scatters: list[Write] = field(default_factory=list)
    peak: Peak | None = None

    @property
    def point_values(self) -> list[Expr]:
        """All that is worked out at each point of the plane."""
        chain = self.chain
        if not chain.products:
            return []
        values = [self.mask, *(p.value for p in chain.products), *(m.weight for m in self.mixes)]
        values += [value for total in self.totals for value in total.values]
        return values + [e for w in self.scatters for e in (*w.values, *w.index)]

    @property
    def mask(self) -> Expr:
        """The conditions that change along a row. The others decide whole results."""
        return build.all_of(c for c in self._conditions if self.chain.column in c.vars)

    @property
    def splits(self) -> bool:
        """Whether blocks may share out the columns."""
        return not any(self._reads_results(e) for w in self.chain.writes for e in w.values)

    @property
    def _conditions(self) -> tuple[Expr, ...]:
        return build.conjuncts(self.chain.where)

    def _reads_results(self, expr: Expr) -> bool:
        return not expr.tensors.isdisjoint(self.chain.outputs)

    def _add(self, write: Write) -> None:
        chain, reducer = self.chain, write.reducer
        known = {t for r in self.results if not chain.is_wide(r.write) for t in r.write.targets}
        own = (r for r in loads([*write.values, *write.index]) if r.value in chain.outputs)
        if not reducer or not known.issuperset(own) or len(reducer.dtypes) > _MOST_STATES:
            raise Unfit
        if reducer.dtypes[0] != "float32" or reducer.dtypes[-1] not in _WORDS:
            raise Unfit
        if reducer.kind == "sum" and not write.cover:
            self._finish(write, *self._sum(write))
        elif chain.is_wide(write) or any(map(self._reads_results, write.values + write.index)):
            raise Unfit
        elif not write.cover:
            self._finish(write, self._total(reducer, write.values), is_certain=True)
        elif reducer.kind == "sum":
            self.scatters.append(write)
        else:
            raise Unfit

    def _finish(self, write: Write, estimates: tuple[Expr, ...], is_certain: bool) -> None:
        assert write.reducer
        whole = build.all_of(c for c in self._conditions if self.chain.column not in c.vars)
        pairs = zip(estimates, write.reducer.identity, strict=True)
        self.results.append(
            Result(write, tuple(build.select(whole, *p) for p in pairs), is_certain)
        )

    def _total(
        self, reducer: Reducer, values: tuple[Expr, ...], rescaled: bool = False
    ) -> tuple[Expr, ...]:
        for total in self.totals:
            if (total.reducer, total.values) == (reducer, values):
                return total.names
        count = len(self.totals)
        names = tuple(scalar(f"total{count}_{n}", v.dtype) for n, v in enumerate(values))
        self.totals.append(Total(names, reducer, values, rescaled))
        return names

    def _sum(self, write: Write) -> tuple[tuple[Expr], bool]:
        chain, (value,) = self.chain, write.values
        term = unguarded(value) if chain.is_wide(write) else value
        factors = factors_of(term)
        spread = [f for f in factors if {chain.row, chain.column, chain.width} <= f.vars]
        factors = [f for f in factors if f not in spread] + factors_along(
            product_of(spread), [chain.column]
        )
        scale = product_of(f for f in factors if chain.column not in f.vars)
        moving = [f for f in factors if chain.column in f.vars]
        shifted = [f for f in moving if self._reads_results(f)]
        if len(shifted) > 1:
            raise Unfit
        if shifted:
            scale += self._follow_peak(shifted[0]) * 0  # NaN, unless the maximum is finite
        weight = product_of(f for f in moving if chain.width not in f.vars)
        operand = product_of(f for f in moving if chain.width in f.vars)
        if not chain.is_wide(write):
            total = self._row_sum(weight, bool(shifted))
        elif chain.row in operand.vars:
            total = self._mixed_differences(weight, operand, bool(shifted))
        else:
            total = self._mix(weight, operand, bool(shifted))
        is_plain = term is value and scale is ONE and chain.where is TRUE
        return (total * scale,), is_plain and all(
            is_exact(x, chain.dtype) for x in (weight, operand)
        )

    def _row_sum(self, weight: Expr, rescaled: bool) -> Expr:
        return self._total(reducers.simple("sum", "float32"), (weight,), rescaled)[0]

    def _mix(self, weight: Expr, operand: Expr, rescaled: bool) -> Expr:
        chain, masks = self.chain, build.conjuncts(self.mask)
        if any({chain.row, chain.width} <= mask.vars for mask in masks) and not chain.products:
            raise Unfit
        if not chain.products:
            weight = masked(weight, build.all_of(m for m in masks if chain.width not in m.vars))
            operand = masked(operand, build.all_of(m for m in masks if chain.row not in m.vars))
        elif chain.width in self.mask.vars or any(chain.products_in([operand])):
            raise Unfit
        self.mixes.append(
            Mix(scalar(f"mix{len(self.mixes)}", "float32"), weight, operand, rescaled)
        )
        return self.mixes[-1].name

    def _mixed_differences(self, weight: Expr, difference: Expr, rescaled: bool) -> Expr:
        """sum(w * (x - y))  ->  x * sum(w) - sum(w * y). Both round w alike, lest that show."""
        chain = self.chain
        if difference.op != "sub" or chain.pieces > 1 or not chain.products:
            raise Unfit
        x, y = difference.args
        sign, x, y = (-ONE, y, x) if chain.column in x.vars else (ONE, x, y)
        if chain.column in x.vars or chain.row in y.vars or not is_exact(y, chain.dtype):
            raise Unfit
        weights = self._row_sum(rounded(weight, chain.dtype), rescaled)
        return sign * (x * weights - self._mix(weight, y, rescaled))

    def _follow_peak(self, factor: Expr) -> Expr:
        parts = factors_of(factor.args[0]) if factor.op == "exp" else []
        rate = product_of(part for part in parts if part.is_const)
        match [part for part in parts if not part.is_const]:
            case [Expr("sub", (score, read))] if rate.value > 0:
                peak = Peak(read, score, rate)
            case _:
                raise Unfit
        maxima = (w for w in self.chain.writes if w.reducer and w.reducer.kind == "max")
        is_maximum = any((w.targets, w.values) == ((read,), (score,)) for w in maxima)
        if not is_maximum or self.peak not in (None, peak):
            raise Unfit
        self.peak = peak
        return read

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(chain: Chain) -> Recipe | None:
        recipe = Recipe(chain)
        try:
            for write in chain.writes:
                recipe._add(write)
        except Unfit:
            return None
        return None if recipe._reads_results(chain.where) else recipe

    @staticmethod
    def valid(chain: Chain) -> Recipe:
        recipe = Recipe.of(chain)
        assert recipe
        return recipe


def parts_where(roots: Sequence[Expr], test: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subexpressions that pass a test."""
    reached, found = set(roots), []
    for expr in reversed(walk(roots)):
        if expr in reached:
            found.append(expr) if test(expr) else reached.update(expr.args)
    return found
