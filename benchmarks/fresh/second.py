"""A second thirty. Nothing has been changed to suit them."""

import math

from tvm import te, tirx, topi
from workloads import Ids, Uniform

from fresh.suite import (
    Suite,
    linear,
    logsumexp,
    mean,
    normalised,
    shifted,
    softplus,
    square,
    squared_distances,
    summed,
)

SUITE = Suite("second")
operator, form = SUITE.operator, SUITE.form


def unit(x):
    return x * topi.rsqrt(topi.sum(square(x), -1, keepdims=True) + 1e-6)


def _unit(xp, x):
    return x / xp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


@operator((8, 64, 52, 52), (64, 1, 1))
def bias_mish(x, bias):
    """YOLOv4's activation."""
    return (x + bias) * topi.tanh(softplus(x + bias))


@form
def _(xp, x, bias):
    return xp.mish(x + bias)


@operator((2300, 768), (1,), (768,), (768,))
def dynamic_tanh(x, alpha, gamma, beta):
    """A stand-in for a layer norm."""
    return gamma * topi.tanh(alpha * x) + beta


@form
def _(xp, x, alpha, gamma, beta):
    return gamma * xp.tanh(alpha * x) + beta


@operator((10, 128, 38, 38), (128, 1, 1), (128, 1, 1))
def filter_response_norm(x, gamma, beta):
    return x * topi.rsqrt(mean(square(x), [2, 3]) + 1e-3) * gamma + beta


@form
def _(xp, x, gamma, beta):
    return x / xp.sqrt((x * x).mean((2, 3), keepdims=True) + 1e-3) * gamma + beta


@operator(*[(4, 256, 1600)] * 2)
def adaptive_instance_norm(content, style):
    centre = mean(style, [2])
    return normalised(content, [2]) * topi.sqrt(mean(square(style - centre), [2]) + 1e-5) + centre


@form
def _(xp, content, style):
    centre = style.mean(2, keepdims=True)
    spread = xp.sqrt(((style - centre) ** 2).mean(2, keepdims=True) + 1e-5)
    return xp.layer_norm(content) * spread + centre


@operator((2, 12, 900, 64), (64,), (900, 32))
def normed_rotary(q, weight, angles):
    """Qwen's norm of each head, and then its rotation."""
    x = q * topi.rsqrt(mean(square(q), [3]) + 1e-5) * weight
    (a, b), cos, sin = topi.split(x, 2, 3), topi.cos(angles), topi.sin(angles)
    return topi.concatenate([a * cos - b * sin, b * cos + a * sin], 3)


@form
def _(xp, q, weight, angles):
    x, cos, sin = xp.rms_norm(q, weight), xp.cos(angles), xp.sin(angles)
    a, b = x[..., :32], x[..., 32:]
    return xp.concatenate([a * cos - b * sin, b * cos + a * sin], 3)


@operator((256, 64, 3, 3), (8, 1, 64, 1, 1))
def demodulation(w, style):
    """StyleGAN2's weights for each image."""
    scaled = w * style
    return scaled * topi.rsqrt(topi.sum(square(scaled), (2, 3, 4), keepdims=True) + 1e-6)


@form
def _(xp, w, style):
    scaled = w * style
    return scaled / xp.sqrt((scaled * scaled).sum((2, 3, 4), keepdims=True) + 1e-6)


@operator(Uniform((16, 512, 14, 14), 0.1, 2), Uniform((1,), 2.5, 3.5))
def generalised_mean(x, p):
    """Pooling for retrieval, with a learned power."""
    total = topi.sum(te.compute(x.shape, lambda *at: te.power(x[at], p[0])), (2, 3))
    return te.compute(total.shape, lambda n, c: te.power(total[n, c] / 196, 1 / p[0]))


@form
def _(xp, x, p):
    return (x**p).mean((2, 3)) ** (1 / p)


@operator((16, 17, 64, 48))
def soft_argmax(heat):
    """Each joint's expected row."""
    p = topi.nn.softmax(topi.reshape(heat, (16, 17, 64 * 48)))
    rows = te.compute(p.shape[2:], lambda n: (n // 48).astype(heat.dtype))
    return topi.sum(p * rows, 2)


@form
def _(xp, heat):
    p = xp.softmax(heat.reshape(16, 17, -1), 2).reshape(heat.shape)
    return p.sum(3) @ xp.constant(list(range(64)), heat)


@operator((4, 21, 12000), Uniform((4, 21, 12000), 0, 1))
def dice_loss(logits, targets):
    p = topi.nn.softmax(logits, 1)
    return 1 - 2 * topi.sum(p * targets, 2) / (topi.sum(p + targets, 2) + 1)


@form
def _(xp, logits, targets):
    p = xp.softmax(logits, 1)
    return 1 - 2 * (p * targets).sum(2) / ((p + targets).sum(2) + 1)


@operator((700, 192), (700, 192), (1,))
def sigmoid_pair_loss(images, texts, bias):
    """SigLIP's."""
    logits = linear(unit(images), unit(texts)) * 10.0 + bias
    signed = te.compute(logits.shape, lambda i, j: tirx.Select(i == j, -logits[i, j], logits[i, j]))
    return topi.sum(softplus(signed), 1)


@form
def _(xp, images, texts, bias):
    logits = (10.0 * _unit(xp, images)) @ _unit(xp, texts).T + bias
    return xp.softplus(logits).sum(1) - logits.diagonal()


@operator(*[(48, 32000)] * 2)
def jensen_shannon(a, b):
    log_p, log_q = topi.nn.log_softmax(a), topi.nn.log_softmax(b)
    p, q = topi.exp(log_p), topi.exp(log_q)
    log_m = topi.log((p + q) / 2)
    return topi.sum(p * (log_p - log_m) + q * (log_q - log_m), 1)


@form
def _(xp, a, b):
    log_p, log_q = xp.log_softmax(a, 1), xp.log_softmax(b, 1)
    p, q = xp.exp(log_p), xp.exp(log_q)
    log_m = xp.log((p + q) / 2)
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum(1)


@operator((40000, 1), *[(40000, 10)] * 3)
def logistic_mixture(x, weights, centres, log_scales):
    """The density that PixelCNN++ and WaveNet predict."""
    z = (x - centres) * topi.exp(-0.2 * log_scales)
    return logsumexp(topi.nn.log_softmax(weights) + z - 0.2 * log_scales - 2 * softplus(z))


@form
def _(xp, x, weights, centres, log_scales):
    z = (x - centres) * xp.exp(-0.2 * log_scales)
    return xp.logsumexp(xp.log_softmax(weights, 1) + z - 0.2 * log_scales - 2 * xp.softplus(z), 1)


@operator((5000, 10), (200, 10))
def student_assignment(z, centres):
    """From deep embedded clustering."""
    q = 1 / (1 + squared_distances(z, centres))
    return q / topi.sum(q, 1, keepdims=True)


@form
def _(xp, z, centres):
    q = 1 / (1 + ((z[:, None] - centres) ** 2).sum(2))
    return q / q.sum(1, keepdims=True)


@form
def _(xp, z, centres):
    q = 1 / (1 + (z * z).sum(1)[:, None] + (centres * centres).sum(1) - 2 * z @ centres.T)
    return q / q.sum(1, keepdims=True)


@operator(Uniform((500, 16), -0.2, 0.2), Uniform((900, 16), -0.2, 0.2))
def poincare_distance(u, v):
    room = [1 - topi.sum(square(x), 1) for x in (u, v)]
    ratio = 2 * squared_distances(u, v) / (topi.expand_dims(room[0], 1) * room[1])
    return topi.log(1 + ratio + topi.sqrt(ratio * (ratio + 2)))


@form
def _(xp, u, v):
    a, b = (u * u).sum(1)[:, None], (v * v).sum(1)
    ratio = 2 * (a + b - 2 * u @ v.T) / ((1 - a) * (1 - b))
    return xp.log(1 + ratio + xp.sqrt(ratio * (ratio + 2)))


@operator((1300, 3), Uniform((1300,), 0.5, 2))
def gravity(x, mass):
    """Each body's acceleration, softened."""
    near = topi.rsqrt(squared_distances(x, x) + 0.1)
    pull = near * near * near * mass
    return summed(x.shape, [1300], lambda i, d, j: pull[i, j] * (x[j, d] - x[i, d]))


@form
def _(xp, x, mass):
    pull = (sum((x[:, None, d] - x[:, d]) ** 2 for d in range(3)) + 0.1) ** -1.5 * mass
    return pull @ x - pull.sum(1, keepdims=True) * x


@operator((96, 1, 100), (96, 100), (96, 128, 100))
def rotation_score(head, angles, tails):
    """RotatE's, for a real head and real tails."""
    turn = topi.expand_dims(angles, 1)
    gap = square(head * topi.cos(turn) - tails) + square(head * topi.sin(turn))
    return topi.sum(topi.sqrt(gap + 1e-2), 2)


@form
def _(xp, head, angles, tails):
    gap = (head * xp.cos(angles)[:, None] - tails) ** 2 + (head * xp.sin(angles)[:, None]) ** 2
    return xp.sqrt(gap + 1e-2).sum(2)


@operator((8, 196, 128), (32, 128), (32, 128))
def vector_of_residuals(x, w, centres):
    """NetVLAD."""
    a = topi.nn.softmax(linear(x, w) * 0.1)
    return unit(
        summed((8, 32, 128), [196], lambda b, k, d, n: a[b, n, k] * (x[b, n, d] - centres[k, d]))
    )


@form
def _(xp, x, w, centres):
    a = xp.permute(xp.softmax(x @ w.T * 0.1, 2), (0, 2, 1))
    return _unit(xp, a @ x - a.sum(2, keepdims=True) * centres)


@operator(*[(64, 3, 49, 32)] * 3, (169, 3), Ids((49, 49), 169))
def window_bias_attention(q, k, v, table, ids):
    """Swin's, with its table of relative positions."""
    dots = summed((64, 3, 49, 49), [32], lambda b, h, i, j, d: q[b, h, i, d] * k[b, h, j, d])
    biased = te.compute(
        dots.shape, lambda b, h, i, j: dots[b, h, i, j] * 0.18 + table[ids[i, j], h]
    )
    p = topi.nn.softmax(biased)
    return summed(v.shape, [49], lambda b, h, i, d, j: p[b, h, i, j] * v[b, h, j, d])


@form
def _(xp, q, k, v, table, ids):
    scores = (q * 0.18) @ xp.permute(k, (0, 1, 3, 2)) + xp.permute(xp.rows(table, ids), (2, 0, 1))
    return xp.softmax(scores, 3) @ v


@operator((4, 8, 197, 197), (8, 8), (8, 8))
def talking_heads(scores, before, after):
    def mixed(x, w):
        return summed(x.shape, [8], lambda b, g, i, j, h: w[g, h] * x[b, h, i, j])

    return mixed(topi.nn.softmax(mixed(scores, before) * 0.25), after)


@form
def _(xp, scores, before, after):
    p = xp.softmax(((0.25 * before) @ scores.reshape(4, 8, -1)).reshape(scores.shape), 3)
    return (after @ p.reshape(4, 8, -1)).reshape(scores.shape)


@operator(*[(4, 400, 256)] * 2, (256, 31))
def conformer_conv(a, gate, w):
    """A gated linear unit, then a long filter along time."""
    padded = topi.nn.pad(a * topi.sigmoid(gate), (0, 15, 0))
    return summed(a.shape, [31], lambda n, t, c, k: padded[n, t + k, c] * w[c, k])


@form
def _(xp, a, gate, w):
    x = xp.permute(a * xp.sigmoid(gate), (0, 2, 1))
    return xp.permute(xp.conv(x, w[:, None], padding=15, groups=256), (0, 2, 1))


@operator((2, 32, 2000), (32, 32, 2), (32, 32, 2))
def gated_dilated_conv(x, w, v):
    """WaveNet's unit, with a dilation of 16."""
    padded = topi.nn.pad(x, (0, 0, 16), (0, 0, 0))

    def filtered(u):
        return summed(x.shape, [32, 2], lambda n, o, t, c, k: padded[n, c, t + 16 * k] * u[o, c, k])

    return topi.tanh(filtered(w) * 0.125) * topi.sigmoid(filtered(v) * 0.125)


@form
def _(xp, x, w, v):
    y = xp.conv(xp.pad(x, (16, 0)), 0.125 * xp.concatenate([w, v], 0), dilation=16)
    return xp.tanh(y[:, :32]) * xp.sigmoid(y[:, 32:])


@operator((4, 64, 60, 90), (16, 1, 1))
def pixel_shuffle_silu(x, bias):
    def element(n, c, y, z):
        return x[n, 4 * c + 2 * (y % 2) + z % 2, y // 2, z // 2]

    y = te.compute((4, 16, 120, 180), element) + bias
    return y * topi.sigmoid(y)


@form
def _(xp, x, bias):
    y = xp.permute(x.reshape(4, 16, 2, 2, 60, 90), (0, 1, 4, 2, 5, 3)).reshape(4, 16, 120, 180)
    return xp.silu(y + bias)


@operator(*[Uniform((4, 150, 200), 0, 1)] * 2)
def bilateral_filter(x, guide):
    """Over 5 x 5 pixels, padded with zeros."""
    values, guides = (topi.nn.pad(z, (0, 2, 2)) for z in (x, guide))

    def weight(n, i, j, r, s):
        return te.exp(-4 * square(guides[n, i + r, j + s] - guide[n, i, j]))

    def term(n, i, j, r, s):
        return weight(n, i, j, r, s) * values[n, i + r, j + s]

    return summed(x.shape, [5, 5], term) / summed(x.shape, [5, 5], weight)


@form
def _(xp, x, guide):
    weights = [xp.exp(-4 * (each - guide) ** 2) for each in shifted(xp, guide, 2)]
    pairs = zip(weights, shifted(xp, x, 2), strict=True)
    return sum(weight * value for weight, value in pairs) / sum(weights)


@operator((8, 96, 44, 44))
def soft_pool(x):
    """Each 2 x 2 square's mean, weighted by its softmax."""
    e, shape = topi.exp(x), (8, 96, 22, 22)

    def pooled(z):
        return summed(shape, [2, 2], lambda n, c, i, j, r, s: z[n, c, 2 * i + r, 2 * j + s])

    return pooled(e * x) / pooled(e)


@form
def _(xp, x):
    x = x.reshape(8, 96, 22, 2, 22, 2)
    e = xp.exp(x)
    return (e * x).sum((3, 5)) / e.sum((3, 5))


@operator(*[Uniform((6, 258, 258), 0, 1)] * 2)
def reaction_diffusion(u, v):
    """A step of the first of the Gray-Scott equations."""

    def element(n, i, j):
        here = u[n, i + 1, j + 1]
        around = u[n, i, j + 1] + u[n, i + 2, j + 1] + u[n, i + 1, j] + u[n, i + 1, j + 2]
        return (
            here
            + 0.16 * (around - 4 * here)
            - here * square(v[n, i + 1, j + 1])
            + 0.04 * (1 - here)
        )

    return te.compute((6, 256, 256), element)


@form
def _(xp, u, v):
    here, around = (
        u[:, 1:-1, 1:-1],
        u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:],
    )
    return here + 0.16 * (around - 4 * here) - here * v[:, 1:-1, 1:-1] ** 2 + 0.04 * (1 - here)


@operator((20000, 2), (65536, 4), Ids((20000, 4, 4), 65536))
def hash_encoding(weights, table, ids):
    """Instant-NGP's blend of four corners, at each of four levels."""
    p = topi.sigmoid(weights)

    def term(n, level, f, corner):
        along = [
            tirx.Select(bit == 0, p[n, d], 1 - p[n, d])
            for d, bit in enumerate([corner // 2, corner % 2])
        ]
        return along[0] * along[1] * table[ids[n, level, corner], f]

    return summed((20000, 4, 4), [4], term)


@form
def _(xp, weights, table, ids):
    a, b = xp.sigmoid(weights[:, 0]), xp.sigmoid(weights[:, 1])
    corners = xp.stack([a * b, a * (1 - b), (1 - a) * b, (1 - a) * (1 - b)], 1)
    return (corners[:, None, :, None] * xp.rows(table, ids)).sum(2)


@operator((2000, 48), (2000, 48), (48,), Ids((2000, 16), 2000))
def neighbour_attention(left, right, a, ids):
    """GATv2 over sixteen neighbours, with a smooth activation."""
    scores = summed(
        ids.shape, [48], lambda n, k, d: a[d] * te.tanh(left[n, d] + right[ids[n, k], d])
    )
    p = topi.nn.softmax(scores * 0.25)
    return summed(left.shape, [16], lambda n, d, k: p[n, k] * right[ids[n, k], d])


@form
def _(xp, left, right, a, ids):
    others = xp.rows(right, ids)
    p = xp.softmax((xp.tanh(left[:, None] + others) * a).sum(2) * 0.25, 1)
    return (p[..., None] * others).sum(1)


@operator((1024, 4 * 384), (1024, 384))
def memory_cell(gates, cell):
    """The pointwise part of an LSTM."""
    i, f, g, o = topi.split(gates, 4, 1)
    return topi.sigmoid(o) * topi.tanh(topi.sigmoid(f) * cell + topi.sigmoid(i) * topi.tanh(g))


@form
def _(xp, gates, cell):
    i, f, g, o = (gates[:, n : n + 384] for n in range(0, 4 * 384, 384))
    return xp.sigmoid(o) * xp.tanh(xp.sigmoid(f) * cell + xp.sigmoid(i) * xp.tanh(g))


@operator(*[(32, 3000)] * 2)
def partial_likelihood(risk, weights):
    """Cox's, for each patient in the order of their times."""
    return topi.sigmoid(weights) * (topi.log(topi.cumsum(topi.exp(risk), 1)) - risk)


@form
def _(xp, risk, weights):
    return xp.sigmoid(weights) * (xp.log(xp.cumsum(xp.exp(risk), 1)) - risk)


@operator((4, 1, 4000), Uniform((40, 1), 0.01, 0.2), Uniform((40, 1), 0.2, 0.45))
def sinc_filters(x, low, high):
    """SincNet's bands of 101 taps, at a stride of 4."""
    t = te.compute((101,), lambda k: (k.astype(x.dtype) - 50.25) * math.pi)
    bands = (topi.sin(2 * high * t) - topi.sin(2 * low * t)) / t
    return summed((4, 40, 975), [101], lambda n, o, i, k: x[n, 0, 4 * i + k] * bands[o, k])


@form
def _(xp, x, low, high):
    t = xp.constant([(k - 50.25) * math.pi for k in range(101)], x)
    return xp.conv(x, ((xp.sin(2 * high * t) - xp.sin(2 * low * t)) / t)[:, None], stride=4)
