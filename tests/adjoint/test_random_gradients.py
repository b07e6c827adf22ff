"""Random programs against float64 finite differences of their NumPy twins.

TE_ADJOINT_PROGRAMS sets how many are tried.
"""

import os

import numpy as np
from gradient_tools import compiled, interpreted, like
from hypothesis import HealthCheck, Phase, assume, given, settings
from random_programs import programs

import adjoint

STEP = 1e-6
LONGEST_TO_COMPILE = 2500  # characters of equations; TVM can take ten seconds over longer ones

many = settings(
    max_examples=int(os.environ.get("TE_ADJOINT_PROGRAMS", 40)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def assert_slopes(function, arrays, gradients, rng):
    """`gradients`, one per float array, must give the slope of `function` in any direction."""
    positions = [n for n, array in enumerate(arrays) if array.dtype.kind == "f"]
    for n, gradient in zip(positions, gradients, strict=True):
        direction = rng.standard_normal(arrays[n].shape)

        def at(distance, n=n, direction=direction):
            return function(
                [*arrays[:n], np.asarray(arrays[n] + distance * direction), *arrays[n + 1 :]]
            )

        slope, wider = ((at(step) - at(-step)) / (2 * step) for step in (STEP, 8 * STEP))
        allowed = 1e-6 * (abs(slope) + 1) + 1e-8 * abs(at(0))
        assume(abs(slope - wider) < allowed)  # or else a kink lies within the step
        assert abs(np.sum(gradient * direction) - slope) < allowed


def check_first_order(program):
    rng = np.random.default_rng(0)
    value = program.reference(*program.arrays)
    weights = np.asarray(rng.standard_normal(value.shape))
    head = like(weights, "head")
    result = adjoint.differentiate(program.output, program.float_inputs, head).result
    arguments, arrays = [*program.inputs, head], [*program.arrays, weights]

    forward, *gradients = interpreted(arguments, [program.output, *result], arrays)
    np.testing.assert_allclose(forward, value, rtol=1e-9, atol=1e-9)
    short = len(adjoint.equations(result)) < LONGEST_TO_COMPILE
    for found in [gradients, compiled(arguments, result, arrays)] if short else [gradients]:
        assert_slopes(lambda a: np.sum(program.reference(*a) * weights), program.arrays, found, rng)


def check_forward_mode(program):
    rng = np.random.default_rng(0)
    floats = [array for array in program.arrays if array.dtype.kind == "f"]
    changes = [np.asarray(rng.standard_normal(array.shape)) for array in floats]
    tangents = [like(change, "tangent") for change in changes]
    pushed = adjoint.jvp(program.output, program.float_inputs, tangents)
    (ours,) = interpreted([*program.inputs, *tangents], pushed, [*program.arrays, *changes])

    def at(distance):
        moves = iter(changes)
        moved = (a + distance * next(moves) if a.dtype.kind == "f" else a for a in program.arrays)
        return program.reference(*map(np.asarray, moved))

    slope, wider = ((at(step) - at(-step)) / (2 * step) for step in (STEP, 8 * STEP))
    allowed = 1e-6 * (abs(slope) + 1) + 1e-8 * abs(at(0))
    assume(np.all(abs(slope - wider) < allowed))
    assert np.all(abs(ours - slope) < allowed)


def check_second_order(program):
    rng = np.random.default_rng(0)
    weights = np.asarray(rng.standard_normal(program.reference(*program.arrays).shape))
    weights = weights * (rng.random(weights.shape) < 0.8)  # zeros that no branch caused
    head, arrays = like(np.asarray(weights), "head"), [*program.arrays, np.asarray(weights)]
    first = adjoint.differentiate(program.output, program.float_inputs, head).result
    vectors = [np.asarray(rng.standard_normal([int(n) for n in t.shape])) for t in first]
    heads = [like(vector, "v") for vector in vectors]
    second = adjoint.differentiate(first, [*program.float_inputs, head], heads).result

    def along_vectors(arrays):
        gradients = interpreted([*program.inputs, head], first, arrays)
        return sum(np.sum(g * v) for g, v in zip(gradients, vectors, strict=True))

    found = interpreted([*program.inputs, head, *heads], second, arrays + vectors)
    assert_slopes(along_vectors, arrays, found, rng)


@many
@given(programs())
def test_gradients_of_random_programs(program):
    check_first_order(program)


@settings(many, max_examples=many.max_examples // 4)
@given(programs(longest_axis=3))
def test_second_derivatives_of_random_programs(program):
    check_second_order(program)


@settings(many, max_examples=many.max_examples // 2)
@given(programs())
def test_forward_mode_of_random_programs(program):
    check_forward_mode(program)
