"""A program that is large enough to be built as several modules."""

import itertools
import pickle

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tuner
from schedules import Machine, Plan, Program
from tuner.host.linking import modules_in

WIDTHS = 96, 160, 160, 160, 160, 112, 80


def layers(rows):
    x = te.placeholder((rows, WIDTHS[0]), name="x")
    weights = [te.placeholder(pair[::-1]) for pair in itertools.pairwise(WIDTHS)]
    y = x
    for w in weights:
        y = topi.nn.dense(y, w)
    return tuner.training_step([x, *weights], y)


def arrays_and_answers(rows):
    rng = np.random.default_rng(0)
    shapes = [(rows, WIDTHS[0]), *zip(WIDTHS[1:], WIDTHS, strict=False), (rows, WIDTHS[-1])]
    x, *weights, head = arrays = [rng.standard_normal(shape, "f") / 8 for shape in shapes]
    product = np.linalg.multi_dot([w.astype("d") for w in reversed(weights)])
    return arrays, [x @ product.T, head @ product]


@pytest.fixture(scope="module")
def kernel():
    return tuner.compile(*layers(te.var("rows")), sizes={"rows": 700})


def check(kernel):
    arrays, answers = arrays_and_answers(301)
    for result, answer in zip(kernel(*arrays), answers, strict=False):
        np.testing.assert_allclose(result, answer, atol=1e-5 * np.abs(answer).max())


def test_it_runs_fresh_cached_and_pickled(kernel):
    assert len(modules_in(kernel.source())) > 1
    cached = tuner.compile(*layers(te.var("rows")), sizes={"rows": 700})
    assert cached.source() == kernel.source()
    for each in kernel, cached, pickle.loads(pickle.dumps(kernel)):
        check(each)


def test_equal_kernels_are_compiled_once():
    y = x = te.placeholder((256, 256))
    for _ in range(5):
        y = topi.matmul(y, y, transp_b=True)
    kernel = tuner.compile([x], [y])
    array = np.random.default_rng(0).standard_normal((256, 256), "f") / 32

    keys = [task.key for task in Plan(Program.from_te([x], [y]), Machine.of("llvm")).tasks]
    assert kernel.source().count("define dllexport i32 @part_") == len(set(keys)) < len(keys)
    exact = array.astype("d")
    for _ in range(5):
        exact = exact @ exact.T
    np.testing.assert_allclose(kernel(array)[0], exact, atol=1e-5 * np.abs(exact).max())


def test_it_is_saved_as_one_library(kernel, tmp_path):
    kernel.save(tmp_path / "layers.so")
    check(tuner.load(tmp_path / "layers.so"))

    arrays, _ = arrays_and_answers(40)
    expected = kernel(*arrays)
    results = [np.empty_like(result) for result in expected]
    tvm.runtime.load_module(str(tmp_path / "layers.so"))["main"](*arrays, *results)
    np.testing.assert_array_equal(results[-1], expected[-1])
