"""Programs for tensor cores, each written in TE and in PyTorch."""

import math
from typing import NamedTuple

import numpy as np
from tvm import te, tirx, topi

import adjoint
from adjoint.ir.expr import numpy_dtype
from benchmarks import masked, ragged
from benchmarks.masked import attend, dots


class Case(NamedTuple):
    forward: object
    reference: object  # of the `torch` module and float64 tensors
    arguments: list  # a shape for each float, and an array for each integer


def attention(t, scores, v, allowed=None):
    i, j = t.arange(scores.shape[-2])[:, None], t.arange(scores.shape[-1])
    return (scores if allowed is None else scores.where(allowed(i, j), -math.inf)).softmax(-1) @ v


def scaled(q, k):
    """As `dots`, whose factor is exact in 16 bits for the depths used here."""
    return q @ k.mT * q.shape[-1] ** -0.5


def masked_attention(allowed, shapes):
    return Case(
        lambda q, k, v: attend(dots(q, k), v, allowed),
        lambda t, q, k, v: attention(t, scaled(q, k), v, allowed),
        shapes,
    )


def mixed(weights, v):
    j = te.reduce_axis((0, v.shape[1]))
    shape = *weights.shape[:2], v.shape[2]
    return te.compute(shape, lambda h, i, d: te.sum(weights[h, i, j] * v[h, j, d], j))


def biased(bias):
    def forward(q, k, v, *more):
        scores = dots(q, k)
        scores = te.compute(scores.shape, lambda h, i, j: scores[h, i, j] + bias(h, i, j, *more))
        return attend(scores, v, lambda i, j: j <= i)

    return forward


def causal(t, scores, v):
    return attention(t, scores, v, lambda i, j: j <= i)


def grouped_queries(q, k, v):
    """In the layout that a projection gives: tokens, then heads."""
    d, j = te.reduce_axis((0, q.shape[2])), te.reduce_axis((0, k.shape[0]))
    shape = k.shape[1], 2, q.shape[0], k.shape[0]
    scores = te.compute(shape, lambda h, g, i, j: te.sum(q[i, 2 * h + g, d] * k[j, h, d], d))
    p = topi.nn.softmax(scores * tirx.const(0.25, q.dtype))
    return te.compute(
        (*shape[:3], v.shape[2]), lambda h, g, i, e: te.sum(p[h, g, i, j] * v[j, h, e], j)
    )


def grouped_reference(t, q, k, v):
    scores = t.einsum("ihgd,jhd->hgij", q.unflatten(1, (-1, 2)), k) / 4
    return t.einsum("hgij,jhe->hgie", scores.softmax(-1), v)


def retention(q, k, v):
    """No softmax: a decay with distance, under a mask that is written as the sum's own."""
    scores, j = dots(q, k), te.reduce_axis((0, k.shape[1]))

    def result(h, i, d):
        decay = te.exp((j - i).astype("float32") / 16).astype(q.dtype)
        return te.sum(scores[h, i, j] * decay * v[h, j, d], j, where=j <= i)

    return te.compute(v.shape, result)


def retention_reference(t, q, k, v):
    steps = t.arange(q.shape[1], dtype=q.dtype)
    return (scaled(q, k) * ((steps - steps[:, None]) / 16).exp()).tril() @ v


def documents(t, q, k, v, offsets):
    document = t.searchsorted(offsets, t.arange(q.shape[1]), right=True)
    return attention(t, scaled(q, k), v, lambda i, j: document[i] == document[j])


def capped_reference(t, q, k, v, slopes):
    steps = t.arange(q.shape[1])
    capped = masked.CAP * (scaled(q, k) / masked.CAP).tanh()
    return causal(t, capped - slopes[:, None, None] * (steps[:, None] - steps), v)


def qkv(heads, rows, depth=16, columns=None, width=None):
    columns = columns or rows
    return [(heads, rows, depth), (heads, columns, depth), (heads, columns, width or depth)]


_RNG, _N = np.random.default_rng(0), 72
_STEPS = np.arange(_N)

CHAINS = {
    "causal": masked_attention(lambda i, j: j <= i, qkv(2, 150)),
    "deep": masked_attention(lambda i, j: j <= i, qkv(1, 256, 64)),
    "window": masked_attention(lambda i, j: (j <= i) & (j > i - 40), qkv(1, 200)),
    "blocks": masked_attention(lambda i, j: i // 48 == j // 48, qkv(1, 160)),
    "cross": Case(
        lambda q, k, v: mixed(topi.nn.softmax(dots(q, k)), v),
        lambda t, q, k, v: attention(t, scaled(q, k), v),
        qkv(2, 67, 16, 131, 21),
    ),
    "sigmoid": Case(
        lambda q, k, v: mixed(topi.sigmoid(dots(q, k)), v),
        lambda t, q, k, v: scaled(q, k).sigmoid() @ v,
        qkv(1, 70, 16, 260, 24),
    ),
    "retention": Case(retention, retention_reference, qkv(2, 100)),
    "grouped": Case(grouped_queries, grouped_reference, [(_N, 4, 16), (80, 2, 16), (80, 2, 16)]),
    "capped": Case(masked.capped_alibi_attention, capped_reference, [*qkv(2, 100), (2,)]),
    "bias": Case(
        biased(lambda h, i, j, bias: bias[i, j]),
        lambda t, q, k, v, bias: causal(t, scaled(q, k) + bias, v),
        [*qkv(9, _N), (_N, _N)],
    ),
    "relative": Case(
        biased(lambda h, i, j, table: table[h, i - j + _N - 1]),
        lambda t, q, k, v, table: causal(
            t, scaled(q, k) + table[:, _STEPS[:, None] - _STEPS + _N - 1], v
        ),
        [*qkv(2, _N), (2, 2 * _N - 1)],
    ),
    "buckets": Case(
        biased(lambda h, i, j, table, bucket: table[h, bucket[i, j]]),
        lambda t, q, k, v, table, bucket: causal(t, scaled(q, k) + table[:, bucket], v),
        [*qkv(2, _N), (2, 9), _RNG.integers(0, 9, (_N, _N))],
    ),
    "packed": Case(
        ragged.packed_attention, documents, [*qkv(2, 200), np.array([0, 7, 7, 90, 200])]
    ),
    "classifier": Case(
        masked.linear_cross_entropy,
        lambda t, x, w, labels: t.nn.functional.cross_entropy(x @ w.T, labels, reduction="none"),
        [(90, 20), (301, 20), _RNG.integers(0, 301, 90)],
    ),
    "soft_nearest": Case(
        masked.soft_nearest,
        lambda t, x, y, potential: (potential - t.cdist(x, y) ** 2).logsumexp(1),
        [(100, 16), (140, 16), (140,)],
    ),
    "hidden_layer": Case(
        lambda x, a, b: topi.matmul(topi.tanh(topi.matmul(x, a)), b),
        lambda t, x, a, b: (x @ a).tanh() @ b,
        [(130, 16), (16, 96), (96, 24)],
    ),
}


def matching(a, b):
    log_p = topi.nn.log_softmax(topi.matmul(a, b, transp_b=True))
    return te.compute(a.shape[:1], lambda i: log_p[i, i])


MATCHING = Case(matching, lambda t, a, b: (a @ b.T).log_softmax(1).diagonal(), [(200, 8)] * 2)


def convolution(stride, shapes):
    return Case(
        lambda x, w: topi.nn.conv2d_nchw(x, w, stride, 1, 1),
        lambda t, x, w: t.nn.functional.conv2d(x, w, None, stride, 1),
        shapes,
    )


def gated(x, gate, w, bias):
    k = te.reduce_axis((0, x.shape[1]))
    y = te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * gate[k] * w[k, j], k))
    return topi.tanh(y + bias)


def activated(x, w):
    k = te.reduce_axis((0, x.shape[1]))
    shape = x.shape[0], w.shape[1]
    return te.compute(shape, lambda i, j: te.sum(x[i, k] * te.sigmoid(x[i, k]) * w[k, j], k))


def triangular(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(b.shape, lambda i, j: te.sum(a[i, k] * b[k, j], k, where=k <= i))


CONTRACTIONS = {
    "aligned": Case(topi.matmul, lambda t, a, b: a @ b, [(48, 136), (136, 72)]),
    "odd": Case(topi.matmul, lambda t, a, b: a @ b, [(45, 77), (77, 43)]),
    "small": Case(topi.matmul, lambda t, a, b: a @ b, [(19, 21), (21, 23)]),
    "batched": Case(topi.nn.batch_matmul, lambda t, a, b: a @ b.mT, [(2, 24, 40), (2, 17, 40)]),
    "convolution": convolution(1, [(2, 16, 5, 7), (24, 16, 3, 3)]),
    "few_channels": convolution(1, [(2, 3, 9, 9), (16, 3, 3, 3)]),
    "strided": convolution(2, [(2, 16, 8, 10), (16, 16, 3, 3)]),
    "gated": Case(
        gated, lambda t, x, g, w, b: (x * g @ w + b).tanh(), [(40, 24), (24,), (24, 32), (32,)]
    ),
    "activated": Case(activated, lambda t, x, w: x * x.sigmoid() @ w, [(40, 24), (24, 32)]),
    "triangular": Case(triangular, lambda t, a, b: a.tril() @ b, [(150, 150), (150, 48)]),
    "experts": Case(
        ragged.expert_matmul,
        lambda t, x, w, experts: t.einsum("nk,nko->no", x, w[experts]),
        [(100, 32), (3, 32, 40), _RNG.integers(0, 3, 100)],
    ),
}


def step_of(case, dtype):
    """(inputs, outputs, arrays) of a training step, with a random head."""
    rng = np.random.default_rng(1)

    def drawn(spec):
        is_given = isinstance(spec, np.ndarray)
        return spec if is_given else (rng.standard_normal(spec) / 2).astype(numpy_dtype(dtype))

    arrays = list(map(drawn, case.arguments))
    inputs = [te.placeholder(array.shape, str(array.dtype)) for array in arrays]
    output = case.forward(*inputs)
    head = te.placeholder(output.shape, output.dtype)
    floats = [tensor for tensor in inputs if tensor.dtype == dtype]
    outputs = [output, *adjoint.differentiate(output, floats, head)]
    return [*inputs, head], outputs, [*arrays, drawn(tuple(map(int, head.shape)))]


def expected(case, arrays):
    import torch  # not at the top, as compute-sanitizer runs these cases without it

    *inputs, head = (torch.from_numpy(a if a.dtype.kind == "i" else a.astype("f8")) for a in arrays)
    floats = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    output = case.reference(torch, *inputs)
    return [x.detach().numpy() for x in (output, *torch.autograd.grad(output, floats, head))]


def errors(results, answers):
    """Of each result, as a share of its answer's length."""
    pairs = zip(results, answers, strict=True)
    return [
        np.linalg.norm(ours.astype("f8") - right) / np.linalg.norm(right) for ours, right in pairs
    ]
