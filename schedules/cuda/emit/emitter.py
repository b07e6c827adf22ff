"""Scalar CUDA code whose neighbouring loads and stores are joined into vectors."""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_cvta_generic_to_shared
from tvm.backend.cuda.ptx import PTXNamespace

from adjoint.ir import build
from adjoint.ir.expr import INDEX, TRUE, Expr, const, is_float, numpy_dtype
from adjoint.ir.numeric import INTRINSICS
from adjoint.ir.tvm import to_tir
from schedules.code.values import (
    ValueEmitter,
    broadcast,
    convert,
    lanes_of,
    storage_dtype,
    vector_type,
)
from schedules.cuda.emit.statements import Address, Ptx, pack, vector_of
from schedules.cuda.gpu import Gpu
from schedules.nests.nest import element_count

# TVM's own rules for these would pick approximations, such as __expf.
_LIBRARY = {name: name for name in INTRINSICS if name != "isnan"} | {"round": "rint"}
_PTX = PTXNamespace()
_INSTRUCTIONS = {
    "rough_exp2": "ex2.approx.ftz.f32",
    "rough_tanh": "tanh.approx.f32",
    "rough_reciprocal": "rcp.approx.ftz.f32",
    "pack_float16": "cvt.rn.f16x2.f32",
    "pack_bfloat16": "cvt.rn.bf16x2.f32",
}
_PRINTED_DIGITS = 15  # of a float64 constant in TVM's source


class CudaEmitter(ValueEmitter):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def _keeps_nan(self, expr: Expr) -> bool:
        """Whether it is a max or a min that one instruction does as NumPy would."""
        return expr.op in ("max", "min") and expr.dtype == "float32" and self._gpu.arch >= 80

    def expand(self, expr: Expr) -> Expr | None:
        match expr:
            case Expr("sigmoid", (x,)):
                return 1 / (1 + build.call("exp", -x))
            case Expr("ldexp", (x, n)):
                return x * build.call("exp2", build.cast(n, x.dtype))
            case Expr("cast", (x,)) if expr.dtype == "bfloat16" and self._gpu.arch >= 80:
                word = pack(build.cast(x, "float32"), const(0, "float32"), expr.dtype)
                return build.call("reinterpret", build.cast(word, "uint16"), dtype=expr.dtype)
            case Expr("pack_float16", pair) if self._gpu.arch < 80:
                halves = (
                    build.call("reinterpret", build.cast(x, "float16"), dtype="uint16")
                    for x in pair
                )
                low, high = (build.cast(half, "uint32") for half in halves)
                return build.call("bitor", low, build.call("shl", high, const(16, "uint32")))
        return None if self._keeps_nan(expr) else super().expand(expr)

    def width(self, *exprs: Expr) -> str:
        """The lowest int32 counts as narrow, so that two loaded int32 compare in 32 bits."""
        return "int32" if all(e.lo >= -(2**31) and e.hi < 2**31 for e in exprs) else INDEX

    def bind(self, value: Any) -> Any:
        if isinstance(value, tirx.Var | ir.TensorLoad | tirx.Shuffle) or lanes_of(value) > 1:
            return super().bind(value)
        return self.in_register(value)

    def _emit(self, expr: Expr) -> Any:
        is_double = expr.is_const and expr.dtype == "float64"
        if is_double and abs(float(f"{expr.value:.{_PRINTED_DIGITS}g}") - expr.value) > 0:
            (bits,) = struct.unpack("q", struct.pack("d", expr.value))
            return _pure("float64", "__longlong_as_double", tirx.IntImm("int64", bits))
        return super()._emit(expr)

    def operation(self, expr: Expr, args: list[Any]) -> Any:
        match expr.op:
            case "barrier":
                return tirx.op.tvm_storage_sync("shared")
            case "shuffle":
                dtype = expr.dtype if numpy_dtype(expr.dtype).itemsize >= 4 else "int32"
                operands = tirx.const(2**32 - 1, "uint32"), convert(args[0], dtype), args[1]
                moved = tirx.op.call_extern(dtype, "__shfl_xor_sync", *operands)
                return convert(moved, expr.dtype)
            case "and" | "or":  # && and || may become branches
                return functools.reduce(
                    tirx.BitwiseAnd if expr.op == "and" else tirx.BitwiseOr, args
                )
            case "select":  # as may a ?: with work in its arms
                args = [
                    a if e.is_const else self.bind(a) for e, a in zip(expr.args, args, strict=True)
                ]
            case "floordiv" | "floormod" if _is_natural_over_a_number(expr):
                # The compiler does not know the sign, and would correct for it at every use.
                unsigned = (convert(arg, f"u{arg.ty}") for arg in args)
                divided = (tirx.Div if expr.op == "floordiv" else tirx.Mod)(*unsigned)
                return convert(divided, str(args[0].ty))
            case "base":  # of an array in shared memory, in units of 16 bytes
                start = tirx.op.address_of(tirx.BufferLoad(self.buffers[expr.value], [0]))
                return convert(cuda_cvta_generic_to_shared(start) >> 4, "int32")
            case op if self._keeps_nan(expr):
                return self._result_of(f"{op}.NaN.f32", expr.dtype, args)
            case op if op in _INSTRUCTIONS:  # of which those that pack take the high half first
                return self._result_of(_INSTRUCTIONS[op], expr.dtype, args[::-1])
            case op if op in _LIBRARY and is_float(expr.dtype):
                suffix = "" if expr.dtype == "float64" else "f"
                return _pure(expr.dtype, _LIBRARY[op] + suffix, *args)
        value = super().operation(expr, args)
        # C computes with short integers as ints: only an assignment wraps them.
        short = "int" in expr.dtype and numpy_dtype(expr.dtype).itemsize < 4
        return self.bind(value) if short else value

    def _result_of(self, instruction: str, dtype: str, args: Sequence[Any]) -> Any:
        result = self.in_register(to_tir.constant(0, dtype))
        self.statements.append(tirx.Evaluate(_PTX[instruction](result, *args)))
        return result

    def issue(self, ptx: Ptx) -> None:
        self.statements.append(tirx.Evaluate(_PTX[ptx.name](*map(self._operand, ptx.operands))))

    def _operand(self, operand: Expr | Address | int) -> Any:
        match operand:
            case int():
                return operand
            case Address(cell):
                return self.address(cell, self.prepare([cell.args[0]])[0])
            case Expr("load", (position, _)):
                return tirx.BufferLoad(self.buffers[operand.value], [position.value])
        return self.scalar(operand)

    def assign(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        prepared = iter(self.prepare([e for left, value in pairs for e in (*left.args, value)]))
        stores, definitions = [], {}
        for left, _ in pairs:
            place, value = [next(prepared) for _ in left.args], self.value(next(prepared))
            if left.op == "load":
                stored = convert(value, storage_dtype(left.dtype))
                stores.append((build.rebuild(left, place), stored))
                continue
            value = convert(value, self.width(left)) if left.dtype == INDEX else value
            if left.is_axis:
                definitions[left] = tirx.Var(left.name, str(value.ty))
                self.statements.append(tirx.Bind(definitions[left], value))
            else:
                definitions[left] = self.bind(value)
        self.store_all(stores)
        self.variables.update(definitions)

    def add_atomically(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        for cell, value in pairs:
            position, mask, value = self.prepare([*cell.args, value])
            address, term = self.address(cell, position), convert(self.value(value), cell.dtype)
            if cell.dtype in ("int64", "uint64"):  # atomicAdd takes only this one 64-bit integer
                address = _pure("uint64", "(unsigned long long*)", address)
            call = tirx.op.call_extern(cell.dtype, "atomicAdd", address, term)
            self.emit_if(mask, tirx.Evaluate(call))

    def address(self, cell: Expr, position: Expr) -> Any:
        return tirx.op.address_of(tirx.BufferLoad(self.buffers[cell.value], [self.value(position)]))

    def preload(self, cells: list[Expr]) -> None:
        for start, width, lanes in self._vectors(cells, gaps=True):
            cell = next(iter(lanes.values()))
            mask, dtype = cell.args[1], storage_dtype(cell.dtype)
            vector = tirx.BufferLoad(self.buffers[cell.value], [self._ramp(start, width)])
            words, dtype = _as_words(dtype, width)
            if words != width:
                vector = tirx.reinterpret(vector_type(dtype, words), vector)
            if mask is not TRUE:
                zero = broadcast(to_tir.constant(0, dtype), words)
                vector = tirx.if_then_else(self.value(mask), vector, zero)
            vector = self.bind(vector)
            for lane, cell in lanes.items():
                element = tirx.Shuffle([vector], [lane * words // width]) if words > 1 else vector
                if words != width:
                    half = tirx.Cast("uint16", element >> 16 if lane % 2 else element)
                    element = _reinterpret(storage_dtype(cell.dtype), half)
                self.remember(cell, self.bind(element))

    def store_all(self, pairs: Sequence[tuple[Expr, Any]]) -> None:
        values = dict(pairs)
        for start, width, lanes in self._vectors(list(values), gaps=False):
            cell, dtype = lanes[0], storage_dtype(lanes[0].dtype)
            parts = [self.bind(values.pop(lanes[lane])) for lane in range(width)]
            if _as_words(dtype, width)[0] != width:
                bits = [tirx.Cast("uint32", _reinterpret("uint16", part)) for part in parts]
                parts = [low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)]
            vector = tirx.Shuffle(parts, list(range(len(parts)))) if len(parts) > 1 else parts[0]
            vector = _reinterpret(vector_type(dtype, width), vector)
            store = tirx.BufferStore(self.buffers[cell.value], vector, [self._ramp(start, width)])
            self.emit_if(cell.args[1], store)
        super().store_all(list(values.items()))

    def _ramp(self, start: Expr, width: int) -> Any:
        base = self.value(start)
        return tirx.Ramp(base, tirx.IntImm(str(base.ty), 1), width)

    def _vectors(
        self, cells: Iterable[Expr], gaps: bool
    ) -> Iterator[tuple[Expr, int, dict[int, Expr]]]:
        """(start, width, {lane: cell}). With `gaps`, a vector may hold unwanted elements."""
        groups: dict[Any, dict[int, Expr]] = defaultdict(dict)
        for cell in cells:
            if not cell.args[1].equals(0) and self.buffers[cell.value].scope() != "local":
                vector, lane = vector_of(cell)
                groups[vector][lane] = cell
        for (tensor, start, _, width), lanes in groups.items():
            # An aligned vector that has one element in such a tensor has them all there.
            whole = gaps and _is_multiple(element_count(tensor.shape), width)
            yield from _cover(start, width, lanes, whole)


def _is_natural_over_a_number(division: Expr) -> bool:
    a, b = division.args
    return division.dtype == INDEX and a.lo >= 0 and b.is_const and b.value > 0


def _cover(
    start: Expr, width: int, lanes: dict[int, Expr], gaps: bool
) -> Iterator[tuple[Expr, int, dict[int, Expr]]]:
    if len(lanes) < 2:
        return
    half = width // 2
    if len(lanes) == width or (gaps and min(lanes) < half <= max(lanes)):
        yield start, width, lanes
    else:
        yield from _cover(start, half, {n: c for n, c in lanes.items() if n < half}, gaps)
        upper = {n - half: cell for n, cell in lanes.items() if n >= half}
        yield from _cover(start + half, half, upper, gaps)


@functools.lru_cache(maxsize=256)
def _is_multiple(size: Expr, width: int) -> bool:
    return (size % width).equals(0)


def _as_words(dtype: str, width: int) -> tuple[int, str]:
    """TVM miscompiles vectors made of 16-bit scalars, so those travel in pairs."""
    return (width // 2, "uint32") if numpy_dtype(dtype).itemsize == 2 else (width, dtype)


def _reinterpret(dtype: str, value: Any) -> Any:
    return value if str(value.ty) == dtype else tirx.reinterpret(dtype, value)


def _pure(dtype: str, name: str, *args: Any) -> Any:
    return tirx.op.call_pure_extern(dtype, name, *args)
