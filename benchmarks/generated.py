"""Operators drawn at random, to train the cost model on and to test it with.

Each family gives a function and its input shapes for about `work` operations. None of them is a
benchmark workload.
"""

import math
import random
from collections.abc import Callable

from fresh.suite import logsumexp, mean, square, summed
from tvm import te, tirx, topi
from workloads import Ids, Shapes, Workload

import adjoint
import tuner
from tuner.autograd.passes import Pass, float_positions, read_by

Drawn = tuple[Callable[..., te.Tensor], Shapes]
Graph = tuple[list[te.Tensor], list[te.Tensor]]

HELD_OUT = 10_000
"""Seeds from here on are never trained on."""

_WORK = {"llvm": 1.0, "cuda": 100.0}
_UNARY = [
    lambda x: x,
    lambda x: x,
    lambda x: te.max(x, 0),
    square,
    te.tanh,
    te.sigmoid,
    te.sin,
    lambda x: te.exp(-square(x)),
    lambda x: x * (1 + te.erf(x)),
    lambda x: te.log(1 + square(x)),
    lambda x: te.sqrt(1 + square(x)),
    lambda x: 1 / (2 + square(x)),
]
_TERMS = [
    (lambda a, b: square(a - b), te.sum, 3),
    (lambda a, b: te.abs(a - b), te.sum, 4),
    (lambda a, b: te.min(a, b), te.sum, 5),
    (lambda a, b: a * b, te.max, 3),
    (lambda a, b: te.exp(-square(a - b)), te.sum, 14),
    (lambda a, b: te.sigmoid(a * b), te.sum, 20),
    (lambda a, b: te.cos(a + b), te.sum, 20),
]


def size(rng: random.Random, low: float, high: float) -> int:
    """Even in the logarithm. Half are round, as users' sizes are."""
    n = math.exp(rng.uniform(math.log(low), math.log(high)))
    unit = rng.choice([1, 1, 8, 2 ** int(math.log2(n))])
    return max(round(n / unit) * unit, round(low))


def rest(points: float, *sizes: int) -> int:
    return max(round(points / math.prod(sizes)), 1)


def applied(rng: random.Random) -> Callable[[te.Tensor], te.Tensor]:
    function = rng.choice(_UNARY)
    return lambda x: te.compute(x.shape, lambda *at: function(x(*at)))


def gated(rng: random.Random, work: float) -> Drawn:
    f, g, (c, n) = applied(rng), applied(rng), (size(rng, 3, 256), size(rng, 7, 3000))
    shape = rest(work / 40, c, n), c, n
    other = [rng.choice([1, extent]) for extent in shape]
    return lambda x, y, z: f(x * y) * g(z), [shape, tuple(other), rng.choice([shape, (c, 1), (n,)])]


def normalisation(rng: random.Random, work: float) -> Drawn:
    f, (c, n) = applied(rng), (size(rng, 8, 400), size(rng, 16, 2000))
    axes, centred = rng.choice([[2], [2], [1], [0, 2], [1, 2], [0, 1]]), rng.random() < 0.6

    def forward(x, scale):
        x = x - mean(x, axes) if centred else x
        return f(x * topi.rsqrt(mean(square(x), axes) + 1e-3) * scale)

    return forward, [(max(rest(work / 30, c, n), 2), c, n), rng.choice([(c, 1), (n,)])]


def soft_maximum(rng: random.Random, work: float) -> Drawn:
    (c, n), axis = (size(rng, 4, 300), size(rng, 10, 3000)), rng.choice([1, 2, 2])
    forward = rng.choice([
        lambda x, y: topi.nn.softmax(x + y, axis),
        lambda x, y: topi.sum(topi.nn.softmax(x, axis) * y, axis),
        lambda x, y: logsumexp(x * y),
    ])  # fmt: skip
    shape = rest(work / 40, c, n), c, n
    return forward, [shape, rng.choice([shape, (c, n), (n,)])]


def reduction(rng: random.Random, work: float) -> Drawn:
    f, (c, n) = applied(rng), (size(rng, 3, 500), size(rng, 3, 1500))
    axes, how = (
        rng.choice([(0,), (1,), (2,), (0, 2), (1, 2)]),
        rng.choice([topi.sum] * 3 + [topi.max]),
    )
    shape = max(rest(work / 30, c, n), 2), c, n
    return lambda x, y: how(f(x * y), axes), [shape, rng.choice([shape, (c, 1), (n,)])]


def pairwise(rng: random.Random, work: float) -> Drawn:
    (term, reducer, cost), f = rng.choice(_TERMS), applied(rng)
    d, m, then = size(rng, 2, 200), size(rng, 24, 900), rng.choice([None, None, topi.sum, topi.max])

    def forward(a, b):
        y = summed((a.shape[0], m), [d], lambda i, j, k: term(a[i, k], b[j, k]), reducer)
        return then(f(y), 1) if then else y

    return forward, [(max(rest(work / cost, m, d + 8), 9), d), (m, d)]


def contraction(rng: random.Random, work: float) -> Drawn:
    extents = dict(zip("mnk", (size(rng, 6, 700) for _ in range(3)), strict=True))
    extents["b"] = rest(work, *(n + 8 for n in extents.values()))
    orders = [
        rng.choice([axes, axes[0] + axes[:0:-1], rng.sample(axes, 3)])
        for axes in ("bmk", "bkn", "bmn")
    ]
    orders[1] = [a for a in orders[1] if a != "b" or rng.random() < 0.6]
    f = applied(rng)

    def forward(x, w):
        def term(*at):
            named = dict(zip([*orders[2], "k"], at, strict=True))
            return x(*map(named.get, orders[0])) * w(*map(named.get, orders[1]))

        return f(summed([extents[a] for a in orders[2]], [extents["k"]], term))

    return forward, [tuple(extents[a] for a in order) for order in orders[:2]]


def perceptron(rng: random.Random, work: float) -> Drawn:
    f, (a, b, c) = applied(rng), (size(rng, 8, 500) for _ in range(3))
    shapes = [(max(rest(work, a + c + 16, b), 4), a), (b, a), (b,), (b, c)]
    return lambda x, v, bias, w: topi.matmul(f(topi.nn.dense(x, v) + bias), w), shapes


def _window(rng: random.Random, rank: int) -> tuple[int, int, int, int, list[int]]:
    """Taps, stride, dilation, padding, and the sides of the image."""
    taps, stride = (
        rng.choice([2, 3, 3, 3, 5, 7] + [11] * (rank == 1)),
        rng.choice([1, 1, 1, 2, 2, 3]),
    )
    dilation = rng.choice([1, 1, 1, 2]) if stride == 1 else 1
    sides = [size(rng, 14, 110) if rank == 2 else size(rng, 60, 3000) for _ in range(rank)]
    return taps, stride, dilation, rng.choice([0, 1, 1]) * (taps // 2) * dilation, sides


def _windowed(rng: random.Random, kind: str, work: float) -> Drawn:
    rank, channels_last = rng.choice([1, 2, 2]), rng.random() < 0.3
    taps, stride, dilation, padding, sides = _window(rng, rank)
    outs = [(n + 2 * padding - dilation * (taps - 1) - 1) // stride + 1 for n in sides]
    c, o = size(rng, 3, 96), size(rng, 8, 96)
    each = taps**rank * (o if kind == "dense" else 3) + 16 * stride**rank
    batch, f = rest(work, c, each, *outs), applied(rng)
    reducer = rng.choice([te.max, te.sum]) if kind == "pool" else te.sum

    def placed(n, channel, at):
        return (n, *at, channel) if channels_last else (n, channel, *at)

    def forward(x, w=None):
        x = topi.nn.pad(x, placed(0, 0, [padding] * rank))

        def term(n, *indices):
            own, window = indices[: rank + 1], indices[rank + 1 :]
            *at, channel = own if channels_last else (*own[1:], own[0])
            source, window = (window[0], window[1:]) if kind == "dense" else (channel, window)
            value = x[
                placed(
                    n, source, [stride * i + dilation * r for i, r in zip(at, window, strict=True)]
                )
            ]
            if kind == "pool":
                return value
            where = {"dense": (channel, source), "depthwise": (channel,), "local": (n,)}[kind]
            return value * w[(*where, *window, *at * (kind == "local"))]

        shape = placed(batch, o if kind == "dense" else c, outs)
        return f(summed(shape, [c] * (kind == "dense") + [taps] * rank, term, reducer))

    window = [taps] * rank
    weights = {
        "dense": (o, c, *window),
        "depthwise": (c, *window),
        "local": (batch, *window, *outs),
    }
    return forward, [placed(batch, c, sides), *[weights.get(kind)] * (kind in weights)]


def convolution(rng: random.Random, work: float) -> Drawn:
    return _windowed(rng, "dense", work)


def filtering(rng: random.Random, work: float) -> Drawn:
    return _windowed(rng, rng.choice(["depthwise", "depthwise", "local"]), work)


def pooling(rng: random.Random, work: float) -> Drawn:
    return _windowed(rng, "pool", work)


def correlation(rng: random.Random, work: float) -> Drawn:
    c, h, w, taps = size(rng, 8, 96), size(rng, 10, 60), size(rng, 16, 100), rng.choice([3, 5, 9])
    tall = rng.choice([1, taps, 3])
    shape = rest(work / 2, c, h, w, taps * tall + 8), c, h, w

    def forward(a, b):
        b = topi.nn.pad(b, (0, 0, tall // 2, taps // 2))
        return summed(
            (shape[0], tall, taps, h, w),
            [c],
            lambda n, r, s, y, x, k: a[n, k, y, x] * b[n, k, y + r, x + s],
        )

    return forward, [shape] * 2


def stencil(rng: random.Random, work: float) -> Drawn:
    f, (h, w) = rng.choice(_UNARY), (size(rng, 20, 500) for _ in range(2))
    shape = rest(work / 60, h, w), h, w

    def forward(x, k):
        def element(n, i, j):
            around = x[n, i, j + 1] + x[n, i + 2, j + 1] + x[n, i + 1, j] + x[n, i + 1, j + 2]
            return f(around - 4 * x[n, i + 1, j + 1]) * k[i, j]

        return te.compute((shape[0], h - 2, w - 2), element)

    return forward, [shape, (h - 2, w - 2)]


def gather(rng: random.Random, work: float) -> Drawn:
    rows, d, k, f = size(rng, 100, 30000), size(rng, 4, 200), size(rng, 1, 30), rng.choice(_UNARY)
    n = rest(work / 20, d + 8, k)

    def forward(table, w, ids):
        return summed((n, d), [k], lambda i, c, j: f(table[ids[i, j], c]) * w[i, j])

    return forward, [(rows, d), (n, k), Ids((n, k), rows)]


def recurrence(rng: random.Random, work: float) -> Drawn:
    steps, d, f = size(rng, 16, 1000), size(rng, 8, 400), applied(rng)
    batch, axis = rest(work / 60, steps, d), rng.randrange(3)

    def step(h, rows):
        keep = topi.sigmoid(rows[0])
        return (h := keep * h + f(rows[1])), h

    def looped(a, x):
        first = te.compute((batch, d), lambda n, i: f(x)[0, n, i])
        return adjoint.scan(step, first, (a, x))[1]

    forward = rng.choice([looped, lambda a, x: topi.cumsum(f(a), axis) * x])
    return forward, [(steps, batch, d)] * 2


def attending(rng: random.Random, work: float) -> Drawn:
    n, d, reach = size(rng, 40, 600), size(rng, 8, 96), size(rng, 8, 64)
    allowed = rng.choice([None, lambda i, j: j <= i, lambda i, j: te.all(j <= i, j > i - reach)])
    shape = rest(work, n, n, 2 * d + 30), n, d

    def forward(q, k, v):
        scores = summed((shape[0], n, n), [d], lambda h, i, j, e: q[h, i, e] * k[h, j, e])
        lowest = tirx.const(-math.inf, scores.dtype)
        seen = allowed and te.compute(
            scores.shape, lambda h, i, j: te.if_then_else(allowed(i, j), scores[h, i, j], lowest)
        )
        p = topi.nn.softmax(seen if allowed else scores)
        return summed(shape, [n], lambda h, i, e, j: p[h, i, j] * v[h, j, e])

    return forward, [shape] * 3


def rearranged(rng: random.Random, work: float) -> Drawn:
    f, order, sizes = applied(rng), rng.sample(range(4), 4), [size(rng, 2, 90) for _ in range(3)]
    shape = max(rest(work / 40, *sizes), 2), *sizes
    turned = tuple(shape[n] for n in order)
    return lambda x, y: f(topi.transpose(x, order) * y), [shape, turned]


FAMILIES = [gated, normalisation, soft_maximum, reduction, pairwise, pairwise, contraction]
FAMILIES += [contraction, perceptron, convolution, convolution, filtering, filtering, pooling]
FAMILIES += [correlation, stencil, gather, recurrence, attending, rearranged]


def operator(seed: int, target: str = "llvm") -> tuple[str, list[Graph]]:
    """A name, and a training step: whole, or as the two kernels of a PyTorch operator."""
    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    forward, shapes = family(
        rng, _WORK[target] * math.exp(rng.uniform(math.log(8e6), math.log(1.2e8)))
    )
    dtype = (
        "float32" if family is recurrence else rng.choice(["float32"] * 7 + ["float64", "bfloat16"])
    )
    inputs, output = Workload("generated", forward, shapes).applied(shapes, dtype)
    name = f"{family.__name__} {dtype} {' '.join('x'.join(map(str, x.shape)) for x in inputs)}"
    if rng.random() < 0.5:
        return name, [tuner.training_step(inputs, output)]
    first = Pass(inputs, [output])
    second = first.backward(float_positions(inputs), [0])
    saved = first.worth_saving(second, on_gpu=target != "llvm")
    arguments = [*read_by(second.outputs, second.inputs, saved), *saved]
    return name, [(inputs, [output, *saved]), (arguments, list(second.outputs))]
