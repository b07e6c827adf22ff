"""Rows that pick the same matrix are gathered into tiles, so that each tile is one contraction.

y[n, o] = sum(x[n, k] * w[expert[n], k, o] for k)
->  tiles[t, r, o] = sum(x[row[t, r], k] * w[owner[t], k, o] for k where r < count[t])
    y[n, o] = tiles[slot[n] // T, slot[n] % T, o]

A weight's gradient, which sums the rows `where expert[n] == e`, sums the tiles that e owns.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import INDEX, TRUE, Expr, Tensor, axis, const, loads
from adjoint.ir.scan import axes_over, indices_of
from adjoint.ir.stage import Nodes, Stage, expanded
from schedules.nests.nest import Nest, element_count
from schedules.work import Sizes

_SMALLEST_MATRIX = 1024
_FEWEST_ROWS = 8  # for each matrix, on average
_LEAST_REUSE = 16  # of an operand that is gathered
_RUN = 64  # items that are counted together
_LONGEST_TILE = 512


class _Choice(NamedTuple):
    """Each point of the axes `rows` picks matrix number `key`."""

    key: Expr
    matrices: Expr
    rows: tuple[Expr, ...]
    compared: Expr | None = None  # in a sum that compares the key with this axis


def route_rows(
    graph: Nodes, sizes: Sizes, skips_tiles: bool, skips_in: Callable[[Nest], bool]
) -> Nodes:
    """Equal choices make equal stages, which are merged later.

    A target that does not always skip tiles may still do so in some nests.
    """

    def routed(stage: Stage) -> list[Stage]:
        if not (choice := next((c for c in _choices(stage) if _pays(stage, c, sizes)), None)):
            return [stage]
        stages = _Router(choice, sizes).stages_for(stage, skips_tiles=True)
        if skips_tiles or any(skips_in(Nest.of(new)) for new in stages[-2:]):
            return stages
        return _Router(choice, sizes).stages_for(stage, skips_tiles=False)

    return expanded(graph, routed)


def _choices(stage: Stage) -> Iterator[_Choice]:
    if stage.reducer is None or stage.reducer.kind != "sum":
        return
    every = stage.axes + stage.reduce_axes
    for read in stage.reads if stage.where is TRUE else ():
        for key, count in zip(read.args, read.value.shape, strict=True):
            rows, others = tuple(a for a in every if a in key.vars), read.vars - key.vars
            alone = sum(not key.vars.isdisjoint(at.vars) for at in read.args) == 1
            if (
                key.tensors
                and alone
                and others & set(stage.axes)
                and others & set(stage.reduce_axes)
            ):
                yield _Choice(key, count, rows)
    test = stage.where
    for a in stage.axes if test.op == "iszero" and test.tensors else ():
        if (sign := index.coefficient(test.args[0], a)) in (1, -1):
            key = a - test.args[0] * (sign or 1)
            if key.vars.isdisjoint(stage.axes):
                yield _Choice(key, a.extent, tuple(k for k in every if k in key.vars), a)


def _pays(stage: Stage, choice: _Choice, sizes: Sizes) -> bool:
    rows, every = sizes.points(choice.rows), stage.axes + stage.reduce_axes
    matrix = sizes.points(a for a in every if a not in (*choice.rows, choice.compared))
    gathered = (read for read in _operands(stage, choice) if not _is_weight(read, choice))
    return (
        matrix >= _SMALLEST_MATRIX
        and rows >= _FEWEST_ROWS * max(sizes.of(choice.matrices), 1)
        and all(_LEAST_REUSE * sizes.points(read.vars) <= rows * matrix for read in gathered)
    )


def _operands(stage: Stage, choice: _Choice) -> list[Expr]:
    """The reads that depend on the row, other than those inside an index."""
    inner = set(loads(at for read in stage.reads for at in read.args))
    return [r for r in loads(stage.values) if r not in inner and r.vars & set(choice.rows)]


def _is_weight(read: Expr, choice: _Choice) -> bool:
    moving = [
        pair
        for pair in zip(read.args, read.value.shape, strict=True)
        if pair[0].vars & set(choice.rows)
    ]
    return moving == [(choice.key, choice.matrices)]


class _Router:
    """A counting sort of the rows by key. Each key's rows start a new tile.

    Rows whose key is out of range get one more key, whose matrix reads as zero.
    """

    def __init__(self, choice: _Choice, sizes: Sizes) -> None:
        self._choice, self._sizes, self._stages = choice, sizes, list[Stage]()
        self._shape = [a.extent for a in choice.rows]
        rows, keys = element_count(self._shape), choice.matrices + 1
        typical = sizes.of(rows) // max(sizes.of(choice.matrices), 1)
        self._length = length = min(max(2 ** (typical.bit_length() - 1), 16), _LONGEST_TILE)
        self._tiles = tiles = rows // length + keys

        def key_at(n: Expr) -> Expr:
            key = build.substitute(choice.key, self._row_at(n))
            return build.select((key >= 0) & (key < choice.matrices), key, choice.matrices)

        key = self._table("key", [rows], key_at)
        runs = (rows + (_RUN - 1)) // _RUN
        counts = self._total(
            "counts",
            [runs, keys],
            _RUN,
            lambda run, e, m: (1, (run * _RUN + m < rows) & build.eq(key(run * _RUN + m), e)),
        )
        earlier = self._prefix_sums(counts, [runs, keys])
        total = self._total("total", [keys], runs, lambda e, run: (counts(run, e), TRUE))
        first = self._prefix_sums(lambda e: (total(e) + (length - 1)) // length, [keys + 1])

        def same_before(n: Expr, m: Expr) -> tuple[Expr, Expr]:
            same = (m < n % _RUN) & build.eq(key(n // _RUN * _RUN + m), key(n))
            return build.cast(same, INDEX), TRUE

        rank = self._total("rank", [rows], _RUN, same_before)
        self._slot = self._table(
            "slot", [rows], lambda n: first(key(n)) * length + earlier(n // _RUN, key(n)) + rank(n)
        )
        self._owner = owner = self._total(
            "owner", [tiles], keys, lambda t, e: (build.cast(first(e + 1) <= t, INDEX), TRUE)
        )
        self._count = self._table(
            "count", [tiles], lambda t: total(owner(t)) - (t - first(owner(t))) * length
        )
        self._row = self._total(
            "row", [tiles * length], rows, lambda p, n: (n, build.eq(self._slot(n), p))
        )
        self._used = first(keys)

    def _row_at(self, number: Expr) -> dict[Expr, Expr]:
        return dict(zip(self._choice.rows, index.unravel(number, self._shape), strict=True))

    def _clamped(self, row: Expr) -> Expr:
        """It is in range anyway, but now provably."""
        return build.minimum(build.maximum(row, 0), element_count(self._shape) - 1)

    def _added(self, stage: Stage) -> Callable[..., Expr]:
        self._stages.append(stage)
        return lambda *at: build.cast(stage.outputs[0][at], INDEX)

    def _table(
        self, name: str, shape: list[Expr], value: Callable[..., Expr]
    ) -> Callable[..., Expr]:
        axes, tensor = axes_over(shape), Tensor(name, tuple(shape), "int32")
        return self._added(Stage((tensor,), axes, (build.cast(value(*indices_of(axes)), "int32"),)))

    def _total(
        self,
        name: str,
        shape: list[Expr],
        terms: Expr | int,
        term: Callable[..., tuple[Expr | int, Expr]],
    ) -> Callable[..., Expr]:
        """`term` gives a number and the condition under which it counts."""
        axes, k = axes_over(shape), axis("k0", terms)
        number, where = term(*indices_of((*axes, k)))
        tensor, value = Tensor(name, tuple(shape), "int32"), build.cast(const(0) + number, "int32")
        return self._added(
            Stage((tensor,), axes, (value,), (k,), reducers.simple("sum", "int32"), where)
        )

    def _prefix_sums(self, item: Callable[..., Expr], shape: list[Expr]) -> Callable[..., Expr]:
        """For each place along the first dimension, the sum of the items before it."""
        if self._sizes.of(shape[0]) <= 2 * _RUN:
            return self._total(
                "before", shape, shape[0], lambda n, *at: (item(at[-1], *at[:-1]), at[-1] < n)
            )

        def in_run(run: Expr, *at: Expr) -> Expr:
            return item(run * _RUN + at[-1], *at[:-1])

        coarse = [(shape[0] + (_RUN - 1)) // _RUN, *shape[1:]]
        runs = self._prefix_sums(
            self._total("runs", coarse, _RUN, lambda *i: (in_run(*i), TRUE)), coarse
        )
        within = self._total(
            "before", shape, _RUN, lambda n, *at: (in_run(n // _RUN, *at), at[-1] < n % _RUN)
        )
        return lambda n, *at: runs(n // _RUN, *at) + within(n, *at)

    def stages_for(self, stage: Stage, skips_tiles: bool) -> list[Stage]:
        choice, length = self._choice, self._length
        tile, r = axis("tile", self._tiles), axis("row", length)
        point, filled = (
            self._row_at(self._clamped(self._row(tile * length + r))),
            r < self._count(tile),
        )
        moved = dict(point)
        for read in _operands(stage, choice):
            if _is_weight(read, choice):
                moved[read] = build.substitute(read, {choice.key: self._owner(tile)})
            elif skips_tiles and all(n.is_const for n in self._shape):
                continue  # the kernel gathers it as it packs
            else:
                own = [
                    a for at in read.args for a in stage.axes + stage.reduce_axes if a in at.vars
                ]
                axes = tile, r, *dict.fromkeys(a for a in own if a not in choice.rows)
                value = build.select(filled, build.substitute(read, point), 0)
                moved[read] = self._stored(Stage((), axes, (value,)), "gathered")[axes]
        values = tuple(build.substitute_all(stage.values, moved))
        kept, summed = (
            tuple(a for a in axes if a not in choice.rows)
            for axes in (stage.axes, stage.reduce_axes)
        )
        where = filled & (tile < self._used)
        if choice.compared is not None:
            where &= build.eq(self._owner(tile), choice.compared)
            return [
                *self._stages,
                replace(stage, values=values, reduce_axes=(tile, r, *summed), where=where),
            ]
        each = Stage(
            (), (tile, r, *kept), values, summed, stage.reducer, where if skips_tiles else TRUE
        )
        slot = self._slot(index.row_major(choice.rows, self._shape))
        result = self._stored(each, "routed")[slot // length, slot % length, *indices_of(kept)]
        rest = tuple(k for k in stage.reduce_axes if k in choice.rows)
        reducer = stage.reducer if rest else None
        return [*self._stages, Stage(stage.outputs, stage.axes, (result,), rest, reducer)]

    def _stored(self, stage: Stage, name: str) -> Tensor:
        """Under the usual names of axes, so that equal stages are merged."""
        axes = axes_over(shape := tuple(a.extent for a in stage.axes))
        names = dict(zip(stage.axes, axes, strict=True))
        stage = stage.rewritten(lambda exprs: build.substitute_all(exprs, names))
        self._stages.append(
            replace(stage, outputs=(Tensor(name, shape, stage.values[0].dtype),), axes=axes)
        )
        return self._stages[-1].outputs[0]
