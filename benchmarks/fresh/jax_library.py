"""What the forms call, in JAX. Each name means what it does in torch_library.py."""

from collections.abc import Sequence

import jax
from jax import Array
from jax import numpy as jnp
from jax.nn import elu, log_softmax, logsumexp, mish, sigmoid, silu, softmax, softplus
from jax.numpy import concatenate, cos, cumsum, einsum, exp, log, sin, sqrt, stack, tanh, where

__all__ = ["concatenate", "cos", "cumsum", "einsum", "elu", "exp", "log", "log_softmax"]
__all__ += ["logsumexp", "mish", "sigmoid", "silu", "sin", "softmax", "softplus", "sqrt"]
__all__ += ["stack", "tanh", "where"]

permute = jnp.transpose


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def constant(values: object, like: Array) -> Array:
    return jnp.array(values, like.dtype)


def rows(table: Array, ids: Array) -> Array:
    return table[ids]


def pad(x: Array, *widths: tuple[int, int]) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(widths)) + list(widths))


def conv(
    x: Array, w: Array, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
) -> Array:
    rank = x.ndim - 2
    geometry = [stride] * rank, [(padding, padding)] * rank, None, [dilation] * rank
    return jax.lax.conv_general_dilated(x, w, *geometry, feature_group_count=groups)


def layer_norm(x: Array) -> Array:
    return jax.nn.standardize(x, -1, epsilon=1e-5)


def rms_norm(x: Array, weight: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def local_response_norm(x: Array) -> Array:
    squares = pad(x * x, (2, 2), (0, 0), (0, 0))
    return x * (2 + 0.1 * sum(squares[:, n : n + x.shape[1]] for n in range(5))) ** -0.75


def doubled(x: Array) -> Array:
    return jax.image.resize(x, (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]), "bilinear")


def repeat(x: Array, shape: Sequence[int]) -> Array:
    return jnp.broadcast_to(x, shape)
