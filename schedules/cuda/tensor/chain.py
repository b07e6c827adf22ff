"""What one tensor-core kernel computes: reductions along the columns of a plane that is not stored.

    s[row, column] = sum(q[row, k] * key[column, k] for k)                 a product
    m[row] = max(s[row, column] for column)                                a narrow write
    y[row, k] = sum(exp(s[row, column] - m[row]) * v[column, k] for column)   a wide write
    out[row, k] = bfloat16(y[row, k])                                      a follower

A lone matrix product is a chain with no products, whose columns are its summed axis.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, loads
from schedules.nests.nest import Nest, Rewrite, Write, element_count

ROW, COLUMN, SIDE = "row", "column", "k"
"""Names of axes. A product's depth and a result's width share one, so equal operands are equal."""


@dataclass(frozen=True)
class Product:
    """`tile` stands for the sum of `term` over `depth`.

    Tensor cores sum left * right instead. With that in `tile`, `value` is the true sum, or NaN.
    """

    tile: Expr
    depth: Expr
    term: Expr
    left: Expr
    right: Expr
    value: Expr
    may_spoil: bool = False  # `value` may be NaN where the true sum is not

    def rewritten(self, rewrite: Rewrite) -> Product:
        term, left, right, value = rewrite(self.exprs)
        return replace(self, term=term, left=left, right=right, value=value)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.term, self.left, self.right, self.value


@dataclass(frozen=True)
class Chain:
    """An operand that is not of the 16-bit `dtype` is multiplied as a sum of `pieces` that are."""

    batch: tuple[Expr, ...]
    row: Expr
    column: Expr
    width: Expr | None
    writes: tuple[Write, ...]
    dtype: str
    pieces: int
    where: Expr = TRUE
    products: tuple[Product, ...] = ()
    followers: tuple[Write, ...] = ()

    equation = None

    @functools.cached_property
    def nest(self) -> Nest:
        """The writes and their followers."""
        axes = *self.batch, self.row, self.column, *([self.width] if self.width is not None else [])
        return Nest(axes, self.writes + self.followers, self.where)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.nest.outputs

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        exprs = [*(e for product in self.products for e in product.exprs), *self.nest.exprs]
        own = {*self.outputs, *(product.tile.value for product in self.products)}
        return tuple(dict.fromkeys(r.value for r in loads(exprs) if r.value not in own))

    @property
    def summary(self) -> str:
        """Such as "chain of max+sum 8x4096x4096x64"."""
        kinds = ("scatter" if w.cover else w.reducer.kind for w in self.writes if w.reducer)
        shape = "x".join(repr(a.extent) for a in self.nest.axes)
        return f"{'chain of ' if self.products else ''}{'+'.join(dict.fromkeys(kinds))} {shape}"

    def is_wide(self, write: Write) -> bool:
        return self.width in write.indexed

    def kept(self, write: Write) -> tuple[Expr, ...]:
        """The axes of a write's results."""
        return tuple(
            a for a in self.nest.axes if a in (*self.batch, self.row) or a in write.indexed
        )

    def products_in(self, exprs: Sequence[Expr]) -> Iterator[Product]:
        return (p for p in self.products if any(p.tile.value in e.tensors for e in exprs))

    def rewritten(self, rewrite: Rewrite) -> Chain:
        nest, count = self.nest.rewritten(rewrite), len(self.writes)
        products = tuple(product.rewritten(rewrite) for product in self.products)
        writes, followers = nest.writes[:count], nest.writes[count:]
        return replace(
            self, writes=writes, followers=followers, where=nest.where, products=products
        )

    def renamed(self, names: Mapping[Tensor, Tensor]) -> Chain:
        if names.keys().isdisjoint(self.inputs + self.outputs):
            return self
        return self.rewritten(lambda exprs: build.redirect(exprs, names))


def joined(name: str, axes: Sequence[Expr]) -> tuple[Expr, dict[Expr, Expr]]:
    """One axis that walks all of `axes`, and each of them in terms of it."""
    extents = [a.extent for a in axes]
    whole = axis(name, element_count(extents))
    return whole, dict(zip(axes, index.unravel(whole, extents), strict=True))


def batch_names(axes: Sequence[Expr]) -> dict[Expr, Expr]:
    return {a: axis(f"b{n}", a.extent) for n, a in enumerate(axes)}
