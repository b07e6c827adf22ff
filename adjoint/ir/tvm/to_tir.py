"""The TVM node for one operation. Raw constructors are used: TVM's operators fold x * 0 to 0."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from adjoint.ir.expr import Expr, is_float

_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "truncdiv": tirx.Div,
    "truncmod": tirx.Mod,
    "fmod": tirx.Mod,  # the intrinsic tirx.fmod has no LLVM lowering
    "floordiv": tirx.FloorDiv,
    "floormod": tirx.FloorMod,
    "min": tirx.Min,
    "max": tirx.Max,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "not": tirx.Not,
    "select": tirx.Select,
    "bitand": tirx.BitwiseAnd,
    "bitor": tirx.BitwiseOr,
    "bitxor": tirx.BitwiseXor,
    "bitnot": tirx.BitwiseNot,
    "shl": tirx.LShift,
    "shr": tirx.RShift,
}
_IN_PRIM_DIALECT = ("log2", "ceil")


def constant(value: float, dtype: str) -> Any:
    if is_float(dtype):
        return tirx.FloatImm(dtype, value)
    return tirx.const(value, dtype) if value >= 2**63 else tirx.IntImm(dtype, value)


def operation(expr: Expr, args: Sequence[Any], dtype: str) -> Any:
    """`expr.op` applied to TVM operands of matching types, giving `dtype` (maybe a vector).

    Constants, variables, loads, linear forms and index comparisons are the caller's to emit.
    A select comes back eager: the caller guards what must not be loaded.
    """
    match expr.op:
        case op if op in _NODES:
            return _NODES[op](*args)
        case "and" | "or":
            return functools.reduce(tirx.And if expr.op == "and" else tirx.Or, args)
        case "cast":
            return tirx.Cast(dtype, args[0])
        case "neg":
            element, _, lanes = dtype.partition("x")
            factor = constant(-1 if is_float(element) else 0, element)
            factor = tirx.Broadcast(factor, int(lanes)) if lanes else factor
            return tirx.Mul(args[0], factor) if is_float(element) else tirx.Sub(factor, args[0])
        case "foreign":
            name, texts = expr.value
            operands = iter(args)
            args = [next(operands) if text is None else ir.StringImm(text) for text in texts]
        case op:
            name = f"{'prim' if op in _IN_PRIM_DIALECT else 'tirx'}.{op}"
    return ir.Call(ir.Op.get(name), args, ret_ty=ir.PrimType(dtype))
