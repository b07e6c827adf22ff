"""The benchmark workloads, each as the plain tensor expression that a user would write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx, topi

import tuner
from tuner.cli.examples import conv3x3, l1_distance, layer_norm, matmul

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Ids:
    """An int64 input with values in [least, bound)."""

    shape: Shape
    bound: int
    least: int = 0


@dataclass(frozen=True)
class Rows(Ids):
    """Sorted. Every row below `bound` has an entry, and a few rows have many."""


@dataclass(frozen=True)
class Offsets(Ids):
    """Where each of such rows starts among `bound` entries, and where the last one ends."""


@dataclass(frozen=True)
class Uniform:
    """A float input that is not standard normal."""

    shape: Shape
    low: float
    high: float


Shapes = Sequence[Shape | Ids | Uniform]


@dataclass(frozen=True)
class Workload:
    """`small` and `large` take about a tenth of and ten times the work of `cpu`."""

    group: str
    forward: Callable[..., te.Tensor]
    cpu: Shapes
    small: Shapes = ()
    large: Shapes = ()
    cuda: Shapes = ()

    def applied(self, shapes: Shapes, dtype: str = "float32") -> tuple[list[te.Tensor], te.Tensor]:
        inputs = [
            te.placeholder(spec.shape, "int64", f"x{n}")
            if isinstance(spec, Ids)
            else te.placeholder(getattr(spec, "shape", spec), dtype, f"x{n}")
            for n, spec in enumerate(shapes)
        ]
        return inputs, self.forward(*inputs)

    def step(self, shapes: Shapes | None = None) -> tuple[list[te.Tensor], list[te.Tensor]]:
        """A training step: (inputs and head, output and the gradient of each float input)."""
        return tuner.training_step(*self.applied(shapes or self.cpu))


def gauss_matvec(x: te.Tensor, y: te.Tensor, b: te.Tensor) -> te.Tensor:
    d, j = te.reduce_axis((0, x.shape[1]), "d"), te.reduce_axis((0, y.shape[0]), "j")
    squared = te.compute(
        (x.shape[0], y.shape[0]),
        lambda i, j: te.sum((x[i, d] - y[j, d]) * (x[i, d] - y[j, d]), axis=d),
    )
    return te.compute((x.shape[0],), lambda i: te.sum(te.exp(-squared[i, j]) * b[j], axis=j))


def maxplus_matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[2]), "k")
    shape = (a.shape[0], a.shape[1], b.shape[2])
    return te.compute(shape, lambda n, i, j: te.max(a[n, i, k] + b[n, k, j], axis=k))


def log_matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    top, k = maxplus_matmul(a, b), te.reduce_axis((0, a.shape[2]), "k")
    total = te.compute(
        top.shape, lambda n, i, j: te.sum(te.exp(a[n, i, k] + b[n, k, j] - top[n, i, j]), axis=k)
    )
    return te.compute(top.shape, lambda n, i, j: te.log(total[n, i, j]) + top[n, i, j])


def capsule_conv(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    r, s, c, k = (te.reduce_axis((0, n)) for n in (3, 3, x.shape[3], x.shape[5]))
    side = (x.shape[1] - 3) // 2 + 1
    return te.compute(
        (x.shape[0], side, side, w.shape[3], x.shape[4], w.shape[5]),
        lambda n, h, v, o, i, j: te.sum(
            x[n, 2 * h + r, 2 * v + s, c, i, k] * w[r, s, c, o, k, j], axis=[r, s, c, k]
        ),
    )


def cost_volume(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    padded, c = topi.nn.pad(b, (0, 0, 3, 3)), te.reduce_axis((0, a.shape[1]), "c")
    return te.compute(
        (a.shape[0], 49, a.shape[2], a.shape[3]),
        lambda n, d, y, x: te.sum(a[n, c, y, x] * padded[n, c, y + d // 7, x + d % 7], axis=c),
    )


def dynamic_filter(x: te.Tensor, k: te.Tensor) -> te.Tensor:
    padded = topi.nn.pad(x, (0, 0, 2, 2))
    r, s = te.reduce_axis((0, 5), "r"), te.reduce_axis((0, 5), "s")
    return te.compute(
        x.shape,
        lambda n, c, h, w: te.sum(padded[n, c, h + r, w + s] * k[n, 5 * r + s, h, w], axis=[r, s]),
    )


def band_scores(q: te.Tensor, k: te.Tensor) -> te.Tensor:
    padded, d = topi.nn.pad(k, (0, 32, 0)), te.reduce_axis((0, q.shape[2]), "d")
    return te.compute(
        (q.shape[0], q.shape[1], 65),
        lambda b, i, w: te.sum(q[b, i, d] * padded[b, i + w, d], axis=d),
    )


def batch_norm_relu(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
    count = float(int(x.shape[0] * x.shape[2] * x.shape[3]))
    centred = x - topi.sum(x, (0, 2, 3), keepdims=True) / count
    variance = topi.sum(centred * centred, (0, 2, 3)) / count
    return te.compute(
        x.shape,
        lambda n, c, h, w: te.max(
            centred[n, c, h, w] * te.rsqrt(variance[c] + 1e-5) * gamma[c] + beta[c], 0.0
        ),
    )


def cross_entropy(x: te.Tensor, labels: te.Tensor) -> te.Tensor:
    log_p = topi.nn.log_softmax(x)
    return te.compute(labels.shape, lambda i: -log_p[i, labels[i]])


def swiglu(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda i, j: a[i, j] * te.sigmoid(a[i, j]) * b[i, j])


def depthwise_conv(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return topi.nn.depthwise_conv2d_nchw(x, w, 1, 3, 1)


def max_pool(x: te.Tensor) -> te.Tensor:
    return topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")


def embedding(table: te.Tensor, ids: te.Tensor) -> te.Tensor:
    return topi.take(table, ids, axis=0)


def conv_stride2(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return topi.nn.conv2d_nchw(x, w, stride=2, padding=1, dilation=1)


def attention(q: te.Tensor, k: te.Tensor, v: te.Tensor) -> te.Tensor:
    d, t = te.reduce_axis((0, q.shape[3]), "d"), te.reduce_axis((0, k.shape[2]), "t")
    scores = te.compute(
        (*q.shape[:3], k.shape[2]),
        lambda b, h, i, j: te.sum(q[b, h, i, d] * k[b, h, j, d], axis=d),
    )
    weights = topi.nn.softmax(scores * tirx.const(int(q.shape[3]) ** -0.5, "float32"))
    return te.compute(
        q.shape, lambda b, h, i, e: te.sum(weights[b, h, i, t] * v[b, h, t, e], axis=t)
    )


def workload(
    group: str,
    forward: Callable[..., te.Tensor],
    shapes: Callable[..., Shapes],
    *sizes: tuple[int, ...],
) -> tuple[str, Workload]:
    return forward.__name__, Workload(group, forward, *(shapes(*size) for size in sizes))


# Each row: the shapes as a function of some sizes, then the sizes for cpu, small, large and cuda.
WORKLOADS = dict([
    workload("custom", l1_distance, lambda n: [(n, 128)] * 2, (512,), (162,), (1620,), (4096,)),
    workload("custom", gauss_matvec, lambda n: [(n, 3), (n, 3), (n,)],
             (4096,), (1295,), (12953,), (32768,)),
    workload("custom", log_matmul, lambda b, n: [(b, n, n)] * 2,
             (8, 128), (8, 59), (8, 276), (64, 256)),
    workload("custom", maxplus_matmul, lambda b, n: [(b, n, n)] * 2,
             (8, 128), (8, 59), (8, 276), (64, 256)),
    workload("custom", capsule_conv, lambda b, n, c: [(b, n, n, c, 4, 4), (3, 3, c, c, 4, 4)],
             (4, 15, 32), (3, 11, 16), (40, 15, 32), (128, 15, 32)),
    workload("custom", cost_volume, lambda *shape: [shape] * 2,
             (2, 64, 48, 64), (1, 32, 30, 41), (8, 96, 61, 84), (16, 128, 96, 128)),
    workload("custom", dynamic_filter, lambda b, c, n: [(b, c, n, n), (b, 25, n, n)],
             (4, 32, 64), (2, 16, 41), (10, 48, 104), (32, 64, 128)),
    workload("custom", band_scores, lambda b, n: [(b, n, 64)] * 2,
             (8, 1024), (2, 448), (20, 4096), (96, 4096)),
    workload("fused", layer_norm, lambda m, n: [(m, n), (n,), (n,)],
             (4096, 1024), (546, 768), (16384, 2560), (32768, 4096)),
    workload("fused", batch_norm_relu, lambda b, c, n: [(b, c, n, n), (c,), (c,)],
             (16, 64, 56), (8, 51, 28), (64, 160, 56), (128, 256, 56)),
    workload("fused", cross_entropy, lambda m, n: [(m, n), Ids((m,), n)],
             (512, 8192), (419, 1000), (1311, 32000), (8192, 32000)),
    workload("fused", swiglu, lambda *shape: [shape] * 2,
             (1024, 4096), (305, 1376), (3810, 11008), (8192, 14336)),
    workload("fused", depthwise_conv, lambda b, c, n: [(b, c, n, n), (c, 1, 7, 7)],
             (8, 96, 56), (3, 96, 28), (40, 192, 56), (128, 96, 56)),
    workload("fused", max_pool, lambda b, c, n: [(b, c, n, n)],
             (8, 64, 112), (3, 64, 57), (80, 64, 112), (128, 64, 112)),
    workload("fused", embedding, lambda v, d, n: [(v, d), Ids((n,), v)],
             (32000, 128, 16384), (5000, 80, 2621), (53333, 768, 27307), (50257, 768, 131072)),
    workload("vendor", matmul, lambda n: [(n, n)] * 2, (1024,), (475,), (2206,), (4096,)),
    workload("vendor", conv3x3, lambda b, c, n: [(b, c, n, n), (c, c, 3, 3)],
             (8, 64, 56), (3, 64, 28), (20, 128, 56), (128, 64, 56)),
    workload("vendor", conv_stride2, lambda b, c, n: [(b, c, n, n), (2 * c, c, 3, 3)],
             (8, 128, 28), (3, 64, 29), (20, 128, 56), (128, 128, 28)),
    workload("vendor", attention, lambda b, h, n: [(b, h, n, 64)] * 3,
             (2, 8, 512), (1, 8, 229), (5, 8, 1024), (16, 16, 1024)),
])  # fmt: skip
