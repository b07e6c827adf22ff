"""What the forms call, in PyTorch: its fused operator wherever it has one."""

from collections.abc import Sequence

import torch
from torch import Tensor, concatenate, cos, einsum, exp, log, sigmoid, sin, sqrt, stack, tanh, where
from torch.nn import functional
from torch.nn.functional import elu, gelu, log_softmax, mish, silu, softmax, softplus

__all__ = ["concatenate", "cos", "einsum", "elu", "exp", "gelu", "log", "log_softmax", "mish"]
__all__ += ["sigmoid", "silu", "sin", "softmax", "softplus", "sqrt", "stack", "tanh", "where"]

logsumexp, permute, cumsum = torch.logsumexp, torch.permute, torch.cumsum


def constant(values: object, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def rows(table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table)


def pad(x: Tensor, *widths: tuple[int, int]) -> Tensor:
    """The last axes, with zeros."""
    return functional.pad(x, [n for pair in reversed(widths) for n in pair])


def conv(
    x: Tensor, w: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
) -> Tensor:
    apply = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    return apply(x, w, None, stride, padding, dilation, groups)


def layer_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-5)


def local_response_norm(x: Tensor) -> Tensor:
    return functional.local_response_norm(x, 5, alpha=0.5, k=2.0)


def doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


def repeat(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(*shape)
