"""The recurrences, each as a user would write it. Time is the first axis."""

from tvm import te, tirx, topi
from workloads import Ids, Uniform, workload

import adjoint
from adjoint import or_zero
from tuner.cli.examples import matmul

FAR = 1e9  # the cost of a path that does not exist


def zeros(*shape):
    return topi.full(shape, "float32", 0.0)


def last(carry_and_outputs):
    return carry_and_outputs[0][0]


def log_sum_exp(terms):
    """Of a tensor whose first dimension is short."""
    shape, k, j = terms.shape[1:], *(te.reduce_axis((0, terms.shape[0])) for _ in range(2))
    top = te.compute(shape, lambda *i: te.max(terms(k, *i), k), "top")
    total = te.compute(shape, lambda *i: te.sum(te.exp(terms(j, *i) - top(*i)), j), "total")
    return topi.log(total) + top


def choose(n, *options):
    return (
        options[0]
        if len(options) == 1
        else te.if_then_else(n == 0, options[0], choose(n - 1, *options[1:]))
    )


def gated_recurrence(a, x):
    def step(h, rows):
        keep = topi.sigmoid(rows[0])
        h = keep * h + (1.0 - keep) * rows[1]
        return h, h

    return adjoint.scan(step, zeros(*x.shape[1:]), (a, x))[1]


def selective_scan(u, dt, a, b, c):
    def step(h, rows):
        u, dt, b, c = rows

        def state(i, d, n):
            return te.exp(-dt[i, d] * a[d, n]) * h[i, d, n] + dt[i, d] * u[i, d] * b[i, n]

        new, n = te.compute(h.shape, state, "h"), te.reduce_axis((0, a.shape[1]), "n")
        return new, te.compute(u.shape, lambda i, d: te.sum(new[i, d, n] * c[i, n], n), "y")

    softplus = te.compute(dt.shape, lambda *i: tirx.log1p(te.exp(dt(*i))), "softplus")
    return adjoint.scan(step, zeros(u.shape[1], *a.shape), (u, softplus, b, c))[1]


def gated_cell(x, w, v):
    def step(h, x):
        gate = topi.sigmoid(matmul(h, w) + x)
        h = (1.0 - gate) * h + gate * topi.tanh(matmul(gate * h, v) + x)
        return h, h

    return adjoint.scan(step, zeros(*x.shape[1:]), x)[1]


def ctc(logits, labels):
    """Position 2 s + 1 is label s, and the even positions are blanks."""
    batch, count = labels.shape[0], 2 * labels.shape[1] + 1

    def symbol(b, s):
        return te.if_then_else(s % 2 == 1, labels[b, s // 2], te.const(0, "int64"))

    symbols = te.compute((batch, count), symbol, "symbols")

    def step(alpha, scores):
        def arrival(n, b, s):
            stay = alpha[b, s]
            advance = te.if_then_else(s >= 1, alpha[b, s - 1], -FAR)
            differs = te.if_then_else(s >= 2, symbols[b, s] != symbols[b, s - 2], False)
            return choose(
                n, stay, advance, te.if_then_else(differs, or_zero(alpha[b, s - 2]), -FAR)
            )

        paths = log_sum_exp(te.compute((3, batch, count), arrival, "arrival"))
        return te.compute(alpha.shape, lambda b, s: paths[b, s] + scores[b, symbols[b, s]]), None

    start = te.compute((batch, count), lambda b, s: te.if_then_else(s == 0, 0.0, -FAR), "start")
    alpha = adjoint.scan(step, start, topi.nn.log_softmax(logits, 2))[0]
    return -log_sum_exp(te.compute((2, batch), lambda n, b: alpha[b, count - 1 - n]))


def soft_dtw(cost):
    """One step is one anti-diagonal of the table: position i of diagonal d is cell (i, d - i)."""
    batch, n = cost.shape[0], cost.shape[1]

    def step(diagonals, _, d):
        previous, before = diagonals

        def arrival(k, b, i):
            above, corner = (te.if_then_else(i >= 1, r[b, i - 1], FAR) for r in diagonals)
            start = te.if_then_else(d + i == 0, 0.0, corner)
            return -choose(k, previous[b, i], above, start)

        best = log_sum_exp(te.compute((3, batch, n), arrival, "arrival"))

        def cell(b, i):
            return te.if_then_else(te.all(i <= d, d - i < n), cost[b, i, d - i] - best[b, i], FAR)

        return (te.compute(before.shape, cell, "cell"), previous), None

    outside = topi.full((batch, n), "float32", FAR)
    final = last(adjoint.scan(step, (outside, outside), length=2 * n - 1, index=True))
    return te.compute((batch,), lambda b: final[b, n - 1], "distance")


def wave(speed, start, source):
    shape = source.shape[0] + 2, *start.shape
    field = te.placeholder(shape, name="field")

    def leapfrog(t, y, x):
        now = field[t - 1, y, x]
        around = [
            or_zero(field[t - 1, y + i, x + j]) for i, j in [(-1, 0), (1, 0), (0, -1), (0, 1)]
        ]
        bend = sum(around[1:], around[0]) - 4 * now
        return 2 * now - field[t - 2, y, x] + speed[y, x] * bend + source[t - 2] * start[y, x]

    init = topi.broadcast_to(start, (2, *start.shape))
    fields = te.scan(init, te.compute(shape, leapfrog, "leapfrog"), field)
    return te.compute(start.shape, lambda y, x: fields[shape[0] - 1, y, x], "last")


def splat(pixels, centres, opacity, colours):
    def covering(p, g):
        dx, dy = (pixels[p, n] - centres[g, n] for n in range(2))
        return 0.99 * te.sigmoid(opacity[g]) * te.exp(-50 * (dx * dx + dy * dy))

    alpha = te.compute((pixels.shape[0], centres.shape[0]), covering, "alpha")
    return matmul(topi.cumprod(1.0 - alpha, 1, exclusive=True) * alpha, colours)


def long_cumsum(x):
    return topi.cumsum(topi.tanh(x), 1)


def _selective(t, b, d):
    return [(t, b, d), Uniform((t, b, d), -5, -1), Uniform((d, 16), 0, 4), (t, b, 16), (t, b, 16)]


def _cell(t, b, d):
    return [(t, b, d), *[Uniform((d, d), -((3 / d) ** 0.5), (3 / d) ** 0.5)] * 2]


def _wave(t, n):
    return [Uniform((n, n), 0.1, 0.3), (n, n), Uniform((t,), -0.02, 0.02)]


def _splat(p, g):
    return [Uniform((p, 2), 0, 1), Uniform((g, 2), 0, 1), (g,), (g, 3)]


# The sizes are for cpu, small, large and cuda.
SCANS = dict([
    workload("scan", gated_recurrence, lambda *shape: [shape] * 2,
             (1024, 8, 256), (317, 5, 133), (3001, 14, 500), (8192, 8, 1536)),
    workload("scan", selective_scan, _selective,
             (1024, 4, 256), (333, 3, 105), (2500, 7, 600), (4096, 8, 1536)),
    workload("scan", gated_cell, _cell,
             (200, 32, 128), (83, 22, 75), (390, 50, 232), (512, 256, 128)),
    workload("scan", ctc, lambda t, b, c, s: [(t, b, c), Ids((b, s), c, 1)],
             (400, 16, 64, 60), (141, 11, 41, 25), (950, 29, 100, 140), (1000, 64, 128, 200)),
    workload("scan", soft_dtw, lambda b, n: [Uniform((b, n, n), 0, 1)],
             (16, 128), (7, 61), (29, 300), (128, 512)),
    workload("scan", wave, _wave, (200, 192), (87, 92), (437, 411), (500, 1024)),
    workload("scan", splat, _splat, (16384, 1000), (5003, 327), (54000, 3033), (262144, 2000)),
    workload("scan", long_cumsum, lambda *shape: [shape],
             (3, 2**21), (3, 209_717), (5, 12_600_000), (3, 2**26)),
])  # fmt: skip
