"""Each workload in PyTorch, in every form that is the fastest at some size or on some device."""

import functools
from collections.abc import Callable, Iterator
from itertools import product

import torch
import torch_gpu
import torch_scans
import torch_sparse
from fresh import FRESH_FORMS, torch_library
from torch import Tensor
from torch.nn import functional

Form = Callable[..., Tensor]


def l1_broadcast(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(1) - b).abs().sum(2)


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


def outer_sums(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(3) + b.unsqueeze(1)


def capsules_by_tap(x: Tensor, w: Tensor) -> Tensor:
    span = x.shape[1] - 2
    first, *rest = (
        torch.einsum("nhwcik,cokj->nhwoij", x[:, r : r + span : 2, s : s + span : 2], w[r, s])
        for r, s in product(range(3), repeat=2)
    )
    return sum(rest, first)


def capsules_by_conv(x: Tensor, w: Tensor) -> Tensor:
    """Each row of a pose matrix is an image, and its columns join the channels."""
    images = x.permute(0, 4, 3, 5, 1, 2).flatten(2, 3).flatten(0, 1)
    filters = w.permute(3, 5, 2, 4, 0, 1).flatten(2, 3).flatten(0, 1)
    poses = functional.conv2d(images, filters, stride=2)
    return poses.reshape(len(x), 4, -1, 4, *poses.shape[2:]).permute(0, 4, 5, 2, 1, 3)


def windows(x: Tensor, radius: int) -> Iterator[Tensor]:
    padded = functional.pad(x, [radius] * 4)
    for r, s in product(range(2 * radius + 1), repeat=2):
        yield padded[:, :, r : r + x.shape[2], s : s + x.shape[3]]


def filter_by_shifts(x: Tensor, k: Tensor) -> Tensor:
    first, *rest = [window * k[:, tap, None] for tap, window in enumerate(windows(x, 2))]
    return sum(rest, first)


def filter_by_unfold(x: Tensor, k: Tensor) -> Tensor:
    patches = functional.unfold(x, 5, padding=2).view(*x.shape[:2], *k.shape[1:])
    return (patches * k.unsqueeze(1)).sum(2)


def band_by_unfold(q: Tensor, k: Tensor) -> Tensor:
    return (functional.pad(k, [0, 0, 32, 32]).unfold(1, 65, 1) * q.unsqueeze(3)).sum(2)


def band_by_windows(q: Tensor, k: Tensor) -> Tensor:
    return band_of_blocks(q, functional.pad(k, [0, 0, 32, 32]).unfold(1, 128, 64))


def band_by_halves(q: Tensor, k: Tensor) -> Tensor:
    """For torch.compile 2.13, which gets the gradient of the overlapping windows wrong."""
    halves = torch.unflatten(functional.pad(k, [0, 0, 32, 32]), 1, (-1, 64))
    return band_of_blocks(q, torch.cat([halves[:, :-1], halves[:, 1:]], 2).mT)


def band_of_blocks(q: Tensor, keys: Tensor) -> Tensor:
    """64 queries meet 128 keys in a matmul; rows one element longer then line up the band."""
    blocks = torch.unflatten(q, 1, (-1, 64)) @ keys
    sheared = functional.pad(blocks.flatten(2), [0, 64]).view(len(q), -1, 64, 129)
    return sheared[..., :65].flatten(1, 2)


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, gamma, beta, training=True)


def chamfer_by_matmul(x: Tensor, y: Tensor) -> Tensor:
    partial = torch.baddbmm(y.square().sum(2).unsqueeze(1), x, y.mT, alpha=-2)
    return partial.min(2).values + x.square().sum(2)


def rotary(x: Tensor, angle: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, -1), angle.cos(), angle.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def grid_sample(image: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(image, 0.5 * grid.permute(0, 2, 3, 1), align_corners=True)


def causal_conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv1d(functional.pad(x, [3 * (w.shape[2] - 1), 0]), w, dilation=3)


# The first form, in float64, is the reference.
FORMS: dict[str, list[Form]] = {
    "l1_distance": [l1_broadcast, lambda a, b: torch.cdist(a, b, p=1)],
    "gauss_matvec": [lambda x, y, b: (squared_distances(x, y).neg().exp() * b).sum(1)],
    "log_matmul": [lambda a, b: outer_sums(a, b).logsumexp(2)],
    "maxplus_matmul": [lambda a, b: outer_sums(a, b).amax(2)],
    "capsule_conv": [capsules_by_tap, capsules_by_conv],
    "cost_volume": [lambda a, b: torch.stack([(a * each).sum(1) for each in windows(b, 3)], 1)],
    "dynamic_filter": [filter_by_shifts, filter_by_unfold],
    "band_scores": [band_by_windows, band_by_halves, band_by_unfold],
    "layer_norm": [lambda x, gamma, beta: functional.layer_norm(x, x.shape[1:], gamma, beta)],
    "batch_norm_relu": [lambda x, gamma, beta: batch_norm(x, gamma, beta).relu()],
    "cross_entropy": [lambda x, labels: functional.cross_entropy(x, labels, reduction="none")],
    "swiglu": [lambda a, b: functional.silu(a) * b],
    "depthwise_conv": [lambda x, w: functional.conv2d(x, w, padding=3, groups=x.shape[1])],
    "max_pool": [lambda x: functional.max_pool2d(x, 3, stride=2, padding=1)],
    "embedding": [lambda table, ids: functional.embedding(ids, table)],
    "matmul": [lambda a, b: a @ b],
    "matmul_float16": [lambda a, b: a @ b],
    "conv3x3": [lambda x, w: functional.conv2d(x, w, padding=1)],
    "conv_stride2": [lambda x, w: functional.conv2d(x, w, stride=2, padding=1)],
    "attention": [lambda q, k, v: functional.scaled_dot_product_attention(q, k, v)],
    "chamfer": [lambda x, y: squared_distances(x, y).min(2).values, chamfer_by_matmul],
    "additive_scores": [
        lambda q, k, v: (q.unsqueeze(2) + k.unsqueeze(1)).tanh() @ v,
        lambda q, k, v: ((q.unsqueeze(2) + k.unsqueeze(1)).tanh() * v).sum(3),
    ],
    "rotary": [rotary],
    "group_norm_silu": [
        lambda x, gamma, beta: functional.silu(functional.group_norm(x, 7, gamma, beta))
    ],
    "grid_sample": [grid_sample],
    "neighbour_sum": [
        lambda x, w, ids: (functional.embedding(ids, x) * w.unsqueeze(2)).sum(1),
        lambda x, w, ids: functional.embedding_bag(ids, x, mode="sum", per_sample_weights=w),
    ],
    "causal_conv": [causal_conv],
    "bilinear_form": [
        lambda x, y, w: (x.unsqueeze(2) * y.unsqueeze(1)).flatten(1) @ w.flatten(1).T,
        lambda x, y, w: (torch.einsum("nj,oij->noi", y, w) * x.unsqueeze(1)).sum(2),
    ],
}
FORMS |= torch_scans.FORMS | torch_sparse.FORMS
FORMS |= {
    name: [functools.partial(form, torch_library) for form in forms]
    for name, forms in FRESH_FORMS.items()
}


def forms_for(name: str, device: str, side: str) -> list[Form]:
    if device != "cuda":
        return FORMS[name]
    return (
        torch_gpu.FORMS.get(name, FORMS[name])
        if side == "eager"
        else torch_gpu.COMPILED.get(name, FORMS[name])
    )
