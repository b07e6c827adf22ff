"""Operators that are written with others: mostly by PyTorch, and here where its gradient, its
accuracy or its loops would not be eager's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.dynamo.values import NotTakenError
from tuner.host import private_torch

_BY_PYTORCH = """
addcdiv addcmul addmm addmv addr baddbmm dot mv linalg_cross trace rsub lerp logaddexp logit frac
isinf isneginf isposinf nan_to_num deg2rad rad2deg heaviside masked_fill index_fill
tril triu diag_embed roll rot90 t transpose split unsafe_split split_with_sizes unbind
pixel_shuffle pixel_unshuffle im2col slice_scatter select_scatter eye
celu elu gelu glu leaky_relu log_sigmoid_forward mish silu softplus threshold _prelu_kernel
native_layer_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
_fused_rms_norm _weight_norm_interface aminmax count_nonzero nansum
binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
nll_loss_forward nll_loss2d_forward _adaptive_avg_pool2d
upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d grid_sampler_2d
"""

Dims = int | list[int] | None


def _widened(x: Tensor) -> Tensor:
    return (
        x.float() if x.dtype in (torch.float16, torch.bfloat16) or not x.is_floating_point() else x
    )


def _shifted(x: Tensor, dim: Any) -> Tensor:
    x = _widened(x)
    return x - x.amax(dim, keepdim=True).detach()


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    weights = _shifted(x, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = _shifted(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _finite_top(x: Tensor, dims: Any) -> Tensor:
    top = x.amax(dims, keepdim=True).detach()
    return torch.where(top.abs() == math.inf, 0, top)


def _safe_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    """A row that is all masked gives zeros."""
    weights = (_widened(x) - _finite_top(_widened(x), dim)).exp()
    total = weights.sum(dim, keepdim=True)
    return weights / torch.where(total == 0, 1, total)


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    top = _finite_top(x := _widened(x), dims)
    total = (x - top).exp().sum(dims, keepdim)
    return total.log() + top.reshape(total.shape)


def _root(total: Tensor, power: float) -> Tensor:
    """With no gradient at zero."""
    return torch.where(total == 0, 0, total ** (1 / power))


def _norm(x: Tensor, order: float, dims: Dims, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, order = _widened(x.to(dtype or x.dtype)), float(order)
    if order <= 0:
        raise NotTakenError("the norm's order is not positive")
    if order == math.inf:
        return x.abs().amax(dims or (), keepdim)
    total = (x * x if order == 2 else x.abs() ** order).sum(dims or (), keepdim)
    return total if order == 1 else _root(total, order)


def _dims_first(options: Sequence[Any]) -> Sequence[Any]:
    """The overloads of `norm` that take no dimensions may still take a type."""
    return options if len(options) > 1 else (None, False, *options)


def _var(x: Tensor, dims: Dims, correction: Any, keepdim: bool) -> Tensor:
    return torch.var_mean(_widened(x), dims, correction=correction, keepdim=keepdim)[0]


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch folds the mean into the bias, which loses digits where the mean is large."""
    batch, channels, _, groups, eps = sizes
    grouped = _widened(x).reshape(batch, groups, channels // groups, *x.shape[2:])
    variance, mean = torch.var_mean(
        grouped, list(range(2, grouped.ndim)), correction=0, keepdim=True
    )
    scale, along = (variance + eps).rsqrt(), [-1] + [1] * (x.ndim - 2)
    y = ((grouped - mean) * scale).reshape(x.shape)
    y = y if weight is None else y * weight.view(along)
    y = y if bias is None else y + bias.view(along)
    return y, mean.view(batch, groups), scale.view(batch, groups)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, mask: Tensor | None, scale: Any
) -> tuple[Tensor, Tensor]:
    if dropout:
        raise NotTakenError("it draws random numbers")
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = _widened(q) @ _widened(k).mT * (int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if causal:
        rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    weights = _softmax(scores, -1) if mask is None else _safe_softmax(scores + mask, -1)
    return weights @ _widened(v), scores.new_zeros(scores.shape[:-1])


_OURS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_safe_softmax": _safe_softmax,
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
    "norm": lambda x, order=2, *rest: _norm(x, 2 if order is None else order, *_dims_first(rest)),
    "var": _var,
    "std_mean": lambda x, dims, *rest: (_root(_var(x, dims, *rest), 2), x.mean(dims, rest[1])),
    "std": lambda *args: _root(_var(*args), 2),
    "_cdist_forward": lambda a, b, p, _: _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1),
    "_euclidean_dist": lambda a, b: _norm(a.unsqueeze(-2) - b.unsqueeze(-3), 2, -1),
    "native_group_norm": _group_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}


def decomposition_of(operator: Any, name: str) -> Callable[..., Any] | None:
    """It takes the arguments of a call."""
    if ours := _OURS.get(name):
        return lambda *args, **kwargs: ours(*private_torch.in_schema_order(operator, args, kwargs))
    return private_torch.decomposition_of(operator) if name in _BY_PYTORCH.split() else None
