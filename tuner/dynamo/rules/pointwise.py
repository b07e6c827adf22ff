"""Elementwise operators. A select puts PyTorch's gradient at each kink."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from adjoint.ir import build
from adjoint.ir.build import call, cast, eq, select
from adjoint.ir.expr import Expr, const, is_float
from tuner.dynamo.rules.table import RULES, Call, rule
from tuner.dynamo.values import Index, NotTakenError, Value, name_of, wide

Formula = Callable[..., Expr]


def _abs(x: Expr) -> Expr:
    return select(eq(x, 0), 0, call("fabs", x)) if is_float(x.dtype) else select(x < 0, -x, x)


def _sharing_ties(extreme: Formula) -> Formula:
    def formula(a: Expr, b: Expr) -> Expr:
        return (
            select(eq(a, b), a * 0.5 + b * 0.5, extreme(a, b))
            if is_float(a.dtype)
            else extreme(a, b)
        )

    return formula


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    for bound, beyond in (low, build.lt), (high, lambda a, b: b < a):
        if bound is not None:
            x = select(beyond(x, bound) | _isnan(bound), bound, x)
    return x


def _isnan(x: Expr) -> Expr:
    return call("isnan", x) if is_float(x.dtype) else const(False, "bool")


def _pow(x: Expr, y: Expr) -> Expr:
    if y.is_const and y.value in (0, 1, 2, 3, 4):
        return functools.reduce(build.mul, [x] * int(y.value), const(1, x.dtype))
    if not is_float(x.dtype):
        raise NotTakenError("it is a power of integers")
    if y.is_const and y.value in (-1, -2):
        return 1 / _pow(x, -y)
    if y.is_const and abs(y.value) == 0.5:
        return call("sqrt" if y.value > 0 else "rsqrt", x)
    return call("pow", x, y)


def _atan2(a: Expr, b: Expr) -> Expr:
    zeros = (call("copysign", const(0, x.dtype), x) for x in (a, b))
    return select(eq(a, 0) & eq(b, 0), call("atan2", *zeros), call("atan2", a, b))


def _expm1(x: Expr) -> Expr:
    half = call("tanh", x * 0.5)
    return select(call("fabs", x) < 0.5, half * 2 / (1 - half), call("exp", x) - 1)


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = build.truncmod(a, _divisor(b))
    return select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _div(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if not is_float(a.dtype):
        return a // _divisor(b) if rounding_mode == "floor" else a / _divisor(b)
    if rounding_mode == "floor":
        return select(eq(b, 0), call("floor", a / b), call("round", (a - _remainder(a, b)) / b))
    return call("trunc", a / b) if rounding_mode else a / b


def _divisor(x: Expr) -> Expr:
    if not is_float(x.dtype) and (x.tensors or x.equals(0)):
        raise NotTakenError("an integer division by zero must raise an error")
    return x


def _of_floats(name: str) -> Formula:
    return lambda x: call(name, x) if is_float(x.dtype) else x


_AS_NAMED = """exp exp2 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan
sinh cosh tanh asinh acosh atanh hypot"""

ARITHMETIC: dict[str, Formula] = {
    **{name: functools.partial(call, name) for name in _AS_NAMED.split()},
    **{name: _of_floats(name) for name in ("floor", "ceil", "trunc")},
    "round.default": _of_floats("nearbyint"),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "mul": build.mul,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "fmod": lambda a, b: build.truncmod(a, _divisor(b)),
    "remainder": _remainder,
    "neg": build.neg,
    "reciprocal": lambda x: 1 / x,
    "pow": _pow,
    "expm1": _expm1,
    "atan2": _atan2,
    "xlogy": lambda x, y: select(eq(x, 0) & ((y <= 0) | eq(y, math.inf)), 0, x * call("log", y)),
    "abs": _abs,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "sgn": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "maximum": _sharing_ties(build.maximum),
    "minimum": _sharing_ties(build.minimum),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: select(x <= 0, 0, x),
    "hardtanh": lambda x, low, high: select(x <= low, low, select(x >= high, high, x)),
    "hardsigmoid": lambda x: select(x <= -3, 0, select(x >= 3, 1, x / 6 + 0.5)),
    "hardswish": lambda x: select(x <= -3, 0, select(x >= 3, x, x * (x + 3) / 6)),
}
"""On operands of the result's type."""

COMPARISONS: dict[str, Formula] = {
    "eq": eq,
    "ne": lambda a, b: ~eq(a, b),
    "lt": build.lt,
    "le": build.le,
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "isnan": _isnan,
}

LOGIC: dict[str, Formula] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: (a & ~b) | (b & ~a),
    "not": build.negate,
}


def _applied(c: Call, formula: Formula, dtype: str, *operands: Any) -> Value:
    def operand(x: Any, i: Index) -> Any:
        if isinstance(x, Value):
            return cast(x[i], dtype)
        return x if x is None or isinstance(x, str) else c.graph.number(x, dtype)

    return c.graph.map(
        c.shape, lambda i: cast(formula(*(operand(x, i) for x in operands)), c.dtype)
    )


def _arithmetic(formula: Formula, c: Call, *operands: Any) -> Value:
    return _applied(c, formula, "int32" if c.dtype == "bool" else wide(c.dtype), *operands)


def _comparison(formula: Formula, c: Call, *operands: Any) -> Value:
    dtype = name_of(torch.result_type(c.operands[0], c.operands[-1]))
    return _applied(c, formula, "int32" if dtype == "bool" else dtype, *operands)


def _logical(formula: Formula, c: Call, *operands: Any) -> Value:
    return _applied(c, formula, "bool", *operands)


def _bitwise(name: str, c: Call, *operands: Any) -> Value:
    formula = LOGIC[name] if c.dtype == "bool" else functools.partial(call, f"bit{name}")
    return _applied(c, formula, c.dtype, *operands)


RULES.update({name: functools.partial(_arithmetic, f) for name, f in ARITHMETIC.items()})
RULES.update({name: functools.partial(_comparison, f) for name, f in COMPARISONS.items()})
RULES.update({f"logical_{name}": functools.partial(_logical, f) for name, f in LOGIC.items()})
RULES.update({f"bitwise_{name}": functools.partial(_bitwise, name) for name in LOGIC})


@rule("clamp.Tensor")
def _clamp_by_tensors(c: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    def formula(x: Expr, low: Expr, high: Expr, frozen: Expr) -> Expr:
        """PyTorch gives no gradient to either of two equal bounds, from below."""
        return select((x < low) & eq(low, high), frozen, _clamp(x, low, high))

    if low and high and is_float(c.dtype):
        return _arithmetic(formula, c, x, low, high, c.graph.stopped(c.graph.cast(low, c.dtype)))
    return _arithmetic(_clamp, c, x, low, high)


@rule("where.self")
def _where(c: Call, condition: Value, a: Value, b: Value) -> Value:
    def element(i: Index) -> Expr:
        return select(cast(condition[i], "bool"), cast(a[i], c.dtype), cast(b[i], c.dtype))

    return c.graph.map(c.shape, element)


@rule("clone _to_copy convert_element_type")
def _converted(c: Call, x: Value, *_: Any) -> Value:
    return x


@rule("copy")
def _copy(c: Call, _: Value, source: Value, non_blocking: bool) -> Value:
    return Value(c.shape, source.dtype, source.__getitem__)


def _filled(c: Call, number: Any) -> Value:
    return Value(c.shape, c.dtype, lambda _: c.graph.number(number, c.dtype))


RULES.update(
    {
        **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda c, *_: _filled(c, 0)),
        **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda c, *_: _filled(c, 1)),
        **dict.fromkeys(["full", "full_like", "fill.Scalar"], lambda c, *a: _filled(c, a[1])),
        **dict.fromkeys(["empty", "empty_like", "new_empty"], lambda c, *_: _filled(c, 0)),
        "new_full": lambda c, *args: _filled(c, args[2]),
        "scalar_tensor": lambda c, *args: _filled(c, args[0]),
        "arange.default": lambda c, *_: _counting(c, 0, 1),
        "arange.start": lambda c, start, *_: _counting(c, start, 1),
        "arange.start_step": lambda c, start, end, step, *_: _counting(c, start, step),
    }
)


def _counting(c: Call, *numbers: Any) -> Value:
    dtype = "float64" if any(isinstance(n, float | torch.SymFloat) for n in numbers) else "int64"
    start, step = (c.graph.number(n, dtype) for n in numbers)
    return Value(c.shape, dtype, lambda i: start + cast(i[0], dtype) * step)
