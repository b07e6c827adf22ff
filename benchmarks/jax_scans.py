"""The recurrences in JAX, in every form that may be the fastest."""

from functools import partial

import jax
from jax import Array, lax
from jax import numpy as jnp

FAR = 1e9


def as_it_is(step):
    return step


def gated_recurrence(a: Array, x: Array) -> Array:
    def step(h, rows):
        keep = jax.nn.sigmoid(rows[0])
        h = keep * h + (1 - keep) * rows[1]
        return h, h

    return lax.scan(step, jnp.zeros_like(x[0]), (a, x))[1]


def gated_associatively(a: Array, x: Array) -> Array:
    keep = jax.nn.sigmoid(a)
    joined = lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1])  # noqa: E731
    return lax.associative_scan(joined, (keep, (1 - keep) * x))[1]


def selective_scan(wrap, u: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
    def step(h, rows):
        u, dt, b, c = rows
        h = jnp.exp(dt[:, :, None] * -a) * h + (dt * u)[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(2)

    return lax.scan(wrap(step), jnp.zeros((u.shape[1], *a.shape)), (u, jax.nn.softplus(dt), b, c))[
        1
    ]


def gated_cell(x: Array, w: Array, v: Array) -> Array:
    def step(h, x):
        gate = jax.nn.sigmoid(h @ w + x)
        h += gate * (jnp.tanh((gate * h) @ v + x) - h)
        return h, h

    return lax.scan(step, jnp.zeros_like(x[0]), x)[1]


def shifted(x: Array, by: int, fill: float) -> Array:
    return jnp.pad(x[:, :-by], ((0, 0), (by, 0)), constant_values=fill)


def ctc(wrap, logits: Array, labels: Array) -> Array:
    symbols = jnp.zeros((len(labels), 2 * labels.shape[1] + 1), int).at[:, 1::2].set(labels)
    differs = symbols != shifted(symbols, 2, 0)
    scores = jnp.take_along_axis(jax.nn.log_softmax(logits), symbols[None], 2)

    def step(alpha, scores):
        ways = alpha, shifted(alpha, 1, -FAR), jnp.where(differs, shifted(alpha, 2, -FAR), -FAR)
        return jax.nn.logsumexp(jnp.stack(ways), 0) + scores, None

    start = jnp.full(symbols.shape, -FAR).at[:, 0].set(0)
    return -jax.nn.logsumexp(lax.scan(wrap(step), start, scores)[0][:, -2:], 1)


def soft_dtw(wrap, cost: Array) -> Array:
    batch, n, _ = cost.shape
    columns = jnp.arange(2 * n - 1)[:, None] - jnp.arange(n)
    skewed = cost[:, jnp.arange(n), columns.clip(0, n - 1)].swapaxes(0, 1)

    def step(diagonals, rows):
        previous, corner = diagonals
        above = shifted(previous, 1, FAR)
        best = jax.nn.logsumexp(-jnp.stack([previous, above, corner]), 0)
        return (jnp.where(rows[1], rows[0] - best, FAR), above), None

    outside = jnp.full((batch, n), FAR)
    rows = skewed, (columns >= 0) & (columns < n)
    return lax.scan(wrap(step), (outside, outside.at[:, 0].set(0)), rows)[0][0][:, -1]


def wave(wrap, speed: Array, start: Array, source: Array) -> Array:
    def step(fields, push):
        now, wide = fields[0], jnp.pad(fields[0], 1)
        bend = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * now
        return (2 * now - fields[1] + speed * bend + push * start, now), None

    return lax.scan(wrap(step), (start, start), source)[0][0]


def splat(pixels: Array, centres: Array, opacity: Array, colours: Array) -> Array:
    x, y = pixels.T

    @jax.checkpoint
    def step(carry, rows):
        (light, image), (centre, strength, colour) = carry, rows
        alpha = strength * jnp.exp(-50 * ((x - centre[0]) ** 2 + (y - centre[1]) ** 2))
        return (light * (1 - alpha), image + colour[:, None] * (light * alpha)), None

    start = jnp.ones(len(x)), jnp.zeros((3, len(x)))
    return lax.scan(step, start, (centres, 0.99 * jax.nn.sigmoid(opacity), colours))[0][1].T


def both_ways(form):
    return [partial(form, wrap) for wrap in (as_it_is, jax.checkpoint)]


FORMS = {
    "gated_recurrence": [gated_recurrence, gated_associatively],
    "selective_scan": both_ways(selective_scan),
    "gated_cell": [gated_cell],
    "ctc": both_ways(ctc),
    "soft_dtw": both_ways(soft_dtw),
    "wave": both_ways(wave),
    "splat": [splat],
    "long_cumsum": [lambda x: jnp.tanh(x).cumsum(1)],
}
