"""Every CUDA schedule in the space gives the reference's values."""

import os
import random

import numpy as np
import pytest
from cuda_tools import random_case, step_case
from random_programs import random_chain
from schedule_tools import assert_same, interpreted
from small_workloads import SMALL, workload_case

# For a longer hunt: TE_ADJOINT_SEEDS=0:2000 pytest --sweeps tests/schedules/cuda -k random
SEEDS = range(*map(int, os.environ.get("TE_ADJOINT_SEEDS", "0:38").split(":")))


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.sweep
def test_a_workload_under_the_default_config(run, name):
    case = workload_case(name, seed=1)
    assert_same(run(*case), interpreted(*case), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_a_workload_under_a_random_config(run, seed):
    case = workload_case(list(SMALL)[seed % len(SMALL)], seed)
    assert_same(run(*case, seed), interpreted(*case), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_a_random_program_and_its_gradients_under_a_random_config(run, seed):
    case = random_case(seed)
    assert_same(run(*case, seed), interpreted(*case), 1e-9)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@pytest.mark.sweep
def test_a_random_chain_and_its_gradients_under_a_random_config(run, seed):
    case = step_case(random_chain(random.Random(seed), "float32"), seed)
    # A softmax ignores a row's bias, whose gradient is then zero but for rounding.
    assert_same(run(*case, seed), interpreted(*case), 2e-4, least_scale=1)


@pytest.mark.parametrize("seed", range(8))
def test_gradients_agree_with_finite_differences(run, seed):
    inputs, outputs, arrays = random_case(seed)
    rng, step = np.random.default_rng(seed), 1e-7
    floats = [n for n, array in enumerate(arrays[:-1]) if array.dtype.kind == "f"]
    directions = {n: rng.standard_normal(arrays[n].shape) for n in floats}

    def loss(sign):
        moved = [
            a + sign * step * directions[n] if n in floats else a for n, a in enumerate(arrays)
        ]
        return np.sum(run(inputs, outputs[:1], moved)[0] * arrays[-1])

    _, *gradients = run(inputs, outputs, arrays, seed)

    slope = sum(np.sum(g * directions[n]) for n, g in zip(floats, gradients, strict=True))
    assert slope == pytest.approx((loss(1) - loss(-1)) / (2 * step), rel=1e-4, abs=1e-5)
