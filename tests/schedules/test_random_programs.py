"""Random programs as a user runs them: every float type, externs, bad indices and strides.

Each element is judged alone, against the NumPy twin in float64.
"""

import functools
import os
import random

import ml_dtypes
import numpy as np
import pytest
from random_programs import random_program
from schedule_tools import call, compiled, plan_of

import schedules
import tuner
from adjoint.ir.expr import numpy_dtype

# For a longer hunt: TE_ADJOINT_SEEDS=0:20000 scripts/test --sweeps -k test_random_programs
SEEDS = range(*map(int, os.environ.get("TE_ADJOINT_SEEDS", "0:48").split(":")))
DTYPES = ["float64", "float32", "float16", "bfloat16"]
WITH_SCANS = 100_000  # the first seed whose programs hold a te.scan
SPARSE = 200_000  # from here they hold masks, ragged loops or top-k instead
STENCILS = 300_000  # and from here, stencils
_NEIGHBOURS = 24
_ONCE_FAILED = [704, 10029, 10094]


def drawn(seed, dtype):
    longest = (2, 6, 19)[seed % 3]
    return random_program(
        random.Random(seed),
        dtype,
        longest,
        externs=True,
        scans=WITH_SCANS <= seed < SPARSE,
        sparse=SPARSE <= seed < STENCILS,
        stencils=seed >= STENCILS,
    )


def assert_each_within_rounding(ours, program, dtype):
    """An element may be as far off as some rounding of each stage would move it."""
    epsilon, rng = float(ml_dtypes.finfo(numpy_dtype(dtype)).eps), np.random.default_rng(0)
    exact = program.reference(*program.arrays)
    # Beyond this a stage overflows, or the square that a later one may take of it.
    largest = 65504 if dtype == "float16" else 1e150 if dtype == "float64" else 1e19

    def disturbed(array, alike):
        # Equal elements round alike, so their errors may add up instead of averaging out.
        noise = rng.uniform(-4 * epsilon, 4 * epsilon, () if alike else array.shape)
        # Sums within a stage may cancel, so its error is not only relative.
        moved = array + noise * (np.abs(array) + (array != 0))
        return np.where(np.abs(moved) > largest, moved * np.inf, moved)

    with np.errstate(all="ignore"):
        ways = [functools.partial(disturbed, alike=n % 3 == 0) for n in range(_NEIGHBOURS)]
        others = [program.reference(*program.arrays, each=way) for way in ways]
        slack = 4 * np.max(np.abs(np.array(others) - exact), 0) + 16 * epsilon * np.abs(exact)
        ours, stored = ours.astype("f8"), ours.dtype
        wrong = (np.abs(ours - exact) > slack + epsilon) | (np.isnan(ours) & np.isfinite(slack))
        wrong &= np.abs(exact) + slack < float(ml_dtypes.finfo(stored).max)  # else it may overflow
    assert not wrong.any(), f"{ours[wrong][:5]} are not {exact[wrong][:5]} in {program}"


def assert_slope_is_the_twins(program, head, gradients, rng):
    floats = [n for n, array in enumerate(program.arrays) if array.dtype.kind == "f"]
    directions = {n: rng.standard_normal(program.arrays[n].shape) for n in floats}

    def slope(step):
        def loss(by):
            moved = [
                a + by * directions[n] if n in floats else a for n, a in enumerate(program.arrays)
            ]
            return np.sum(program.reference(*moved) * head)

        return (loss(step) - loss(-step)) / (2 * step)

    coarse, fine = slope(1e-6), slope(1e-7)
    if coarse == pytest.approx(fine, rel=1e-5, abs=1e-6):  # else a kink lies between them
        ours = sum(np.sum(g * directions[n]) for n, g in zip(floats, gradients, strict=True))
        assert ours == pytest.approx(coarse, rel=1e-4, abs=1e-5)


def strided(array, rng):
    """The same values, reversed in memory or with gaps."""
    if not array.ndim or rng.random() < 0.5:
        return np.flip(np.flip(array).copy()) if array.ndim else array
    return np.repeat(array, 2, -1)[..., ::2]


@pytest.mark.parametrize(
    "seed",
    [
        *SEEDS,
        *(first + n for first in (WITH_SCANS, SPARSE, STENCILS) for n in SEEDS[: len(SEEDS) // 3]),
        *_ONCE_FAILED,
    ],
)
@pytest.mark.sweep(*map(str, _ONCE_FAILED))
def test_a_random_program(seed):
    dtype, rng = DTYPES[seed % 4], np.random.default_rng(seed)
    program = drawn(seed, dtype)
    head = rng.standard_normal(tuple(map(int, program.output.shape)))
    head = head.astype(numpy_dtype(str(program.output.dtype)))  # a constant may have widened it
    step = tuner.training_step(program.inputs, program.output)
    if seed // 4 % 2:
        kernel = tuner.compile(*step)

        def run(arrays):
            return kernel(*(strided(array, rng) for array in arrays))
    else:
        imported = schedules.Program.from_te(*step)
        function = compiled(imported, seed)

        def run(arrays):
            return call(function, imported, arrays, at_end=seed % 3)

    value, *gradients = run([*program.arrays, head])

    assert_each_within_rounding(value, program, dtype)
    if dtype == "float64":
        assert_slope_is_the_twins(program, head, gradients, rng)
    # Such an index is either refused, or else guarded, clamped, wrapped or never read.
    for bad in -(2**31), 2**31 - 1:
        arrays = [np.full_like(a, bad) if a.dtype.kind == "i" else a for a in program.arrays]
        try:
            run([*arrays, head])
        except IndexError:
            assert any(array.dtype.kind == "i" for array in arrays)
    np.testing.assert_array_equal(run([*program.arrays, head])[0].astype("f8"), value.astype("f8"))


@pytest.mark.parametrize("seed", [first + n for first in (0, WITH_SCANS, SPARSE) for n in range(6)])
def test_keys_do_not_depend_on_where_objects_lie_in_memory(seed):
    """Workers and logs find a task by its key, so no set's order may reach it."""
    programs = [drawn(seed, "float32") for _ in range(4)]
    plans = [plan_of(*tuner.training_step(p.inputs, p.output)) for p in programs]
    assert len({tuple(task.key for task in plan.tasks) for plan in plans}) == 1
