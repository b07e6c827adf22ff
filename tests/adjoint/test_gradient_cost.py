"""The work and memory of gradients, counted and not timed."""

import itertools
import math
import random

import numpy as np
import pytest
from gradient_tools import (
    gradients,
    interpreted,
    iterations,
    new_operations,
    normal,
    placeholder,
    shape_of,
)
from numpy.testing import assert_array_equal
from tvm import te, topi

import adjoint
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.walks import producers_first

nn = topi.nn


def size(tensor):
    return math.prod(shape_of(tensor))


def cost_ratio(output, tensor):
    """The iterations of the gradient of `tensor`, over those of the forward pass plus its size."""
    result = adjoint.differentiate(output, [tensor], placeholder(output.shape, "head")).result
    largest = max(size(op.output(0)) for op in producers_first([output]))
    assert all(size(op.output(0)) <= 4 * largest for op in new_operations(result, [output]))
    return iterations(result, [output]) / (iterations([output]) + size(tensor))


def image(n):
    return placeholder((2, 8, n, n))


def on_image(operator):
    def build(n):
        x = image(n)
        return operator(x, n), [x]

    return build


def convolution(kernel, stride, dilation, groups):
    def build(n):
        x, w = image(n), placeholder((16, 8 // groups, kernel, kernel))
        return nn.group_conv2d_nchw(x, w, stride, kernel // 2, dilation, groups), [x, w]

    return build


def pool(kind, kernel, stride):
    return on_image(lambda x, n: nn.pool2d(x, (kernel,) * 2, (stride,) * 2, (1, 1), (0,) * 4, kind))


def resize(method, factor):
    return on_image(
        lambda x, n: topi.image.resize2d(x, [0.0] * 4, (int(n * factor),) * 2, method=method)
    )


def weighted_diagonal(n):
    a, w, k = placeholder((n, n)), placeholder((50,)), te.reduce_axis((0, 50))
    return te.compute((n,), lambda i: te.sum(te.sin(a[i, i] * w[k]), axis=k)), [a, w]


def band(n):
    q, keys, d = placeholder((n, 16)), placeholder((n + 8, 16)), te.reduce_axis((0, 16))
    return te.compute((n, 9), lambda i, j: te.sum(q[i, d] * keys[i + j, d], axis=d)), [q, keys]


def pairwise(n):
    a, b, k = placeholder((n, 16)), placeholder((n, 16)), te.reduce_axis((0, 16))
    return te.compute((n, n), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), axis=k)), [a, b]


OPERATORS = {
    **{
        f"conv_k{k}_s{s}_d{d}_g{g}": convolution(k, s, d, g)
        for k, s, d, g in itertools.product((1, 2, 3), (1, 2, 3), (1, 2, 3), (1, 4))
    },
    **{
        f"{kind}_pool_k{k}_s{s}": pool(kind, k, s)
        for kind, (k, s) in itertools.product(("max", "avg"), [(2, 2), (3, 1), (3, 2), (2, 3)])
    },
    "reshape": on_image(lambda x, n: topi.reshape(x, (n // 3, 6, 4 * n, 2))),
    "roll": on_image(
        lambda x, n: te.compute(
            x.shape, lambda *i: x(*[(a + 1) % int(m) for a, m in zip(i, x.shape, strict=True)])
        )
    ),
    "tile": on_image(lambda x, n: topi.tile(x, (1, 1, 2, 3))),
    "reflect": on_image(lambda x, n: nn.reflect_pad(x, (0, 0, 3, 3), (0, 0, 3, 3))),
    "clamp": on_image(lambda x, n: nn.replicate_pad(x, (0, 0, 3, 3), (0, 0, 3, 3))),
    "nearest_up": resize("nearest_neighbor", 2),
    "nearest_odd": resize("nearest_neighbor", 1.7),
    "nearest_down": resize("nearest_neighbor", 0.4),
    "product": on_image(lambda x, n: topi.prod(x, 3)),
    "softmax": on_image(lambda x, n: nn.softmax(x)),
    "diagonal": weighted_diagonal,
    "band": band,
    "pairwise": pairwise,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_gradient_costs_at_most_four_forward_passes(name):
    small, large = (
        [cost_ratio(output, tensor) for tensor in inputs]
        for output, inputs in map(OPERATORS[name], (24, 240))
    )
    assert max(small + large) <= 4
    # Padding is a larger share of a small forward pass, which lowers its ratio a little.
    assert all(after <= max(1.15 * before, 0.5) for before, after in zip(small, large, strict=True))


@pytest.mark.parametrize("factor", [0.5, 1.3, 2])
def test_bilinear_resize_is_linear_for_each_of_its_four_reads(factor):
    for n in (30, 300):
        output, (x,) = resize("linear", factor)(n)
        assert cost_ratio(output, x) <= 4 * 4


@pytest.mark.parametrize(("n", "pooled"), [(24, 7), (240, 7), (2400, 7), (240, 70), (24, 50)])
def test_adaptive_pooling_visits_only_the_windows_that_can_overlap(n, pooled):
    x = image(n)
    assert cost_ratio(nn.adaptive_pool(x, (pooled, pooled), "avg"), x) <= 4


@pytest.mark.parametrize("rank", [2, 3])
def test_windows_that_are_long_next_to_the_output(rank):
    convolve = {2: nn.conv2d_nchw, 3: lambda *args: nn.conv3d_ncdhw(*args, groups=1)}[rank]
    for k, s, d, outputs in [(3, 2, 3, 4), (3, 2, 3, 5), (3, 1, 1, 3), (3, 2, 1, 2), (7, 3, 2, 7)]:
        x = placeholder((1, 2, *[s * (outputs - 1) + d * (k - 1) + 1] * rank))
        w = placeholder((256, 2, *[k] * rank))
        assert cost_ratio(convolve(x, w, s, 0, d), x) <= 4, (k, s, d, outputs)


@pytest.mark.parametrize("stride", [2, 3])
def test_strided_convolution_multiplies_no_zeros(stride):
    x, w = placeholder((1, 8, 120, 120)), placeholder((64, 8, 6, 6))
    assert cost_ratio(nn.conv2d_nchw(x, w, stride, 0, 1), x) < 1.1


def test_two_differently_indexed_reads_stay_quadratic():
    a = placeholder((100, 100))
    y = te.compute(a.shape, lambda i, j: a[i, j] + a[j, i])
    assert iterations(adjoint.differentiate(y, [a], placeholder(a.shape))) == 100 * 100


def test_any_reshape_is_one_copy():
    rng = random.Random(0)

    def factorisation(primes):
        shape = [1] * rng.randint(1, 5)
        for prime in primes:
            shape[rng.randrange(len(shape))] *= prime
        return tuple(shape)

    for _ in range(150):
        primes = rng.choices([2, 2, 3, 5, 7], k=rng.randint(1, 6))
        x, shape = placeholder(factorisation(primes)), factorisation(primes)
        head, value = placeholder(shape, "head"), normal(*shape)
        result = adjoint.differentiate(topi.reshape(x, shape), [x], head).result
        assert iterations(result) == size(x), (x.shape, shape)
        assert_array_equal(interpreted([head], result, [value])[0], value.reshape(shape_of(x)))


def guards(build):
    x = placeholder((2, 3, 8, 8))
    y = build(x)
    result = adjoint.differentiate(y, [x], placeholder(y.shape, "head"))
    importer = Importer(keep_guards=True)
    stages = [stage for op in producers_first(result) for stage in importer.stages(op)]
    return sum(e.op == "vanishes" for stage in stages for e in adjoint.ir.expr.walk(stage.exprs))


def test_products_are_guarded_only_behind_a_branch():
    w = placeholder((3, 3, 3, 3), "w")
    assert guards(lambda x: nn.conv2d(nn.conv2d(topi.exp(x), w, 1, 1, 1), w, 1, 1, 1)) == 0
    assert guards(lambda x: nn.relu(x * 2 + 1)) == 0
    assert guards(lambda x: nn.relu(topi.exp(x))) == 1


def test_long_chain_hits_no_recursion_limit():
    x = y = placeholder((2,))
    for _ in range(5000):
        y = te.compute((2,), (lambda previous: lambda i: te.sin(previous[i]))(y))
    result = adjoint.differentiate(y, [x], placeholder((2,), "head"))
    assert len(new_operations(result, [y])) == 5000


def test_tensor_with_many_consumers():
    def fan_out(x):
        return topi.elemwise_sum([x * float(n) for n in range(2, 302)])

    assert_array_equal(gradients(fan_out, np.ones(2), run=interpreted), [[sum(range(2, 302))] * 2])
