"""Edge cases of value, under the default schedule and under random ones."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from schedule_tools import assert_same, call, compiled, interpreted, run
from tvm import te, tirx, topi

import adjoint
import schedules
import tuner
from benchmarks.workloads import WORKLOADS, Ids

SEEDS = [None, 1, 2, 3]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f4")


def assert_step_as_interpreted(inputs, output, seed):
    inputs, outputs = tuner.training_step(inputs, output)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(tuple(map(int, x.shape)), "f4") for x in inputs]
    assert_same(run(inputs, outputs, arrays, seed), interpreted(inputs, outputs, arrays), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_nan_and_infinity_pass_through_max_as_in_numpy(seed):
    values = normal(6, 37)
    values[0], values[1, 0], values[2, 36], values[3, 17] = -np.inf, np.nan, np.nan, np.inf
    x = te.placeholder(values.shape)
    relu = te.compute(x.shape, lambda i, j: te.max(x[i, j], 0.0))
    smaller = te.compute(x.shape, lambda i, j: te.min(x[5, j], x[i, j]))

    results = run([x], [topi.max(x, 1), topi.min(x, 0), relu, smaller], [values], seed)

    expected = values.max(1), values.min(0), np.maximum(values, 0), np.minimum(values[5], values)
    assert_same(results, expected, 0)


def test_arithmetic_is_not_reassociated():
    a, b = te.placeholder((2,)), te.placeholder((2,))
    outputs = [
        te.compute((2,), lambda i: (a[i] + b[i]) - b[i]),
        te.compute((2,), lambda i: b[i] - b[i]),
    ]
    results = run([a, b], outputs, [np.array([1, 1], "f4"), np.array([1e10, np.inf], "f4")])
    np.testing.assert_array_equal(results, [[0, np.nan], [0, np.nan]])


def test_the_sign_of_a_difference_is_right_at_the_extremes():
    values = np.array([0, -0.0, 1e-45, 3e-45, 1, 3e38, -3e38, np.inf, -np.inf, np.nan], "f4")
    x, tests = te.placeholder(values.shape), [operator.lt, operator.gt, operator.le, operator.ge]
    difference = te.compute((10, 10), lambda i, j: x[i] - x[j])

    def compared(test):
        return te.compute((10, 10), lambda i, j: test(difference[i, j], 0.0))

    with np.errstate(all="ignore"):
        expected = [test(values[:, None] - values, 0) for test in tests]
    np.testing.assert_array_equal(run([x], list(map(compared, tests)), [values]), expected)


def test_softmax_of_masked_and_huge_scores():
    scores = np.array([[0, -np.inf, 1], [-3e38] * 3, [1e30, 1e30, 0]], "f4").repeat(7, 1)
    x = te.placeholder(scores.shape)
    (result,) = run([x], [topi.nn.softmax(x * 0.3)], [scores])
    weights = np.exp(scores * np.float32(0.3) - (scores * np.float32(0.3)).max(1, keepdims=True))
    np.testing.assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("seed", [None, *range(8)])
def test_ties_go_to_the_first_position_under_every_schedule(seed):
    values = np.random.default_rng(0).integers(0, 3, (9, 5, 43)).astype("f4")
    values[0], values[1, :2] = -np.inf, 0
    x = te.placeholder(values.shape)
    top = topi.max(x, (1, 2))
    head = te.placeholder(top.shape)

    (gradient,) = run(
        [x, head], adjoint.differentiate(top, [x], head), [values, np.ones(9, "f4")], seed
    )

    np.testing.assert_array_equal(
        gradient.reshape(9, -1), np.eye(215)[values.reshape(9, -1).argmax(1)]
    )


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize(("shape", "axis"), [((10**7,), 0), ((10**7, 2), 0), ((2, 10**7), 1)])
def test_a_sum_of_ten_million_terms_is_accurate(shape, axis, seed):
    x = te.placeholder(shape)
    (total,) = run([x], [topi.sum(x, axis)], [np.full(shape, 0.1, "f4")], seed)
    np.testing.assert_allclose(total, 10**7 * float(np.float32(0.1)), rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_infinite_weight_does_not_reach_pixels_that_never_meet_it(seed):
    inputs, outputs = WORKLOADS["conv3x3"].step([(2, 4, 9, 19), (5, 4, 3, 3)])
    arrays = [normal(2, 4, 9, 19), normal(5, 4, 3, 3), normal(2, 5, 9, 19)]
    arrays[1][0, 0, 0, 0] = np.inf

    (gradient,) = run(inputs, outputs[1:2], arrays, seed)

    assert np.isfinite(gradient[:, 0, -1]).all()
    assert_same([gradient], interpreted(inputs, outputs[1:2], arrays), 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("poison", [0.0, np.nan])
def test_a_masked_row_does_not_reach_the_weight_gradient(poison, seed):
    x, w, head = te.placeholder((24, 17)), te.placeholder((17, 19)), te.placeholder((24, 19))
    keep = te.placeholder((24,))
    y = topi.matmul(x, w)
    masked = te.compute(y.shape, lambda i, j: te.if_then_else(keep[i] > 0, y[i, j], 0.0))
    arrays = [normal(24, 17), normal(17, 19), normal(24, 19), np.arange(24, dtype="f4")]
    arrays[0][0] = poison

    result = run([x, w, head, keep], adjoint.differentiate(masked, [w], head), arrays, seed)

    assert_same(result, [arrays[0][1:].T @ arrays[2][1:]], 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shape", [(50,), (3000, 40)])
def test_a_parallel_scatter_gives_the_same_bits_every_time(shape, seed):
    inputs, outputs = WORKLOADS["embedding"].step([shape, Ids((16384,), shape[0])])
    ids = np.random.default_rng(0).integers(0, shape[0], 16384)
    arrays = [normal(*shape), ids, normal(16384, *shape[1:])]
    program = schedules.Program.from_te(inputs, outputs[1:])
    function = compiled(program, seed)

    first, *later = (call(function, program, arrays)[0] for _ in range(5))

    expected = np.zeros(shape)
    np.add.at(expected, ids, arrays[2])
    assert_same([first], [expected], 1e-5)
    assert all(np.array_equal(first, again) for again in later)


def test_an_index_out_of_range_touches_no_other_memory():
    (table, ids, head), outputs = WORKLOADS["embedding"].step([(9, 5), Ids((3,), 9)])
    arrays = [normal(9, 5), np.array([-1, 2, 10**12]), normal(3, 5)]
    with pytest.raises(IndexError):
        run([table, ids, head], outputs, arrays)

    filled = te.compute((3, 5), lambda i, j: adjoint.or_zero(table[ids[i], j]))
    rows, gradient = run(*tuner.training_step([table, ids], filled), arrays)
    np.testing.assert_array_equal(rows[1], normal(9, 5)[2])
    assert np.flatnonzero(gradient.any(1)).tolist() == [2]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_accumulates_in_float32(dtype, seed):
    values = np.random.default_rng(0).uniform(0, 2, (3, 5003)).astype(dtype)
    x = te.placeholder(values.shape, np.dtype(dtype).name)

    total, top, doubled = run(
        [x], [topi.sum(x, 1), topi.max(x, 1), topi.exp(x) + x], [values], seed
    )

    wide = values.astype("f8")
    np.testing.assert_array_equal(total, wide.sum(1).astype(dtype))
    np.testing.assert_array_equal(top, values.max(1))
    np.testing.assert_allclose(
        doubled.astype("f8"), np.exp(wide) + wide, rtol=ml_dtypes.finfo(dtype).eps
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_and_booleans(dtype, seed):
    values = np.random.default_rng(0).integers(0, 5, (7, 21)).astype(dtype)
    x, flags = te.placeholder(values.shape, dtype), te.placeholder(values.shape, "bool")
    zero, hundred = te.const(0, dtype), te.const(100, dtype)
    quotient = te.compute(
        x.shape, lambda i, j: te.if_then_else(flags[i, j], hundred // x[i, j], zero)
    )
    outputs = [topi.sum(x, 1), topi.max(x, 0), quotient, topi.greater(x, zero), topi.any(flags, 0)]

    results = run([x, flags], [*outputs, topi.argmax(x, 1)], [values, values > 0], seed)

    quotients = np.where(values > 0, 100 // np.maximum(values, 1), 0)
    expected = values.sum(1), values.max(0), quotients, values > 0, values.any(0), values.argmax(1)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", ["matmul", "layer_norm", "conv_stride2", "l1_distance", "max_pool"]
)
@pytest.mark.sweep
def test_one_kernel_serves_every_size(name, seed):
    def shapes(m, n):
        return {
            "matmul": [(m, n), (n, m)],
            "layer_norm": [(m, 21), (21,), (21,)],
            "conv_stride2": [(m, 3, 7, 9), (5, 3, 3, 3)],
            "l1_distance": [(m, n), (11, n)],
            "max_pool": [(m, n, 6, 19)],
        }[name]

    program = schedules.Program.from_te(*WORKLOADS[name].step(shapes(te.var("m"), te.var("n"))))
    function = compiled(program, seed)
    for m, n in [(1, 1), (37, 19), (300, 8), (0, 3)]:
        inputs, outputs = WORKLOADS[name].step(shapes(m, n))
        arrays = [normal(*map(int, tensor.shape)) for tensor in inputs]
        assert_same(call(function, program, arrays), interpreted(inputs, outputs, arrays), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_ranges_read_from_data(seed):
    x, starts = te.placeholder((40, 9)), te.placeholder((5,), "int32")

    def segment(i, j):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(x[k, j], axis=k)

    edges = np.array([0, 3, 3, 31, 40], "i4")
    result = run([x, starts], [te.compute((4, 9), segment)], [normal(40, 9), edges], seed)
    expected = [normal(40, 9)[a:b].sum(0) for a, b in itertools.pairwise(edges)]
    assert_same(result, [np.array(expected)], 1e-5)


@pytest.mark.parametrize("rows", [3, te.var("n")])
def test_extern_operators_run_between_generated_kernels(rows):
    x = te.placeholder((rows, 11))
    roots = te.compute(x.shape, lambda i, j: tirx.call_pure_extern("float32", "cbrtf", x[i, j]))
    outputs = [topi.cumsum(topi.cumsum(roots, 1), 1) * 2.0, topi.sort(x, 1)]
    values = normal(3, 11)
    expected = [np.cbrt(values).cumsum(1).cumsum(1) * 2, np.sort(values, 1)]
    assert_same(run([x], outputs, [values]), expected, 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_axis_divided_twice_and_unevenly(seed):
    x = te.placeholder((4, 3, 3))
    y = te.compute((32,), lambda i: x[i // 8, i % 8 % 3, i % 8 // 3] + (i % 8).astype("float32"))
    i = np.arange(32)
    expected = normal(4, 3, 3)[i // 8, i % 8 % 3, i % 8 // 3] + i % 8
    assert_same(run([x], [y], [normal(4, 3, 3)], seed), [expected], 1e-6)


def test_outputs_may_repeat_be_inputs_or_be_empty():
    x, nothing = te.placeholder((5,)), te.placeholder((0, 3))
    total = topi.sum(x)
    values = np.arange(5, dtype="f4")
    outputs = [x, total, total, topi.sum(nothing, 0), topi.exp(nothing)]
    results = run([x, nothing], outputs, [values, np.zeros((0, 3), "f4")])
    assert [r.tolist() for r in results] == [values.tolist(), 10, 10, [0, 0, 0], []]


def test_a_long_chain_of_shared_values():
    y = x = te.placeholder((9,), "float64")
    expected = values = np.linspace(0, 1, 9)
    for _ in range(400):
        y, expected = (
            (lambda t: te.compute((9,), lambda i: t[i] - t[i] * t[i] * 0.25))(y),
            expected - expected**2 / 4,
        )
    assert_same(run([x], [y], [values]), [expected], 1e-12)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("stride", "taps", "padding"), [(2, 4, 1), (2, 3, 0), (3, 5, 2), (4, 3, 1)]
)
@pytest.mark.sweep
def test_a_transposed_convolution(stride, taps, padding, seed):
    x, w = te.placeholder((2, 3, 5, 9)), te.placeholder((3, 4, taps, taps))
    y = topi.nn.conv2d_transpose_nchw(x, w, (stride,) * 2, (padding,) * 2, "float32", (0, 1))
    assert_step_as_interpreted([x, w], y, seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("outside", ["zeros", "border"])
def test_the_corners_of_an_interpolation_may_coincide_or_fall_outside(outside, seed):
    image, grid = te.placeholder((2, 11, 5, 9)), te.placeholder((2, 2, 7, 6))
    y = topi.image.grid_sample(image, grid, "bilinear", "NCHW", outside, True)
    assert_step_as_interpreted([image, grid], y, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_of_three_tensors(seed):
    inputs = [te.placeholder(shape) for shape in [(20, 17), (20, 17), (17, 17, 17)]]
    assert_step_as_interpreted(inputs, topi.einsum("ni,nj,oij->no", *inputs), seed)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8"])
def test_integer_division_is_numpys_at_zero_and_at_the_lowest_value(dtype):
    lowest = np.iinfo(dtype).min
    x = np.array([5, 0, lowest, lowest, 7, -7, 7]).astype(dtype)
    y = np.array([0, 0, -1, 0, -1, 2, -2]).astype(dtype)
    a, b = te.placeholder(x.shape, dtype), te.placeholder(x.shape, dtype)

    results = run([a, b], [topi.floor_divide(a, b), topi.floor_mod(a, b), topi.mod(a, b)], [x, y])

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results, [x // y, x % y, np.fmod(x, y)])


@pytest.mark.parametrize("pack", ["copy", "panel"])
def test_scratch_reads_as_zero_past_the_end_of_a_row_that_is_a_power_of_two(pack):
    """Such rows are spread out in memory, and what lies between them is not data."""
    x, w = te.placeholder((6, 40, 256)), te.placeholder((9, 40, 3))
    padded = topi.nn.pad(topi.tanh(x), (0, 0, 1))
    c, r = te.reduce_axis((0, 40)), te.reduce_axis((0, 3))
    y = te.compute((6, 9, 256), lambda n, o, t: te.sum(padded[n, c, t + r] * w[o, c, r], [c, r]))
    program, arrays = schedules.Program.from_te([x, w], [y]), [normal(6, 40, 256), normal(9, 40, 3)]
    plan = schedules.Plan(program, schedules.Machine.of("llvm"))
    (task,) = plan.tasks
    config = task.default()
    config["nests"][-1]["pack"]["0"] = pack
    function = schedules.build(plan.schedule({task.key: config}), plan.machine)["main"]
    run([x], [topi.cumsum(topi.exp(x), 0)], arrays[:1])  # leaves other numbers in the workspace

    assert_same(call(function, program, arrays), interpreted([x, w], [y], arrays), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_costly_function_of_neighbours_is_computed_once_and_stays_right(seed):
    u = te.placeholder((33, 47))

    def between(i, j):
        return te.exp(te.sin(u[i, j + 1] - u[i, j]))

    y = te.compute((33, 45), lambda i, j: between(i, j + 1) - between(i, j))
    plan = schedules.Plan(schedules.Program.from_te([u], [y]), schedules.Machine.of("llvm"))
    assert "_shifted" in plan.schedule().mod.script()
    assert_step_as_interpreted([u], y, seed)


@pytest.mark.parametrize(("cores", "block"), [(2, 2411), (3, 2011)])
def test_threads_may_cut_a_block_into_as_many_parts_as_there_are_blocks(cores, block):
    a, b, k = te.placeholder((4700, 5)), te.placeholder((499, 5)), te.reduce_axis((0, 5))
    scores = te.compute((4700, 499), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k))
    step = tuner.training_step([a, b], topi.sum(topi.sin(scores), 1))
    program, arrays = (
        schedules.Program.from_te(*step),
        [normal(4700, 5), normal(499, 5), normal(4700)],
    )
    plan = schedules.Plan(program, schedules.Machine.of({"kind": "llvm", "num-cores": cores}))
    (task,) = plan.tasks
    config = task.default() | {"parallel": [], "serial": [["g0", block]]}
    function = schedules.build(plan.schedule({task.key: config}), plan.machine)["main"]

    assert_same(call(function, program, arrays), interpreted(*step, arrays), 2e-5)
