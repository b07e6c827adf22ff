"""Masked, ragged and top-k formulas as users write them, each with a dense PyTorch twin."""

import math

import numpy as np
import torch
from scan_programs import Case
from tvm import te, tirx, topi

from benchmarks import masked, ragged

MASKS = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i) & (j > i - 9),
    "both_sides": lambda i, j: (te.abs if isinstance(i, tirx.Var) else abs)(i - j) <= 5,
    "blocks": lambda i, j: i // 8 == j // 8,
    "causal_blocks": lambda i, j: (j // 12 <= i // 12) & (j > i - 20),
    "neighbourhood": lambda i, j: (
        (i // 12 - j // 12 <= 1)
        & (j // 12 - i // 12 <= 1)
        & (i % 12 - j % 12 <= 2)
        & (j % 12 - i % 12 <= 2)
    ),
    "strided": lambda i, j: (j <= i) & ((i - j) % 4 == 0),
    "window_and_sinks": lambda i, j: (j <= i) & ((j > i - 7) | (j < 2)),
}


def filled(scores, allowed, fill=-math.inf, choose=te.if_then_else):
    low = tirx.const(fill, scores.dtype)
    return te.compute(scores.shape, lambda h, i, j: choose(allowed(i, j), scores[h, i, j], low))


def mixed(weights, v):
    j = te.reduce_axis((0, v.shape[1]))
    return te.compute(v.shape, lambda h, i, d: te.sum(weights[h, i, j] * v[h, j, d], j))


def with_where(scores, v, allowed):
    j, k, m = (te.reduce_axis((0, v.shape[1])) for _ in range(3))
    top = te.compute(v.shape[:2], lambda h, i: te.max(scores[h, i, j], j, where=allowed(i, j)))
    e = te.compute(scores.shape, lambda h, i, j: te.exp(scores[h, i, j] - top[h, i]))
    total = te.compute(top.shape, lambda h, i: te.sum(e[h, i, k], k, where=allowed(i, k)))
    return te.compute(
        v.shape,
        lambda h, i, d: te.sum(e[h, i, m] / total[h, i] * v[h, m, d], m, where=allowed(i, m)),
    )


def with_bias(scores, v, allowed):
    zero, low = (tirx.const(x, v.dtype) for x in (0, -math.inf))
    bias = te.compute(scores.shape[1:], lambda i, j: te.if_then_else(allowed(i, j), zero, low))
    return mixed(topi.nn.softmax(scores + bias), v)


def with_trilu(scores, v, _):
    ones = topi.trilu(topi.full(scores.shape[1:], v.dtype, 1), tirx.const(0, "int32"), False)
    return mixed(topi.nn.softmax(filled(scores, lambda i, j: ones[i, j] > 0)), v)


FORMS = {
    "if_then_else": masked.attend,
    "select": lambda s, v, ok: mixed(topi.nn.softmax(filled(s, ok, choose=tirx.Select)), v),
    "large_fill": lambda s, v, ok: mixed(topi.nn.softmax(filled(s, ok, -1e9)), v),
    "where": with_where,
    "bias": with_bias,
    "trilu": with_trilu,
}


def plain_attention(q, k, v, allowed):
    j = torch.arange(q.shape[1])
    scores = q @ k.mT * q.shape[2] ** -0.5
    return scores.masked_fill(~allowed(j[:, None], j), -math.inf).softmax(2) @ v


def attention(mask="causal", form="if_then_else", n=48, heads=2):
    return Case(
        lambda q, k, v: FORMS[form](masked.dots(q, k), v, MASKS[mask]),
        lambda q, k, v: plain_attention(q, k, v, MASKS[mask]),
        [(heads, n, 16)] * 3,
    )


def documents(ids):
    return Case(
        lambda q, k, v, doc: masked.attend(masked.dots(q, k), v, lambda i, j: doc[i] == doc[j]),
        lambda q, k, v, doc: plain_attention(q, k, v, lambda i, j: doc[i] == doc[j]),
        [*[(1, len(ids), 16)] * 3, np.asarray(ids)],
    )


def lengths(sizes, n=40):
    def formula(q, k, v, size):
        scores, low = masked.dots(q, k), tirx.const(-math.inf, q.dtype)
        kept = te.compute(
            scores.shape, lambda b, i, j: te.if_then_else(j < size[b], scores[b, i, j], low)
        )
        return mixed(topi.nn.softmax(kept), v)

    return Case(
        formula,
        lambda q, k, v, size: plain_attention(q, k, v, lambda i, j: j < size[:, None, None]),
        [*[(len(sizes), n, 16)] * 3, np.asarray(sizes)],
    )


def over_ranges(term, reducer, starts, stops, columns):
    def element(i, d):
        k = te.reduce_axis((starts[i], stops[i]))
        return reducer(term(i, k, d), k)

    return te.compute((starts.shape[0], columns), element)


def inside(starts, stops, length):
    k = torch.arange(length)
    return ((starts[:, None] <= k) & (k < stops[:, None]))[..., None]


def segments(kind, starts, stops, length, columns=5):
    """Ranges that may be empty, overlap or be very uneven."""

    def formula(x, starts, stops):
        def reduced(reducer, term):
            return over_ranges(term, reducer, starts, stops, columns)

        if kind == "sum":
            return reduced(te.sum, lambda i, k, d: te.sin(x[k, d]))
        top = reduced(te.max, lambda i, k, d: x[k, d] * x[k, d])
        if kind == "max":
            return topi.maximum(top, tirx.const(-1, x.dtype))
        return reduced(te.sum, lambda i, k, d: te.exp(x[k, d] * x[k, d] - top[i, d]) * x[k, d])

    def twin(x, starts, stops):
        mask = inside(starts, stops, length)
        top = torch.where(mask, x * x, -1).amax(1)
        terms = x.sin() if kind == "sum" else (x * x - top[:, None]).exp() * x
        return top if kind == "max" else (terms * mask).sum(1)

    return Case(formula, twin, [(length, columns), np.asarray(starts), np.asarray(stops)])


def offsets_of(count, total, seed=0):
    inner = np.random.default_rng(seed).random(count - 1) ** 3 * total
    return np.sort(np.array([0, *inner, total], "int64"))


def ids(count, bound, seed=0):
    return np.random.default_rng(seed).integers(0, bound, count)


def csr(rows=23, edges=150, columns=11):
    def twin(h, weights, columns, offsets):
        mask = inside(offsets[:-1], offsets[1:], edges)
        return (mask * (weights[:, None] * h[columns])).sum(1)

    shapes = [(rows, columns), (edges,), ids(edges, rows), offsets_of(rows, edges)]
    return Case(ragged.csr_aggregate, twin, shapes)


def scattered(reducer, plain, identity, rows=13, edges=90):
    def formula(x, ids):
        k = te.reduce_axis((0, edges))
        return te.compute((rows, 3), lambda n, d: reducer(x[k, d], k, where=ids[k] == n))

    def twin(x, ids):
        return plain(torch.where((ids == torch.arange(rows)[:, None])[..., None], x, identity), 1)

    return Case(
        formula, twin, [(edges, 3), np.concatenate([np.arange(rows), ids(edges - rows, rows)])]
    )


def graph_attention(rows=17, edges=120):
    def twin(h, left, right, columns, rows):
        z = torch.nn.functional.leaky_relu(left[columns] + right[rows], 0.2)
        own = rows == torch.arange(len(h))[:, None]
        return torch.where(own, z, -math.inf).softmax(1) @ h[columns]

    targets = np.concatenate([np.arange(rows), ids(edges - rows, rows, 1)])
    return Case(
        ragged.graph_attention, twin, [(rows, 9), (rows,), (rows,), ids(edges, rows), targets]
    )


def experts(rows=150, count=3, width=33):
    shapes = [(rows, width), (count, width, 35), ids(rows, count) // 2 * 2]  # one has no rows
    return Case(ragged.expert_matmul, lambda x, w, e: (x[:, None] @ w[e])[:, 0], shapes)


def two_experts(rows=70):
    def formula(x, w, gates, picks):
        s, k = te.reduce_axis((0, 2)), te.reduce_axis((0, 32))
        return te.compute(
            (rows, 40), lambda n, o: te.sum(gates[n, s] * x[n, k] * w[picks[n, s], k, o], [s, k])
        )

    def twin(x, w, gates, picks):
        return torch.einsum("ns,nk,nsko->no", gates, x, w[picks])

    return Case(
        formula, twin, [(rows, 32), (4, 32, 40), (rows, 2), ids(2 * rows, 4).reshape(rows, 2)]
    )


def nearest(rows=21, points=130, width=3):
    def twin(x, y):
        return (x[:, None] - y).square().sum(2).topk(8, largest=False).values

    return Case(ragged.nearest_eight, twin, [(rows, width), (points, width)])


def top_k(k, axis, shape):
    return Case(
        lambda x: topi.topk(topi.sin(x), k, axis)[0],
        lambda x: x.sin().topk(k, axis).values,
        [shape],
    )


_STARTS, _STOPS = [0, 5, 5, 40, 90, 3, 99], [5, 5, 80, 60, 10, 100, 100]

ON_EVERY_TARGET = {
    "window": attention("window"),
    "lengths": lengths([40, 1, 17]),
    **{
        f"segment_{kind}": segments(kind, _STARTS * 2, _STOPS * 2, 100)
        for kind in ("sum", "max", "exp")
    },
    "csr": csr(),
    "scatter_max": scattered(te.max, torch.amax, -math.inf),
    "scatter_min": scattered(te.min, torch.amin, math.inf),
    "scatter_product": scattered(
        te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t)), torch.prod, 1
    ),
    "graph_attention": graph_attention(),
    "experts": experts(),
    "two_experts": two_experts(),
    "nearest": nearest(),
    "nearest_in_many_dimensions": nearest(width=9),
    "top_3_of_columns": top_k(3, 0, (40, 11)),
    "top_1": top_k(1, 1, (5, 70)),
}
ON_A_CPU = {
    **{
        mask: attention(mask, n=72 if mask == "neighbourhood" else 45, heads=1)
        for mask in MASKS
        if mask != "window"
    },
    **{form: attention(form=form, n=29, heads=1) for form in FORMS if form != "if_then_else"},
    "documents": documents(np.sort(ids(150, 6))),
    "top_40": top_k(40, 1, (3, 50)),
    "sort": Case(lambda x: topi.sort(x, 0) * x, lambda x: x.sort(0).values * x, [(9, 4)]),
}
