"""Operators of other kinds, at awkward sizes."""

from collections.abc import Callable

from tvm import te, topi
from workloads import Ids, Shapes, Workload


def chamfer(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    d, j = te.reduce_axis((0, x.shape[2]), "d"), te.reduce_axis((0, y.shape[1]), "j")
    squared = te.compute(
        (x.shape[0], x.shape[1], y.shape[1]),
        lambda b, i, j: te.sum((x[b, i, d] - y[b, j, d]) * (x[b, i, d] - y[b, j, d]), axis=d),
    )
    return te.compute(x.shape[:2], lambda b, i: te.min(squared[b, i, j], axis=j))


def additive_scores(q: te.Tensor, k: te.Tensor, v: te.Tensor) -> te.Tensor:
    d = te.reduce_axis((0, v.shape[0]), "d")
    return te.compute(
        (q.shape[0], q.shape[1], k.shape[1]),
        lambda b, i, j: te.sum(v[d] * te.tanh(q[b, i, d] + k[b, j, d]), axis=d),
    )


def rotary(x: te.Tensor, angle: te.Tensor) -> te.Tensor:
    half = angle.shape[1]
    cos, sin = topi.cos(angle), topi.sin(angle)
    return te.compute(
        x.shape,
        lambda b, h, t, d: te.if_then_else(
            d < half,
            x[b, h, t, d] * cos[t, d] - x[b, h, t, d + half] * sin[t, d],
            x[b, h, t, d] * cos[t, d - half] + x[b, h, t, d - half] * sin[t, d - half],
        ),
    )


def group_norm_silu(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
    normal = topi.nn.group_norm(x, gamma, beta, 7, channel_axis=1, axes=[2, 3], epsilon=1e-5)
    return normal * topi.sigmoid(normal)


def grid_sample(image: te.Tensor, grid: te.Tensor) -> te.Tensor:
    return topi.image.grid_sample(image, grid * 0.5, "bilinear", "NCHW", "zeros", True)


def neighbour_sum(x: te.Tensor, weights: te.Tensor, ids: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, ids.shape[1]), "k")
    return te.compute(
        (ids.shape[0], x.shape[1]), lambda n, f: te.sum(weights[n, k] * x[ids[n, k], f], axis=k)
    )


def causal_conv(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    padded = topi.nn.pad(x, (0, 0, 3 * (w.shape[2] - 1)), (0, 0, 0))
    c, r = te.reduce_axis((0, w.shape[1]), "c"), te.reduce_axis((0, w.shape[2]), "r")
    return te.compute(
        (x.shape[0], w.shape[0], x.shape[2]),
        lambda n, o, t: te.sum(padded[n, c, t + 3 * r] * w[o, c, r], axis=[c, r]),
    )


def bilinear_form(x: te.Tensor, y: te.Tensor, w: te.Tensor) -> te.Tensor:
    i, j = te.reduce_axis((0, x.shape[1]), "i"), te.reduce_axis((0, y.shape[1]), "j")
    return te.compute(
        (x.shape[0], w.shape[0]), lambda n, o: te.sum(x[n, i] * w[o, i, j] * y[n, j], axis=[i, j])
    )


_SHAPES: dict[Callable[..., te.Tensor], Shapes] = {
    chamfer: [(3, 1531, 3), (3, 2039, 3)],
    additive_scores: [(5, 101, 83), (5, 127, 83), (83,)],
    rotary: [(3, 14, 509, 78), (509, 39)],
    group_norm_silu: [(11, 91, 37, 53), (91,), (91,)],
    grid_sample: [(5, 19, 61, 83), (5, 2, 59, 79)],
    neighbour_sum: [(10007, 67), (10007, 13), Ids((10007, 13), 10007)],
    causal_conv: [(7, 37, 1021), (53, 37, 5)],
    bilinear_form: [(1009, 37), (1009, 43), (29, 37, 43)],
}
# The same, with enough work for a GPU.
_CUDA_SHAPES: dict[Callable[..., te.Tensor], Shapes] = {
    chamfer: [(24, 6131, 3), (24, 4099, 3)],
    additive_scores: [(60, 301, 83), (60, 257, 83), (83,)],
    rotary: [(24, 14, 2039, 78), (2039, 39)],
    group_norm_silu: [(88, 182, 74, 53), (182,), (182,)],
    grid_sample: [(40, 19, 183, 166), (40, 2, 177, 158)],
    neighbour_sum: [(300007, 67), (300007, 13), Ids((300007, 13), 300007)],
    causal_conv: [(56, 74, 4084), (106, 74, 5)],
    bilinear_form: [(20011, 74), (20011, 86), (58, 74, 86)],
}
UNSEEN = {
    f.__name__: Workload("unseen", f, shapes, cuda=_CUDA_SHAPES[f]) for f, shapes in _SHAPES.items()
}
