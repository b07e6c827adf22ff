"""The operands of a nest, which a kernel may copy or pad before use."""

import functools
from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.expr import HALVES, Expr, axis
from schedules.nests.nest import TIME, Nest
from schedules.work import Sizes


@dataclass(frozen=True)
class Operand:
    """A load that a kernel may copy before use. It may be padded with a constant, and widened."""

    expr: Expr
    read: Expr
    axes: tuple[Expr, ...]  # of the nest

    @functools.cached_property
    def bounds(self) -> frozenset[Expr]:
        return frozenset(build.conjuncts(build.in_bounds(self.read)))

    @functools.cached_property
    def coordinates(self) -> dict[Expr, Expr]:
        """{axis of the copy: where the nest reads along it}, in the order of the source.

        A sliding window such as h + r is one coordinate, so that a copy does not repeat it.
        """
        coordinates: dict[Expr, Expr] = {}
        for dim, position in enumerate(self.read.args):
            if window := self._window(dim):
                coordinates[window[0]] = position - window[1]
            else:
                used = [a for a in self.axes if a in position.vars]
                used.sort(key=lambda a: -abs(index.coefficient(position, a) or 0))
                coordinates.update({a: a for a in used})
        return coordinates

    @functools.cached_property
    def copied(self) -> Expr:
        """The operand's value in terms of the axes of its copy."""
        windows = [self._window(dim) for dim in range(len(self.read.args))]
        indices = [w[0] + w[1] if w else i for w, i in zip(windows, self.read.args, strict=True)]
        read: Expr = self.read.value[tuple(indices)]
        if not self.pads_with_zero:
            read = build.select(build.in_bounds(read), read, self._stored.args[2])
        return build.cast(read, self.expr.dtype)

    @property
    def is_widened(self) -> bool:
        return self.expr.op == "cast"

    @property
    def _stored(self) -> Expr:
        return self.expr.args[0] if self.is_widened else self.expr

    def _window(self, dim: int) -> tuple[Expr, Expr] | None:
        position = self.read.args[dim]
        used = [a for a in self.axes if a in position.vars]
        if len(used) < 2 or position.tensors or any(a.name == TIME for a in used):
            return None
        first = index.extreme(position, upper=False)
        extent = index.extreme(position, upper=True) - first + 1
        overlaps = Sizes().of(extent) < Sizes().points(used)
        return (axis(f"w{dim}", extent), first) if overlaps else None

    @property
    def pads_with_zero(self) -> bool:
        return self._stored is self.read or self._stored.args[2].equals(0)

    def elements(self, sizes: Sizes) -> int:
        return sizes.points(self.coordinates)


def operands_of(nest: Nest, widened: bool = False) -> list[Operand]:
    """If `widened`, one of 16-bit floats includes its conversion to float32."""
    found: dict[Expr, Operand] = {}
    pending, seen = list(reversed(nest.values)), set()
    while pending:
        expr = pending.pop()
        if expr not in seen and expr.tensors:
            seen.add(expr)
            stored = expr.args[0] if widened and is_widening(expr) else expr
            read = stored if stored.op == "load" else padded_read(stored)
            if read is None:
                pending += reversed(expr.args)
            else:
                found[expr] = Operand(expr, read, nest.axes)
    return list(found.values())


def is_widening(expr: Expr) -> bool:
    return expr.op == "cast" and expr.dtype == "float32" and expr.args[0].dtype in HALVES


def padded_read(expr: Expr) -> Expr | None:
    """The load in `load if it is in bounds else constant`."""
    match expr:
        case Expr("select", (mask, Expr("load") as read, Expr("const"))):
            if set(build.conjuncts(mask)) == set(build.conjuncts(build.in_bounds(read))):
                return read
    return None
