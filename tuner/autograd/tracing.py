"""Calls a user's formula, with Python's operators meaning what they seem to.

Left alone, TVM takes `if i == j` to ask whether the two are one object, drops the dimensions for
which a lambda has no argument, and gives sizes that are not numbers. The changes to its classes
apply only while a formula runs, and only to code outside TVM.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from adjoint.ir.expr import const
from adjoint.ir.tvm import private
from adjoint.ir.tvm.from_te import Importer

_LIBRARIES = ("tvm", "tvm_ffi", "adjoint", "schedules")
_NO_TRUTH = (
    "Python's if, and, or, not, min and max cannot look at an index or an element. Write "
    "te.if_then_else(condition, a, b), te.all(a, b), te.any(a, b), te.min(a, b) or te.max(a, b)"
)
_sizes: contextvars.ContextVar[set[Any] | None] = contextvars.ContextVar("sizes", default=None)
_guesses: contextvars.ContextVar[tuple[Mapping[Any, int], list[Any]] | None] = (
    contextvars.ContextVar("guesses", default=None)
)


@contextlib.contextmanager
def guessing_sizes(values: Mapping[Any, int]) -> Iterator[list[Any]]:
    """A formula may compare symbolic sizes, as if they had these values. Gives what it assumed."""
    comparisons: list[Any] = []
    token = _guesses.set((values, comparisons))
    try:
        yield comparisons
    finally:
        _guesses.reset(token)


def traced(formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _install()
    shapes = [list(tensor.shape) for tensor in _tensors_in([*args, *kwargs.values()])]
    token = _sizes.set({var for shape in shapes for extent in shape for var in _parts(extent)})
    try:
        return formula(*args, **kwargs)
    except ValueError as error:
        if "Cannot use and / or / not operator" not in str(error):
            raise
        raise TypeError(_NO_TRUTH).with_traceback(error.__traceback__) from None
    finally:
        _sizes.reset(token)


def _tensors_in(value: Any) -> list[te.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, te.Tensor) else []


class FixedSize(int):
    """A fixed size: an int that also has the members of TVM's IntImm, such as `astype`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "asobject":
            raise AttributeError(name)
        return getattr(tirx.const(int(self)), name)


class PlainShape(tuple[Any, ...]):
    """Joins and compares with lists too, as TVM's arrays do."""

    __hash__ = tuple.__hash__

    def __getitem__(self, key: Any) -> Any:
        return PlainShape(tuple(self)[key]) if isinstance(key, slice) else tuple(self)[key]

    def __add__(self, other: Sequence[Any]) -> PlainShape:
        return PlainShape([*self, *other])

    def __radd__(self, other: Sequence[Any]) -> PlainShape:
        return PlainShape([*other, *self])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _keeping_size(name: str) -> Callable[[int, Any], Any]:
    def method(self: int, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        return FixedSize(result) if isinstance(result, int) else result

    return method


for _name in "add", "sub", "mul", "floordiv", "mod":
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(FixedSize, _method, _keeping_size(_method))


def _in_formula(frame: FrameType | None) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0] if frame else "tvm"
    return _sizes.get() is not None and package not in _LIBRARIES


def _parts(value: Any) -> list[Any]:
    """The variables and the calls, which reads are, in an operand."""
    found: list[Any] = []
    if isinstance(value, te.tensor.TensorSlice | tirx.IterVar):
        value = value.var if isinstance(value, tirx.IterVar) else value.asobject()
    if isinstance(value, ir.Expr):
        tvm_ffi.structural_walk(value, ((ir.Var, ir.Call), lambda part: found.append(part)))
    return found


def _as_expression(comparison: Any) -> Any:
    return comparison if isinstance(comparison, ir.Expr) else comparison.asobject()


def _refusing_truth(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(comparison: Any) -> bool:
        if _in_formula(sys._getframe(1)) and comparison.a is not comparison.b:
            parts, sizes = _parts(comparison.a) + _parts(comparison.b), _sizes.get() or ()
            if not all(any(part.same_as(size) for size in sizes) for part in parts):
                raise TypeError(_NO_TRUTH)
            if guesses := _guesses.get():
                values, assumed = guesses
                scope = {var: const(value) for var, value in values.items()}
                comparison = _as_expression(comparison)
                holds = Importer().expr(comparison, scope).equals(True)
                assumed.append(comparison if holds else tirx.Not(comparison))
                return holds
        return original(comparison)

    return truth


def _with_plain_sizes(original: Any) -> property:
    def shape(tensor: te.Tensor) -> Any:
        extents = original.__get__(tensor)
        if not _in_formula(sys._getframe(1)):
            return extents
        return PlainShape(FixedSize(n.value) if isinstance(n, tirx.IntImm) else n for n in extents)

    return property(shape)


def _counting_axes(original: Callable[..., Any]) -> Callable[..., Any]:
    def compute_op(name: str, tag: str, attrs: Any, axes: Sequence[Any], body: Any) -> Any:
        compute = sys._getframe(1)
        by_user = compute.f_code is te.compute.__code__ and _in_formula(compute.f_back)
        if by_user and len(axes) < (rank := len(compute.f_locals["shape"])):
            raise TypeError(
                f"{name!r} has {rank} dimensions, but its function takes {len(axes)}: "
                "give it one index for each, as in lambda i, j: ..., or write lambda *i: ..."
            )
        return original(name, tag, attrs, axes, body)

    return compute_op


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, te.Tensor):
        return te.compute(base.shape, lambda *i: _power(base(*i), exponent), f"{base.name}_power")
    operands = [
        x.asobject() if isinstance(x, te.tensor.TensorSlice) else x for x in (base, exponent)
    ]
    types = [str(x.ty) for x in operands if isinstance(x, ir.Expr)]
    if isinstance(exponent, int) and exponent >= 0 and "float" not in types[0]:
        return math.prod([operands[0]] * exponent, start=tirx.const(1, types[0]))
    dtype = next((dtype for dtype in types if "float" in dtype), "float32")
    typed = (x.astype(dtype) if isinstance(x, ir.Expr) else tirx.const(x, dtype) for x in operands)
    return te.power(*typed)


def _with_power(kind: type, name: str) -> None:
    original = getattr(kind, name, lambda *_: NotImplemented)

    def method(self: Any, other: Any) -> Any:
        is_te = isinstance(self, te.Tensor | te.tensor.TensorSlice) or ir.is_prim_expr(self)
        if _sizes.get() is None or not is_te:
            return original(self, other)
        return _power(self, other) if name == "__pow__" else _power(other, self)

    setattr(kind, name, method)


@functools.cache
def _install() -> None:
    var = te.var()
    for comparison in type(var == 0), type(var != 0), tirx.LT, tirx.LE, tirx.GT, tirx.GE:
        comparison.__bool__ = _refusing_truth(comparison.__bool__)
    te.Tensor.shape = _with_plain_sizes(te.Tensor.shape)
    private.wrap_compute_op(_counting_axes)
    for kind in te.tensor.TensorSlice, ir.expr.ExprWithOp:
        _with_power(kind, "__pow__")
        _with_power(kind, "__rpow__")
    _with_power(te.Tensor, "__pow__")
