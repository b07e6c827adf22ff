"""A loop over time while it is being put together."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from adjoint.ir import index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const
from schedules.nests.nest import TIME, Nest


@dataclass(frozen=True)
class Member:
    """A nest whose row number r, along its axis TIME, runs at step `start` + r."""

    nest: Nest
    start: Expr
    when: Expr = TRUE  # a further condition on the row

    @classmethod
    def of(cls, nest: Nest, along: Expr | None, start: Expr, backwards: bool = False) -> Member:
        """With no axis to run `along`, it runs at one step."""
        row = axis(TIME, 1 if along is None else along.extent)
        axes = row, *(a for a in nest.axes if a is not along)
        position = const(0) if row.extent.equals(1) else row
        moved = (
            {} if along is None else {along: row.extent - 1 - position if backwards else position}
        )
        return cls(nest.substituted(moved, axes), start)

    @property
    def row(self) -> Expr:
        return self.nest.axes[0]

    @property
    def step(self) -> Expr:
        return self.start if self.row.extent.equals(1) else self.start + self.row

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.nest.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.nest.outputs


class Rows(NamedTuple):
    """A tensor's index i along `dim` is written at step `sign` * i + `origin`."""

    dim: int
    sign: int
    origin: Expr

    def step_of(self, access: Expr) -> Expr:
        return access.args[self.dim] * self.sign + self.origin


@dataclass(frozen=True)
class Replay:
    """Members of an earlier loop that run again, `length` steps at a time."""

    members: tuple[Member, ...]
    restoring: int  # the first members restore the `margin` rows before those steps
    margin: int
    length: int
    first: Expr  # the step at which a chunk starts. It and `when` are in terms of NOW
    when: Expr
    rings: tuple[tuple[Tensor, int, int], ...]  # (tensor, dimension, rows to keep)


NOW = axis("now", 2**31)
"""Stands for the step that a loop has reached."""


@dataclass(frozen=True)
class TimeLoop:
    """At each step, the members run in order. `number` orders the loops of a program."""

    members: tuple[Member, ...]
    states: frozenset[Tensor]
    number: int
    replays: tuple[Replay, ...] = ()

    @property
    def nests(self) -> list[Nest]:
        replayed = (member for replay in self.replays for member in replay.members)
        return [member.nest for member in (*replayed, *self.members)]

    @functools.cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for nest in self.nests for tensor in nest.outputs))

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        read = dict.fromkeys(tensor for nest in self.nests for tensor in nest.inputs)
        return tuple(tensor for tensor in read if tensor not in self.outputs)

    @functools.cached_property
    def rows(self) -> dict[Tensor, Rows]:
        """For the tensors of which each step finishes one row."""
        rows = {state: Rows(0, 1, const(0)) for state in self.outputs if state in self.states}
        for member in self.members:
            for target in member.nest.targets:
                dims = [n for n, position in enumerate(target.args) if member.row in position.vars]
                sign = len(dims) == 1 and index.coefficient(target.args[dims[0]], member.row)
                if sign in (1, -1):
                    origin = member.step - target.args[dims[0]] * (sign or 1)
                    if not any(var.is_axis for var in origin.vars):
                        rows.setdefault(target.value, Rows(dims[0], sign or 1, origin))
        return rows

    def lags(self, member: Member) -> Iterator[tuple[Expr, Expr]]:
        """Each of a member's reads from this loop, and how many steps earlier that was written."""
        for read in member.nest.reads:
            if read.value in self.rows:
                yield read, member.step - self.rows[read.value].step_of(read)

    @functools.cached_property
    def longest_lags(self) -> dict[Tensor, int]:
        longest = dict.fromkeys(self.rows, 0)
        for read, lag in (pair for member in self.members for pair in self.lags(member)):
            longest[read.value] = max(longest[read.value], lag.hi)
        return longest


def shared_axes(nests: list[Nest]) -> list[list[Expr]]:
    """The ways to cut the nests into slices that exchange nothing: each has an axis for a nest."""
    written = {tensor for nest in nests for tensor in nest.outputs}
    passed = {tensor for nest in nests for tensor in nest.inputs if tensor in written}
    accesses = [[a for a in nest.reads + nest.targets if a.value in passed] for nest in nests]
    first = next((own[0].value for own in accesses if own), None)
    if first is None:
        return []
    ways = (_slicing({first: dim}, nests, accesses) for dim in range(len(first.shape)))
    return [way for way in ways if way]


def _slicing(
    dims: dict[Tensor, int], nests: list[Nest], accesses: list[list[Expr]]
) -> list[Expr] | None:
    """Follows one dimension of one tensor through all the nests."""
    found: dict[int, Expr] = {}
    while len(found) < len(nests):
        reached = (
            (n, access.args[dims[access.value]])
            for n, own in enumerate(accesses)
            for access in own
            if n not in found and access.value in dims
        )
        n, along = next(reached, (0, None))
        if along is None or along not in nests[n].axes or along.name == TIME:
            return None
        found[n] = along
        for access in accesses[n]:
            own = [dim for dim, position in enumerate(access.args) if along in position.vars]
            if len(own) != 1 or dims.setdefault(access.value, own[0]) != own[0]:
                return None
            if access.args[own[0]] is not along or access.value.shape[own[0]] is not along.extent:
                return None
    return [found[n] for n in range(len(nests))]
