"""The inputs that candidates run on, and the check that their outputs must pass."""

import numpy as np
import pytest
from tuning_helpers import distance_step, normal, product, run_python
from tvm import te, topi

import tuner
from adjoint.ir.input_ranges import integer_ranges
from adjoint.ir.interpreter import Interpreter, TooCostly
from schedules import Machine, Plan, Program
from tuner.checking.place import Place
from tuner.checking.reference import Reference
from tuner.checking.tolerance import Expected, nudged, rounding_of
from tuner.cli.bench import sample_inputs


def expect(function, *arrays):
    place, rounding = Place(Machine.of("llvm")), rounding_of(a.dtype.name for a in arrays)
    moved = ([nudged(place, a, way, n) for n, a in enumerate(arrays)] for way in (1, -1))
    return Expected(place, function(*arrays), [function(*each) for each in moved], rounding)


def test_any_single_wrong_or_unwritten_element_is_caught():
    a, b = normal((20, 500), (500, 20))
    expected = expect(np.matmul, a, b)
    reordered = (a[:, ::-1, None] * b[::-1]).cumsum(1)[:, -1]
    assert expected.mismatch(reordered) is None
    for position in range(reordered.size):
        for value in (reordered.flat[position] + 0.05, expected.poison().flat[position]):
            damaged = reordered.copy()
            damaged.flat[position] = value
            assert f"element [{position // 20}, {position % 20}]" in expected.mismatch(damaged)


def test_a_sum_that_cancels_to_nothing_may_round_differently():
    (x,) = normal((4000, 64))
    expected = expect(lambda x: (x - x.mean(0)).sum(0), x)
    assert expected.mismatch((x - x[::-1].mean(0))[::-1].sum(0)) is None
    assert expected.mismatch(np.full(64, 0.1, "float32"))


def test_a_kink_may_flip_only_where_it_is_within_rounding():
    x, y = np.array([1, 2, 3], "float32"), np.array([1, 1, 4], "float32")
    expected = expect(lambda x, y: (x >= y).astype("float32"), x, y)
    assert expected.mismatch(np.array([0, 1, 0], "float32")) is None
    assert expected.mismatch(np.array([1, 0, 0], "float32"))
    positions = expect(lambda x, y: np.argmax([x, y], 0), x, y)
    assert positions.mismatch(np.array([1, 0, 1])) is None
    assert positions.mismatch(np.array([0, 0, 0]))


@pytest.mark.parametrize("values", [[np.nan, np.inf, -np.inf, 0.0], [0, -1, 7], [True, False]])
def test_special_values_must_match_and_poison_never_does(values):
    values = np.array(values)
    expected = expect(np.copy, values)
    assert expected.mismatch(values.copy()) is None
    assert expected.outside(expected.poison(), np.arange(values.size)).all()
    assert expected.mismatch(np.roll(values, 1))


@pytest.mark.parametrize(
    ("body", "low", "high"),
    [
        (lambda x, ids, i: x[ids[i]], 0, 100),
        (lambda x, ids, i: x[2 * ids[i] + 1], 0, 50),
        (lambda x, ids, i: x[ids[i] + i], 0, 71),
        (lambda x, ids, i: x[te.min(ids[i], 99)], 0, 100),
        (lambda x, ids, i: x[i] * te.floordiv(7, ids[i]), 1, 8),
    ],
)
def test_integers_are_drawn_in_range(body, low, high):
    x, ids = te.placeholder((100,)), te.placeholder((30,), "int32")
    program = Program.from_te([x, ids], [te.compute((30,), lambda i: body(x, ids, i))])
    ((start, stop),) = integer_ranges(program.inputs, program.stages, {}).values()
    assert (start, stop) == (low, high)


def test_ranges_follow_integer_stages_and_one_hot_sums():
    x, ids = te.placeholder((100,)), te.placeholder((30,), "int64")
    tripled = te.compute((30,), lambda i: 3 * ids[i])
    inputs, (y, dx) = tuner.training_step([x, ids], te.compute((30,), lambda i: x[tripled[i]]))
    program = Program.from_te(inputs, [y, dx])
    ((_, stop),) = integer_ranges(program.inputs, program.stages, {}).values()
    assert stop == 34


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: te.log(a) + te.sqrt(b),
        lambda a, b: te.acosh(a) + te.asin(b),
        lambda a, b: te.exp(-1e3 * (a * a + b * b) - 40),
    ],
)
def test_floats_are_drawn_where_the_result_says_something(body):
    a, b = te.placeholder((64,)), te.placeholder((64,))
    y = te.compute((64,), lambda i: body(a[i], b[i]))
    (result,) = tuner.compile([a, b], [y])(*sample_inputs([a, b], [y]))
    assert np.isfinite(result).all() and np.unique(result).size > 32


def test_the_interpreter_agrees_with_numpy_within_its_budget():
    x = te.placeholder((6, 37))
    program = Program.from_te([x], [topi.nn.softmax(x), topi.argmax(x, 1)])
    (values,) = normal((6, 37))
    interpreter = Interpreter(program.stages, {program.inputs[0]: values}, {})
    softmax = np.exp(values) / np.exp(values).sum(1, keepdims=True)
    positions = np.array([0, 5, 221])
    np.testing.assert_allclose(
        interpreter.sample(program.outputs[0], positions, 10**6), softmax.flat[positions], 1e-5
    )
    np.testing.assert_array_equal(
        interpreter.sample(program.outputs[1], np.arange(6), 10**6), values.argmax(1)
    )
    with pytest.raises(TooCostly):
        interpreter.sample(program.outputs[0], positions, 10)


def test_a_wrong_default_is_no_reference():
    program = Program.from_te(*product())

    def run(plan, task, inputs, outputs):
        outputs[0][...] = 3

    with pytest.raises(AssertionError, match="computes 'c' differently from its equations"):
        Reference(Plan(program, Machine.of("llvm")), run, (), 0, ())


def test_keys_are_the_same_in_every_process():
    program = Program.from_te(*distance_step())
    keys = run_python(
        "from tuning_helpers import *; from schedules import *\n"
        "program = Program.from_te(*distance_step())\n"
        "print(program.key, *(task.key for task in Plan(program, Machine.of('llvm')).tasks))",
        PYTHONHASHSEED="123",
    )
    assert keys.split() == [program.key, *(t.key for t in Plan(program, Machine.of("llvm")).tasks)]
