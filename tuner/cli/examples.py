"""The operators that the command line knows by name."""

from collections.abc import Callable

from tvm import te, topi


def l1_distance(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute(
        (a.shape[0], b.shape[0]),
        lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), axis=k),
        name="dist",
    )


def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute(
        (a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c"
    )


def conv3x3(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return topi.nn.conv2d_nchw(x, w, stride=1, padding=1, dilation=1)


def layer_norm(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
    rows, width = x.shape
    k, share = te.reduce_axis((0, width), "k"), 1 / width.astype(x.dtype)
    mean = te.compute((rows,), lambda i: te.sum(x[i, k] * share, axis=k), name="mean")
    centred = te.compute(x.shape, lambda i, j: x[i, j] - mean[i], name="centred")
    variance = te.compute(
        (rows,), lambda i: te.sum(centred[i, k] * centred[i, k] * share, axis=k), name="variance"
    )
    return te.compute(
        x.shape,
        lambda i, j: centred[i, j] * te.rsqrt(variance[i] + 1e-5) * gamma[j] + beta[j],
        name="y",
    )


EXAMPLES: dict[str, tuple[Callable[..., te.Tensor], list[str], list[str]]] = {
    # The function, the shapes to time it at, and shapes small enough for finite differences.
    "l1_distance": (l1_distance, ["512x128", "512x128"], ["5x7", "6x7"]),
    "matmul": (matmul, ["1024x1024", "1024x1024"], ["5x7", "7x6"]),
    "conv3x3": (conv3x3, ["8x64x56x56", "64x64x3x3"], ["2x3x6x5", "4x3x3x3"]),
    "layer_norm": (layer_norm, ["4096x1024", "1024", "1024"], ["5x7", "7", "7"]),
}
