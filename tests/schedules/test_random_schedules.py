"""Every schedule in the space gives the reference's values."""

import os
import random

import numpy as np
import pytest
from random_programs import random_program
from schedule_tools import assert_same, interpreted, run
from small_workloads import SMALL, workload_case
from tvm import te, topi

import adjoint
import tuner
from schedules.cpu.lowering import gaps

# For a longer hunt: TE_ADJOINT_SEEDS=0:2000 scripts/test --sweeps -k test_random_schedules
SEEDS = range(*map(int, os.environ.get("TE_ADJOINT_SEEDS", "0:40").split(":")))


def random_target(seed):
    return {"kind": "llvm", "num-cores": (2, 3, 1, 5)[seed % 4]}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_a_random_program_and_its_gradients_under_a_random_config(seed):
    program = random_program(random.Random(seed), "float64", longest_axis=(6, 11, 19)[seed % 3])
    head = te.placeholder(program.output.shape, "float64", "head")
    inputs = [*program.inputs, head]
    outputs = [program.output, *adjoint.differentiate(program.output, program.float_inputs, head)]
    forward = program.reference(*program.arrays)
    arrays = [*program.arrays, np.random.default_rng(seed).standard_normal(forward.shape)]

    results = run(inputs, outputs, arrays, seed, random_target(seed))

    assert_same(results, [forward, *interpreted(inputs, outputs[1:], arrays)], 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_a_workload_under_a_random_config(seed):
    inputs, outputs, arrays = workload_case(list(SMALL)[seed % len(SMALL)], seed)

    results = run(inputs, outputs, arrays, seed, random_target(seed))

    assert_same(results, interpreted(inputs, outputs, arrays), 2e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_gaps_after_every_row_and_plane_of_scratch_change_no_value(seed, monkeypatch):
    for name in "_ALIASING_ROWS", "_ALIASING_PLANES", "_FEWEST_ROWS":
        monkeypatch.setattr(gaps, name, 1)
    test_a_random_program_and_its_gradients_under_a_random_config(seed)
    test_a_workload_under_a_random_config(seed)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.sweep
def test_a_filter_over_a_random_dilation_of_an_interpolation(seed):
    rng = random.Random(seed)
    stride, taps, step, length = (rng.randint(*span) for span in [(2, 4), (5, 9), (1, 2), (3, 11)])
    shapes = [(rng.choice([3, 9, 30]), 5), (length,), (taps, 5)]
    table, at, w = inputs = [te.placeholder(shape, "float64") for shape in shapes]

    def sample(i, c):
        row = te.floor(at[i] * 3).astype("int32")
        rows = [te.max(te.min(row + n, table.shape[0] - 1), 0) for n in range(3)]
        return table[rows[0], c] * at[i] + table[rows[1], c] * te.sin(at[i]) + table[rows[2], c]

    spread = topi.nn.dilate(te.compute((length, 5), sample), (stride, 1))
    padded = topi.nn.pad(spread, (rng.randint(0, 5), 0), (taps, 0))
    k, flipped = te.reduce_axis((0, taps)), rng.random() < 0.5
    y = te.compute(
        ((int(padded.shape[0]) - taps) // step + 1, 5),
        lambda i, c: te.sum(padded[step * i + (taps - 1 - k if flipped else k), c] * w[k, c], k),
    )
    inputs, outputs = tuner.training_step(inputs, y)
    arrays = [np.random.default_rng(seed).standard_normal(list(map(int, x.shape))) for x in inputs]

    results = run(inputs, outputs, arrays, seed, random_target(seed))

    assert_same(results, interpreted(inputs, outputs, arrays), 1e-9)
