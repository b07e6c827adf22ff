"""Extern operators, topi's and a user's own, in every type and beside fused stages."""

import ml_dtypes
import numpy as np
import pytest
from schedule_tools import run
from tvm import te, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

import tuner

HALVES = ["float16", ml_dtypes.bfloat16]


def like(*arrays):
    return [te.placeholder(array.shape, array.dtype.name) for array in arrays]


def running_sum(x, dtype=None):
    """A user's own, which reads back what it wrote."""
    dtype = dtype or str(x.dtype)

    def loops(inputs, outputs):
        with IRBuilder() as builder:
            source, target = map(T.buffer_proxy, (*inputs, *outputs))
            with T.seq_scope():
                target[0] = source[0].astype(dtype)
                with T.serial(1, x.shape[0]) as k:
                    target[k] = target[k - 1] + source[k].astype(dtype)
            return builder.get()

    return te.extern([x.shape], [x], loops, name="running_sum", dtype=dtype)


@pytest.mark.parametrize("length", [2, 9, 17, 100, 1000])
@pytest.mark.parametrize("scan", [lambda x: topi.cumsum(x, 0), running_sum], ids=["topi", "own"])
def test_externs_that_share_scratch_with_fused_stages(scan, length):
    ones = np.ones(length, "f4")
    (x,) = like(ones)
    (result,) = run([x], [scan(scan(x * 2.0) * 2.0) * 2.0], [ones])
    np.testing.assert_array_equal(result, 8 * ones.cumsum().cumsum())


def test_the_gradient_of_a_cumulative_distribution():
    zeros, head = np.zeros(100, "f4"), np.random.default_rng(0).standard_normal(100, "f4")
    (x,) = like(zeros)
    value, gradient = run(*tuner.training_step([x], topi.cumsum(topi.nn.softmax(x))), [zeros, head])
    later = head[::-1].astype("f8").cumsum()[::-1]
    np.testing.assert_allclose(value, np.arange(1, 101) / 100, rtol=1e-6)
    np.testing.assert_allclose(gradient, (later - later.mean()) / 100, atol=1e-7)


@pytest.mark.parametrize("dtype", [*HALVES, "float64", "int8", "int64"])
def test_every_extern_computes_with_values_and_not_bits(dtype):
    values, at = np.array([1, 2, 3], dtype), np.array([2, 2, 0])
    x, ids = like(values, at)
    expected = {
        (1, 3, 6): [topi.cumsum(x), topi.cumsum(x, dtype="float32")],
        (0, 1, 3): [topi.cumsum(x, exclusive=True)],
        (1, 2, 6): [topi.cumprod(x)],
        (4, 2, 6): [
            topi.scatter_elements(x, ids, x, 0, "add"),
            topi.scatter_nd(x, topi.expand_dims(ids, 0), x, "add"),
        ],
    }
    expected[1, 3, 6] += [running_sum(x), running_sum(x, "float32")]

    results = run([x, ids], [y for each in expected.values() for y in each], [values, at])

    wanted = [numbers for numbers, each in expected.items() for _ in each]
    assert [tuple(result.astype("f8")) for result in results] == wanted


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_added_up_in_a_wider_type(dtype):
    arrays = [np.ones(5000, dtype), np.zeros(5000, "i4"), np.zeros(1, dtype)]
    x, ids, start = inputs = like(*arrays)
    sums, total = run(
        inputs, [topi.cumsum(x), topi.scatter_elements(start, ids, x, 0, "add")], arrays
    )
    assert sums[-1] == total[0] == np.array(5000, dtype)


def test_a_long_float32_cumsum_does_not_drift():
    tenths = np.full(10**7, 0.1, "f4")
    (x,) = like(tenths)
    np.testing.assert_allclose(
        run([x], [topi.cumsum(x)], [tenths])[0], tenths.cumsum(dtype="f8"), 1e-6
    )


@pytest.mark.parametrize("mode", ["max", "min"])
def test_a_scattered_extreme_keeps_a_nan(mode):
    arrays = [np.array([np.nan, 1], "f4"), np.array([0, 1, 1]), np.array([5, np.nan, 2], "f4")]
    inputs = like(*arrays)
    assert np.isnan(run(inputs, [topi.scatter_elements(*inputs, 0, mode)], arrays)[0]).all()


def test_a_scan_along_an_empty_symbolic_axis_touches_nothing():
    x = te.placeholder((3, te.var("n")))
    assert run([x], [topi.cumsum(x, 1)], [np.zeros((3, 0), "f4")])[0].shape == (3, 0)


def test_the_gradient_of_an_update_along_a_later_axis():
    arrays = [np.zeros((1, 2), "f4"), np.array([[1, 1]]), np.ones((1, 2), "f4")]
    inputs = like(*arrays)
    step = tuner.training_step(inputs, topi.scatter_elements(*inputs, 1, "update"))
    _, d_data, d_updates = run(*step, [*arrays, np.array([[2, 3]], "f4")])
    assert (d_data.tolist(), d_updates.tolist()) == ([[2, 0]], [[0, 3]])
