"""The first thirty. The defaults and the fusion rules have since been improved on them."""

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

SUITE = Suite("fresh")
operator, form = SUITE.operator, SUITE.form


@operator((1200, 2 * 1376))
def geglu(x):
    """T5's gated activation, on the two halves of a projection."""
    value, gate = topi.split(x, 2, 1)
    return value * (gate * 0.5 * (1 + topi.erf(gate * math.sqrt(0.5))))


@form
def _(xp, x):
    half = x.shape[1] // 2
    return x[:, :half] * xp.gelu(x[:, half:])


@operator((2000, 896), (2000, 896), (896,))
def residual_rms_norm(x, residual, weight):
    total = x + residual
    return total * topi.rsqrt(mean(square(total), [1]) + 1e-5) * weight


@form
def _(xp, x, residual, weight):
    return xp.rms_norm(x + residual, weight)


@operator((6, 256, 1152), (6, 1, 1152), (6, 1, 1152))
def adaptive_layer_norm(x, scale, shift):
    """A diffusion transformer's modulation."""
    return normalised(x, [2]) * (1 + scale) + shift


@form
def _(xp, x, scale, shift):
    return xp.layer_norm(x) * (1 + scale) + shift


@operator((4, 96, 4410), Uniform((96, 1), 0.5, 2))
def snake(x, alpha):
    """BigVGAN's activation."""
    return x + square(topi.sin(alpha * x)) / alpha


@form
def _(xp, x, alpha):
    return x + xp.sin(alpha * x) ** 2 / alpha


@operator((8, 28, 28, 320), (320,), (320,))
def global_response_norm(x, gamma, beta):
    """From ConvNeXt V2."""
    size = topi.sqrt(topi.sum(square(x), (1, 2), keepdims=True))
    return gamma * (x * (size / (mean(size, [3]) + 1e-6))) + beta + x


@form
def _(xp, x, gamma, beta):
    size = xp.sqrt((x * x).sum((1, 2), keepdims=True))
    return gamma * (x * (size / (size.mean(3, keepdims=True) + 1e-6))) + beta + x


@operator((12, 240, 28, 28), (10, 240), (240, 10))
def squeeze_excite(x, down, up):
    hidden = linear(topi.squeeze(mean(x, [2, 3]), (2, 3)), down)
    gate = topi.sigmoid(linear(hidden * topi.sigmoid(hidden), up))
    return x * topi.expand_dims(gate, 2, 2)


@form
def _(xp, x, down, up):
    return x * xp.sigmoid(xp.silu(x.mean((2, 3)) @ down.T) @ up.T)[:, :, None, None]


@operator((18000, 80), Uniform((18000, 80), 0, 1))
def focal_loss(logits, targets):
    """RetinaNet's, summed over the classes."""
    p, entropy = topi.sigmoid(logits), softplus(logits) - logits * targets
    missed = p * (1 - targets) + (1 - p) * targets
    return topi.sum((0.75 - 0.5 * targets) * entropy * square(missed), 1)


@form
def _(xp, logits, targets):
    p, entropy = xp.sigmoid(logits), xp.softplus(logits) - logits * targets
    missed = p * (1 - targets) + (1 - p) * targets
    return ((0.75 - 0.5 * targets) * entropy * missed**2).sum(1)


@operator((60, 30522), (60, 30522))
def distillation(student, teacher):
    """The Kullback-Leibler divergence at a temperature of 2."""
    log_q, log_p = (topi.nn.log_softmax(x * 0.5) for x in (student, teacher))
    return topi.sum(topi.exp(log_p) * (log_p - log_q), 1)


@form
def _(xp, student, teacher):
    log_q, log_p = xp.log_softmax(student * 0.5, 1), xp.log_softmax(teacher * 0.5, 1)
    return (xp.exp(log_p) * (log_p - log_q)).sum(1)


@operator((900, 128), (900, 128))
def contrastive_loss(images, texts):
    """CLIP's, in both directions."""
    a, b = (x * topi.rsqrt(topi.sum(square(x), 1, keepdims=True)) for x in (images, texts))
    logits = linear(a, b) * 14.0
    rows, columns = logsumexp(logits), logsumexp(topi.transpose(logits))
    return te.compute(rows.shape, lambda i: rows[i] + columns[i] - 2 * logits[i, i])


@form
def _(xp, images, texts):
    a, b = (x / xp.sqrt((x * x).sum(1, keepdims=True)) for x in (images, texts))
    logits = (14.0 * a) @ b.T
    return xp.logsumexp(logits, 1) + xp.logsumexp(logits, 0) - 2 * logits.diagonal()


@operator((3000, 39), (64, 39), Uniform((64, 39), 0.1, 0.3))
def gaussian_mixture(x, centres, scales):
    """The log-likelihood under diagonal covariances, up to a constant."""
    shape = x.shape[0], centres.shape[0]
    far = summed(
        shape, x.shape[1:], lambda n, k, d: square((x[n, d] - centres[k, d]) * scales[k, d])
    )
    return logsumexp(topi.sum(topi.log(scales), 1) - 0.5 * far)


@form
def _(xp, x, centres, scales):
    far = (((x[:, None] - centres) * scales) ** 2).sum(2)
    return xp.logsumexp(xp.log(scales).sum(1) - 0.5 * far, 1)


@form
def _(xp, x, centres, scales):
    p = scales * scales
    far = (x * x) @ p.T - 2 * x @ (centres * p).T + (centres * centres * p).sum(1)
    return xp.logsumexp(xp.log(scales).sum(1) - 0.5 * far, 1)


@operator(Uniform((1400, 3), 0, 12))
def lennard_jones(x):
    """Each particle's energy, with a soft core."""
    near = 1 / (squared_distances(x, x) + 0.8)
    sixth = near * near * near
    return topi.sum(4 * (square(sixth) - sixth), 1)


@form
def _(xp, x):
    sixth = (1 / (sum((x[:, None, d] - x[:, d]) ** 2 for d in range(3)) + 0.8)) ** 3
    return (4 * (sixth * sixth - sixth)).sum(1)


@operator((1100, 8), (1300, 8), (1300,))
def matern_matvec(x, y, v):
    """A Gaussian process's kernel of order 5/2."""
    r = topi.sqrt(squared_distances(x, y) + 1e-3)
    return topi.sum((1 + r + square(r) * (1 / 3)) * topi.exp(-r) * v, 1)


def _matern(xp, squared, v):
    r = xp.sqrt(squared + 1e-3)
    return ((1 + r + r * r / 3) * xp.exp(-r)) @ v


@form
def _(xp, x, y, v):
    return _matern(xp, ((x[:, None] - y) ** 2).sum(2), v)


@form
def _(xp, x, y, v):
    return _matern(xp, abs((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T), v)


@operator((4, 513, 513), (4, 1, 513))
def sinkhorn_step(scores, v):
    """One turn of SuperGlue's normalisation, in logarithms."""
    u = topi.expand_dims(logsumexp(scores + v), 2)
    return -logsumexp(topi.transpose(scores - u, (0, 2, 1)))


@form
def _(xp, scores, v):
    return -xp.logsumexp(scores - xp.logsumexp(scores + v, 2)[:, :, None], 1)


@operator((2, 768, 1000), (768, 4), (768, 1))
def short_conv_silu(x, w, bias):
    """Mamba's causal filter."""
    padded = topi.nn.pad(x, (0, 0, 3), (0, 0, 0))
    y = summed(x.shape, [4], lambda n, c, t, k: padded[n, c, t + k] * w[c, k]) + bias
    return y * topi.sigmoid(y)


@form
def _(xp, x, w, bias):
    return xp.silu(xp.conv(xp.pad(x, (3, 0)), w[:, None], groups=len(w)) + bias)


@form
def _(xp, x, w, bias):
    padded, length = xp.pad(x, (3, 0)), x.shape[2]
    return xp.silu(sum(padded[:, :, k : k + length] * w[:, k, None] for k in range(4)) + bias)


@operator(*[(8, 28, 28, 32)] * 3)
def neighbourhood_attention(q, k, v):
    """Over 5 x 5 pixels, padded with zeros."""
    k, v = (topi.nn.pad(x, (0, 2, 2, 0)) for x in (k, v))
    scores = summed(
        (*q.shape[:3], 25),
        [32],
        lambda b, y, x, n, d: q[b, y, x, d] * k[b, y + n // 5, x + n % 5, d],
    )
    p = topi.nn.softmax(scores * 32**-0.5)
    return summed(
        q.shape, [5, 5], lambda b, y, x, d, r, s: p[b, y, x, 5 * r + s] * v[b, y + r, x + s, d]
    )


@form
def _(xp, q, k, v):
    scores = xp.stack([(q * each).sum(3) for each in shifted(xp, k, 2, 1)], 3)
    p = xp.softmax(scores * 32**-0.5, 3)
    return sum(p[..., n, None] * each for n, each in enumerate(shifted(xp, v, 2, 1)))


@operator((8, 8, 16, 28, 28), (8, 8, 9, 28, 28))
def involution(x, kernels):
    """A 3 x 3 filter for each pixel and each group of channels."""
    padded = topi.nn.pad(x, (0, 0, 0, 1, 1))
    return summed(
        x.shape,
        [3, 3],
        lambda n, g, c, y, z, r, s: padded[n, g, c, y + r, z + s] * kernels[n, g, 3 * r + s, y, z],
    )


@form
def _(xp, x, kernels):
    return sum(each * kernels[:, :, n, None] for n, each in enumerate(shifted(xp, x, 1)))


@operator((8, 72, 57, 57))
def blur_pool(x):
    """A binomial filter with a stride of 2, against aliasing."""
    padded, side = topi.nn.pad(x, (0, 0, 1, 1)), (x.shape[2] + 1) // 2
    taps = te.compute((3,), lambda r: tirx.Select(r == 1, 0.5, 0.25).astype(x.dtype))
    return summed(
        (*x.shape[:2], side, side),
        [3, 3],
        lambda n, c, y, z, r, s: padded[n, c, 2 * y + r, 2 * z + s] * (taps[r] * taps[s]),
    )


@form
def _(xp, x):
    taps = xp.constant([0.25, 0.5, 0.25], x)
    w = xp.repeat(taps[:, None] * taps, (x.shape[1], 1, 3, 3))
    return xp.conv(x, w, stride=2, padding=1, groups=x.shape[1])


@operator((8, 96, 27, 27))
def local_response_norm(x):
    padded = topi.nn.pad(x, (0, 2, 0, 0))
    energy = summed(x.shape, [5], lambda n, c, y, z, k: square(padded[n, c + k, y, z]))
    return x * topi.power(2 + 0.1 * energy, -0.75)


@form
def _(xp, x):
    return xp.local_response_norm(x)


@operator((4, 48, 45, 60), (4, 48, 90, 120))
def upsample_add(coarse, fine):
    """A feature pyramid's step, bilinear."""

    def between(read, at, count):
        other = te.min(te.max(at // 2 + 2 * (at % 2) - 1, 0), count - 1)
        return 0.75 * read(at // 2) + 0.25 * read(other)

    def element(n, c, y, x):
        def row(r):
            return between(lambda s: coarse[n, c, r, s], x, coarse.shape[3])

        return between(row, y, coarse.shape[2]) + fine[n, c, y, x]

    return te.compute(fine.shape, element)


@form
def _(xp, coarse, fine):
    return xp.doubled(coarse) + fine


@operator(*[Uniform((2, 3, 200, 300), 0, 1)] * 2)
def structural_similarity(x, y):
    """With a separable box of 7 x 7."""

    def blurred(z):
        n, c, h, w = z.shape
        rows = summed((n, c, h - 6, w), [7], lambda n, c, i, j, k: z[n, c, i + k, j])
        return summed((n, c, h - 6, w - 6), [7], lambda n, c, i, j, k: rows[n, c, i, j + k]) / 49

    return _similarity(*map(blurred, (x, y, x * x, y * y, x * y)))


def _similarity(a, b, aa, bb, ab):
    cross, own = a * b, a * a + b * b
    return (2 * cross + 0.01) * (2 * (ab - cross) + 0.03) / ((own + 0.01) * (aa + bb - own + 0.03))


@form
def _(xp, x, y):
    z, box = xp.concatenate([x, y, x * x, y * y, x * y], 1), xp.constant([[1 / 7] * 7] * 15, x)
    z = xp.conv(xp.conv(z, box[:, None, :, None], groups=15), box[:, None, None], groups=15)
    return _similarity(*(z[:, n : n + 3] for n in range(0, 15, 3)))


@form
def _(xp, x, y):
    def blurred(z):
        rows = sum(z[:, :, k : k + z.shape[2] - 6] for k in range(7))
        return sum(rows[..., k : k + z.shape[3] - 6] for k in range(7)) / 49

    return _similarity(*(blurred(z) for z in (x, y, x * x, y * y, x * y)))


@operator((6, 3, 321, 321))
def total_variation(x):
    """Charbonnier's smooth form, for each image."""

    def slope(n, c, i, j):
        here = x[n, c, i, j]
        return te.sqrt(square(x[n, c, i + 1, j] - here) + square(x[n, c, i, j + 1] - here) + 1e-3)

    return summed(x.shape[:1], [x.shape[1], x.shape[2] - 1, x.shape[3] - 1], slope)


@form
def _(xp, x):
    here = x[..., :-1, :-1]
    squared = (x[..., 1:, :-1] - here) ** 2 + (x[..., :-1, 1:] - here) ** 2
    return xp.sqrt(squared + 1e-3).sum((1, 2, 3))


@operator((1500, 100), (8,), (50, 100, 8))
def radial_kan(x, grid, w):
    """A Kolmogorov-Arnold layer with Gaussian bases."""
    bases = te.compute((*x.shape, 8), lambda n, i, g: te.exp(-square(x[n, i] - grid[g])))
    shape = x.shape[0], w.shape[0]
    return summed(shape, w.shape[1:], lambda n, o, i, g: bases[n, i, g] * w[o, i, g])


@form
def _(xp, x, grid, w):
    return xp.exp(-((x[..., None] - grid) ** 2)).reshape(len(x), -1) @ w.reshape(len(w), -1).T


@operator((1500, 64), (1500, 20, 64), Uniform((1500, 20), 0, 1), Ids((1500, 20), 1500))
def continuous_filter(x, filters, distances, ids):
    """SchNet's convolution, with its cosine cut-off."""
    cutoff = 0.5 * (topi.cos(distances * math.pi) + 1)
    return summed(x.shape, [20], lambda n, f, k: x[ids[n, k], f] * filters[n, k, f] * cutoff[n, k])


@form
def _(xp, x, filters, distances, ids):
    return (xp.rows(x, ids) * filters * (0.5 * (xp.cos(distances * math.pi) + 1))[..., None]).sum(1)


@operator(*[(90, 90, 32)] * 4)
def triangle_update(a, a_gate, b, b_gate):
    """AlphaFold's, over outgoing edges."""
    left, right = a * topi.sigmoid(a_gate), b * topi.sigmoid(b_gate)
    return summed(a.shape, [90], lambda i, j, c, k: left[i, k, c] * right[j, k, c])


@form
def _(xp, a, a_gate, b, b_gate):
    return xp.einsum("ikc,jkc->ijc", a * xp.sigmoid(a_gate), b * xp.sigmoid(b_gate))


@operator((2048, 27, 16))
def feature_interactions(x):
    """A recommender's products of each pair of embeddings."""
    return summed((x.shape[0], 27, 27), [16], lambda n, i, j, d: x[n, i, d] * x[n, j, d])


@form
def _(xp, x):
    return x @ xp.permute(x, (0, 2, 1))


@operator((12, 4000), (50,))
def soft_histogram(x, centres):
    shape = x.shape[0], centres.shape[0]
    return summed(shape, x.shape[1:], lambda n, b, i: te.exp(-8 * square(x[n, i] - centres[b])))


@form
def _(xp, x, centres):
    return xp.exp(-8 * (x[:, None] - centres[:, None]) ** 2).sum(2)


@operator(*[(16, 1200, 32)] * 3)
def linear_attention(q, k, v):
    """With the features elu(x) + 1."""

    def features(x):
        return te.compute(x.shape, lambda *at: te.if_then_else(x[at] > 0, x[at] + 1, te.exp(x[at])))

    q, k = features(q), features(k)
    memory = summed((16, 32, 32), [1200], lambda h, d, e, t: k[h, t, d] * v[h, t, e])
    mixed = summed(v.shape, [32], lambda h, t, e, d: q[h, t, d] * memory[h, d, e])
    return mixed / topi.sum(q * topi.sum(k, 1, keepdims=True), 2, keepdims=True)


@form
def _(xp, q, k, v):
    q, k = xp.elu(q) + 1, xp.permute(xp.elu(k) + 1, (0, 2, 1))
    return q @ (k @ v) / (q @ k.sum(2, keepdims=True))


@operator((1024, 768), (1024, 768), (8, 768), (768, 8))
def low_rank_adapter(x, base, down, up):
    return base + 2.0 * linear(linear(x, down), up)


@form
def _(xp, x, base, down, up):
    return base + (2.0 * (x @ down.T)) @ up.T


@operator((16000, 3), (128, 3), (128,))
def sine_layer(x, w, bias):
    """The first layer of a SIREN."""
    return topi.sin(linear(x, w) + bias)


@form
def _(xp, x, w, bias):
    return xp.sin(x @ w.T + bias)


@operator((4096, 96), Uniform((4096, 96), 0, 0.1), (4096, 96, 3))
def volume_rendering(density, steps, colours):
    """A radiance field's sum along each ray."""
    depth = softplus(density) * steps
    weights = (1 - topi.exp(-depth)) * topi.exp(depth - topi.cumsum(depth, 1))
    return topi.sum(topi.expand_dims(weights, 2) * topi.sigmoid(colours), 1)


@form
def _(xp, density, steps, colours):
    depth = xp.softplus(density) * steps
    weights = (1 - xp.exp(-depth)) * xp.exp(depth - xp.cumsum(depth, 1))
    return (weights[..., None] * xp.sigmoid(colours)).sum(1)
