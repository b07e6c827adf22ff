"""Contractions of float16 operands."""

import random

import numpy as np
import pytest
from cuda_tools import plan_of, source_of
from schedule_tools import assert_same, interpreted
from tvm import te, topi

import adjoint

CASES = {
    "aligned": (topi.matmul, [(48, 64), (64, 40)]),
    "ragged": (topi.matmul, [(29, 37), (37, 43)]),
    "batched": (topi.nn.batch_matmul, [(2, 24, 40), (2, 17, 40)]),
    "convolution": (lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), [(2, 8, 5, 7), (9, 8, 3, 3)]),
    "strided": (lambda x, w: topi.nn.conv2d_nchw(x, w, 2, 1, 1), [(2, 8, 6, 8), (9, 8, 3, 3)]),
}


def half_step(forward, shapes):
    inputs = [te.placeholder(shape, "float16") for shape in shapes]
    output = forward(*inputs)
    head = te.placeholder(output.shape, "float16")
    return [*inputs, head], [output, *adjoint.differentiate(output, inputs, head)]


def small_integers(inputs):
    """Their sums are exact in float32, and in float16 too."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, tuple(map(int, t.shape))).astype("f2") for t in inputs]


def tensor_configs(plan, seed):
    rng = random.Random(seed)
    drawn = ((task.key, task.sample(rng)) for task in plan.tasks for _ in range(12))
    return {key: config for key, config in drawn if "tensor_cores" in config}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_a_training_step_under_random_tensor_core_configs(device, name, seed):
    (target, function_for), (inputs, outputs) = device, half_step(*CASES[name])
    plan, arrays = plan_of(inputs, outputs, target), small_integers(inputs)
    arrays[1].flat[0] = np.inf if seed else 1
    configs = tensor_configs(plan, seed)
    assert len(configs) == 3

    results = function_for(plan, configs)(arrays)

    assert_same(results, interpreted(inputs, outputs, arrays), 0)


def test_sums_are_accumulated_in_float32(run):
    a, b = te.placeholder((64, 4096), "float16"), te.placeholder((4096, 64), "float16")
    product = topi.matmul(a, b)
    assert "mma_sync" in source_of(plan_of([a, b], [product]))

    (result,) = run([a, b], [product], [np.ones((64, 4096), "f2"), np.ones((4096, 64), "f2")])

    np.testing.assert_array_equal(result, 4096)  # a float16 sum would stop at 2048


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_the_default_uses_tensor_cores(arch):
    plan = plan_of(*half_step(topi.matmul, [(1024, 1024)] * 2), {"kind": "cuda", "arch": arch})
    assert sum("tensor_cores" in task.default() for task in plan.tasks) == 3
