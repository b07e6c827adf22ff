"""Writes stages as TVM tensor expressions that are right under plain `te.create_prim_func`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, te, tirx

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import INDEX, Expr, Tensor, walk
from adjoint.ir.lets import with_lets
from adjoint.ir.reducers import Reducer
from adjoint.ir.scan import Scan, axes_over, by_rows, indices_of, viewing
from adjoint.ir.stage import Node, Opaque, Stage, equations_in
from adjoint.ir.tvm import private, to_tir
from adjoint.ir.tvm.from_te import Importer

_INT32_LIMIT = 2**31
# Index operations that mean the same in int32 and int64, as long as nothing overflows.
_ANY_WIDTH = ("mul", "floordiv", "floormod", "min", "max", "lt", "eq")

Scope = dict[Expr, Any]


class Exporter:
    """The inverse of `importer`, with which it shares tensors and symbolic sizes."""

    def __init__(self, importer: Importer, keeps_ranges: bool = False) -> None:
        """With `keeps_ranges`, a range from data stays one, and so is checked when compiled.
        Plain TVM would leave an empty one unwritten."""
        self._importer, self._keeps_ranges = importer, keeps_ranges
        self._combiners: dict[Reducer, Any] = {}

    def stage(self, stage: Node, tag: str = "") -> list[te.Tensor]:
        """The outputs of `stage`. The importer must know every tensor that it reads."""
        if isinstance(stage, Scan):
            outputs = self._scan(stage, tag)
        elif isinstance(stage, Opaque):
            sources = [self._importer.te_tensors[tensor] for tensor in stage.inputs]
            fitted = map(_in_place_of, stage.op.input_tensors, sources)
            outputs = private.extern_like(stage.op, stage.op.name, list(fitted))
        else:
            outputs = self._computed(next(equations_in([stage])), tag)
        for output, tensor in zip(outputs, stage.outputs, strict=True):
            self._importer.bind(output, tensor)
        return outputs

    def _scan(self, scan: Scan, tag: str) -> list[te.Tensor]:
        """TVM's body has a row for each initial step too, which is never computed."""
        if not scan.is_loop:
            flat = [self.stage(s, scan.tags.get(s.outputs[0], "")) for s in scan.flattened()]
            return [outputs[0] for outputs in flat[len(scan.body) :]]
        known, first, length = self._importer.te_tensors, scan.first, scan.outputs[0].shape[0]
        views: dict[Tensor, Callable[[tuple[Expr, ...]], Expr]] = {}
        carried, states = set(scan.outputs), []
        for output in scan.outputs:
            shape = [self.expr(extent, {}) for extent in output.shape]
            states.append(te.placeholder(shape, output.dtype, output.name))
            self._importer.bind(states[-1], state := replace(output))
            views[output] = state.__getitem__

        def export(stage: Stage, padded: bool) -> list[te.Tensor]:
            new = replace(viewing(stage, views), outputs=tuple(map(replace, stage.outputs)))
            new = by_rows(new, 0, length, lambda t: t - first) if padded else new
            for old, tensor in zip(stage.outputs, new.outputs, strict=True):
                views[old] = functools.partial(_shifted, tensor, first * padded)
            return self.stage(new, scan.tags.get(stage.outputs[0], ""))

        for stage in scan.body:
            if padded := not carried.isdisjoint(stage.inputs):
                carried.update(stage.outputs)
            export(stage, padded)
        updates = []
        for update in scan.updates:
            t, *rest = indices_of(axes := axes_over((length, *update.shape[1:])))
            value = build.select(t >= first, views[update]((t - first, *rest)), 0)
            result = Tensor(update.name, (length, *update.shape[1:]), update.dtype)
            updates += self.stage(Stage((result,), axes, (value,)))
        inits = [known[init] for init in scan.inits]
        results = te.scan(inits, updates, states, name=scan.outputs[0].name, tag=tag)
        return [results] if isinstance(results, te.Tensor) else list(results)

    def _computed(self, stage: Stage, tag: str) -> list[te.Tensor]:
        volume = math.prod(a.extent.value for a in stage.axes if a.extent.is_const)
        scope: Scope = {}
        axes = [
            self._axis(a, tirx.IterVar.DataPar, scope, wide=volume >= _INT32_LIMIT)
            for a in stage.axes
        ]
        if stage.reducer is None:
            body = [self.typed(value, scope) for value in stage.values]
        else:
            body = self._reduction(stage, stage.reducer, scope)
        return private.compute_op(stage.outputs[0].name, tag, axes, body)

    def _reduction(self, stage: Stage, reducer: Reducer, scope: Scope) -> list[Any]:
        # TVM ignores a Reduce's condition, and never writes the output of an empty one.
        if any(k.extent.hi <= 0 for k in stage.reduce_axes):
            return [self.typed(identity, scope) for identity in reducer.identity]
        axes = [self._axis(k, tirx.IterVar.CommReduce, scope) for k in stage.reduce_axes]
        ranges = self._importer.ranges.get(stage.outputs[0], {}) if self._keeps_ranges else {}
        for k, (start, stop) in ranges.items():
            ends = [_as(self.expr(end, scope), INDEX) for end in (start, stop)]
            scope[k] = tirx.Var(k.name, INDEX)
            axes[stage.reduce_axes.index(k)] = tirx.IterVar(
                ir.Range(*ends), scope[k], tirx.IterVar.CommReduce
            )
            rest = (c for c in build.conjuncts(stage.where) if c not in (start <= k, k < stop))
            stage = replace(stage, where=build.all_of(rest))
        masked = zip(stage.values, reducer.identity, strict=True)
        sources = [self.typed(build.select(stage.where, *pair), scope) for pair in masked]
        combiner, always = self._combiner(reducer), tirx.const(True, "bool")
        bodies = [tirx.Reduce(combiner, sources, axes, always, 0)]
        shared = bodies[0].source, bodies[0].axis, bodies[0].condition
        return bodies + [tirx.Reduce(combiner, *shared, n) for n in range(1, len(sources))]

    def _axis(self, axis: Expr, kind: int, scope: Scope, wide: bool = False) -> tirx.IterVar:
        extent = self.expr(axis.extent, {})
        extent = _as(extent, INDEX) if wide else extent
        dtype = str(extent.ty)
        stem, taken = axis.name.replace("'", ""), {var.name for var in scope.values()}
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        scope[axis] = tirx.Var(next(name for name in names if name not in taken), dtype)
        domain = ir.Range.from_min_extent(tirx.IntImm(dtype, 0), extent)
        return tirx.IterVar(domain, scope[axis], kind)

    def _combiner(self, reducer: Reducer) -> tirx.CommReducer:
        if reducer not in self._combiners:
            left, right = reducers.operands(reducer.dtypes)
            scope = {v: tirx.Var(v.name.removeprefix("$"), v.dtype) for v in left + right}
            self._combiners[reducer] = tirx.CommReducer(
                [scope[v] for v in left],
                [scope[v] for v in right],
                [self.typed(result, scope) for result in reducer.results],
                [self.typed(identity, {}) for identity in reducer.identity],
            )
        return self._combiners[reducer]

    def typed(self, root: Expr, scope: Scope) -> Any:
        """`root` in exactly its own type."""
        return _as(self.expr(with_lets(root), scope), root.dtype)

    def expr(self, root: Expr, scope: Scope) -> Any:
        """`root` in TVM, with index arithmetic in int32 where that fits."""
        done = dict(scope)
        for expr in walk([root]):
            if expr not in done:
                done[expr] = self._node(expr, done)
        return done[root]

    def _node(self, expr: Expr, done: Scope) -> Any:
        args = [done[arg] for arg in expr.args]
        match expr.op:
            case "const":
                return _constant(expr.value, expr.dtype)
            case "var" if expr.name.startswith("$") and expr not in self._importer.sizes.values():
                return tirx.Var(expr.name.removeprefix("$"), expr.dtype)
            case "let":
                return tirx.Let(*args)
            case "var":
                return next(var for var, size in self._importer.sizes.items() if size is expr)
            case "load":
                return self._importer.te_tensors[expr.value](*args)
            case "linear":
                return _linear(expr, done)
            case "nonneg" | "iszero":
                left, right = _unify([_linear(side, done) for side in index.sides(expr.args[0])])
                return tirx.GE(left, right) if expr.op == "nonneg" else tirx.EQ(left, right)
            case "vanishes":
                zero = to_tir.constant(0, expr.args[0].dtype)
                return _call("prim.likely", [tirx.EQ(args[0], zero)], "bool")
            case "select":
                return _if_then_else(args[0], *_unify(args[1:]))
            case "and" | "or":
                return _connective(expr, args)
            case "cast":
                widened = expr.dtype == INDEX and str(args[0].ty) == "int32"
                return args[0] if widened else _as(args[0], expr.dtype)
            case "floordiv" | "floormod" if _shift_to_positive(expr):
                return _truncating_division(expr, done)
            case op if op in _ANY_WIDTH and expr.args[0].dtype == INDEX:
                return to_tir.operation(expr, _unify(args, _needs_int64(expr)), expr.dtype)
        exact = [_as(arg, source.dtype) for arg, source in zip(args, expr.args, strict=True)]
        return to_tir.operation(expr, exact, expr.dtype)


def _shifted(tensor: Tensor, rows: int, at: tuple[Expr, ...]) -> Expr:
    return tensor[at[0] + rows, *at[1:]]


def _in_place_of(old: te.Tensor, new: te.Tensor) -> te.Tensor:
    """An extern operator takes only a tensor with the very extent objects that it was made for."""
    return new if new.op.same_as(old.op) else te.compute(old.shape, lambda *i: new(*i), new.name)


def _constant(value: float, dtype: str) -> Any:
    narrow = dtype == INDEX and abs(value) < _INT32_LIMIT
    return to_tir.constant(value, "int32" if narrow else dtype)


def _as(value: Any, dtype: str) -> Any:
    if str(value.ty) == dtype:
        return value
    is_index = isinstance(value, tirx.IntImm) and dtype == INDEX
    return tirx.IntImm(dtype, value.value) if is_index else tirx.Cast(dtype, value)


def _unify(values: Sequence[Any], wide: bool = False) -> list[Any]:
    if wide or len({str(value.ty) for value in values}) > 1:
        return [_as(value, INDEX) for value in values]
    return list(values)


def _needs_int64(expr: Expr) -> bool:
    """Arithmetic on symbolic sizes keeps the type that the user gave them."""
    static = all(var.is_axis and var.extent.is_const for var in expr.vars)
    return (static or bool(expr.tensors)) and max(-expr.lo, expr.hi) >= _INT32_LIMIT


def _linear(expr: Expr, done: Scope) -> Any:
    atoms, offset = index.terms(expr)
    if expr in atoms:
        return done[expr]
    signed = [(c < 0, [done[a], _constant(abs(c), INDEX)], abs(c) == 1) for a, c in atoms.items()]
    if offset or all(c < 0 for c in atoms.values()):
        signed.append((offset < 0, [_constant(abs(offset), INDEX)], True))
    wide = _needs_int64(expr) or any(_needs_int64(a * c) for a, c in atoms.items() if abs(c) > 1)
    total = None
    for negative, factors, unit in sorted(signed, key=lambda term: term[0]):
        factors = _unify(factors, wide)
        term = factors[0] if unit else tirx.Mul(*factors)
        if total is None and not negative:
            total = term
        else:
            operands = _unify([_constant(0, INDEX) if total is None else total, term])
            total = tirx.Sub(*operands) if negative else tirx.Add(*operands)
    return total


def _shift_to_positive(division: Expr) -> int:
    """How many divisors make a dividend that may be negative nonnegative, or 0 if that fails."""
    dividend, divisor = division.args
    usable = division.dtype == INDEX and divisor.is_const and divisor.value > 0
    return -(dividend.lo // divisor.value) if usable and -(2**24) < dividend.lo < 0 else 0


def _truncating_division(division: Expr, done: Scope) -> Any:
    """TVM fails to lower nested floor divisions of negative numbers, so it is given none."""
    (dividend, divisor), shift = division.args, _shift_to_positive(division)
    operands = _unify([_linear(dividend + divisor * shift, done), done[divisor]])
    if division.op == "floormod":
        return tirx.Mod(*operands)
    return tirx.Sub(*_unify([tirx.Div(*operands), _constant(shift, INDEX)]))


def _connective(expr: Expr, args: list[Any]) -> Any:
    """TVM's And and Or evaluate both sides, so an operand that loads goes behind a branch."""
    conjunction = expr.op == "and"
    decided = tirx.const(not conjunction, "bool")

    def join(left: Any, operand: tuple[Expr, Any]) -> Any:
        source, right = operand
        if not source.tensors:
            return tirx.And(left, right) if conjunction else tirx.Or(left, right)
        return _if_then_else(left, *((right, decided) if conjunction else (decided, right)))

    return functools.reduce(join, zip(expr.args[1:], args[1:], strict=True), args[0])


def _if_then_else(condition: Any, then: Any, otherwise: Any) -> Any:
    return _call("prim.if_then_else", [condition, then, otherwise], str(then.ty))


def _call(name: str, args: list[Any], dtype: str) -> Any:
    return ir.Call(ir.Op.get(name), args, ret_ty=ir.PrimType(dtype))
