"""Reads TVM tensor expressions into stages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
from tvm import ir, te, tirx

from adjoint.ir import build, reducers
from adjoint.ir.bounding_box import Overrun, box_around
from adjoint.ir.expr import (
    INDEX,
    Expr,
    Tensor,
    axis,
    const,
    is_float,
    node,
    numpy_dtype,
    scalar,
    size,
)
from adjoint.ir.numeric import INTRINSICS
from adjoint.ir.reducers import Reducer
from adjoint.ir.scan import Normaliser, Scan
from adjoint.ir.stage import Nodes, Opaque, Stage, equations_in
from adjoint.ir.tvm.private import address_of, outputs_of
from adjoint.ir.tvm.walks import TensorKey, body_of, tensor_key

_BINARY: dict[type, Callable[[Expr, Expr], Expr]] = {
    tirx.Add: build.add,
    tirx.Sub: build.sub,
    tirx.Mul: build.mul,
    tirx.Div: build.div,
    tirx.Mod: build.truncmod,
    tirx.FloorDiv: build.floordiv,
    tirx.FloorMod: build.floormod,
    tirx.Min: build.minimum,
    tirx.Max: build.maximum,
    tirx.EQ: build.eq,
    tirx.NE: lambda a, b: ~build.eq(a, b),
    tirx.LT: build.lt,
    tirx.LE: build.le,
    tirx.GT: lambda a, b: b < a,
    tirx.GE: lambda a, b: b <= a,
    tirx.And: lambda a, b: a & b,
    tirx.Or: lambda a, b: a | b,
}
_BITWISE = {
    tirx.BitwiseAnd: "bitand",
    tirx.BitwiseOr: "bitor",
    tirx.BitwiseXor: "bitxor",
    tirx.LShift: "shl",
    tirx.RShift: "shr",
}
_LOGICAL = {"bitand": _BINARY[tirx.And], "bitor": _BINARY[tirx.Or], "bitxor": _BINARY[tirx.NE]}


class Importer:
    """Translates operations one at a time, keeping tensors and symbolic sizes consistent.

    An anonymous importer names everything by position, so that equal programs import equal
    and no user text reaches generated code. With `keep_guards`, the conditions that
    `build.vanishes` made come back as such; otherwise they are plain comparisons with zero.
    With `scalars`, a free variable that is no integer is accepted, and listed among the sizes.
    """

    def __init__(
        self, anonymous: bool = False, keep_guards: bool = False, scalars: bool = False
    ) -> None:
        self._anonymous = anonymous
        self._keep_guards = keep_guards
        self._scalars = scalars
        self._tensors: dict[TensorKey, Tensor] = {}
        self.te_tensors: dict[Tensor, te.Tensor] = {}
        self._origins: dict[Tensor, Tensor] = {}  # of the tensors in a scan's body
        self.sizes: dict[tirx.Var, Expr] = {}
        self._overruns: list[Overrun] = []
        self.ranges: dict[Tensor, dict[Expr, Sequence[Expr]]] = {}
        """By a stage's first output: the start and stop of each axis that walks a tensor."""
        self.gates: set[Expr] = set()  # the plain comparisons that stand for those conditions

    def tensor(self, tensor: te.Tensor) -> Tensor:
        key = tensor_key(tensor)
        if key not in self._tensors:
            shape = tuple(build.cast(self.expr(extent, {}), INDEX) for extent in tensor.shape)
            name = f"t{len(self._tensors)}" if self._anonymous else tensor.name
            self.bind(tensor, Tensor(name, shape, str(tensor.dtype)))
        return self._tensors[key]

    def bind(self, te_tensor: te.Tensor, tensor: Tensor) -> None:
        """Records that the two are the same tensor."""
        self._tensors[tensor_key(te_tensor)] = tensor
        self.te_tensors[tensor] = te_tensor

    def stages(self, op: Any) -> Nodes:
        """The stages that compute `op`: none for a placeholder, several where it is split."""
        if isinstance(op, te.PlaceholderOp):
            return []
        outputs = tuple(map(self.tensor, outputs_of(op)))
        if isinstance(op, te.ScanOp):
            return [self._scan(op, outputs)]
        if not isinstance(op, te.ComputeOp):
            return [Opaque(outputs, tuple(map(self.tensor, op.input_tensors)), op)]
        names = {size.name for size in self.sizes.values()}
        axes = tuple(
            axis(self._name(iv.var, f"i{n}", names), extent)
            for n, (iv, extent) in enumerate(zip(op.axis, outputs[0].shape, strict=True))
        )
        scope = {
            iv.var: const(0) if a.extent.equals(1) else a
            for iv, a in zip(op.axis, axes, strict=True)
        }
        if isinstance(op.body[0], tirx.Reduce):
            return list(self._reduction(op, outputs, axes, scope, names))
        return [
            Stage((tensor,), axes, (build.cast(self.expr(body, scope), tensor.dtype),))
            for tensor, body in zip(outputs, op.body, strict=True)
        ]

    def _scan(self, op: Any, outputs: tuple[Tensor, ...]) -> Scan:
        stages, tags = [], {}
        for inner in body_of(op):
            if not isinstance(inner, te.ComputeOp):
                raise ValueError(
                    f"{inner.name!r} is an extern operator or a scan that depends on a state of "
                    f"the scan {op.name!r}: write it with te.compute"
                )
            for stage in equations_in(self.stages(inner)):
                stages.append(stage)
                tags.update(dict.fromkeys(stage.outputs, str(inner.tag)))
        states = dict(zip(map(self.tensor, op.state_placeholder), outputs, strict=True))
        inits, updates = (list(map(self.tensor, tensors)) for tensors in (op.init, op.update))
        scan = Normaliser(states, inits, stages, self.name_of).scan(updates)
        self._origins.update(scan.origins)
        return replace(scan, tags={copy: tags[origin] for copy, origin in scan.origins.items()})

    def take_overruns(self) -> list[Overrun]:
        """Those of the stages that were imported since the last call."""
        taken, self._overruns = self._overruns, []
        return taken

    def name_of(self, tensor: Tensor) -> str:
        """What the user calls it."""
        tensor = self._origins.get(tensor, tensor)
        return str(self.te_tensors.get(tensor, tensor).name)

    def _name(self, var: tirx.Var, positional: str, taken: set[str]) -> str:
        name = positional if self._anonymous else var.name
        while name in taken:
            name += "'"
        taken.add(name)
        return str(name)

    def _reduction(
        self,
        op: Any,
        outputs: tuple[Tensor, ...],
        axes: tuple[Expr, ...],
        scope: dict[Any, Expr],
        names: set[str],
    ) -> list[Stage]:
        body = op.body[0]
        dtypes = [str(source.ty) for source in body.source]
        reduce_axes: list[Expr] = []
        conditions: list[Expr] = []
        ranges: dict[Expr, Sequence[Expr]] = {}

        def sources(bindings: dict[Any, Expr]) -> tuple[Expr, ...]:
            typed = zip(body.source, dtypes, strict=True)
            return tuple(build.cast(self.expr(source, bindings), dtype) for source, dtype in typed)

        def reads_of(var: tirx.Var, probe: Expr) -> tuple[Expr, ...]:
            later = {iv.var: axis(f"?{n}", 2**31) for n, iv in enumerate(body.axis)}
            bindings = later | scope | {var: probe}
            condition = self.expr(body.condition, bindings)
            return tuple(build.select(condition, value, 0) for value in sources(bindings))

        for n, iv in enumerate(body.axis):
            start, extent = (self.expr(e, scope) for e in (iv.dom.min, iv.dom.extent))
            box = box_around(start, extent, functools.partial(reads_of, iv.var))
            if box.walked:
                overrunning = build.all_of([*conditions, box.overruns])
                every = *axes, *reduce_axes
                self._overruns.append(Overrun(every, overrunning, outputs[0], box.walked))
            k = axis(self._name(iv.var, f"k{n}", names), box.extent)
            reduce_axes.append(k)
            scope[iv.var] = box.origin if box.extent.equals(1) else box.origin + k
            lead = start - box.origin
            if box.walked and box.origin.equals(0):
                ranges[k] = start, start + extent
            conditions += [lead <= k, k < lead + extent]
        where = build.all_of([*conditions, self.expr(body.condition, scope)])
        reducer, values = self._reducer(body.combiner, dtypes), sources(scope)

        # An op may list the components of its reducer in any order, or only some of them.
        listed = {part.value_index: tensor for part, tensor in zip(op.body, outputs, strict=True)}
        direct = {} if body.init else listed
        states = tuple(
            direct.get(n) or Tensor(f"{outputs[0].name}.state{n}", outputs[0].shape, dtype)
            for n, dtype in enumerate(dtypes)
        )
        stages = _separate(Stage(states, axes, values, tuple(reduce_axes), reducer, where))
        self.ranges.update({stage.outputs[0]: ranges for stage in stages if ranges})
        finals = [state[axes] for state in states]
        if body.init:
            typed = zip(body.init, dtypes, strict=True)
            finals = reducer.combine([build.cast(self.expr(e, scope), t) for e, t in typed], finals)
        return stages + [
            Stage((tensor,), axes, (finals[part.value_index],))
            for part, tensor in zip(op.body, outputs, strict=True)
            if tensor not in states
        ]

    def _reducer(self, combiner: tirx.CommReducer, dtypes: Sequence[str]) -> Reducer:
        left, right = reducers.operands(dtypes)
        variables = zip([*combiner.lhs, *combiner.rhs], left + right, strict=True)
        scope = {var: _widen(operand) for var, operand in variables}
        results, identity = (
            tuple(_narrow(self.expr(e, scope), dtype) for e, dtype in zip(es, dtypes, strict=True))
            for es in (combiner.result, combiner.identity_element)
        )
        return Reducer(results, identity)

    def expr(self, root: Any, scope: dict[Any, Expr]) -> Expr:
        """Translates one TVM expression; int32 values come back widened to INDEX."""
        # Nodes go by address: as dictionary keys, TVM's constants 0 and False are the same.
        done: dict[int, Expr] = {}
        stack = [(root, _operands(root))]
        while stack:
            source, operands = stack[-1]
            if address_of(source) in done:
                stack.pop()
            elif isinstance(source, tirx.Let):
                bound, body = dict(scope), source
                while isinstance(body, tirx.Let):
                    bound[body.var], body = self.expr(body.value, bound), body.body
                done[address_of(source)] = self.expr(body, bound)
            elif pending := [operand for operand in operands if address_of(operand) not in done]:
                stack += [(operand, _operands(operand)) for operand in reversed(pending)]
            else:
                args = [done[address_of(operand)] for operand in operands]
                done[address_of(source)] = _widen(self._translate(source, args, scope))
        return done[address_of(root)]

    def _translate(self, source: Any, args: list[Expr], scope: dict[Any, Expr]) -> Expr:
        dtype, kind = str(source.ty), type(source)
        if kind in _BINARY:
            return _BINARY[kind](*args)
        if kind in _BITWISE:
            if dtype == "bool":
                return _LOGICAL[_BITWISE[kind]](*args)
            return build.call(_BITWISE[kind], *(build.cast(arg, dtype) for arg in args))
        match source:
            case tirx.IntImm() | tirx.FloatImm():
                return const(source.value, dtype)
            case ir.Var():
                return scope[source] if source in scope else self._size(source)
            case tirx.Cast():
                return build.cast(args[0], dtype)
            case tirx.Not() | tirx.BitwiseNot():
                return ~args[0] if dtype == "bool" else build.call("bitnot", args[0])
            case tirx.Select():
                return build.select(*args)
        return self._call(source, args)

    def _call(self, source: ir.Call, args: list[Expr]) -> Expr:
        dtype, name = str(source.ty), source.op.name.partition(".")[2]
        if name == "tensor_load":
            return build.load(self.tensor(source.args[0]), args)
        if name == "if_then_else":
            return build.select(build.cast(args[0], "bool"), *args[1:])
        if name == "likely":
            match args[0]:
                case Expr("eq", (gate, zero)) if zero.equals(0) and is_float(gate.dtype):
                    self.gates.add(args[0])
                    return build.vanishes(gate) if self._keep_guards else args[0]
            return args[0]
        exact = [build.cast(a, str(s.ty)) for a, s in zip(args, _operands(source), strict=True)]
        if name in INTRINSICS or name in ("reinterpret", "popcount"):
            return build.call(name, *exact, dtype=dtype)
        texts = tuple(a.value if isinstance(a, ir.StringImm) else None for a in source.args)
        return node("foreign", tuple(exact), dtype, (source.op.name, texts))

    def _size(self, var: tirx.Var) -> Expr:
        if var not in self.sizes:
            is_size = str(var.ty).startswith("int")
            if not is_size and not self._scalars:
                raise ValueError(
                    f"the variable {var.name!r} ({var.ty}) is not an axis or a size: "
                    "pass a run-time value as a 0-d te.placeholder"
                )
            taken = {known.name.removeprefix("$") for known in self.sizes.values()}
            name = self._name(var, f"n{len(self.sizes)}", taken)
            # The prime keeps a scalar apart from the operands of reducers and from let variables.
            self.sizes[var] = size(name) if is_size else scalar(f"{name}'", str(var.ty))
        return self.sizes[var]


def _operands(source: Any) -> list[Any]:
    if type(source) in _BINARY or type(source) in _BITWISE:
        return [source.a, source.b]
    match source:
        case tirx.IntImm() | tirx.FloatImm() | ir.Var() | tirx.Let():
            return []
        case tirx.Cast():
            return [source.value]
        case tirx.Not() | tirx.BitwiseNot():
            return [source.a]
        case tirx.Select():
            return [source.condition, source.true_value, source.false_value]
        case ir.Call():
            return [a for a in source.args if not isinstance(a, te.Tensor | ir.StringImm)]
    raise ValueError(f"{type(source).__name__} is not supported inside a tensor expression")


def _widen(expr: Expr) -> Expr:
    return build.cast(expr, INDEX) if expr.dtype == "int32" else expr


def _narrow(expr: Expr, dtype: str) -> Expr:
    """Undoes `_widen` in a combiner, so that it keeps the form that `Reducer.kind` knows."""
    if expr.dtype != dtype and expr.op in ("select", "min", "max"):
        args = [arg if arg.dtype == "bool" else _narrow(arg, dtype) for arg in expr.args]
        return build.rebuild(expr, args)
    return build.cast(expr, dtype)


def _separate(stage: Stage) -> list[Stage]:
    """One stage per component if each is a plain sum, product, max or min; else `stage`."""
    assert stage.reducer
    left, right = reducers.operands(stage.reducer.dtypes)
    parts = []
    for n, (result, identity) in enumerate(
        zip(stage.reducer.results, stage.reducer.identity, strict=True)
    ):
        kind = _simple_kind(result, identity, left[n], right[n])
        if kind is None:
            return [stage]
        reducer = reducers.simple(kind, result.dtype)
        outputs, values = stage.outputs[n : n + 1], stage.values[n : n + 1]
        parts.append(Stage(outputs, stage.axes, values, stage.reduce_axes, reducer, stage.where))
    return parts


def _simple_kind(result: Expr, identity: Expr, x: Expr, y: Expr) -> str | None:
    if not identity.is_const:
        return None
    for kind, combine in reducers.COMBINE.items():
        forms = [combine(a, b) for a, b in ((x, y), (y, x), (_widen(x), _widen(y)))]
        if result in (_narrow(form, x.dtype) for form in forms):
            expected = reducers.simple(kind, x.dtype).identity[0]
            # TVM starts max and min from the extreme finite value, which would hide infinities.
            finite = is_float(x.dtype) and _nearest_finite(expected) == identity.value
            return kind if identity is expected or finite else None
    return None


def _nearest_finite(value: Expr) -> float:
    largest = float(ml_dtypes.finfo(numpy_dtype(value.dtype)).max)
    return float(min(max(value.value, -largest), largest))
