"""The masked and ragged workloads in JAX. Under jit, a length cannot come from data, so packed
attention has only its dense form, which is left out."""

from functools import partial

import jax
from jax import Array, lax
from jax import numpy as jnp
from masked import CAP, WINDOW

_ROWS = 512


def causal_rows(change, q: Array, k: Array, v: Array) -> Array:
    j, parts = jnp.arange(q.shape[1]), []
    for start in range(0, q.shape[1], _ROWS):
        stop = min(start + _ROWS, q.shape[1])
        ahead = j[start:stop, None] - j[:stop]
        scores = change((q[:, start:stop] * q.shape[2] ** -0.5) @ k[:, :stop].mT, ahead)
        parts.append(jax.nn.softmax(jnp.where(ahead >= 0, scores, -jnp.inf)) @ v[:, :stop])
    return jnp.concatenate(parts, 1)


def capped_alibi_attention(q: Array, k: Array, v: Array, slopes: Array) -> Array:
    def change(scores, ahead):
        return CAP * jnp.tanh(scores / CAP) - slopes[:, None, None] * ahead

    return causal_rows(change, q, k, v)


def window_attention(q: Array, k: Array, v: Array) -> Array:
    shape = q.shape
    q, k, v = (x.reshape(len(x), -1, WINDOW, shape[2]) for x in (q, k, v))
    k, v = (jnp.concatenate([jnp.roll(x, 1, 1), x], 2) for x in (k, v))
    j, starts = jnp.arange(-WINDOW, WINDOW), jnp.arange(q.shape[1])[:, None, None] * WINDOW
    allowed = (j <= j[WINDOW:, None]) & (j > j[WINDOW:, None] - WINDOW) & (starts + j >= 0)
    scores = jnp.where(allowed, (q * shape[2] ** -0.5) @ k.mT, -jnp.inf)
    return (jax.nn.softmax(scores) @ v).reshape(shape)


def by_rows(function, *arrays: Array) -> Array:
    starts = range(0, len(arrays[0]), _ROWS)
    return jnp.concatenate([function(*(x[n : n + _ROWS] for x in arrays)) for n in starts])


def at_once(function, *arrays: Array) -> Array:
    return function(*arrays)


def linear_cross_entropy(apply, x: Array, w: Array, labels: Array) -> Array:
    return apply(lambda x: jax.nn.logsumexp(x @ w.T, 1), x) - (x * w[labels]).sum(1)


def soft_nearest(apply, x: Array, y: Array, potential: Array) -> Array:
    shift = potential - (y * y).sum(1)
    return apply(lambda x: jax.nn.logsumexp(shift + (2 * x) @ y.T, 1), x) - (x * x).sum(1)


def rows_of(offsets: Array, count: int) -> Array:
    return jnp.zeros(count, jnp.int32).at[offsets[1:-1]].add(1).cumsum()


def summed(x: Array, rows: Array, count: int) -> Array:
    return jax.ops.segment_sum(x, rows, count, indices_are_sorted=True)


def csr_aggregate(h: Array, weights: Array, columns: Array, offsets: Array) -> Array:
    return summed(weights[:, None] * h[columns], rows_of(offsets, len(weights)), len(h))


def graph_attention(h: Array, left: Array, right: Array, columns: Array, rows: Array) -> Array:
    z = jax.nn.leaky_relu(left[columns] + right[rows], 0.2)
    top = jax.ops.segment_max(lax.stop_gradient(z), rows, len(h), indices_are_sorted=True)
    p = jnp.exp(z - top[rows])
    return summed((p / summed(p, rows, len(h))[rows])[:, None] * h[columns], rows, len(h))


def segment_max(x: Array, offsets: Array) -> Array:
    rows = rows_of(offsets, len(x))
    return jax.ops.segment_max(x, rows, len(offsets) - 1, indices_are_sorted=True)


def nearest_eight(x: Array, y: Array) -> Array:
    fixed_x, fixed_y = lax.stop_gradient((x, y))
    norms = (fixed_y * fixed_y).sum(1)
    found = by_rows(lambda x: lax.top_k((2 * x) @ fixed_y.T - norms, 8)[1], fixed_x)
    return jnp.square(x[:, None] - y[found]).sum(2)


FORMS = {
    "causal_attention": [partial(causal_rows, lambda scores, _: scores)],
    "window_attention": [window_attention],
    "capped_alibi_attention": [capped_alibi_attention],
    "linear_cross_entropy": [partial(linear_cross_entropy, apply) for apply in (at_once, by_rows)],
    "soft_nearest": [partial(soft_nearest, apply) for apply in (at_once, by_rows)],
    "csr_aggregate": [csr_aggregate],
    "graph_attention": [graph_attention],
    "segment_max": [segment_max],
    "expert_matmul": [lambda x, w, e: lax.ragged_dot(x, w, jnp.bincount(e, length=len(w)))],
    "packed_attention": [],
    "nearest_eight": [nearest_eight],
}
