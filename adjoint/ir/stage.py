"""Stages: the equations that define tensors. A graph is a list of them, producers first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, loads
from adjoint.ir.reducers import Reducer


@dataclass(frozen=True)
class Stage:
    """outputs[axes] = values, or their reduction over the `reduce_axes` points `where` holds.

    Every axis starts at zero, and its extent depends on symbolic sizes only. Without a reducer
    there is one output, no reduce axis and no condition. An empty reduction gives the identity.
    """

    outputs: tuple[Tensor, ...]
    axes: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reduce_axes: tuple[Expr, ...] = ()
    reducer: Reducer | None = None
    where: Expr = TRUE

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.where, *self.values)

    @functools.cached_property
    def reads(self) -> tuple[Expr, ...]:
        return tuple(loads(self.exprs))

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(read.value for read in self.reads))

    def rewritten(self, rewrite: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Stage:
        """This stage with `rewrite` applied to its condition and values together."""
        where, *values = rewrite(self.exprs)
        return replace(self, where=where, values=tuple(values))

    def reading(self, names: Mapping[Tensor, Tensor]) -> Stage:
        """This stage with some of the tensors that it reads exchanged."""
        if all(names.get(tensor, tensor) is tensor for tensor in self.inputs):
            return self
        return self.rewritten(lambda exprs: build.redirect(exprs, names))


@dataclass(frozen=True, eq=False)
class Opaque:
    """An operator whose body is not an equation. `op` is its `te.ExternOp` or `te.ScanOp`."""

    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    op: Any


Stages = Sequence[Stage | Opaque]
