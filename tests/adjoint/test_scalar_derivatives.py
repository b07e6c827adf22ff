"""Every float intrinsic, cast and Let, in every float type."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from gradient_tools import (
    assert_matches_torch,
    compiled,
    gradients,
    interpreted,
    normal,
    placeholder,
)
from numpy.testing import assert_allclose
from tvm import te, tirx, topi

import adjoint
from adjoint.ir.numeric import INTRINSICS
from adjoint.rules.scalar import RULES

INSIDE = np.array([0.15, 0.4, 0.85])
SIGNED, OTHER = np.array([-2.3, 0.7, 1.6]), np.array([0.9, -1.7, 0.6])

UNARY = {
    **dict.fromkeys(["log", "log2", "log10", "log1p", "sqrt", "rsqrt"], INSIDE),
    **dict.fromkeys(["asin", "acos", "atanh"], INSIDE - 0.5),
    **dict.fromkeys(["exp", "exp2", "sigmoid", "erf", "sin", "cos", "tan", "atan", "abs"], SIGNED),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "floor", "ceil", "trunc", "round"], SIGNED),
    "acosh": INSIDE + 1,
}
BINARY = {
    "atan2": torch.atan2,
    "hypot": torch.hypot,
    "copysign": torch.copysign,
    "logaddexp": torch.logaddexp,
}


def pointwise(function):
    return lambda *xs: te.compute(xs[0].shape, lambda i: function(*(x[i] for x in xs)))


def test_every_intrinsic_has_a_rule():
    assert set(INTRINSICS) - set(RULES) == {"isnan"}


@pytest.mark.parametrize("name", UNARY)
def test_unary_to_third_order(name):
    ours, theirs = pointwise(getattr(tirx, name)), getattr(torch, name)
    assert_matches_torch(ours, theirs, UNARY[name], order=3)


@pytest.mark.parametrize("name", BINARY)
def test_binary_to_third_order(name):
    assert_matches_torch(pointwise(getattr(tirx, name)), BINARY[name], SIGNED, OTHER, order=3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a, b: tirx.exp10(a) * b, lambda a, b: 10**a * b),
        (lambda a, b: te.power(te.abs(a), b), lambda a, b: a.abs() ** b),
        (lambda a, b: te.power(a, 3) + te.power(b, 2), lambda a, b: a**3 + b**2),
        (lambda a, b: te.power(a, 1) * te.power(b, 0), lambda a, b: a + 0 * b),
        (lambda a, b: a * te.nearbyint(b), lambda a, b: a * b.round()),
        (lambda a, b: tirx.Select(te.isfinite(a), a * b, b), lambda a, b: a * b),
    ],
)
def test_other_forms(ours, theirs):
    assert_matches_torch(pointwise(ours), theirs, SIGNED, OTHER, order=2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(pointwise(te.fmod), torch.fmod), (topi.mod, torch.fmod), (topi.floor_mod, torch.remainder)],
)
def test_float_mod(ours, theirs):
    head = normal(3)
    leaves = [torch.tensor(array, requires_grad=True) for array in (SIGNED, OTHER)]
    expected = torch.autograd.grad(theirs(*leaves), leaves, torch.tensor(head))
    assert_allclose(gradients(ours, SIGNED, OTHER, head=head), expected)


def test_ldexp_and_nextafter():
    scaled = pointwise(lambda x, n: tirx.ldexp(x, n))
    assert_allclose(gradients(scaled, SIGNED, np.array([-1, 0, 3], "int32")), [[0.5, 1, 8]])
    assert_allclose(gradients(pointwise(tirx.nextafter), SIGNED, OTHER), [[1] * 3, [0] * 3])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-2), (ml_dtypes.bfloat16, 5e-2)]
)
def test_narrow_floats(dtype, tolerance):
    x, w, head = (normal(*shape).astype(dtype) for shape in [(40, 3), (3, 2), (40, 2)])
    found = gradients(lambda x, w: topi.sigmoid(topi.matmul(x, w)), x, w, head=head)
    x, w, head = (torch.tensor(a.astype(float), requires_grad=True) for a in (x, w, head))
    for got, want in zip(found, torch.autograd.grad((x @ w).sigmoid(), (x, w), head), strict=True):
        assert got.dtype == dtype
        assert_allclose(got.astype(float), want, tolerance, tolerance)


def test_bfloat16_accumulates_in_float32():
    (grad,) = gradients(lambda x: topi.broadcast_to(x, (1024,)), np.ones(1, ml_dtypes.bfloat16))
    assert grad.astype(float) == 1024


def test_mixed_precision():
    def mixed(half, double):
        return (half.astype("float64") * double).astype("float32")

    d_half, d_double = gradients(mixed, np.float16([1.5, 2]), np.float64([3, 0.25]))
    assert (d_half.dtype, d_double.dtype) == (np.float16, np.float64)
    assert_allclose([d_half, d_double], [[3, 0.25], [1.5, 2]])


@pytest.mark.parametrize(("depth", "order", "run"), [(5, 1, compiled), (40, 2, interpreted)])
def test_a_chain_of_lets_stays_linear(depth, order, run):
    """As a tree, this has 3**depth nodes. TVM's own passes expand it, so they get a short one."""

    def iterated(x):
        names = [tirx.Var(f"z{n}", "float64") for n in range(depth + 1)]
        body = names[-1]
        for previous, name in reversed(list(itertools.pairwise(names))):
            body = tirx.Let(name, te.sin(previous) * previous * 0.25 + previous * 0.8, body)
        return tirx.Let(names[0], x * 1.5, body)

    def reference(z):
        z = z * 1.5
        for _ in range(depth):
            z = z.sin() * z * 0.25 + z * 0.8
        return z

    def guarded(x):
        return te.compute((4,), lambda i: te.if_then_else(i > 0, iterated(x[i - 1]), x[0]))

    def expected(x):
        return torch.cat([x[:1], reference(x)])

    assert_matches_torch(guarded, expected, SIGNED, order=order, run=run)
    x = placeholder((3,))
    assert len(adjoint.equations(adjoint.differentiate(topi.sum(guarded(x)), [x]))) < 50_000


def test_float_made_from_the_bits_of_another_is_refused():
    def masked_sign(x):
        return tirx.reinterpret("float32", tirx.reinterpret("int32", x) & 0x7FFFFFFF)

    with pytest.raises(adjoint.NotDifferentiableError, match="bits of another"):
        gradients(pointwise(masked_sign), np.float32([1]))
