"""Expressions to TIR values, scalar or vector."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from adjoint.ir import build, index
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, const, is_float, node, numpy_dtype, walk
from adjoint.ir.tvm import to_tir
from schedules.code.buffers import allocation, declare_buffer
from schedules.code.statements import lane_of

_INT32_LIMIT = 2**31 - 1
ZERO, ONE = tirx.IntImm(INDEX, 0), tirx.IntImm(INDEX, 1)
_STORAGE = {"bool": "int8", "bfloat16": "uint16"}


def storage_dtype(dtype: str) -> str:
    return _STORAGE.get(dtype, dtype)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Any) -> int:
    return _lanes_in(value.ty.dtype)


@functools.cache
def _lanes_in(dtype: Any) -> int:
    return int(dtype.lanes)


def broadcast(value: Any, lanes: int) -> Any:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def convert(value: Any, dtype: str) -> Any:
    wanted = vector_type(dtype, lanes_of(value))
    if str(value.ty) == wanted:
        return value
    if str(value.ty).startswith("boolx"):  # TVM's analyser fails on a cast of these
        one, zero = (broadcast(to_tir.constant(n, dtype), lanes_of(value)) for n in (1, 0))
        return tirx.Select(value, one, zero)
    return (
        tirx.IntImm(dtype, value.value)
        if isinstance(value, tirx.IntImm)
        else tirx.Cast(wanted, value)
    )


class ValueEmitter:
    """Emits scalar code. A target's subclass adds its memory accesses and its intrinsics."""

    shares_bases = False
    """Whether addresses that differ by a constant are computed once, which compiles faster."""

    def __init__(self) -> None:
        self.variables: dict[Expr, Any] = {}
        self.buffers: dict[Tensor, Any] = {}
        self.statements: list[Any] = []
        self._values: dict[Expr, Any] = {}
        self._bases: dict[Expr, Any] = {}

    def framed(self, body: Callable[[], Any]) -> list[Any]:
        """The statements of a function, or of a grid, around what `body` emits."""
        return [body()]

    def is_free_to_read(self, cell: Expr) -> bool:
        return False

    def expand(self, expr: Expr) -> Expr | None:
        """`expr` in terms of operations that the target has, or None if it has this one."""
        match expr:
            case Expr("max" | "min" as op, (a, b)) if is_float(expr.dtype):
                # TVM's own max drops a NaN. A comparison with NaN is false, which keeps b.
                a, b = (b, a) if b.is_const else (a, b)
                picked = build.select(b < a if op == "max" else a < b, a, b)
                return picked if a.is_const else build.select(build.call("isnan", a), a, picked)
            case Expr("cast", (a,)) if a.dtype == "bfloat16":
                return build.cast(_from_bfloat16(a), expr.dtype)
            case Expr("cast", (a,)) if expr.dtype == "bfloat16":
                return _round_to_bfloat16(build.cast(a, "float32"))
            case Expr("floordiv" | "floormod" | "truncdiv" | "truncmod" as op, (a, b)):
                if b.lo <= 0 <= b.hi:  # a guard around it does not stop the evaluation
                    safe = build.select(build.eq(b, 0), 1, b)
                    return node(op, (a, safe), expr.dtype, None, (expr.lo, expr.hi))
        return None

    def prepare(self, roots: Sequence[Expr], eager: bool = False) -> list[Expr]:
        """Expands `roots` and binds what they share. `value` then gives each result.

        If `eager`, each root is bound as soon as it can be, which ends its operands' lives early.
        """
        roots = build.transform(roots, self.expand)
        self._values, self._bases = {}, {}
        order = walk(roots)
        uses = Counter(arg for expr in order for arg in expr.args) + Counter(roots)
        early = set(roots if eager else ())
        # Then nothing is read after the stores begin.
        all_held = eager and all(root.op != "mul" for root in roots)
        self.preload([expr for expr in order if expr.op == "load"])
        for expr in order:
            if expr not in self._values and (expr.tensors or is_float(expr.dtype)) and expr.args:
                value = self._emit(expr)
                # A product stays in line, where TVM can fuse it with the sum that takes it.
                inline = expr.op == "mul" and not any(arg.op == "mul" for arg in expr.args)
                shared = (uses[expr] > 1 or expr in early) and not inline
                if expr.op == "load":
                    shared = not (all_held and self.is_free_to_read(expr)) or expr in early
                self._values[expr] = self.bind(value) if shared else value
        return roots

    def preload(self, cells: list[Expr]) -> None:
        """A chance to fetch several cells together."""

    def remember(self, expr: Expr, value: Any) -> None:
        self._values[expr] = value

    def value(self, expr: Expr) -> Any:
        if expr not in self._values:
            value = self._emit(expr)
            compound = expr.op in ("select", "min", "max", "floordiv", "floormod")
            self._values[expr] = self.bind(value) if compound else value
        return self._values[expr]

    def condition(self, expr: Expr) -> Any:
        """A value to branch on."""
        return self.value(expr)

    def scalar(self, expr: Expr) -> Any:
        return self.value(self.prepare([expr])[0])

    def bind(self, value: Any) -> Any:
        if isinstance(value, tirx.Var):
            return value
        if str(value.ty).startswith("boolx"):  # TVM's analyser fails on a bound vector of booleans
            return is_true(self.bind(convert(value, "int8")))
        var = tirx.Var("v", str(value.ty))
        self.statements.append(tirx.Bind(var, value))
        return var

    def in_register(self, value: Any) -> Any:
        """Unlike a `Bind`, this hides `value` from TVM, which would analyse it at every use."""
        register = declare_buffer("v", [ONE], str(value.ty), "local")
        self.statements += [allocation(register), tirx.BufferStore(register, value, [ZERO])]
        return tirx.BufferLoad(register, [ZERO])

    def width(self, *exprs: Expr) -> str:
        """The integer type in which to compute with `exprs`."""
        narrow = any(lane_of(expr) is not None for expr in exprs)
        fits = all(expr.lo >= -_INT32_LIMIT and expr.hi <= _INT32_LIMIT for expr in exprs)
        return "int32" if narrow and fits else INDEX

    def _emit(self, expr: Expr) -> Any:
        match expr:
            case Expr("const") if expr.dtype == "bfloat16":
                bits = numpy_dtype(expr.dtype).type(expr.value).view("uint16")
                return to_tir.constant(int(bits), "uint16")
            case Expr("const"):
                dtype = self.width(expr) if expr.dtype == INDEX else expr.dtype
                return to_tir.constant(expr.value, dtype)
            case Expr("var") if lane_of(expr) is expr:
                return tirx.Ramp(tirx.IntImm("int32", 0), tirx.IntImm("int32", 1), expr.hi + 1)
            case Expr("var"):
                return self.variables[expr]
            case Expr("load"):
                value = self.load(expr)
                return is_true(value) if expr.dtype == "bool" else value
            case Expr("linear"):
                return self._linear(expr)
            case Expr("nonneg" | "iszero"):
                return self._index_comparison(expr)
            case Expr("cast", (a,)) if expr.dtype == INDEX:
                return convert(self.value(a), self.width(expr))
            case Expr("cast", (a,)) if a.dtype == "bool":
                return convert(self.value(a), expr.dtype)
            case Expr("reinterpret", (a,)) if "bfloat16" in (a.dtype, expr.dtype):
                return self.value(a)
        return self.operation(expr, self.operands(expr))

    def operands(self, expr: Expr) -> list[Any]:
        """The operands of `expr` at one integer width and one number of lanes."""
        values = [self.value(arg) for arg in expr.args]
        integers = [e for e in (expr, *expr.args) if e.dtype == INDEX]
        if integers:
            exact = expr.op not in build.CONSTRUCTORS and expr.op != "cast"
            wide = INDEX if exact else self.width(*integers)
            typed = zip(values, expr.args, strict=True)
            values = [convert(v, wide) if arg.dtype == INDEX else v for v, arg in typed]
        lanes = max(map(lanes_of, values), default=1)
        uniform_choice = expr.op == "select"
        return [
            v if uniform_choice and n == 0 else broadcast(v, lanes) for n, v in enumerate(values)
        ]

    def operation(self, expr: Expr, args: list[Any]) -> Any:
        match expr:
            case Expr("fma"):
                return tirx.Add(tirx.Mul(args[0], args[1]), args[2])
            case Expr("eq" | "lt" | "le", (a, _)) if a.dtype == "bool":
                args = [convert(arg, "int8") for arg in args]  # TVM would compare them as floats
            case Expr("isnan"):
                args = [self.bind(args[0])]
            case Expr("floordiv" | "floormod" as op, (a, b)) if a.lo >= 0 and b.lo >= 0:
                return (tirx.Div if op == "floordiv" else tirx.Mod)(*args)
        lanes = max(map(lanes_of, args), default=1)
        return to_tir.operation(expr, args, vector_type(expr.dtype, lanes))

    def _linear(self, expr: Expr) -> Any:
        atoms, offset = index.terms(expr)
        reach = abs(offset) + sum(abs(c) * max(-a.lo, a.hi) for a, c in atoms.items())
        wide = self.width(expr, const(min(reach, _INT32_LIMIT + 1)))
        if offset and self.shares_bases and lane_of(expr) is None and len(atoms) > 1:
            base = expr - offset
            if base not in self._bases:
                self._bases[base] = self.bind(self.value(base))
            return tirx.Add(convert(self._bases[base], wide), tirx.IntImm(wide, offset))
        total = None
        # Scalars first, so that they are summed before the broadcast.
        for atom, factor in sorted(atoms.items(), key=lambda term: lane_of(term[0]) is not None):
            term = convert(self.value(atom), wide)
            term = term if factor == 1 else tirx.Mul(*_alike(term, tirx.IntImm(wide, factor)))
            total = term if total is None else tirx.Add(*_alike(total, term))
        return tirx.Add(*_alike(total, tirx.IntImm(wide, offset))) if offset else total

    def _index_comparison(self, expr: Expr) -> Any:
        (difference,) = expr.args
        varying = index.linear(
            (a, c) for a, c in index.terms(difference)[0].items() if lane_of(a) is not None
        )
        if varying.is_const or sum(bool(a.tensors) for a in index.terms(varying)[0]) > 1:
            left, right = index.sides(difference)
        else:
            # The uniform side is clamped as a scalar, so that the vector compare can be narrow.
            left, right = varying, varying - difference
            if self.width(left, right) == INDEX and self.width(left - 1, left + 1) != INDEX:
                right = build.minimum(build.maximum(right, left.lo - 1), left.hi + 1)
        wide = self.width(left, right)
        sides = _alike(*(convert(self.value(side), wide) for side in (left, right)))
        return (tirx.GE if expr.op == "nonneg" else tirx.EQ)(*sides)

    def load(self, cell: Expr) -> Any:
        position, mask = cell.args
        zero = to_tir.constant(0, storage_dtype(cell.dtype))
        if mask.equals(0):
            return zero
        value = tirx.BufferLoad(self.buffers[cell.value], [self.value(position)])
        return value if mask is TRUE else tirx.if_then_else(self.condition(mask), value, zero)

    def store_all(self, pairs: Sequence[tuple[Expr, Any]]) -> None:
        for cell, value in pairs:
            self.store(cell, value)

    def store(self, cell: Expr, value: Any) -> None:
        position, mask = cell.args
        self.emit_if(
            mask, tirx.BufferStore(self.buffers[cell.value], value, [self.value(position)])
        )

    def emit_if(self, condition: Expr, statement: Any) -> None:
        if condition is TRUE:
            self.statements.append(statement)
        elif not condition.is_const:
            self.statements.append(tirx.IfThenElse(self.condition(condition), statement, None))

    def assign(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        prepared = self.prepare(
            [e for cell, value in pairs for e in (*cell.args, value)], eager=True
        )
        stores = []
        for n, (cell, _) in enumerate(pairs):
            position, mask, value = prepared[3 * n : 3 * n + 3]
            stored = convert(self.value(value), storage_dtype(cell.dtype))
            stores.append((build.rebuild(cell, [position, mask]), stored))
        self.store_all(stores)


def _alike(*values: Any) -> list[Any]:
    return [broadcast(value, max(map(lanes_of, values))) for value in values]


def is_true(byte: Any) -> Any:
    return tirx.NE(byte, broadcast(tirx.IntImm("int8", 0), lanes_of(byte)))


def _round_to_bfloat16(x: Expr) -> Expr:
    """The upper half of a float32, rounded to nearest even."""
    bits, sixteen = build.call("reinterpret", x, dtype="uint32"), const(16, "uint32")
    odd = build.call("bitand", build.call("shr", bits, sixteen), const(1, "uint32"))
    rounded = build.select(build.call("isnan", x), 0x7FC00000, bits + odd + 0x7FFF)
    half = build.cast(build.call("shr", rounded, sixteen), "uint16")
    return build.call("reinterpret", half, dtype="bfloat16")


def _from_bfloat16(x: Expr) -> Expr:
    sixteen = const(16, "uint32")
    match x:
        case Expr("reinterpret", (Expr("cast", (Expr("shr", (rounded, by)),)),)) if by is sixteen:
            bits = build.call("bitand", rounded, const(0xFFFF0000, "uint32"))  # it never left
        case _:
            half = build.cast(build.call("reinterpret", x, dtype="uint16"), "uint32")
            bits = build.call("shl", half, sixteen)
    return build.call("reinterpret", bits, dtype="float32")


def prefetch(address: Any) -> Any:
    reading_data_soon = [tirx.IntImm("int32", n) for n in (0, 3, 1)]
    return tirx.call_intrin("void", ir.Op.get("tirx.prefetch"), address, *reading_data_soon)
