"""NaN, infinities, ties, empty tensors, symbolic sizes, element types and extern operators."""

import ml_dtypes
import numpy as np
import pytest
from cuda_tools import plan_of, random_schedule
from schedule_tools import assert_same, interpreted
from schedule_tools import run as run_on_cpu
from small_workloads import workload_case
from test_externs import running_sum
from tvm import te, tirx, topi

import adjoint
from adjoint.ir.numeric import INTRINSICS

SEEDS = [None, 1, 2]
RNG = np.random.default_rng


def step(output, inputs):
    head = te.placeholder(output.shape, output.dtype, "head")
    return [*inputs, head], [output, *adjoint.differentiate(output, inputs, head)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_maximum_keeps_nan_and_minus_infinity_and_gives_ties_to_the_first(run, seed):
    x = te.placeholder((5, 300))
    values = RNG(0).integers(0, 3, (5, 300)).astype("f4")
    values[1], values[2, [77, 200]], values[3, [5, 299]] = -np.inf, np.nan, np.inf
    expected = np.zeros_like(values)
    expected[np.arange(5), values.argmax(1)] = 1

    top, gradient = run(*step(topi.max(x, 1), [x]), [values, np.ones(5, "f4")], seed)

    np.testing.assert_array_equal(top, values.max(1))
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["conv3x3", "conv_stride2"])
def test_padding_does_not_spread_an_infinite_weight(run, name, seed):
    inputs, outputs, arrays = workload_case(name, 0)
    arrays[1][3, 2, 0, 0] = np.inf
    expected = interpreted(inputs, outputs, arrays)
    assert np.isfinite(expected[1][:, 2]).any() and np.isinf(expected[1][:, 2]).any()

    assert_same(run(inputs, outputs, arrays, seed), expected, 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_branch_not_taken_gives_zero_through_a_contraction(run, seed):
    a, b = te.placeholder((21, 17)), te.placeholder((17, 19))
    arrays = [RNG(0).standard_normal(shape, "f4") for shape in [(21, 17), (17, 19), (21, 19)]]
    arrays[0][4, 3] = np.nan
    product = topi.matmul(a, b)
    kept = te.compute(
        product.shape, lambda i, j: te.if_then_else(product[i, j] > 0, product[i, j], 0.0)
    )
    program = step(kept, [a, b])

    results = run(*program, arrays, seed)

    assert np.isfinite(results[2]).all()
    assert_same(results, interpreted(*program, arrays), 2e-5)


def test_arithmetic_is_not_rearranged(run):
    a, b = te.placeholder((4,)), te.placeholder((4,))
    x, y = np.array([1, np.inf, np.nan, 1e-40], "f4"), np.array([1e20, 1, 1, 0], "f4")
    outputs = [(a + b) - b, a - a, topi.maximum(b, a), topi.isnan(a)]

    results = run([a, b], outputs, [x, y])

    with np.errstate(invalid="ignore"):
        expected = [(x + y) - y, x - x, np.maximum(y, x), np.isnan(x)]
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("seed", [None, *range(1, 7)])
def test_a_tie_across_two_axes_goes_to_the_first(run, seed):
    x = te.placeholder((6, 5, 23))
    values = RNG(0).integers(0, 2, (6, 5, 23)).astype("f4")
    values[0], values[1, [2, 4], [20, 3]], values[2], values[2, 3:] = -np.inf, np.nan, -0.0, 0.0

    _, gradient = run(*step(topi.max(x, (1, 2)), [x]), [values, np.ones(6, "f4")], seed)

    np.testing.assert_array_equal(
        gradient.reshape(6, -1), np.eye(115)[values.reshape(6, -1).argmax(1)]
    )


def intrinsics_case(dtype):
    x, y = te.placeholder((7,), dtype), te.placeholder((7,), dtype)
    binary = ("atan2", "pow", "hypot", "ldexp", "copysign", "nextafter", "fmod")

    def apply(name):
        operands = (x, y) if name in binary else (x,)
        return te.compute(
            (7,), lambda i: getattr(tirx, name.replace("fabs", "abs"))(*(t[i] for t in operands))
        )

    arrays = [
        np.array([0.3, 2.5, -0.7, 1e-6, 0, np.inf, np.nan], dtype),
        np.arange(1, 8, dtype=dtype),
    ]
    return [x, y], [*map(apply, INTRINSICS), x * tirx.const(1 / 3, dtype)], arrays


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_intrinsic_agrees_with_numpy(run, dtype):
    case = intrinsics_case(dtype)
    for ours, theirs in zip(run(*case), interpreted(*case), strict=True):
        np.testing.assert_allclose(ours.astype(dtype), theirs, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_tensors_and_reductions(run, shape):
    x = te.placeholder(shape)
    outputs = [x + 1, topi.sum(x, 1), topi.max(x, 1), topi.prod(x, 0)]

    moved, total, top, product = run([x], outputs, [np.zeros(shape, "f4")])

    assert moved.shape == shape
    np.testing.assert_array_equal(total, np.zeros(shape[0]))
    np.testing.assert_array_equal(top, np.full(shape[0], -np.inf))
    np.testing.assert_array_equal(product, np.ones(shape[1]))


def symbolic_case():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    x, w = te.placeholder((m, k)), te.placeholder((k, n))
    return step(topi.nn.softmax(topi.matmul(x, w)), [x, w])


@pytest.mark.parametrize("seed", [*SEEDS, 3])
@pytest.mark.sweep
def test_one_kernel_serves_every_symbolic_size(device, seed):
    program, (target, function_for) = symbolic_case(), device
    kernel = function_for(*random_schedule(*program, seed, target))
    for m, n, k in [(3, 70, 5), (37, 2, 41), (1, 1, 1), (0, 3, 4), (3, 0, 4), (3, 4, 0)]:
        arrays = [RNG(0).standard_normal(shape, "f4") for shape in [(m, k), (k, n), (m, n)]]
        assert_same(kernel(arrays), interpreted(*program, arrays), 2e-5)


DTYPES = ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64"]


def dtype_case(dtype):
    x = te.placeholder((6, 200), dtype)
    values = RNG(0).integers(0, 120, (6, 200)).astype(getattr(ml_dtypes, dtype, dtype))
    outputs = [
        topi.maximum(x + x, x),
        topi.max(x, 1),
        topi.transpose(x),
        topi.any(topi.greater(x, 117), 1),
    ]
    return [x], [*outputs, topi.sum(x.astype("float32"), 0)], [values]


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_element_type(run, dtype, seed):
    case = dtype_case(dtype)
    for ours, theirs in zip(run(*case, seed), interpreted(*case), strict=True):
        np.testing.assert_array_equal(ours.astype("f8"), theirs.astype("f8"))


def segments_case(reducer, dtype):
    x, ids, i = (
        te.placeholder((50, 12), dtype),
        te.placeholder((50,), "int32"),
        te.reduce_axis((0, 50)),
    )
    nothing = tirx.const(0 if reducer is te.sum else 1, dtype)
    out = te.compute(
        (9, 12), lambda s, c: reducer(te.if_then_else(ids[i] == s, x[i, c], nothing), axis=i)
    )
    arrays = [RNG(0).integers(1, 3, (50, 12)).astype(dtype), RNG(0).integers(-1, 11, 50, "i4")]
    return [x, ids], [out], arrays


PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))
SCATTERS = [(te.sum, "float32"), (te.sum, "int64"), (te.sum, "int16"), (PRODUCT, "float32")]


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize(("reducer", "dtype"), SCATTERS, ids=["f32", "i64", "i16", "product"])
def test_a_scatter_ignores_indices_out_of_range(run, reducer, dtype, seed):
    case = segments_case(reducer, dtype)
    assert plan_of(*case[:2]).tasks[0].summary.startswith("scatter")
    np.testing.assert_array_equal(run(*case, seed)[0], interpreted(*case)[0])


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_a_transposed_convolution_of_an_interpolation(run, seed):
    image, grid, w = inputs = list(map(te.placeholder, [(1, 5, 4, 6), (1, 2, 3, 5), (5, 2, 4, 4)]))
    sampled = topi.image.grid_sample(image, grid)
    y = topi.nn.conv2d_transpose_nchw(sampled, w, (2, 2), (1, 1), "float32", (0, 0))
    inputs, outputs = step(y, inputs)
    arrays = [RNG(0).standard_normal(list(map(int, x.shape)), "f4") for x in inputs]
    assert_same(run(inputs, outputs, arrays, seed), interpreted(inputs, outputs, arrays), 2e-5)


def extern_case():
    x, at, updates = (
        te.placeholder((5, 140)),
        te.placeholder((1, 3), "int32"),
        te.placeholder((3, 140)),
    )
    inputs, outputs = step(topi.cumsum(x * 2, 0), [x])
    arrays = [RNG(0).standard_normal(shape, "f4") for shape in [(5, 140), (5, 140), (3, 140)]]
    scattered = topi.scatter_nd(x, at, updates, "add")
    return [*inputs, updates, at], [*outputs, scattered], [*arrays, np.array([[4, 0, 4]], "i4")]


def test_extern_loops_run_on_the_gpu(run):
    case = extern_case()
    assert_same(run(*case), run_on_cpu(*case), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_extern_computes_with_halves(run, dtype):
    x = te.placeholder((3,), dtype)
    outputs = [topi.cumsum(x), running_sum(x), running_sum(x, "float32")]
    results = run([x], outputs, [np.array([1, 2, 3], getattr(ml_dtypes, dtype, dtype))])
    assert [result.astype("f4").tolist() for result in results] == [[1, 3, 6]] * 3


def test_an_extern_that_calls_the_host_is_refused():
    x = te.placeholder((4, 8))
    with pytest.raises(ValueError, match=r"tvm\.contrib\.sort\.sort.*'llvm'"):
        plan_of([x], [topi.sort(x)]).schedule()
