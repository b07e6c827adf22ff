import numpy as np
import pytest
from gradient_tools import interpreted, placeholder
from numpy.testing import assert_allclose
from tvm import te, topi

import adjoint


def test_several_outputs_and_an_input_that_one_ignores():
    x, w, dx, dw = inputs = [placeholder((3,), name) for name in ("x", "w", "dx", "dw")]
    a, b, da, db = arrays = list(np.random.default_rng(0).standard_normal((4, 3)))
    pushed = adjoint.jvp([topi.sum(topi.sin(x) * w), topi.exp(x)], [x, w], [dx, dw])
    total, each = interpreted(inputs, pushed, arrays)
    assert_allclose(total, np.sum(np.cos(a) * da * b + np.sin(a) * db))
    assert_allclose(each, np.exp(a) * da)


def test_a_branch_that_is_not_taken_stays_exactly_zero():
    x, dx = placeholder((2,)), placeholder((2,), "dx")
    root = topi.sqrt(x)
    y = te.compute((2,), lambda i: te.if_then_else(x[i] > 0, root[i], te.const(0, "float64")))
    (ours,) = interpreted([x, dx], adjoint.jvp(y, x, dx), [np.array([4.0, -1]), np.ones(2)])
    assert ours.tolist() == [0.25, 0]


def test_mistakes():
    x = placeholder((3,))
    with pytest.raises(ValueError, match="one tangent per input"):
        adjoint.jvp(topi.exp(x), [x], [])
    for shape in (3, 1), (4,):
        with pytest.raises(ValueError, match="shape"):
            adjoint.jvp(topi.exp(x), [x], [placeholder(shape, "dx")])
