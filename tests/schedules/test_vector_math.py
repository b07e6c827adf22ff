"""The vector intrinsics against a wider type, in units in the last place."""

import math

import numpy as np
import pytest
import scipy.special
from schedule_tools import plan_of, run
from tvm import te, tirx

import schedules
from adjoint.ir.numeric import INTRINSICS

WIDER = {"float32": np.float64, "float64": np.longdouble}
in_both_types = pytest.mark.parametrize("dtype", WIDER)


def special(dtype):
    info = np.finfo(dtype)
    tiny = [info.smallest_subnormal, -info.smallest_subnormal, info.smallest_normal, 1e-20, 1e-8]
    return np.array([0.0, -0.0, np.inf, -np.inf, np.nan, *tiny, 1.0, -1.0, info.max], dtype)


def every_magnitude(rng, count, dtype):
    bits = np.finfo(dtype).bits
    return rng.integers(0, 2**bits, count, dtype=f"uint{bits}").view(dtype)


def arguments(dtype):
    rng = np.random.default_rng(0)
    near_roots = (np.arange(1, 20_000) * (math.pi / 2)).astype(dtype)
    limits = 1.5, 6, 110 if dtype == "float32" else 760, 4e6
    spreads = [rng.uniform(-limit, limit, 100_000).astype(dtype) for limit in limits]
    anything = every_magnitude(rng, 200_000, dtype)
    return np.concatenate([special(dtype), near_roots, anything, *spreads])


def exactly(name, *arrays):
    wide = [array.astype(WIDER[str(array.dtype)]) for array in arrays]
    if name == "erf":  # there is none for long doubles
        return scipy.special.erf(arrays[0].astype("f8"))
    return INTRINSICS[name](*wide)


def elementwise(function, *arrays):
    inputs = [te.placeholder(a.shape, str(a.dtype)) for a in arrays]
    output = te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    return run(inputs, [output], arrays)[0]


def worst_ulps(actual, exact):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    ulp = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(actual.dtype).max * 0.9))
    return np.max(np.abs(actual[finite] - exact[finite]) / ulp)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


ODD = ["tanh", "erf", "sin", "tan", "asin", "atan", "sinh", "asinh", "atanh"]
LOGARITHMS = ["log", "log2", "log10", "log1p"]
OTHERS = ["exp", "exp2", "exp10", "sigmoid", "cos", "acos", "cosh", "acosh", "rsqrt"]


@in_both_types
@pytest.mark.parametrize("name", ODD + LOGARITHMS + OTHERS)
def test_within_four_ulp_everywhere(name, dtype):
    x = arguments(dtype)
    result = elementwise(getattr(tirx, name), x)
    assert worst_ulps(result, exactly(name, x)) <= 4
    if name in ODD:
        assert list(np.signbit(result[:2])) == [False, True]


@in_both_types
def test_exp_of_what_cannot_be_positive(dtype):
    x = arguments(dtype)
    result = elementwise(lambda a: te.exp(-tirx.abs(a)), x)
    assert worst_ulps(result, exactly("exp", -np.abs(x))) <= 4


@in_both_types
@pytest.mark.parametrize(("name", "base"), [("log2", 2.0), ("log10", 10.0)])
def test_a_logarithm_is_exact_at_the_powers_of_its_base(name, base, dtype):
    powers = np.arange(11)
    assert list(elementwise(getattr(tirx, name), (base**powers).astype(dtype))) == list(powers)


@in_both_types
def test_pow_within_four_ulp_everywhere(dtype):
    rng, reach = np.random.default_rng(1), np.finfo(dtype).maxexp
    odd = np.concatenate([special(dtype), np.array([2, -2, 3, -3, 0.5, -0.5, 2**24], dtype)])
    bases = np.abs(every_magnitude(rng, 100_000, dtype))
    pairs = [
        [grid.ravel() for grid in np.meshgrid(odd, odd)],
        [bases, rng.uniform(-1.25 * reach, 1.1 * reach, bases.size) / np.log2(bases)],
        [1 + rng.uniform(-1e-3, 1e-3, 100_000), rng.uniform(-1e5, 1e5, 100_000)],
        [rng.uniform(0.5, 2, 100_000), rng.uniform(-400, 400, 100_000)],
        [rng.uniform(-9, 9, 100_000), rng.integers(-30, 30, 100_000)],
    ]
    x, y = (np.concatenate(part).astype(dtype) for part in zip(*pairs, strict=True))
    assert worst_ulps(elementwise(te.power, x, y), exactly("pow", x, y)) <= 4


@in_both_types
@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_angles_and_lengths_within_four_ulp_everywhere(name, dtype):
    rng = np.random.default_rng(1)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(special(dtype), special(dtype))],
        every_magnitude(rng, (2, 100_000), dtype),
        rng.standard_normal((2, 200_000), dtype),
    ]
    x, y = map(np.concatenate, zip(*pairs, strict=True))
    x, y = (np.where(np.isnan(a), np.nan, a) for a in (x, y))  # C leaves signalling NaNs open
    assert worst_ulps(elementwise(getattr(tirx, name), x, y), exactly(name, x, y)) <= 4


@in_both_types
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
@in_both_types
def test_no_call_to_the_c_library(name, dtype):
    x = te.placeholder((64,), dtype)
    plan = plan_of([x], [te.compute(x.shape, lambda i: getattr(te, name)(x[i]))])
    code = schedules.build(plan.schedule(), plan.machine).inspect_source("ll")
    assert not any(
        f"@{prefix}{f}" in code for prefix in ("", "llvm.") for f in ("exp", "log", name)
    )


@in_both_types
@pytest.mark.parametrize("exponent", [-2.5, -2.0, -1.75, -0.5, 0.25, 1.5, 1.75])
def test_a_constant_power_within_four_ulp_everywhere(exponent, dtype):
    x = arguments(dtype)
    result = elementwise(lambda a: te.power(a, tirx.const(exponent, dtype)), x)
    assert worst_ulps(result, exactly("pow", x, np.array(exponent, dtype))) <= 4
