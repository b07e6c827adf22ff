"""Hash-consed scalar expressions: equal structure means the same object."""

from __future__ import annotations

import functools
import threading
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Union

import ml_dtypes
import numpy as np

INDEX = "int64"
"""The type of axes, sizes and all index arithmetic. Emitters narrow it where bounds allow."""

HALVES = "float16", "bfloat16"

Operand = Union["Expr", int, float]

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_NOTHING: frozenset[Any] = frozenset()


@dataclass(frozen=True, eq=False)
class Tensor:
    """Named storage, compared by identity. A `Stage` says how it is computed."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Expr:
        return build.load(self, indices if isinstance(indices, tuple) else (indices,))

    def __repr__(self) -> str:
        return self.name


class Expr:
    """One immutable node. Make them with `adjoint.ir.build`, which keeps them canonical.

    op         args               value
    const                         the number
    var                           (name, extent): an axis in [0, extent), else extent is None
    load       the indices        the Tensor
    linear     integer atoms      (coefficients, offset)
    nonneg     an index           (iszero likewise: the two forms of an index comparison)
    select     cond, then, else   (lazy: the branch not taken is not evaluated)
    foreign    the operands       (TVM op name, its arguments: a string, or None for an operand)
    others     the operands       None
    """

    __slots__ = (
        "__weakref__",
        "args",
        "dtype",
        "hi",
        "lo",
        "op",
        "order",
        "tensors",
        "value",
        "vars",
    )
    __match_args__ = ("op", "args")

    op: str
    args: tuple[Expr, ...]
    dtype: str
    value: Any
    lo: int  # lo and hi bound an integer's value, inclusively
    hi: int
    vars: frozenset[Expr]
    tensors: frozenset[Tensor]
    order: int  # a sort key that, unlike hash(), is the same in every process

    @property
    def name(self) -> str:
        return str(self.value[0])

    @property
    def extent(self) -> Expr:
        extent: Expr = self.value[1]
        return extent

    @property
    def is_axis(self) -> bool:
        return self.op == "var" and self.value[1] is not None

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def equals(self, number: float) -> bool:
        return self.op == "const" and bool(self.value == number)

    def __add__(self, other: Operand) -> Expr:
        return build.add(self, other)

    def __radd__(self, other: Operand) -> Expr:
        return build.add(other, self)

    def __sub__(self, other: Operand) -> Expr:
        return build.sub(self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return build.sub(other, self)

    def __mul__(self, other: Operand) -> Expr:
        return build.mul(self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return build.mul(other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return build.div(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return build.div(other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return build.floordiv(self, other)

    def __mod__(self, other: Operand) -> Expr:
        return build.floormod(self, other)

    def __neg__(self) -> Expr:
        return build.neg(self)

    def __lt__(self, other: Operand) -> Expr:
        return build.lt(self, other)

    def __le__(self, other: Operand) -> Expr:
        return build.le(self, other)

    def __gt__(self, other: Operand) -> Expr:
        return build.lt(other, self)

    def __ge__(self, other: Operand) -> Expr:
        return build.le(other, self)

    def __and__(self, other: Expr) -> Expr:
        return build.all_of((self, other))

    def __or__(self, other: Expr) -> Expr:
        return build.any_of((self, other))

    def __invert__(self) -> Expr:
        return build.negate(self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value: compare it with `is TRUE`")

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.dtype, self.value, (self.lo, self.hi))

    def __repr__(self) -> str:
        from adjoint.ir.text import format_expr

        return format_expr(self)


def is_float(dtype: str) -> bool:
    return "float" in dtype


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


@functools.cache
def dtype_range(dtype: str) -> tuple[int, int]:
    if is_float(dtype):
        return dtype_range(INDEX)
    if dtype == "bool":
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def node(
    op: str,
    args: tuple[Expr, ...],
    dtype: str,
    value: Any = None,
    bounds: tuple[int, int] | None = None,
) -> Expr:
    """The one node with this structure, exactly as given."""
    # repr tells -0.0 from 0.0 and makes NaN equal to itself.
    key = (op, args, dtype, repr(value) if op == "const" else value)
    if (expr := _interned.get(key)) is not None:
        return expr
    with _interning:
        expr = _interned.get(key)
        if expr is None:
            expr = _interned[key] = _create(op, args, dtype, value, bounds)
    return expr


def _create(
    op: str, args: tuple[Expr, ...], dtype: str, value: Any, bounds: tuple[int, int] | None
) -> Expr:
    expr = Expr()
    expr.op, expr.args, expr.dtype, expr.value = op, args, dtype, value
    lo, hi = dtype_range(dtype)
    expr.lo, expr.hi = bounds if bounds and lo <= bounds[0] and bounds[1] <= hi else (lo, hi)
    variables = frozenset((expr,)) if op == "var" else _NOTHING
    tensors = frozenset((value,)) if op == "load" else _NOTHING
    for arg in args:
        if not arg.vars <= variables:
            variables = variables | arg.vars if variables else arg.vars
        if not arg.tensors <= tensors:
            tensors = tensors | arg.tensors if tensors else arg.tensors
    expr.vars, expr.tensors = variables, tensors
    label = (value[0], expr.hi) if op == "var" else value
    expr.order = hash((zlib.crc32(f"{op}{dtype}{label}".encode()), *[a.order for a in args]))
    return expr


def const(value: Any, dtype: str = INDEX) -> Expr:
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return node("const", (), dtype, float(numpy_dtype(dtype).type(value)))
    return _integer(int(bool(value)) if dtype == "bool" else int(value), dtype)


@functools.lru_cache(maxsize=4096)
def _integer(value: int, dtype: str) -> Expr:
    lo, hi = dtype_range(dtype)
    wrapped = (value - lo) % (hi - lo + 1) + lo
    return node("const", (), dtype, wrapped, (wrapped, wrapped))


def axis(name: str, extent: Expr | int) -> Expr:
    """A loop variable over [0, extent). The same name and extent give the same axis."""
    extent = const(extent) if isinstance(extent, int) else extent
    return node("var", (), INDEX, (name, extent), (0, max(extent.hi - 1, 0)))


def size(name: str) -> Expr:
    """A symbolic dimension, known only when the kernel is called."""
    return node("var", (), INDEX, (name, None), (0, 2**31 - 1))


def scalar(name: str, dtype: str) -> Expr:
    """A free value, such as an operand of a reducer."""
    return node("var", (), dtype, (f"${name}", None))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct node under `roots`, operands first, left to right."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expr in seen:
            continue
        if expanded or not expr.args:
            seen[expr] = None
        else:
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op == "load"]


TRUE, FALSE = const(True, "bool"), const(False, "bool")

from adjoint.ir import build  # noqa: E402  (the operators above need it, and it needs Expr)
