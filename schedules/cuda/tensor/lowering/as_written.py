"""A chain's values by one thread's plain loops, for where tensor cores cannot be trusted."""

from collections.abc import Mapping, Sequence

from adjoint.ir import build
from adjoint.ir.expr import Expr, axis, const, node
from schedules.code.statements import Allocate, Assign, If, Loop, Statement, cell, with_cells
from schedules.cuda.tensor.chain import Chain, Product
from schedules.cuda.tensor.lowering.products import registers
from schedules.nests.nest import Write

Point = Mapping[Expr, Expr]


def evaluated(exprs: Sequence[Expr], point: Point, held: Point) -> list[Expr]:
    """`exprs` with the axes at `point`, and cells for loads. The parts in `held` are there."""
    names = {
        part: node(
            "var", (), part.dtype, (f"$held{n}_{part.lo}_{part.hi}", None), (part.lo, part.hi)
        )
        for n, part in enumerate(held)
    }
    cells = with_cells(build.substitute_all(exprs, {**point, **names}))
    return build.substitute_all(cells, {names[part]: place for part, place in held.items()})


def summed(product: Product, point: Point, total: Expr) -> list[Statement]:
    depth = axis("depth", product.depth.extent)
    (term,) = evaluated([product.term], {**point, product.depth: depth}, {})
    return [Assign([(total, const(0, "float32"))]), Loop(depth, [Assign([(total, total + term)])])]


def reduced(
    chain: Chain,
    write: Write,
    states: Sequence[tuple[Point, Sequence[Expr]]],
    columns: tuple[Expr, Expr],
    held: Point,
) -> list[Statement]:
    """Sets each of `states` to the write's result at its point. The points are in one row."""
    assert write.reducer
    reducer, products = write.reducer, list(chain.products_in(write.values))
    sums = registers("product", max(len(products), 1), "float32")
    tiles = {product.tile: cell(sums, const(n)) for n, product in enumerate(products)}
    body = [s for p in products for s in summed(p, states[0][0], tiles[p.tile])]
    starts, steps = list[tuple[Expr, Expr]](), list[tuple[Expr, Expr]]()
    for point, state in states:
        where, *values = evaluated([chain.where, *write.values], point, {**held, **tiles})
        combined = zip(state, reducer.combine(state, values), strict=True)
        starts += zip(state, reducer.identity, strict=True)
        steps += [(old, build.select(where, new, old)) for old, new in combined]
    common = build.all_of(c for c in build.conjuncts(chain.where) if chain.width not in c.vars)
    step = If(evaluated([common], states[0][0], {})[0], [*body, Assign(steps)])
    return [Assign(starts), Allocate([sums], [Loop(chain.column, [step], *columns)], "local")]
