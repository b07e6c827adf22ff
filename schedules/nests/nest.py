"""Loop nests: one iteration space that computes any number of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, const, loads, walk
from adjoint.ir.reducers import Reducer
from adjoint.ir.stage import Stage

TIME = "t"
"""The name of the axis that a nest of a scan walks one row at a time."""

Rewrite = Callable[[Sequence[Expr]], Sequence[Expr]]


@dataclass(frozen=True)
class Write:
    """tensors[index] = values, reduced over every axis of the nest that `index` leaves out.

    Points whose index is out of bounds write nothing. A scatter's index may repeat, or miss
    elements. Its `cover` spans all that it may touch, with axes of its own:

                                   index        cover     owned
        y[i] += x[i, k]            (i,)         None      {i}
        y[ids[i], d] += x[i, d]    (ids[i], d)  (row, d)  {row, d}

    So threads may share out d, but not i, and the elements to start at zero are y[row, d].
    """

    tensors: tuple[Tensor, ...]
    index: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reducer: Reducer | None = None
    cover: tuple[Expr, ...] | None = None
    resumes: bool = False  # the tensors already hold a partial result to add to

    @functools.cached_property
    def targets(self) -> tuple[Expr, ...]:
        return tuple(tensor[self.index] for tensor in self.tensors)

    @functools.cached_property
    def indexed(self) -> frozenset[Expr]:
        return self.targets[0].vars

    @functools.cached_property
    def owned(self) -> frozenset[Expr]:
        """Axes along which different points never write the same element."""
        return self.indexed if self.cover is None else self.tensors[0][self.cover].vars


@dataclass(frozen=True)
class Nest:
    """Reductions take in only the points `where` holds. Elsewhere, a plain store writes zero."""

    axes: tuple[Expr, ...]
    writes: tuple[Write, ...]
    where: Expr = TRUE

    @classmethod
    def of(cls, stage: Stage) -> Nest:
        write = Write(stage.outputs, stage.axes, stage.values, stage.reducer)
        nest = cls(stage.axes + stage.reduce_axes, (write,), stage.where)
        return nest.without_unit_axes()

    @functools.cached_property
    def values(self) -> tuple[Expr, ...]:
        return tuple(value for write in self.writes for value in write.values)

    @functools.cached_property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.where, *self.values, *(i for write in self.writes for i in write.index))

    @functools.cached_property
    def reads(self) -> tuple[Expr, ...]:
        return tuple(loads(self.exprs))

    @functools.cached_property
    def targets(self) -> tuple[Expr, ...]:
        return tuple(target for write in self.writes for target in write.targets)

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(read.value for read in self.reads))

    @functools.cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(target.value for target in self.targets))

    def reduced(self, write: Write) -> tuple[Expr, ...]:
        return tuple(axis for axis in self.axes if axis not in write.owned)

    def rewritten(self, rewrite: Rewrite) -> Nest:
        """Applies `rewrite` to every expression at once, the written elements included."""
        covers = [[w.tensors[0][w.cover]] if w.cover else [] for w in self.writes]
        parts = [(*w.targets, *w.values, *c) for w, c in zip(self.writes, covers, strict=True)]
        results = iter(rewrite([self.where, *(expr for part in parts for expr in part)]))
        where, writes = next(results), []
        for write in self.writes:
            targets = [next(results) for _ in write.tensors]
            values = tuple(next(results) for _ in write.values)
            cover = write.cover and next(results).args
            tensors = tuple(target.value for target in targets)
            writes.append(
                Write(tensors, targets[0].args, values, write.reducer, cover, write.resumes)
            )
        return Nest(self.axes, tuple(writes), where)

    def substituted(self, mapping: Mapping[Expr, Expr], axes: Sequence[Expr]) -> Nest:
        nest = self.rewritten(lambda exprs: build.substitute_all(exprs, mapping))
        return replace(nest, axes=tuple(axes))

    def renamed(self, mapping: Mapping[Expr, Expr]) -> Nest:
        return self.substituted(mapping, [mapping.get(axis, axis) for axis in self.axes])

    def without_unit_axes(self) -> Nest:
        units = {axis: const(0) for axis in self.axes if axis.extent.equals(1)}
        return self.substituted(units, [a for a in self.axes if a not in units]) if units else self


@functools.lru_cache(maxsize=4096)
def offset(access: Expr) -> Expr:
    """The position of a load in its tensor's row-major storage."""
    flat = index.row_major(access.args, access.value.shape)
    if not any(atom.op == "floormod" for atom in index.terms(flat)[0]) or flat.tensors:
        return flat
    (cancelled,) = build.transform([flat], _as_one_quotient)
    return flat if any(e.op in ("floordiv", "floormod") for e in walk([cancelled])) else cancelled


def _as_one_quotient(expr: Expr) -> Expr | None:
    """A form in which the digits of a joined axis cancel, however they have been simplified.

    x % c  ->  x - c * (x // c),  and  (y // d + z) // c  ->  (y + d * z) // (d * c)
    """
    if not _divides_by_a_number(expr, "floordiv", "floormod"):
        return None
    x, c = dividend, divisor = expr.args
    for atom, factor in index.terms(x)[0].items():
        if factor == 1 and _divides_by_a_number(atom, "floordiv"):
            y, d = atom.args
            dividend, divisor = y + (x - atom) * d, c * d
    return dividend // divisor if expr.op == "floordiv" else x - dividend // divisor * c


def _divides_by_a_number(expr: Expr, *ops: str) -> bool:
    return expr.op in ops and expr.args[1].is_const and expr.args[1].value > 0


def element_count(extents: Sequence[Expr]) -> Expr:
    return functools.reduce(index.multiply, extents, const(1))
