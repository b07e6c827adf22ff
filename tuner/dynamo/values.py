"""Torch tensors as formulas for their elements, and the tensor expressions behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tvm import te

import adjoint
from adjoint.ir import build, reducers
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, axis, const, is_float, walk
from adjoint.ir.reducers import Reducer
from adjoint.ir.scan import axes_over, indices_of
from adjoint.ir.stage import Stage
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.to_te import Exporter

Index = tuple[Expr, ...]
Shape = tuple[Expr, ...]
Element = Callable[[Index], Expr]
Term = Callable[[Index, Index], Expr]
"""Of a result's index, and a point of its reduction."""

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_EXACT = "const", "load", "select", "add", "sub", "neg", "fabs", "max", "min"
_SIZE_OPERATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": build.add,
    "Mul": build.mul,
    "FloorDiv": build.floordiv,
    "CleanDiv": build.floordiv,
    "Mod": build.floormod,
    "PythonMod": build.floormod,
    "Max": build.maximum,
    "Min": build.minimum,
}


class NotTakenError(Exception):
    """Why an operator stays with PyTorch."""


@dataclass(frozen=True)
class Value:
    """A view, or anything else that is not worth a stage, is only another `at`."""

    shape: Shape
    dtype: str
    at: Element

    @staticmethod
    def of(tensor: Tensor) -> Value:
        return Value(tensor.shape, tensor.dtype, tensor.__getitem__)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        """Broadcasts, as PyTorch does."""
        pairs = zip(index[len(index) - self.rank :], self.shape, strict=True)
        return self.at(tuple(const(0) if extent.equals(1) else i for i, extent in pairs))

    def dim(self, number: int) -> int:
        return number % max(self.rank, 1)


def name_of(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise NotTakenError(f"it has tensors of {name}")
    return name


def wide(dtype: str) -> str:
    """The type in which PyTorch computes a result of `dtype`."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def changed(index: Sequence[Expr], dim: int, *positions: Expr) -> Index:
    """With `positions` in the place of the one at `dim`."""
    return *index[:dim], *positions, *index[dim + 1 :]


def _is_outer(element: Expr) -> bool:
    plain = (arg.op == "load" and arg.vars < element.vars for arg in element.args)
    return element.op in ("add", "sub") and all(plain)


class Builder:
    """The tensor expressions of one region."""

    def __init__(self) -> None:
        self._importer = Importer()
        self._exporter = Exporter(self._importer)
        self.symbols: dict[Any, te.Var] = {}
        self.stand_ins: list[tuple[te.Tensor, te.Tensor]] = []
        self.stages: dict[Tensor, Stage] = {}  # those whose gradient is the usual one
        self.name = "x"  # for the stages that follow

    def size(self, size: Any) -> Expr:
        return const(size) if isinstance(size, int) else self._symbolic(size.node.expr)

    def _symbolic(self, expr: Any) -> Expr:
        if expr.is_Integer:
            return const(int(expr))
        if expr.is_Symbol and expr.name.startswith("s"):
            var = self.symbols.setdefault(expr, te.var(f"n{len(self.symbols)}"))
            return build.cast(self._importer.expr(var, {}), INDEX)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(build.mul, [self._symbolic(expr.base)] * int(expr.exp))
        if operation := _SIZE_OPERATIONS.get(type(expr).__name__):
            return functools.reduce(operation, map(self._symbolic, expr.args))
        raise NotTakenError("it has a size that comes from data, or from floats")

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def number(self, value: Any, dtype: str) -> Expr:
        if isinstance(value, torch.SymInt):
            return build.cast(self.size(value), dtype)
        if isinstance(value, complex):
            raise NotTakenError("it has a complex number")
        return const(float(value) if isinstance(value, torch.SymFloat) else value, dtype)

    def placeholder(self, name: str, shape: Shape, dtype: str) -> te.Tensor:
        return te.placeholder([self._exporter.expr(n, {}) for n in shape], dtype, name)

    def value(self, tensor: te.Tensor) -> Value:
        return Value.of(self._importer.tensor(tensor))

    def add(self, stage: Stage) -> list[te.Tensor]:
        self.stages |= dict.fromkeys(stage.outputs, stage)
        return self._exporter.stage(stage)

    def repeats_exactly(self, expr: Expr) -> bool:
        """Whether it has the same bits under every schedule. A product may fuse with a sum."""
        pending, seen = [expr], set[Tensor]()
        while pending:
            nodes = walk([pending.pop()])
            if any(is_float(e.dtype) and e.op not in _EXACT for e in nodes):
                return False
            for tensor in {e.value for e in nodes if e.op == "load"} - seen:
                seen.add(tensor)
                if (
                    (stage := self.stages.get(tensor))
                    and not stage.reducer
                    and wide(tensor.dtype) == tensor.dtype
                ):
                    pending += stage.values
                elif not isinstance(self._importer.te_tensors[tensor].op, te.PlaceholderOp):
                    return False
        return True

    def tensor(self, value: Value) -> te.Tensor:
        """A stage of its own."""
        element = value.at(indices_of(axes := axes_over(value.shape)))
        result = Tensor(self.name, value.shape, element.dtype)
        return self.add(Stage((result,), axes, (element,)))[0]

    def map(self, shape: Shape, element: Element) -> Value:
        """Indices and masks stay formulas, so that the passes over masks can read them. So does
        `a[:, None] - b`, which is never worth its memory."""
        sample = element(indices_of(axes_over(shape)))
        value = Value(shape, sample.dtype, element)
        if sample.op == "load" or not sample.tensors or _is_outer(sample):
            return Value(shape, sample.dtype, functools.cache(element))
        return self.value(self.tensor(value))

    def reduce(
        self, kind: str, shape: Shape, extents: Shape, term: Term, where: Term | None = None
    ) -> Value:
        def values(i: Index, k: Index) -> tuple[Expr, ...]:
            return (build.cast(value := term(i, k), wide(value.dtype)),)

        return self._reduced(
            shape, extents, values, functools.partial(reducers.simple, kind), where
        )[0]

    def first_extreme(
        self,
        kind: str,
        shape: Shape,
        extents: Shape,
        term: Term,
        position: Term,
        where: Term | None = None,
    ) -> list[Value]:
        """The max or min, and the lowest position that has it."""

        def values(i: Index, k: Index) -> tuple[Expr, ...]:
            value = term(i, k)
            return build.cast(value, wide(value.dtype)), build.cast(position(i, k), "int32")

        reducer = functools.partial(reducers.first_extreme, kind)
        return self._reduced(shape, extents, values, reducer, where)

    def _reduced(
        self,
        shape: Shape,
        extents: Shape,
        values: Callable[[Index, Index], tuple[Expr, ...]],
        reducer: Callable[[str], Reducer],
        where: Term | None,
    ) -> list[Value]:
        axes = axes_over(shape)
        points = tuple(axis(f"k{n}", extent) for n, extent in enumerate(extents or [const(1)]))
        at = indices_of(axes), indices_of(points)[: len(extents)]
        terms = values(*at)
        results = tuple(Tensor(self.name, shape, term.dtype) for term in terms)
        condition = where(*at) if where else TRUE
        self.add(Stage(results, axes, terms, points, reducer(terms[0].dtype), condition))
        return list(map(Value.of, results))

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        return self.map(value.shape, lambda i: build.cast(value.at(i), dtype))

    def stopped(self, value: Value) -> Value:
        return self.value(adjoint.stop_gradient(self.tensor(value)))

    def with_gradient_of(self, value: Value, stand_in: Value) -> Value:
        """The elements of `stand_in` are never computed."""
        self.stand_ins.append((self.tensor(value), self.tensor(stand_in)))
        del self.stages[self._importer.tensor(self.stand_ins[-1][0])]
        return self.value(self.stand_ins[-1][0])
