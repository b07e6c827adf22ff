"""The vector intrinsics against float64, in units in the last place."""

import math

import numpy as np
import pytest
from schedule_tools import plan_of, run
from tvm import te, tirx

import schedules
from adjoint.ir.numeric import INTRINSICS

SPECIAL = np.array(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 1e-38, 1e-20, 1e-8, 1.0, -1.0, 3.4e38], "f4"
)


def every_magnitude(rng, count):
    return rng.integers(0, 2**32, count, dtype="u4").view("f4")


def arguments():
    rng = np.random.default_rng(0)
    near_roots = (np.arange(1, 20_000) * (math.pi / 2)).astype("f4")
    spreads = [rng.uniform(-limit, limit, 100_000).astype("f4") for limit in (1.5, 5, 110, 4e6)]
    return np.concatenate([SPECIAL, near_roots, every_magnitude(rng, 200_000), *spreads])


def elementwise(function, *arrays):
    inputs = [te.placeholder(a.shape, str(a.dtype)) for a in arrays]
    output = te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    return run(inputs, [output], arrays)[0]


def worst_ulps(actual, exact):
    rounded = exact.astype("f4")
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    ulp = np.spacing(np.minimum(np.abs(rounded[finite]), np.float32(3e38)))
    return np.max(np.abs(actual[finite] - exact[finite]) / ulp)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


ODD = ["tanh", "erf", "sin", "tan", "asin", "atan", "sinh", "asinh", "atanh"]
LOGARITHMS = ["log", "log2", "log10", "log1p"]
OTHERS = ["exp", "exp2", "exp10", "sigmoid", "cos", "acos", "cosh", "acosh", "rsqrt"]


@pytest.mark.parametrize("name", ODD + LOGARITHMS + OTHERS)
def test_within_four_ulp_everywhere(name):
    x = arguments()
    assert worst_ulps(elementwise(getattr(tirx, name), x), INTRINSICS[name](x.astype("f8"))) <= 4


@pytest.mark.parametrize("name", ODD)
def test_odd_functions_keep_the_sign_of_zero(name):
    result = elementwise(getattr(tirx, name), np.array([0.0, -0.0], "f4"))
    assert list(np.signbit(result)) == [False, True]


def test_pow_within_four_ulp_everywhere():
    rng = np.random.default_rng(1)
    special = np.concatenate([SPECIAL, np.array([2, -2, 3, -3, 0.5, -0.5, 2**24], "f4")])
    bases = np.abs(every_magnitude(rng, 100_000))
    pairs = [
        [grid.ravel() for grid in np.meshgrid(special, special)],
        [bases, rng.uniform(-160, 140, bases.size) / np.log2(bases)],
        [1 + rng.uniform(-1e-3, 1e-3, 100_000), rng.uniform(-1e5, 1e5, 100_000)],
        [rng.uniform(-9, 9, 100_000), rng.integers(-30, 30, 100_000)],
    ]
    x, y = (np.concatenate(part).astype("f4") for part in zip(*pairs, strict=True))
    assert worst_ulps(elementwise(te.power, x, y), np.power(x.astype("f8"), y.astype("f8"))) <= 4


@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_angles_and_lengths_within_four_ulp_everywhere(name):
    rng = np.random.default_rng(1)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)],
        every_magnitude(rng, (2, 100_000)),
        rng.standard_normal((2, 200_000), "f4"),
    ]
    x, y = map(np.concatenate, zip(*pairs, strict=True))
    x, y = (np.where(np.isnan(a), np.nan, a) for a in (x, y))  # C leaves signalling NaNs open
    exact = INTRINSICS[name](x.astype("f8"), y.astype("f8"))
    assert worst_ulps(elementwise(getattr(tirx, name), x, y), exact) <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_intrinsic_compiles_and_is_right(dtype):
    x, y = np.random.default_rng(2).uniform(0.1, 0.9, (2, 21)).astype(dtype)
    a, b = te.placeholder(x.shape, dtype), te.placeholder(x.shape, dtype)
    binary = {"atan2", "pow", "hypot", "ldexp", "copysign", "nextafter", "fmod"}

    def apply(name):
        function = getattr(tirx, "abs" if name == "fabs" else name)
        return te.compute(x.shape, lambda i: function(*(a[i], b[i])[: 1 + (name in binary)]))

    results = run([a, b], [apply(name) for name in INTRINSICS], [x, y])

    for (name, function), result in zip(INTRINSICS.items(), results, strict=True):
        expected = function(*(x, y)[: 1 + (name in binary)])
        np.testing.assert_allclose(result, expected, rtol=8 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sigmoid", "acos", "asinh"])
def test_no_call_to_the_c_library(name):
    x = te.placeholder((64,))
    plan = plan_of([x], [te.compute(x.shape, lambda i: getattr(te, name)(x[i]))])
    code = schedules.build(plan.schedule(), plan.machine).inspect_source("ll")
    assert not any(
        f"@{prefix}{f}" in code for prefix in ("", "llvm.") for f in ("exp", "log", name)
    )
