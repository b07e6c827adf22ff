"""Matrix products, convolutions and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from adjoint.ir import build, index
from adjoint.ir.build import cast, eq, select
from adjoint.ir.expr import INDEX, Expr, const, is_float
from tuner.dynamo.rules.table import Call, rule
from tuner.dynamo.rules.views import padded
from tuner.dynamo.values import Index, NotTakenError, Value, wide

Ints = Sequence[int]


def _product(a: Expr, b: Expr) -> Expr:
    return cast(a, wide(a.dtype)) * cast(b, wide(a.dtype))


@rule("mm bmm")
def _matmul(c: Call, a: Value, b: Value) -> Value:
    def term(i: Index, k: Index) -> Expr:
        return _product(a[(*i[:-1], *k)], b[(*i[:-2], *k, i[-1])])

    return c.graph.reduce("sum", c.shape, a.shape[-1:], term)


class _Windows:
    """Those that slide over a tensor's last dimensions, one for each of the call's results."""

    def __init__(self, c: Call, taps: Sequence[Expr], *options: Ints) -> None:
        self._c, self.taps, self.rank = c, tuple(taps), len(taps)
        self.stride, self.padding, self.dilation = (
            [int(n) for n in option] * (self.rank // len(option)) for option in options
        )

    def within(self, i: Index, k: Index) -> Index:
        """The position in the padded tensor."""
        steps = zip(i[-self.rank :], self.stride, k[-self.rank :], self.dilation, strict=True)
        return tuple(place * stride + tap * dilation for place, stride, tap, dilation in steps)

    def padded(self, x: Value, fill: float) -> Value:
        last = self.within(tuple(n - 1 for n in self._c.shape), tuple(n - 1 for n in self.taps))
        dims = zip(x.shape[-self.rank :], self.padding, last, strict=True)
        extents = [build.maximum(n + 2 * margin, end + 1) for n, margin, end in dims]
        return padded(self._c, x, (*x.shape[: -self.rank], *extents), self.padding, fill)


@rule("convolution")
def _convolution(
    c: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    windows, groups = _Windows(c, w.shape[2:], stride, padding, dilation), int(groups)
    if transposed:
        x, w, windows = _as_plain_convolution(c, x, w, windows, groups)
    source, per_group = windows.padded(x, 0), c.shape[1] // groups

    def term(i: Index, k: Index) -> Expr:
        channel = k[0] + (i[1] // per_group * w.shape[1] if groups > 1 else 0)
        return _product(source.at((i[0], channel, *windows.within(i, k))), w.at((i[1], *k)))

    y = c.graph.reduce("sum", c.shape, w.shape[1:], term)
    return c.graph.map(c.shape, lambda i: y.at(i) + cast(bias.at(i[1:2]), y.dtype)) if bias else y


def _as_plain_convolution(
    c: Call, x: Value, w: Value, windows: _Windows, groups: int
) -> tuple[Value, Value, _Windows]:
    """Of the input with zeros between its elements, and the flipped weights."""
    strides, inputs, outputs = windows.stride, w.shape[0] // groups, w.shape[1]

    def spread(i: Index) -> Expr:
        hit = build.all_of(eq(p % n, 0) for p, n in zip(i[2:], strides, strict=True))
        return select(hit, x.at((*i[:2], *map(build.floordiv, i[2:], strides))), 0)

    def flipped(i: Index) -> Expr:
        taps = (n - 1 - p for n, p in zip(windows.taps, i[2:], strict=True))
        return w.at((i[0] // outputs * inputs + i[1], i[0] % outputs, *taps))

    if not all(n.is_const for n in windows.taps):
        raise NotTakenError("its filter has a symbolic size")
    dims = zip(windows.taps, windows.dilation, windows.padding, strict=True)
    margins = [(n.value - 1) * dilation - padding for n, dilation, padding in dims]
    extents = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
    return (
        c.graph.map((*x.shape[:2], *extents), spread),
        Value((c.shape[1], inputs, *windows.taps), w.dtype, flipped),
        _Windows(c, windows.taps, [1], margins, windows.dilation),
    )


def _pooling(c: Call, x: Value, rank: int, size: Ints, stride: Ints, *options: Ints) -> _Windows:
    if not is_float(x.dtype):
        raise NotTakenError("it pools integers")
    taps = [c.graph.size(n) for n in size] * (rank // len(size))
    return _Windows(c, taps, stride or size, *options)


def _max_pool(rank: int, c: Call, x: Value, *options: Any) -> tuple[Value, Value]:
    windows = _pooling(c, x, rank, *options[:4])
    source = windows.padded(x, -math.inf)

    def term(i: Index, k: Index) -> Expr:
        return source.at((*i[:-rank], *windows.within(i, k)))

    def place(i: Index) -> Expr:
        tap = index.unravel(cast(first.at(i), INDEX), windows.taps)
        unpadded = map(build.sub, windows.within(i, tuple(tap)), windows.padding)
        return index.row_major(list(unpadded), x.shape[-rank:])

    space = c.shape, windows.taps, term
    _, first = c.graph.first_extreme("max", *space, lambda _, k: index.row_major(k, windows.taps))
    return c.graph.reduce("max", *space), Value(c.shape, INDEX, place)


def _average_pool(
    rank: int, c: Call, x: Value, size: Ints, stride: Ints, padding: Ints, *options: Any
) -> Value:
    windows, (_, counts_padding, divisor) = (
        _pooling(c, x, rank, size, stride, padding, [1]),
        options,
    )
    source = windows.padded(x, 0)
    total = c.graph.reduce(
        "sum", c.shape, windows.taps, lambda i, k: source.at((*i[:-rank], *windows.within(i, k)))
    )

    def count(i: Index) -> Expr:
        starts, result = windows.within(i, (const(0),) * rank), const(1)
        for start, taps, n, margin in zip(
            starts, windows.taps, x.shape[-rank:], windows.padding, strict=True
        ):
            low, high = (0, n + 2 * margin) if counts_padding else (margin, n + margin)
            result *= build.minimum(start + taps, high) - build.maximum(start, low)
        return const(divisor) if divisor else result

    return c.graph.map(c.shape, lambda i: total.at(i) / cast(count(i), total.dtype))


for _rank in 2, 3:
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
