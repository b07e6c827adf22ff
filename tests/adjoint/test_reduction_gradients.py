"""Reducers of every kind, with where=, init= and ranges that vary or are empty."""

import numpy as np
import pytest
import torch
from gradient_tools import (
    assert_matches_torch,
    compiled,
    gradients,
    interpreted,
    iterations,
    normal,
    placeholder,
)
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import adjoint
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.walks import producers_first

X = normal(3, 4)
product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))


def by_rows(reduce, bounds=lambda i: (0, 4), **options):
    """reduce(x[i, k]) over k in bounds(i), with options that are functions of (x, i, k)."""

    def build(x):
        def row(i):
            k = te.reduce_axis(bounds(i), "k")
            return reduce(x[i, k], axis=k, **{name: f(x, i, k) for name, f in options.items()})

        return te.compute((3,), row)

    return build


IRREGULAR = {
    "where": (by_rows(te.sum, where=lambda x, i, k: k > i), lambda x: x.triu(1).sum(1)),
    "where_data": (by_rows(te.sum, where=lambda x, i, k: x[i, k] > 0), lambda x: x.relu().sum(1)),
    "where_max": (by_rows(te.max, where=lambda x, i, k: k % 2 == 1), lambda x: x[:, 1::2].amax(1)),
    "where_prod": (
        by_rows(product, where=lambda x, i, k: k != 1),
        lambda x: x[:, [0, 2, 3]].prod(1),
    ),
    "init": (by_rows(te.sum, init=lambda *_: te.const(2, "float64")), lambda x: x.sum(1) + 2),
    "init_read": (by_rows(product, init=lambda x, i, k: x(i, 0)), lambda x: x.prod(1) * x[:, 0]),
    "init_max": (
        by_rows(te.max, lambda i: (1, 4), init=lambda x, i, k: x(i, 0)),
        lambda x: x.amax(1),
    ),
    "empty": (by_rows(product, lambda i: (2, 2)), lambda x: x[:, :0].prod(1)),
    "sometimes_empty": (by_rows(te.sum, lambda i: (0, i)), lambda x: x.tril(-1).sum(1)),
    "moving": (by_rows(te.sum, lambda i: (i, i + 2)), lambda x: x.triu().tril(1).sum(1)),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_irregular_reduction(name):
    ours, theirs = IRREGULAR[name]
    assert_matches_torch(ours, theirs, X, order=2, run=interpreted)


@pytest.mark.parametrize("name", IRREGULAR)
def test_gradient_does_not_inherit_tvms_wrong_forward_value(name):
    ours, theirs = IRREGULAR[name]
    x, head = torch.tensor(X, requires_grad=True), normal(3)
    (expected,) = torch.autograd.grad(theirs(x).exp().sin(), x, torch.tensor(head))
    assert_allclose(gradients(lambda x: topi.sin(topi.exp(ours(x))), X, head=head), [expected])


def test_ranges_read_from_data():
    def segment_sums(x, offsets):
        def segment(i):
            k = te.reduce_axis((offsets[i], offsets[i + 1]), "k")
            return te.sum(x[k] * x[k], axis=k)

        return te.compute((3,), segment)

    offsets = np.array([1, 3, 3, 5], "int32")
    (grad,) = gradients(segment_sums, np.arange(6.0), offsets, head=[1, 10, 100])
    assert_array_equal(grad, [0, 2, 4, 600, 800, 0])


def explicit_product(x):
    return x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3]


def test_product_with_any_number_of_zeros_to_third_order():
    x = normal(5, 4) * np.triu(np.ones((5, 4)))
    assert_matches_torch(lambda x: topi.prod(x, 1), explicit_product, x, order=3, run=interpreted)


def test_tuple_of_sums():
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda s, t: (te.const(0, s), te.const(0, t))
    )
    moments = by_rows(lambda v, axis: both((v, v * v), axis=axis))
    assert_matches_torch(moments, lambda x: (x.sum(1), (x * x).sum(1)), X, order=2)


def test_online_logsumexp():
    def combine(a, b):
        top = te.max(a[0], b[0])
        return top, a[1] * te.exp(a[0] - top) + b[1] * te.exp(b[0] - top)

    online = te.comm_reducer(combine, lambda s, t: (te.min_value(s), te.const(0, t)))

    def logsumexp(x):
        top, total = by_rows(lambda v, axis: online((v, te.const(1, "float64")), axis=axis))(x)
        return top + topi.log(total)

    assert_matches_torch(logsumexp, lambda x: x.logsumexp(1), X)
    assert_matches_torch(logsumexp, lambda x: x.logsumexp(1), X, order=2, run=interpreted)


def test_welford_whose_empty_states_cannot_be_combined():
    def combine(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count

    welford = te.comm_reducer(combine, lambda *dtypes: tuple(te.const(0, t) for t in dtypes))
    one, zero = te.const(1, "float64"), te.const(0, "float64")
    statistics = by_rows(lambda v, axis: welford((one, v, zero), axis=axis))
    assert_matches_torch(lambda x: statistics(x)[1:], lambda x: (x.mean(1), 3 * x.var(1)), X)


def test_users_argmax_gives_a_tie_to_one_point():
    def combine(a, b):
        return tuple(te.if_then_else(a[1] >= b[1], x, y) for x, y in zip(a, b, strict=True))

    argmax = te.comm_reducer(combine, lambda s, t: (te.const(-1, s), te.min_value(t)))
    largest = by_rows(lambda v, axis: argmax((axis.var, v), axis=axis))
    (grad,) = gradients(lambda x: largest(x)[1], np.array([[1.0, 3, 3, 0]] * 3))
    assert_array_equal(grad, [[0, 1, 0, 0]] * 3)

    x = placeholder((3, 4))
    y = largest(x)[1]
    assert iterations(adjoint.differentiate(y, [x], y), [y]) == 2 * iterations([y])


def test_identity_that_is_not_neutral():
    at_least_one = te.comm_reducer(lambda a, b: te.max(a, b), lambda dtype: te.const(1, dtype))
    assert_matches_torch(by_rows(at_least_one), lambda x: x.amax(1).clamp(min=1), X)


def reducer_kinds(outputs):
    importer = Importer()
    stages = [stage for op in producers_first(outputs) for stage in importer.stages(op)]
    return [stage.reducer.kind for stage in stages if stage.reducer]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_position_is_tracked_by_a_reducer_that_schedulers_recognise(kind, dtype):
    x = placeholder((3, 4), dtype=dtype)
    result = adjoint.differentiate(getattr(topi, kind)(x, 1), [x], placeholder((3,), "g", dtype))
    assert reducer_kinds(result) == [f"arg{kind}"]


def logsumexp(x, scale=1.0):
    top = topi.max(x, 1, keepdims=True)
    return top * scale + topi.log(topi.sum(topi.exp((x - top) * scale), 1, keepdims=True))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (topi.nn.softmax, lambda x: x.softmax(1)),
        (topi.nn.log_softmax, lambda x: x.log_softmax(1)),
        (lambda x: logsumexp(x, 0.3), lambda x: (x * 0.3).logsumexp(1, True)),
    ],
)
def test_a_maximum_that_cancels_is_not_followed(ours, theirs):
    assert_matches_torch(ours, theirs, X, order=2, run=interpreted, tolerance=1e-7)
    x = placeholder((3, 4))
    assert "argmax" not in reducer_kinds(adjoint.differentiate(ours(x), [x], ours(x)))


def shifted(x):
    return topi.exp(x - topi.max(x, 1, keepdims=True))


def torch_shifted(x):
    return (x - x.amax(1, True)).exp()


def normalised(ours, theirs):
    def build(x):
        e = shifted(x)
        return e / ours(e)

    return build, lambda x: torch_shifted(x) / theirs(torch_shifted(x))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (shifted, torch_shifted),
        normalised(lambda e: topi.sum(e, 1, True) + 1, lambda e: e.sum(1, True) + 1),
        normalised(lambda e: topi.sum(e, 0, True), lambda e: e.sum(0, True)),
        normalised(lambda e: topi.sum(e * e, 1, True), lambda e: (e * e).sum(1, True)),
        normalised(lambda e: topi.flip(e, 0), lambda e: e.flip(0)),
        normalised(
            lambda e: adjoint.stop_gradient(topi.sum(e, 1, True)), lambda e: e.sum(1, True).detach()
        ),
    ],
)
def test_a_maximum_that_does_not_cancel_is_followed(ours, theirs):
    assert_matches_torch(ours, theirs, X, run=interpreted)


def test_summands_of_a_maximum_that_cancels_add_up():
    x, head = placeholder((3, 4)), placeholder((3, 4), "head")
    result = adjoint.differentiate(topi.nn.softmax(x), [x], head)
    summands = list(result.adjoint_summands[x].values())
    assert len(summands) == 2
    total, *parts = compiled([x, head], [result[0] * 1.5, *summands], [X, normal(3, 4, seed=1)])
    assert_allclose(total / 1.5, sum(parts))
