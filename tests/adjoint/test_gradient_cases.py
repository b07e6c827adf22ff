"""Small inputs that broke other systems, and the conventions at kinks."""

import math

import numpy as np
import pytest
from gradient_tools import compiled, gradients, placeholder
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import adjoint


def elementwise(function):
    return lambda *xs: te.compute(xs[0].shape, lambda *i: function(*(x(*i) for x in xs)))


def floats(*values, dtype="float64"):
    return np.array(values, dtype)


def test_diagonal_read():
    (grad,) = gradients(
        lambda a: te.compute((3,), lambda i: a[i, i]), np.ones((3, 3)), head=[4, 6, 9]
    )
    assert_array_equal(grad, np.diag([4, 6, 9]))


@pytest.mark.parametrize(("reduce", "x"), [(topi.max, (3, 3, 1)), (topi.min, (1, 1, 3))])
def test_tied_extreme_goes_to_the_first_position(reduce, x):
    assert_array_equal(gradients(reduce, floats(*x))[0], [1, 0, 0])


def test_ties_follow_the_row_major_order_of_the_reduce_axes():
    def by_columns(x):
        row, column = te.reduce_axis((0, 2)), te.reduce_axis((0, 2))
        return te.compute((), lambda: te.max(x[row, column], axis=[column, row]))

    x = np.array([[0.0, 5], [5, 0]])
    assert_array_equal(gradients(topi.max, x)[0], [[0, 1], [0, 0]])
    assert_array_equal(gradients(by_columns, x)[0], [[0, 0], [1, 0]])


def test_maximum_of_infinities_and_nan():
    x = np.array([[-np.inf, -np.inf], [1, np.nan]])
    assert_array_equal(gradients(lambda x: topi.max(x, 1), x)[0], [[1, 0], [0, 1]])


def test_tie_between_two_tensors():
    assert_array_equal(gradients(topi.maximum, floats(2), floats(2)), [[1], [0]])
    assert_array_equal(gradients(topi.minimum, floats(2), floats(2)), [[0], [1]])


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: te.max(x, 0), 1),
        (lambda x: te.max(te.const(0, "float64"), x), 1),
        (lambda x: te.min(x, 0), 0),
        (lambda x: te.min(te.const(0, "float64"), x), 0),
        (te.abs, 1),
        (lambda x: te.max(x, 0) + te.log(1 + te.exp(-te.abs(x))), 0.5),
        *[(function, 0) for function in (te.floor, te.ceil, te.round, te.trunc, te.nearbyint)],
        (lambda x: (x >= 0).astype("float64") + x.astype("int32").astype("float64"), 0),
    ],
)
def test_slope_at_zero(function, slope):
    assert_array_equal(gradients(elementwise(function), floats(0))[0], [slope])


def test_nan_in_the_branch_not_taken():
    branch = elementwise(lambda x: te.if_then_else(x > 0, te.sqrt(x), 3 * x))
    assert_array_equal(gradients(branch, floats(-2, 0, 4))[0], [3, 3, 0.25])


def _masked_root(x):
    return topi.where(
        topi.greater(x, 0), topi.sqrt(topi.log(x + 1) * topi.log(x + 1) * 0.25 + x * x * x), 3 * x
    )


def test_nan_in_a_branch_several_stages_back():
    assert_array_equal(gradients(_masked_root, floats(-2, -1, 0))[0], [3, 3, 3])


def test_branch_not_taken_stays_zero_at_higher_orders():
    x = placeholder((3,))
    y = topi.where(topi.greater(x, 0), topi.sqrt(x) * topi.log(x), x * x * x)
    derivatives = [y]
    for _ in range(3):
        derivatives += adjoint.differentiate(topi.sum(derivatives[-1]), [x])
    found = compiled([x], derivatives[1:], [[-2, 0, 1]])
    assert_allclose(found, [[12, 0, 1], [-12, 0, 0], [6, 6, -0.25]], atol=1e-12)


def test_missing_targets_do_not_reach_the_weights():
    def loss(w, x, target):
        error = topi.matmul(x, w) - target
        return topi.where(topi.isnan(target), topi.full_like(target, 0), error * error)

    x, target = np.array([[1.0, 2], [np.nan, np.inf]]), np.array([[1], [np.nan]])
    assert_array_equal(gradients(loss, np.ones((2, 1)), x, target)[0], [[4], [8]])


def test_elements_that_nothing_reads_get_zero():
    def picked(p, index):
        return topi.take(topi.log(p), index, mode="clip")

    assert_array_equal(gradients(picked, floats(0, 0.5, -1), np.array([1]))[0], [0, 2, 0])


def test_a_gradient_that_happens_to_be_zero_keeps_its_derivative():
    x = placeholder((1,))
    root = topi.where(topi.greater(x, 0), topi.sqrt(x), x)
    (slope,) = adjoint.differentiate(topi.sum((root - 2) * (root - 2)), [x])
    (curvature,) = adjoint.differentiate(topi.sum(slope), [x])
    assert_allclose(compiled([x], [slope, curvature], [[4]]), [[0], [0.125]])


def test_a_users_own_test_for_zero_is_an_ordinary_branch():
    entropy = elementwise(lambda p: te.if_then_else(p == 0, 0 * p, p * te.log(p)))
    assert_array_equal(gradients(entropy, floats(0, 1))[0], [0, 1])


@pytest.mark.parametrize("x", [(1e-30, 1e-30, 1e10), (1e30, 1e15, 1e15)])
@pytest.mark.parametrize("scattered", [False, True])
def test_a_product_may_leave_float32_where_its_gradient_does_not(x, scattered):
    def by_scatter(x):
        first = topi.full((1, 3), "int32", 0)
        return topi.scatter_nd(topi.full((1,), "float32", 1.0), first, x, "mul")

    x = np.array(x, "float32")
    with np.errstate(over="ignore"):
        expected = (x.prod(dtype="float64") / x).astype("float32")
    assert_allclose(gradients(by_scatter if scattered else topi.prod, x)[0], expected, rtol=1e-6)


def test_power_at_base_zero():
    da, db = gradients(topi.power, floats(0, 3, 0), floats(2, 2, 0))
    assert_allclose(da, [0, 6, 0])
    assert_allclose(db, [0, 9 * math.log(3), 0])


@pytest.mark.parametrize(("x", "grad"), [((5, 0, 7), (0, 35, 0)), ((0, 0, 7), (0, 0, 0))])
def test_product_with_zeros(x, grad):
    assert_array_equal(gradients(topi.prod, floats(*x))[0], grad)


def test_grouped_strided_convolution():
    x, w = np.arange(1.0, 11).reshape(1, 2, 5), np.arange(1.0, 5).reshape(2, 1, 2)
    dx, dw = gradients(lambda x, w: topi.nn.group_conv1d_ncw(x, w, 2, 0, 1, 2), x, w)
    assert_array_equal(dx[0], [[1, 2, 1, 2, 0], [3, 4, 3, 4, 0]])
    assert_array_equal(dw[:, 0], [[4, 6], [14, 16]])


def test_stride_with_dilation():
    x, w = np.arange(1.0, 7).reshape(1, 1, 6), floats(1, 10).reshape(1, 1, 2)
    dx, dw = gradients(lambda x, w: topi.nn.conv1d_ncw(x, w, 2, 0, 2), x, w)
    assert_array_equal(dx.ravel(), [1, 0, 11, 0, 10, 0])
    assert_array_equal(dw.ravel(), [4, 8])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_repeated_gather_indices(dtype):
    def gather(x, index):
        return te.compute(index.shape, lambda i: x[index[i].astype("int64")])

    (grad,) = gradients(gather, np.ones(3), np.array([2, 0, 2], dtype), head=[1, 10, 100])
    assert_array_equal(grad, [10, 0, 101])


def test_integer_tensor_among_the_dependencies():
    x, index = placeholder((3,)), placeholder((2,), "index", "int32")
    total = topi.sum(te.compute((2,), lambda i: x[index[i]]))
    adjoints = adjoint.differentiate(total).adjoints
    assert index not in adjoints
    assert_array_equal(compiled([index], [adjoints[x]], [[1, 1]]), [[0, 2, 0]])
    assert_array_equal(compiled([], adjoint.differentiate(total, [index]).result, []), [[0, 0]])


def test_float16_accumulates_in_float32():
    (grad,) = gradients(lambda x: topi.broadcast_to(x, (5000,)), floats(1, dtype="float16"))
    assert grad.dtype == np.float16
    assert_array_equal(grad, [5000])


def test_float16_gradients_are_not_rounded_between_stages():
    def scaled(x):
        return topi.broadcast_to(x * 0.125, (100_000,))

    assert_array_equal(gradients(scaled, floats(1, dtype="float16"))[0], [np.float16(12_500)])


def test_denominators_are_not_squared():
    large = floats(1e25, dtype="float32")
    assert_allclose(gradients(topi.divide, large, large), [[1e-25], [-1e-25]], rtol=1e-6)
    assert_allclose(gradients(topi.atan2, large, large), [[5e-26], [-5e-26]], rtol=1e-6)


def test_second_order_with_a_shared_operand():
    x = placeholder(())
    (first,) = adjoint.differentiate(te.compute((), lambda: x() / (x() * x() + 1)), [x])
    (second,) = adjoint.differentiate(first, [x])
    assert_allclose(compiled([x], [first, second], [2]), [-0.12, 0.032])


def test_second_order_across_inputs():
    w, x = placeholder((), "w"), placeholder(())
    (slope,) = adjoint.differentiate(w * x, [x])
    assert compiled([w, x], adjoint.differentiate(slope * slope, [w]).result, [3, 5]) == [6]


def test_one_tensor_twice_in_a_tuple():
    (grad,) = gradients(lambda x: topi.concatenate([x, x]), np.ones(2), head=[1, 2, 10, 20])
    assert_array_equal(grad, [11, 22])
