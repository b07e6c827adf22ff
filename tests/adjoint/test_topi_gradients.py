"""topi's operators, with no rules of their own, against float64 PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gradient_tools import assert_matches_torch, compiled, gradients, interpreted, like, normal
from tvm import te, topi

import adjoint

nn = topi.nn
A, B, ROW, IMAGE = normal(3, 4), normal(3, 4, seed=1), normal(4), normal(2, 4, 7, 6)
POSITIVE, CUBE = np.abs(A) + 0.5, normal(2, 3, 4)
LABELS = np.array([2, 0, 2])


def case(name, ours, theirs, *arrays, tolerance=1e-9):
    return pytest.param(ours, theirs, arrays, tolerance, id=name)


def same(name, theirs, *arrays):
    return case(name, getattr(topi, name), theirs, *arrays)


def masking(name, theirs):
    compare = getattr(topi, name)
    return case(
        name, lambda a, b: a * compare(a, b).astype("float64"), lambda a, b: a * theirs(a, b), A, B
    )


def variance(x):
    centred = x - topi.sum(x, 1, keepdims=True) / 4
    return topi.sum(centred * centred, 1) / 4


def pool(kind, kernel, stride, padding, **options):
    return lambda x: nn.pool2d(
        x, (kernel,) * 2, (stride,) * 2, (1, 1), (padding,) * 4, kind, **options
    )


def nll_loss(reduction):
    return case(
        f"nll_loss_{reduction}",
        lambda x, t: nn.nll_loss(x, t, topi.full((4,), "float64", 1.0), reduction, 0),
        lambda x, t: F.nll_loss(x, t, reduction=reduction, ignore_index=0),
        A,
        LABELS,
    )


# The counterparts of the 52 operators that Relax can differentiate.
RELAX = [
    same("add", torch.add, A, ROW),
    same("subtract", torch.sub, A, ROW),
    same("multiply", torch.mul, A, ROW),
    same("divide", torch.div, ROW, POSITIVE),
    same("power", torch.pow, POSITIVE, ROW),
    same("maximum", torch.maximum, A, ROW),
    same("minimum", torch.minimum, A, ROW),
    masking("equal", torch.eq),
    masking("greater", torch.gt),
    masking("greater_equal", torch.ge),
    masking("less", torch.lt),
    masking("less_equal", torch.le),
    masking("not_equal", torch.ne),
    case("zeros_like", lambda x: x + topi.full_like(x, 0), lambda x: x + 0, A),
    case("ones_like", lambda x: x + topi.full_like(x, 1), lambda x: x + 1, A),
    case("full_like", lambda x: x * topi.full_like(x, 3), lambda x: x * 3, A),
    case("zeros", lambda x: x + topi.full((4,), "float64", 0.0), lambda x: x + 0, A),
    case("ones", lambda x: x + topi.full((4,), "float64", 1.0), lambda x: x + 1, A),
    case(
        "full", lambda v: te.compute((2, 3), lambda i, j: v()), lambda v: v.expand(2, 3), normal()
    ),
    case("triu", lambda x: topi.trilu(x, te.const(1), True), lambda x: x.triu(1), A),
    *(same(name, getattr(torch, name), A) for name in ("abs", "cos", "exp", "negative", "sigmoid")),
    *(same(name, getattr(torch, name), POSITIVE) for name in ("log", "sin", "sqrt", "tanh")),
    case("sum", lambda x: topi.sum(x, (0, 2)), lambda x: x.sum((0, 2)), CUBE),
    case("mean", lambda x: topi.sum(x, 1, keepdims=True) / 4, lambda x: x.mean(1, True), A),
    case("variance", variance, lambda x: x.var(1, correction=0), A),
    case(
        "permute_dims", lambda x: topi.transpose(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1), CUBE
    ),
    case(
        "concat",
        lambda a, b: topi.concatenate([a, b, a], 1),
        lambda a, b: torch.cat([a, b, a], 1),
        A,
        B,
    ),
    case("split", lambda x: topi.split(x, [1, 3], 1), lambda x: x.split([1, 2, 1], 1), A),
    case("expand_dims", lambda x: topi.expand_dims(x, 1), lambda x: x[:, None], A),
    case("reshape", lambda x: topi.reshape(x, (4, 6)), lambda x: x.reshape(4, 6), CUBE),
    case("cumsum", lambda x: topi.cumsum(x, 1), lambda x: x.cumsum(1), CUBE),
    case(
        "broadcast_to",
        lambda x: topi.broadcast_to(x, (2, 3, 5)),
        lambda x: x.expand(2, 3, 5),
        normal(3, 1),
    ),
    case("take", lambda x, i: topi.take(x, i, 1), lambda x, i: x[:, i], A, LABELS),
    case(
        "where",
        lambda a, b: topi.where(topi.greater(a, 0), a, b),
        lambda a, b: a.where(a > 0, b),
        A,
        B,
    ),
    same("matmul", torch.matmul, A, normal(4, 2)),
    case(
        "astype",
        lambda x: x.astype("float32").astype("float64"),
        lambda x: x.float().double(),
        A,
        tolerance=1e-6,
    ),
    case("relu", nn.relu, F.relu, A),
    case("silu", lambda x: x * topi.sigmoid(x), F.silu, A),
    case("softmax", lambda x: nn.softmax(x, 1), lambda x: x.softmax(1), CUBE),
    case("log_softmax", nn.log_softmax, lambda x: x.log_softmax(1), A),
    case(
        "cross_entropy_with_logits",
        lambda x, p: topi.sum(x * p) / -3,
        lambda x, p: (x * p).sum() / -3,
        A,
        B,
    ),
    nll_loss("mean"),
    case(
        "conv2d",
        lambda x, w: nn.conv2d(x, w, 1, 1, 1),
        lambda x, w: F.conv2d(x, w, padding=1),
        IMAGE,
        normal(3, 4, 3, 3),
    ),
    case("max_pool2d", pool("max", 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
    case("avg_pool2d", pool("avg", 3, 2, 1), lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGE),
]


def resize(method, mode, size):
    coordinates = {"nearest": "asymmetric"}.get(mode, "half_pixel")
    return case(
        f"resize_{mode}_{size[0]}",
        lambda x: topi.image.resize2d(
            x, [0.0] * 4, size, "NCHW", method, coordinates, bicubic_alpha=-0.75
        ),
        lambda x: F.interpolate(x, size, mode=mode),
        normal(1, 2, 16, 12),
        tolerance=1e-5,  # topi computes the weights in float32
    )


def padding(name, mode):
    operator = getattr(nn, name)
    return case(
        name,
        lambda x: operator(x, (0, 0, 2, 1), (0, 0, 1, 3)),
        lambda x: F.pad(x, (1, 3, 2, 1), mode),
        IMAGE,
    )


OTHERS = [
    case(
        "conv1d",
        lambda x, w: nn.conv1d(x, w, 2, 1),
        lambda x, w: F.conv1d(x, w, None, 2, 1),
        normal(2, 3, 9),
        normal(2, 3, 4),
    ),
    case(
        "conv3d",
        lambda x, w: nn.conv3d_ncdhw(x, w, 2, 1, 1, 1),
        lambda x, w: F.conv3d(x, w, None, 2, 1),
        normal(1, 2, 4, 5, 4),
        normal(2, 2, 3, 3, 2),
    ),
    case(
        "conv2d_nhwc",
        lambda x, w: nn.conv2d_nhwc(x, w, 2, 1, 1, "float64"),
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, 2, 1).permute(
            0, 2, 3, 1
        ),
        normal(2, 5, 6, 3),
        normal(3, 3, 3, 2),
    ),
    case(
        "depthwise",
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 2, 1, 1),
        lambda x, w: F.conv2d(x, w.reshape(8, 1, 3, 3), None, 2, 1, groups=4),
        IMAGE,
        normal(4, 2, 3, 3),
    ),
    case(
        "conv2d_transpose",
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float64", (1, 0)),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (1, 0)),
        IMAGE,
        normal(4, 2, 3, 3),
    ),
    case("dense", nn.dense, F.linear, A, normal(5, 4), normal(5)),
    case("batch_matmul", nn.batch_matmul, lambda a, b: a @ b.mT, CUBE, normal(2, 5, 4)),
    case(
        "einsum",
        lambda a, b: topi.einsum("iij,jk->ik", a, b),
        lambda a, b: torch.einsum("iij,jk->ik", a, b),
        normal(3, 3, 4),
        normal(4, 2),
    ),
    case("tensordot", lambda a, b: topi.tensordot(a, b, 2), torch.tensordot, CUBE, normal(3, 4, 2)),
    case(
        "avg_pool_without_padding",
        pool("avg", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        IMAGE,
    ),
    case(
        "adaptive_avg",
        lambda x: nn.adaptive_pool(x, (3, 4), "avg"),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        IMAGE,
    ),
    case(
        "adaptive_max",
        lambda x: nn.adaptive_pool(x, (3, 4), "max"),
        lambda x: F.adaptive_max_pool2d(x, (3, 4)),
        IMAGE,
    ),
    case("global_pool", lambda x: nn.global_pool(x, "avg"), lambda x: x.mean((2, 3), True), IMAGE),
    case(
        "rms_norm",
        lambda x, g: nn.rms_norm(x, g, [1]),
        lambda x, g: F.rms_norm(x, (4,), g, 1e-5),
        A,
        ROW,
        tolerance=1e-5,
    ),
    case(
        "batch_norm",
        lambda x, g, b: nn.batch_norm(x, g, b, b, g, training=True)[0],
        lambda x, g, b: F.batch_norm(x, None, None, g, b, True),
        IMAGE,
        ROW,
        normal(4, seed=1),
    ),
    case(
        "lrn",
        lambda x: nn.lrn(x, 3, 1, 0.1),
        lambda x: F.local_response_norm(x, 3, 0.1, 0.75, 2),
        IMAGE,
        tolerance=1e-6,
    ),
    case("prod", lambda x: topi.prod(x, 1), lambda x: x.prod(1), CUBE),
    case("min", lambda x: topi.min(x, (0, 2)), lambda x: x.amin((0, 2)), CUBE),
    case("argmax", lambda x: topi.take(x, topi.argmax(x, 1), 1), lambda x: x[:, x.argmax(1)], A),
    case(
        "take_wrap",
        lambda x, i: topi.take(x, i, mode="wrap"),
        lambda x, i: x.flatten()[i % 12],
        A,
        np.array([-1, 11, 14]),
    ),
    case(
        "gather",
        lambda x, i: topi.gather(x, 1, i),
        lambda x, i: x.gather(1, i),
        A,
        np.array([[0, 0], [3, 1], [2, 2]]),
    ),
    case(
        "gather_nd",
        topi.gather_nd,
        lambda x, i: x[i[0], i[1]],
        CUBE,
        np.array([[1, 0, 1], [2, 2, 2]]),
    ),
    nll_loss("none"),
    case(
        "pad",
        lambda x: nn.pad(x, (1, 0), (2, 1), 5.0),
        lambda x: F.pad(x, (0, 1, 1, 2), value=5),
        A,
    ),
    case(
        "dilate",
        lambda x: nn.dilate(x, [3]),
        lambda x: F.pad(x[:, None], (0, 2)).flatten()[:-2],
        ROW,
    ),
    padding("reflect_pad", "reflect"),
    padding("replicate_pad", "replicate"),
    padding("circular_pad", "circular"),
    case(
        "mirror_pad",
        lambda x: nn.mirror_pad(x, (2,), (1,)),
        lambda x: x[[1, 0, 0, 1, 2, 3, 3]],
        ROW,
    ),
    case("leaky_relu", lambda x: nn.leaky_relu(x, 0.25), lambda x: F.leaky_relu(x, 0.25), A),
    case("prelu", nn.prelu, F.prelu, IMAGE, ROW),
    case("softplus", nn.softplus, F.softplus, A),
    case("clip", lambda x: topi.clip(x, -0.5, 0.25), lambda x: x.clip(-0.5, 0.25), A),
    case(
        "strided_slice",
        lambda x: topi.strided_slice(x, [2, 1], [0, 4], [-1, 2]),
        lambda x: x.flip(0)[:2, 1::2],
        A,
    ),
    case("tile", lambda x: topi.tile(x, (2, 3)), lambda x: x.tile(2, 3), A),
    case("repeat", lambda x: topi.repeat(x, 3, 1), lambda x: x.repeat_interleave(3, 1), A),
    case(
        "stack", lambda a, b: topi.stack([a, b, a], 1), lambda a, b: torch.stack([a, b, a], 1), A, B
    ),
    case("flatten", nn.flatten, lambda x: x.flatten(1), IMAGE),
    case(
        "depth_to_space",
        lambda x: nn.depth_to_space(x, 2, mode="CDR"),
        lambda x: F.pixel_shuffle(x, 2),
        IMAGE,
    ),
    case(
        "sliding_window",
        lambda x: topi.sliding_window(x, 1, [2], [2]),
        lambda x: x.unfold(1, 2, 2),
        A,
    ),
    resize("nearest_neighbor", "nearest", (40, 9)),
    resize("linear", "bilinear", (32, 24)),
    resize("linear", "bilinear", (7, 17)),
    resize("cubic", "bicubic", (21, 8)),
    case(
        "grid_sample",
        topi.image.grid_sample,
        lambda x, grid: F.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=True),
        IMAGE,
        normal(2, 2, 3, 3) * 0.7,
    ),
]


def test_every_relax_operator_has_a_counterpart():
    assert len({parameters.id for parameters in RELAX}) == 52


@pytest.mark.parametrize(("ours", "theirs", "arrays", "tolerance"), RELAX + OTHERS)
def test_operator(ours, theirs, arrays, tolerance):
    assert_matches_torch(ours, theirs, *arrays, tolerance=tolerance)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, g, b: nn.layer_norm(x, g, b, [3]), lambda x, g, b: F.layer_norm(x, (4,), g, b)),
        (
            lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3]),
            lambda x, g, b: F.group_norm(x, 2, g, b),
        ),
        (
            lambda x, g, b: nn.instance_norm(x, g, b, 1, [2, 3]),
            lambda x, g, b: F.instance_norm(x, None, None, g, b),
        ),
    ],
    ids=["layer_norm", "group_norm", "instance_norm"],
)
def test_normalisation(ours, theirs):
    """topi has these in float32 only."""
    arrays = [array.astype(np.float32) for array in (normal(2, 4, 5, 4), ROW, normal(4, seed=1))]
    head = normal(2, 4, 5, 4, seed=1).astype(np.float32)
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = torch.autograd.grad(theirs(*leaves), leaves, torch.tensor(head).double())
    for got, want in zip(gradients(ours, *arrays, head=head), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), list(itertools.product((1, 2, 3), repeat=3))
)
@pytest.mark.sweep
def test_convolution(kernel, stride, dilation):
    for groups, pad, run in [(1, 0, interpreted), (2, 1, compiled), (4, 2, interpreted)]:
        assert_matches_torch(
            lambda x, w, g=groups, p=pad: nn.group_conv2d_nchw(x, w, stride, p, dilation, g),
            lambda x, w, g=groups, p=pad: F.conv2d(x, w, None, stride, p, dilation, g),
            normal(2, 4, 11, 8),
            normal(8, 4 // groups, kernel, kernel),
            run=run,
        )


def test_convolution_whose_gradient_is_cut_into_pieces():
    assert_matches_torch(
        lambda x, w: nn.conv2d_nchw(x, w, 2, 0, 3),
        lambda x, w: F.conv2d(x, w, None, 2, 0, 3),
        normal(1, 2, 13, 14),
        normal(3, 2, 3, 3),
        order=2,
    )


@pytest.mark.parametrize("name", ["fast_exp", "fast_tanh", "fast_erf"])
def test_polynomial_approximations(name):
    x = like(A.astype(np.float32))
    assert adjoint.check_gradients(getattr(topi, name)(x), [x], [A]).ok
