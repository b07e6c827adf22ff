"""Ragged and sparse operators, each as a user would write it."""

from masked import attend, dots, qkv, squared_distances
from tvm import te, topi
from workloads import Ids, Offsets, Rows, Uniform, workload


def csr_aggregate(h, weights, columns, offsets):
    def row(i, d):
        k = te.reduce_axis((offsets[i], offsets[i + 1]), "k")
        return te.sum(weights[k] * h[columns[k], d], k)

    return te.compute(h.shape, row, "aggregate")


def graph_attention(h, left, right, columns, rows):
    e = te.reduce_axis((0, rows.shape[0]), "e")
    raw = te.compute(rows.shape, lambda k: left[columns[k]] + right[rows[k]], "raw")
    z = topi.nn.leaky_relu(raw, 0.2)
    top = te.compute(left.shape, lambda n: te.max(z[e], e, where=rows[e] == n), "top")
    p = te.compute(rows.shape, lambda k: te.exp(z[k] - top[rows[k]]), "p")
    total = te.compute(left.shape, lambda n: te.sum(p[e], e, where=rows[e] == n), "total")
    share = te.compute(rows.shape, lambda k: p[k] / total[rows[k]], "share")
    return te.compute(
        h.shape, lambda n, d: te.sum(share[e] * h[columns[e], d], e, where=rows[e] == n), "mixed"
    )


def segment_max(x, offsets):
    def row(i, d):
        k = te.reduce_axis((offsets[i], offsets[i + 1]), "k")
        return te.max(x[k, d], k)

    return te.compute((offsets.shape[0] - 1, x.shape[1]), row, "largest")


def expert_matmul(x, w, experts):
    k = te.reduce_axis((0, x.shape[1]), "k")
    shape = x.shape[0], w.shape[2]
    return te.compute(shape, lambda n, o: te.sum(x[n, k] * w[experts[n], k, o], k), "routed")


def packed_attention(q, k, v, offsets):
    s = te.reduce_axis((0, offsets.shape[0]), "s")
    document = te.compute((q.shape[1],), lambda i: te.sum((offsets[s] <= i).astype("int32"), s))
    return attend(dots(q, k), v, lambda i, j: document[i] == document[j])


def nearest_eight(x, y):
    return topi.topk(squared_distances(x, y), 8, ret_type="values", is_ascend=True)


def _experts(n, d, e):
    return [(n, d), Uniform((e, d, d), -((3 / d) ** 0.5), (3 / d) ** 0.5), Rows((n,), e)]


_GRAPHS = (20000, 200000), (2311, 19003), (170_001, 2_100_000), (10**6, 2 * 10**7)

# The sizes are for cpu, small, large and cuda.
RAGGED = dict([
    workload("ragged", csr_aggregate,
             lambda n, e: [(n, 64), (e,), Ids((e,), n), Offsets((n + 1,), e)], *_GRAPHS),
    workload("ragged", graph_attention,
             lambda n, e: [(n, 64), (n,), (n,), Ids((e,), n), Rows((e,), n)], *_GRAPHS),
    workload("ragged", segment_max, lambda n, e: [(e, 32), Offsets((n + 1,), e)], *_GRAPHS),
    workload("ragged", expert_matmul, _experts,
             (4096, 512, 8), (1203, 300, 5), (18001, 768, 20), (32768, 1024, 64)),
    workload("ragged", packed_attention, lambda h, n, s: [*qkv(h, n), Offsets((s + 1,), n)],
             (4, 8192, 64), (3, 2203, 23), (6, 27001, 150), (16, 65536, 256)),
    workload("ragged", nearest_eight, lambda n: [(n, 3)] * 2, (8000,), (2531,), (25301,), (60000,)),
])  # fmt: skip
