"""The nodes of a graph, which is a list of them with producers first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, loads
from adjoint.ir.reducers import Reducer


class Flow(Protocol):
    """Anything that reads some tensors and writes others: a node, a nest, a group or a task."""

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...
    @property
    def outputs(self) -> tuple[Tensor, ...]: ...


class Node(Flow, Protocol):
    @property
    def equation(self) -> Stage | None:
        """None for a node that passes can only keep, drop or rename."""

    def renamed(self, names: Mapping[Tensor, Tensor]) -> Node:
        """This node reading and writing other tensors."""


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
    def equation(self) -> Stage:
        return self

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

    def renamed(self, names: Mapping[Tensor, Tensor]) -> Stage:
        return replace(self.reading(names), outputs=_renamed(self.outputs, names))


@dataclass(frozen=True, eq=False)
class Opaque:
    """An operator whose body is not an equation. `op` is its `te.ExternOp` or `te.ScanOp`."""

    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    op: Any
    equation = None

    def renamed(self, names: Mapping[Tensor, Tensor]) -> Opaque:
        return Opaque(_renamed(self.outputs, names), _renamed(self.inputs, names), self.op)


Nodes = list[Node]


def _renamed(tensors: Iterable[Tensor], names: Mapping[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return tuple(names.get(tensor, tensor) for tensor in tensors)


def equations_in(nodes: Iterable[Node]) -> Iterator[Stage]:
    return (node.equation for node in nodes if node.equation)


def map_of(node: Node) -> Stage | None:
    """The node's equation, if that has no reduction."""
    return node.equation if node.equation and node.equation.reducer is None else None


def expanded(nodes: Iterable[Node], rule: Callable[[Stage], Iterable[Stage]]) -> Nodes:
    """Each equation replaced by those that `rule` gives for it."""
    return [new for node in nodes for new in (rule(node.equation) if node.equation else [node])]


def mapped(nodes: Iterable[Node], rule: Callable[[Stage], Stage]) -> Nodes:
    return expanded(nodes, lambda stage: [rule(stage)])
