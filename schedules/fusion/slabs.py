"""Runs the nests around a huge intermediate on some of its rows at a time.

    s[i, j] = sum(x[i, k] * w[j, k] for k)
    g[j, k] = sum(f(s[i, j]) * x[i, k] for i)
->  for each slab of R rows, from row n:
        s[r, j] = sum(x[n + r, k] * w[j, k] for k)
        g[j, k] += sum(f(s[r, j]) * x[n + r, k] for r)

It serves a target that cannot keep such rows in a cache, and whatever the nests compute.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from adjoint.ir import build
from adjoint.ir.expr import INDEX, Expr, Tensor, axis, const, is_float, node, numpy_dtype
from adjoint.ir.scan import axes_over, indices_of
from adjoint.ir.stage import Flow
from schedules.fusion.greedy import in_order
from schedules.nests.nest import Nest, Write
from schedules.work import Sizes

_FEWEST_ROWS = 64  # of a slab that adds to sums


@dataclass(frozen=True)
class Slabs:
    """`flows` run for each `number` below `count`. `earlier` has sums, each with an alias."""

    flows: tuple[Flow, ...]
    number: Expr
    count: Expr
    earlier: tuple[tuple[Tensor, Tensor], ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


Finish = Callable[[Sequence[Flow], Collection[Tensor], Collection[Tensor]], Sequence[Flow]]
"""The later passes, given the tensors that are needed afterwards, and those updated in place."""


def cut_into_slabs(
    flows: Sequence[Flow],
    outputs: Collection[Tensor],
    most_bytes: int,
    sizes: Sizes,
    finish: Finish,
) -> list[Flow]:
    nests = [flow for flow in flows if isinstance(flow, Nest)]
    huge = {t for n in nests for t in n.outputs if t not in outputs and sizes.bytes(t) > most_bytes}
    result = list(flows)
    for nest in (n for n in nests if n.writes[0].reducer and n.outputs[0] in huge):
        if nest not in result or not (region := _Region.around(nest, result, huge)):
            continue
        cuts = (
            region.cut(nest.outputs[0], dim, most_bytes, sizes)
            for dim in range(len(nest.outputs[0].shape))
        )
        if cut := min(filter(None, cuts), key=lambda cut: cut.traffic(sizes), default=None):
            rest = [flow for flow in result if flow not in region.nests]
            needed = set(outputs).union(*(flow.inputs for flow in rest))
            result = in_order([*rest, cut.slabs(needed, finish)])
    return result


@dataclass
class _Region:
    """The nests that touch some huge tensors, and those between them."""

    nests: list[Nest]
    huge: set[Tensor]

    @staticmethod
    def around(seed: Nest, flows: Sequence[Flow], huge: Collection[Tensor]) -> "_Region | None":
        tensors, inside = set[Tensor](), list[Flow]([seed])
        while (found := {t for f in inside for t in f.inputs + f.outputs if t in huge}) != tensors:
            tensors = found
            touching = [f for f in flows if not tensors.isdisjoint(f.inputs + f.outputs)]
            after = _reached(touching, flows, lambda f: (f.inputs, f.outputs))
            before = _reached(touching, reversed(flows), lambda f: (f.outputs, f.inputs))
            inside = [flow for flow in after if flow in before]
        nests = [flow for flow in inside if isinstance(flow, Nest)]
        return _Region(nests, tensors) if len(nests) == len(inside) else None

    def cut(self, tensor: Tensor, dim: int, most_bytes: int, sizes: Sizes) -> "_Cut | None":
        """Along the axes that index this dimension, if whatever passes between nests has them."""
        made = {t for nest in self.nests for t in nest.outputs}
        passed = self.huge | made.intersection(t for nest in self.nests for t in nest.inputs)
        dims, axes, extent = {tensor: dim}, dict[Nest, Expr](), tensor.shape[dim]
        while nest := next(
            (n for n in self.nests if n not in axes and dims.keys() & {*n.inputs, *n.outputs}), None
        ):
            accesses = [a for a in nest.reads + nest.targets if a.value in passed]
            axes[nest] = row = next(a.args[dims[a.value]] for a in accesses if a.value in dims)
            if not row.is_axis or row.extent is not extent:
                return None
            for access in accesses:
                if row not in access.args:
                    return None
                if access.args[dims.setdefault(access.value, access.args.index(row))] is not row:
                    return None
        writes = [(write, row) for nest, row in axes.items() for write in nest.writes]
        sums = [write for write, row in writes if row not in write.owned or write.cover]
        # The last slab may reach beyond the rows, where its stores must then be out of bounds.
        bounded = all(w in sums or (row, extent) in _dimensions(w) for w, row in writes)
        addable = all(len(write.tensors) == 1 and write.tensors[0] not in passed for write in sums)
        if len(axes) < len(self.nests) or not bounded or not addable:
            return None
        if not (rows := self._rows(extent, bool(sums), most_bytes, sizes)):
            return None
        slab = {t: dims[t] for t in self.huge}
        return _Cut({n: axes[n] for n in self.nests}, slab, sums, extent, rows)

    def _rows(self, extent: Expr, has_sums: bool, most_bytes: int, sizes: Sizes) -> int | None:
        """Of one slab. Each further slab adds to any sums again, so then there are fewer."""
        floats = (t.dtype for nest in self.nests for t in nest.inputs if is_float(t.dtype))
        stored = min((numpy_dtype(dtype).itemsize for dtype in floats), default=4)
        row_bytes = max(stored * max(map(sizes.elements, self.huge)) // sizes.of(extent), 1)
        rows = most_bytes // (2 if has_sums else 4) // row_bytes
        rows = 1 << (max(rows, _FEWEST_ROWS if has_sums else 1).bit_length() - 1)
        return rows if row_bytes <= most_bytes and rows < sizes.of(extent) else None


def _dimensions(write: Write) -> list[tuple[Expr, Expr]]:
    return list(zip(write.index, write.tensors[0].shape, strict=True))


def _reached(
    starts: Collection[Flow],
    flows: Iterable[Flow],
    ends: Callable[[Flow], tuple[Sequence[Tensor], Sequence[Tensor]]],
) -> list[Flow]:
    reached, tensors = [], set[Tensor]()
    for flow in flows:
        sources, results = ends(flow)
        if flow in starts or not tensors.isdisjoint(sources):
            reached.append(flow)
            tensors.update(results)
    return reached


@dataclass
class _Cut:
    axes: dict[Nest, Expr]
    dims: dict[Tensor, int]  # of the huge tensors
    sums: list[Write]  # to which every slab adds
    extent: Expr
    rows: int

    def traffic(self, sizes: Sizes) -> float:
        """Of scratch that is held, and of sums that are read and written again."""
        count = sizes.of(self.extent) / self.rows
        held = sum(map(sizes.bytes, self.dims)) / count
        return held + count * sum(sizes.bytes(write.tensors[0]) for write in self.sums)

    def slabs(self, needed: Collection[Tensor], finish: Finish) -> Slabs:
        count = build.maximum((self.extent + (self.rows - 1)) // self.rows, 1)
        number = node("var", (), INDEX, (f"slab_of_{count.hi}", None), (0, count.hi - 1))
        earlier = {
            t: Tensor("earlier", (const(1), *t.shape), t.dtype)
            for w in self.sums
            for t in w.tensors
        }
        small = {
            t: replace(t, shape=(*t.shape[:dim], const(self.rows), *t.shape[dim + 1 :]))
            for t, dim in self.dims.items()
        }
        nests = [new for nest in self.axes for new in self._in_slab(nest, number, small, earlier)]
        made = [t for nest in self.axes for t in nest.outputs]
        inputs = dict.fromkeys(t for nest in self.axes for t in nest.inputs if t not in made)
        outputs = tuple(t for t in made if t in needed or t in earlier)
        flows, pairs = tuple(finish(nests, outputs, earlier)), tuple(earlier.items())
        return Slabs(flows, number, count, pairs, tuple(inputs), outputs)

    def _in_slab(
        self, nest: Nest, number: Expr, small: dict[Tensor, Tensor], earlier: dict[Tensor, Tensor]
    ) -> Iterator[Nest]:
        old, (write,) = self.axes[nest], nest.writes
        row = axis(old.name, self.rows)
        place = number * self.rows + row

        def within(expr: Expr) -> Expr | None:
            if expr.op != "load" or expr.value not in small:
                return None
            dim = self.dims[expr.value]
            return small[expr.value][*expr.args[:dim], row, *expr.args[dim + 1 :]]

        nest = nest.substituted({old: place}, [row if a is old else a for a in nest.axes])
        nest = nest.rewritten(lambda exprs: build.transform(exprs, within))
        if (total := write.tensors[0]) not in earlier:
            yield nest.without_unit_axes()
            return
        assert write.reducer
        part, axes = replace(total, name="part"), axes_over(total.shape)
        writes = (replace(nest.writes[0], tensors=(part,)),)
        yield Nest(nest.axes, writes, nest.where & (place < self.extent)).without_unit_axes()
        at = indices_of(axes)
        before = earlier[total][build.minimum(number, 1) - 1, *at]  # out of bounds, at first
        (combined,) = write.reducer.combine([before], [part[at]])
        value = build.select(number > 0, combined, part[at])
        yield Nest(axes, (Write((total,), at, (value,)),)).without_unit_axes()
