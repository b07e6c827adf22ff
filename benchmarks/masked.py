"""Masks and chains of contractions. Each mask is a plain condition on the full score matrix."""

import math

from tvm import te, tirx, topi
from workloads import Ids, Uniform, workload

WINDOW, CAP = 128, 20.0


def dots(q, k):
    d, scale = te.reduce_axis((0, q.shape[2]), "d"), tirx.const(int(q.shape[2]) ** -0.5, q.dtype)
    shape = q.shape[0], q.shape[1], k.shape[1]
    return te.compute(shape, lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d), "dots") * scale


def attend(scores, v, allowed):
    def masked(h, i, j):
        return te.if_then_else(allowed(i, j), scores[h, i, j], tirx.const(-math.inf, scores.dtype))

    weights, j = topi.nn.softmax(te.compute(scores.shape, masked)), te.reduce_axis((0, v.shape[1]))
    return te.compute(v.shape, lambda h, i, d: te.sum(weights[h, i, j] * v[h, j, d], j), "mixed")


def causal_attention(q, k, v):
    return attend(dots(q, k), v, lambda i, j: j <= i)


def window_attention(q, k, v):
    return attend(dots(q, k), v, lambda i, j: te.all(j <= i, j > i - WINDOW))


def capped_alibi_attention(q, k, v, slopes):
    capped = CAP * topi.tanh(dots(q, k) / CAP)
    biased = te.compute(
        capped.shape, lambda h, i, j: capped[h, i, j] - slopes[h].astype(capped.dtype) * (i - j)
    )
    mixed = attend(biased, v, lambda i, j: j <= i)  # the scores are float32, even of bfloat16
    return mixed if mixed.dtype == v.dtype else topi.cast(mixed, v.dtype)


def linear_cross_entropy(x, w, labels):
    log_p = topi.nn.log_softmax(topi.matmul(x, w, transp_b=True))
    return te.compute(labels.shape, lambda i: -log_p[i, labels[i]], "loss")


def squared_distances(x, y):
    d = te.reduce_axis((0, x.shape[1]), "d")
    return te.compute(
        (x.shape[0], y.shape[0]), lambda i, j: te.sum((x[i, d] - y[j, d]) * (x[i, d] - y[j, d]), d)
    )


def soft_nearest(x, y, potential):
    scores = potential - squared_distances(x, y)
    top = topi.max(scores, 1, keepdims=True)
    return topi.log(topi.sum(topi.exp(scores - top), 1)) + topi.squeeze(top, 1)


def qkv(heads, n):
    return [(heads, n, 64)] * 3


def _classifier(n, d, v):
    return [(n, d), Uniform((v, d), -((3 / d) ** 0.5), (3 / d) ** 0.5), Ids((n,), v)]


# The sizes are for cpu, small, large and cuda.
MASKED = dict([
    workload("masked", causal_attention, qkv, (2, 4096), (3, 1057), (5, 8190), (64, 4096)),
    workload("masked", window_attention, qkv, (2, 8192), (1, 1664), (5, 32640), (64, 8192)),
    workload("masked", capped_alibi_attention, lambda h, n: [*qkv(h, n), Uniform((h,), 0, 0.02)],
             (2, 4096), (3, 1057), (5, 8190), (64, 4096)),
    workload("masked", linear_cross_entropy, _classifier,
             (2048, 128, 32000), (811, 100, 10301), (5200, 320, 50257), (16384, 1024, 128000)),
    workload("masked", soft_nearest, lambda n, d: [*[Uniform((n, d), -0.43, 0.43)] * 2, (n,)],
             (6000, 32), (2191, 24), (15500, 48), (50000, 64)),
])  # fmt: skip
