"""Gradients of scans, run by NumPy, so that no schedule plays a part."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scan_programs import CASES, ONLY_FLOAT32, affine, derivatives, first_rows, state_like
from tvm import te, topi

import adjoint
from adjoint.checking.runner import runner_for
from adjoint.graph import Graph
from adjoint.ir.tvm.walks import producers_first


def run(inputs, outputs, arrays):
    return runner_for(Graph(), inputs, outputs, {})(arrays)


@pytest.mark.parametrize("name", CASES)
def test_three_orders_are_pytorchs(name):
    dtype, tolerance = ("float32", 1e-4) if name in ONLY_FLOAT32 else ("float64", 1e-9)
    inputs, outputs, arrays, expected = derivatives(CASES[name], dtype, 2 + (name == "two_states"))
    for ours, theirs in zip(run(inputs, outputs, arrays), expected, strict=True):
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def test_a_jacobian_and_a_head_with_leading_dimensions():
    case = CASES["two_steps_back"]
    inputs, arrays = case.placeholders(), case.arrays()
    jacobians = adjoint.differentiate(case.formula(*inputs), inputs)
    expected = torch.autograd.functional.jacobian(case.twin, tuple(map(torch.tensor, arrays)))
    for ours, theirs in zip(run(inputs, list(jacobians), arrays), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-12)


def test_one_reverse_scan_serves_all_the_states():
    (x,) = CASES["two_states"].placeholders()
    gradients = adjoint.differentiate(topi.sum(CASES["two_states"].formula(x)), [x])
    assert sum(isinstance(op, te.ScanOp) for op in producers_first(gradients)) == 2


def test_check_gradients_with_a_symbolic_length_and_fdiff():
    a, x = (te.placeholder((length, 3)) for length in [te.var("length")] * 2)
    y = topi.cumsum(topi.tanh(affine(a, x)), 1)
    assert adjoint.check_gradients(y, [a, x], order=2).ok
    assert adjoint.check_gradients(affine(a, x), [a, x], fdiff=adjoint.DiffBuildingBlock).ok


def spiking(x, spike_of):
    s = state_like(x)
    level = te.compute(x.shape, lambda t, i: s[t - 1, i] + x[t, i], "level")
    spike = spike_of(level)
    return te.scan(first_rows(x), level * 0.5 - spike, s), level, spike


def test_an_override_and_stop_gradient_act_inside_the_body():
    x, array = te.placeholder((4, 1), "float64"), np.full((4, 1), 0.7)
    y, level, spike = spiking(x, topi.floor)
    passing = {spike: ([level], lambda spike, deps, head: [head * 0.25])}
    (overridden,) = adjoint.differentiate(topi.sum(y), [x], override=passing)
    stopped = spiking(x, lambda v: v * 0.25 + adjoint.stop_gradient(topi.floor(v) - v * 0.25))[0]
    for gradient in overridden, adjoint.differentiate(topi.sum(stopped), [x])[0]:
        assert_allclose(run([x], [gradient], [array])[0].ravel(), [85 / 64, 21 / 64, 5 / 16, 1 / 4])


def test_an_override_replaces_the_whole_scan():
    a, x = CASES["affine"].placeholders()
    y = affine(a, x)
    (gradient,) = adjoint.differentiate(y, [x], a, override={y: ([x], lambda y, _, g: [g * y])})
    arrays = CASES["affine"].arrays()
    assert_allclose(*run([a, x], [gradient, a * y], arrays))


def test_steps_that_nothing_reads_pass_on_exact_zeros():
    a, x = (te.placeholder((4, 1), "float64") for _ in range(2))
    y = affine(a, x)
    gradients = adjoint.differentiate(te.compute((), lambda: y[1, 0]), [a, x])
    factors = np.array([[1], [2], [np.nan], [np.inf]])
    da, dx = run([a, x], list(gradients), [factors, np.full((4, 1), 3.0)])
    assert_array_equal([da.ravel(), dx.ravel()], [[0, 3, 0, 0], [2, 1, 0, 0]])


def test_equations_show_the_body():
    text = adjoint.equations(affine(*CASES["affine"].placeholders()))
    assert "scan = scan:" in text
    assert "    update[t, i] = scan[t, i] * x0[t + 1, i] + x1[t + 1, i]" in text


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda s, t, i: s[t + 1, i], r"'update' reads s\[t \+ 1, i\], which is not computed yet"),
        (lambda s, t, i: s[t, i - 1], r"reads s\[t, i - 1\], which is not computed yet"),
        (lambda s, t, i: s[t // 2, i], "not a fixed number of steps back"),
        (lambda s, t, i: (s * 2)[0, i], "one index must be t plus a constant"),
        (lambda s, t, i: topi.cumsum(s, 1)[t - 1, i], "write it with te.compute"),
    ],
)
def test_a_read_that_no_step_can_make_is_named(read, message):
    x = te.placeholder((5, 3), name="x")
    s = state_like(x)
    y = te.scan(first_rows(x), te.compute(x.shape, lambda t, i: read(s, t, i), "update"), s)
    with pytest.raises(ValueError, match=message):
        adjoint.differentiate(y, [x], x)


def test_a_tensor_of_the_body_is_no_input():
    y, level, _ = spiking(te.placeholder((4, 1)), topi.floor)
    with pytest.raises(adjoint.NotDifferentiableError, match="'level' exists only inside"):
        adjoint.differentiate(topi.sum(y), [level])


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda h, x: h + x, {}, "must return a pair"),
        (lambda h, x: (topi.sum(h), None), {}, "a carry like init"),
        (lambda h, x: (h, None), {"length": 3}, "one number of steps"),
        (lambda h, x: (topi.cumsum(h), None), {}, "inside a step"),
        (lambda h, x: (h, 1.0), {}, "expected a te.Tensor"),
    ],
)
def test_mistakes_in_a_step_function(step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adjoint.scan(step, te.placeholder((3,)), te.placeholder((5, 3)), **options)
