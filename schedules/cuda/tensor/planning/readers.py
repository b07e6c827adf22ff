"""A stage that reduces planes, as a chain of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import Expr, Tensor, axis, is_float, walk
from adjoint.ir.scan import axes_over, indices_of
from adjoint.ir.stage import Nodes, Stage
from schedules.cuda.tensor.chain import COLUMN, ROW, SIDE, Chain, Product, batch_names, joined
from schedules.cuda.tensor.factors import factors_of, unguarded
from schedules.cuda.tensor.planning.planes import Plane
from schedules.cuda.tensor.planning.precision import Halves, Precision
from schedules.cuda.tensor.recipe import Unfit
from schedules.fusion.scatter import solve_one_hot
from schedules.nests.masks import assuming, masks_in
from schedules.nests.nest import Nest, Write
from schedules.work import Sizes


class Readers:
    def __init__(self, planes: Mapping[Tensor, Plane], halves: Halves, sizes: Sizes) -> None:
        self._planes, self._halves, self._sizes = planes, halves, sizes
        self._products: dict[tuple[Expr, ...], Product] = {}

    def chain_of(self, stage: Stage) -> tuple[Chain, Nodes]:
        """The chain, and a stage for what it leaves to be summed. Raises Unfit."""
        nest = self._on_the_plane(Nest.of(stage))
        (write,), reads = nest.writes, self._reads(nest)
        ends = {frozenset(self._planes[read.value].ends_of(read)) for read in reads}
        row, column = self._planes[reads[0].value].ends_of(reads[0])
        alone = all(sum(a in at.vars for at in r.args) == 1 for r in reads for a in (row, column))
        if len(ends) > 1 or not alone or self._compares_planes(nest):
            raise Unfit
        if not write.cover and column in write.indexed:
            row, column = column, row
        if not write.cover and column in write.indexed:
            write = replace(write, cover=write.index)
        wide = self._width(write, nest.axes)
        batch = [at for at in dict.fromkeys(walk(reads[0].args)) if at.is_axis]
        batch = [a for a in dict.fromkeys([*batch, *nest.axes]) if a not in (row, column, *wide)]
        names = batch_names(batch) | {
            row: axis(ROW, row.extent),
            column: axis(COLUMN, column.extent),
        }
        width, parts = joined(SIDE, wide)
        rest: Nodes = []
        if not write.cover and not write.indexed.issuperset([*batch, row]):
            write, total = _in_two(write, stage, [*batch, row, *wide])
            rest.append(total)
        nest = Nest(nest.axes, (write,), nest.where).substituted(names | parts, ())
        axes = tuple(names[a] for a in batch), names[row], names[column], width if wide else None
        return self._chain(nest, *axes), rest

    def _reads(self, nest: Nest) -> list[Expr]:
        return [read for read in nest.reads if read.value in self._planes]

    def _on_the_plane(self, nest: Nest) -> Nest:
        """With the plane's row and column as axes, which makes a table's gradient a scatter.

        t[n] = sum(s[i, i + n] for i)  ->  t[j - i] += s[i, j]
        """
        if any(test.op == "iszero" for test in build.conjuncts(nest.where)):
            solved = solve_one_hot(nest, self._sizes)
            nest = solved if solved.writes[0].cover else nest
        for side in 0, 1:
            read = self._reads(nest)[0]
            plane, (write,) = self._planes[read.value], nest.writes
            if (end := plane.ends_of(read)[side]).is_axis:
                continue
            old, *others = end.vars & write.indexed or [end]
            sign = index.coefficient(end, old) if old.is_axis else None
            if others or end.tensors or not sign or abs(sign) != 1:
                raise Unfit
            new = axis(f"end{side}", plane.axes[side].extent)
            value, inside = (new - end) * sign + old, (end >= 0) & (end < new.extent)
            if not build.implies(nest.where, inside):
                raise Unfit
            nest = replace(nest, writes=(replace(write, cover=()),))
            nest = nest.substituted({old: value}, [new if a is old else a for a in nest.axes])
            write = replace(nest.writes[0], cover=indices_of(axes_over(write.tensors[0].shape)))
            nest = replace(nest, writes=(write,))
        return nest

    def _is_on_planes(self, expr: Expr) -> bool:
        return not expr.tensors.isdisjoint(self._planes)

    def _compares_planes(self, nest: Nest) -> bool:
        """A recomputed tile may differ in its last bits, so it cannot be tested for equality."""
        tests = (e for e in walk(nest.values) if e.op == "eq" and is_float(e.args[0].dtype))
        is_tested = any(self._is_on_planes(e) and not e.args[1].is_const for e in tests)
        return is_tested or any(map(self._is_on_planes, (nest.where, *nest.writes[0].index)))

    def _width(self, write: Write, axes: Sequence[Expr]) -> list[Expr]:
        """The kept axes that only the second operand has."""
        if write.cover or write.reducer != reducers.simple("sum", "float32"):
            return []
        weights = filter(self._is_on_planes, factors_of(unguarded(write.values[0])))
        free = write.indexed.difference(*(weight.vars for weight in weights))
        return [a for a in axes if a in free]

    def _chain(
        self, nest: Nest, batch: tuple[Expr, ...], row: Expr, column: Expr, width: Expr | None
    ) -> Chain:
        reads = self._reads(nest)
        products = {read: self._product(read, row, column) for read in reads}
        (write,) = nest.substituted({read: p.tile for read, p in products.items()}, ()).writes
        values = assuming(masks_in(nest.where), write.values)
        values = build.transform(values, lambda expr: _with_reciprocal(expr, {row, column}))
        operands = (r.value for r in nest.reads if width in r.vars)
        precision = self._precision(reads, self._halves.are_rough(operands))
        write, used = replace(write, values=tuple(values)), tuple(dict.fromkeys(products.values()))
        return Chain(batch, row, column, width, (write,), *precision, nest.where, used)

    def _precision(self, reads: Sequence[Expr], is_rough: bool) -> Precision:
        first, *others = {self._planes[read.value].rounding for read in reads}
        if precision := first if first and is_rough and not others else self._halves.in_pieces:
            return precision
        raise Unfit

    def _product(self, read: Expr, row: Expr, column: Expr) -> Product:
        if (key := (read, row, column)) not in self._products:
            tile = Tensor("product", (row.extent, column.extent), "float32")[row, column]
            self._products[key] = self._planes[read.value].product(read, tile)
        return self._products[key]


def _with_reciprocal(expr: Expr, point: set[Expr]) -> Expr | None:
    """A divisor that a row or a column shares is inverted once."""
    if expr.op == "div" and is_float(expr.dtype):
        a, b = expr.args
        return a * (1 / b) if point <= expr.vars and not point <= b.vars else None
    return None


def _in_two(write: Write, stage: Stage, kept: Sequence[Expr]) -> tuple[Write, Stage]:
    """A write that reduces only the columns, and a stage that reduces its results."""
    shape = tuple(a.extent for a in kept)
    partials = tuple(Tensor("partial", shape, tensor.dtype) for tensor in write.tensors)
    values = tuple(partial[tuple(kept)] for partial in partials)
    summed = tuple(a for a in kept if a not in write.indexed)
    total = Stage(stage.outputs, stage.axes, values, summed, write.reducer)
    return Write(partials, tuple(kept), write.values, write.reducer), total
