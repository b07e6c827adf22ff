"""Symbolic sizes at a call, where each is an integer or one of PyTorch's symbolic ones."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from adjoint.ir import index
from adjoint.ir.expr import Expr

Size = Any
"""An int or a torch.SymInt."""

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "lt": operator.lt,
    "nonneg": lambda x: x >= 0,
    "iszero": lambda x: x == 0,
    "not": operator.not_,
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
    "select": lambda test, a, b: a if test else b,
    "cast": lambda x: x,
    "truncdiv": lambda a, b: a // b if a >= 0 else -(-a // b),
}


def value_at(expr: Expr, sizes: Mapping[Expr, Size]) -> Any:
    if expr.op in ("const", "var"):
        return expr.value if expr.is_const else sizes[expr]
    if expr.op == "linear":
        atoms, offset = index.terms(expr)
        return functools.reduce(
            operator.add, (value_at(a, sizes) * c for a, c in atoms.items()), offset
        )
    return _OPERATIONS[expr.op](*(value_at(arg, sizes) for arg in expr.args))


def shape_at(shape: Sequence[Expr], sizes: Mapping[Expr, Size]) -> list[Size]:
    values = (value_at(extent, sizes) for extent in shape)
    return [
        v if e.lo >= 0 else _OPERATIONS["max"](v, 0) for e, v in zip(shape, values, strict=True)
    ]
