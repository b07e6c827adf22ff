"""`check_gradients` and `equations`."""

import pickle

import numpy as np
import pytest
from gradient_tools import placeholder
from tvm import te, topi

import adjoint


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_right_gradients_pass(dtype):
    x, w = placeholder((4, 3), dtype=dtype), placeholder((3, 2), "w", dtype)
    report = adjoint.check_gradients(topi.sigmoid(topi.matmul(x, w)), [x, w])
    assert report.ok
    assert report.checked == 18


def test_third_order_in_float32_with_indices_and_a_symbolic_size():
    x, ids = placeholder((te.var("n"), 3), dtype="float32"), placeholder((4,), "ids", "int64")
    y = te.compute((4, 3), lambda i, j: te.log(x[ids[i], j]))
    assert adjoint.check_gradients(topi.nn.softmax(y), [x, ids], order=3, samples=5).checked == 15


def test_opaque_operator_in_float32():
    x = placeholder((3, 4), dtype="float32")
    assert adjoint.check_gradients(topi.cumprod(x, 1), x).ok


def test_worst_mismatch_is_located():
    x = placeholder((3, 4), "weights")
    y = topi.sin(x)

    def wrong_in_one_place(y, deps, g):
        def element(i, j):
            return g[i, j] * te.cos(x[i, j]) + te.all(i == 1, j == 2).astype("float64") * 0.01

        return [te.compute(x.shape, element)]

    with pytest.raises(
        adjoint.GradientMismatchError, match=r"order 1, is weights\[1, 2\]"
    ) as caught:
        adjoint.check_gradients(y, [x], override={y: ([x], wrong_in_one_place)})
    report = pickle.loads(pickle.dumps(caught.value)).report
    assert not report.ok
    assert report.analytic - report.numeric == pytest.approx(0.01)


def test_mismatch_that_only_shows_at_second_order():
    x = placeholder((3,))
    y = topi.sin(x)
    override = {y: ([x], lambda y, deps, g: [g * adjoint.stop_gradient(topi.cos(x))])}
    assert adjoint.check_gradients(y, [x], override=override).ok
    with pytest.raises(adjoint.GradientMismatchError, match="order 2"):
        adjoint.check_gradients(y, [x], order=2, override=override)


def test_nan_gradient_is_a_mismatch():
    x = placeholder((2,))
    y = topi.exp(x)
    with pytest.raises(adjoint.GradientMismatchError, match="nan against"):
        adjoint.check_gradients(y, [x], override={y: ([x], lambda y, deps, g: [topi.log(-1 - y)])})


def test_bad_arguments_to_the_checker():
    x = placeholder((2,))
    y = topi.log(x)
    for arguments, message in [
        ((y, [x], [np.ones(3)]), r"has shape \(3,\), not \(2,\)"),
        ((y, [x], [-np.ones(2)]), "not finite"),
        ((y, [y]), "only placeholders"),
        ((y, []), "nothing to check"),
    ]:
        with pytest.raises(ValueError, match=message):
            adjoint.check_gradients(*arguments)


def test_the_checker_draws_divisors_and_computed_indices_in_range():
    x, count = placeholder((7,)), placeholder((5,), "count", "int32")
    y = te.compute((5,), lambda i: x[2 * count[i] + 1] * (12 // count[i]).astype("float64"))
    assert adjoint.check_gradients(y, [x]).checked == 7


def test_equations_of_a_gradient():
    x, w, k = placeholder((6,)), placeholder((3,), "w"), te.reduce_axis((0, 3), "k")
    y = te.compute((4,), lambda i: te.sum(x[i + k] * w[k], axis=k), "y")
    (dw,) = adjoint.differentiate(y, [w], placeholder((4,), "g"))
    assert adjoint.equations(dw).splitlines()[:2] == ["g: float64[4]", "x: float64[6]"]
    assert adjoint.equations(dw).splitlines()[2] in (
        f"d_w[k] = sum(g[i] * x[{index}] for i < 4)  # float64[3]" for index in ("i + k", "k + i")
    )


def test_equations_give_each_tensor_its_own_name():
    x = te.placeholder((te.var("n"),), name="compute")
    y = topi.exp(topi.exp(x))
    assert adjoint.equations([topi.cumsum(y), y]).splitlines() == [
        "compute: float32[n]",
        "compute_2[i0] = exp(compute[i0])  # float32[n]",
        "compute_3[i0] = exp(compute_2[i0])  # float32[n]",
        "cumsum_generic = opaque(compute_3)  # float32[n]",
    ]
    assert adjoint.equations(-y, given=[y]).count("\n") == 1
